"""MLPerf's log for ruleset 4.0.0, through the mlperf-logging package."""

import io
import logging
from pathlib import Path
from typing import Any

from trainmark.interop.writing import TrainingLog


def training_files(run: TrainingLog) -> dict[str, list[str]]:
    from mlperf_logging.mllog.mllog import MLLogger

    text, logger = io.StringIO(), logging.Logger("trainmark.mlperf", logging.INFO)
    logger.addHandler(logging.StreamHandler(text))
    log = MLLogger(logger, root_dir=str(Path(__file__).parents[3]))

    def at(clock_s: float) -> dict[str, int]:
        return {"time_ms": round(1000 * (run.started_at + clock_s))}

    log.start("init_start", **at(0))
    for key, value in (_submission(run) | _optimizer(run)).items():
        log.event(key, value, **at(0))
    log.end("init_stop", **at(0))
    log.start("run_start", **at(0))
    log.event("train_samples", run.job.case.data.images, **at(0))
    log.event("eval_samples", run.training.validation.images, **at(0))

    began_s = 0.0
    for epoch in run.epochs:
        number, trained_s = {"epoch_num": epoch.epoch}, epoch.clock_s - epoch.evaluation_s
        log.start("epoch_start", metadata=number, **at(began_s))
        log.end("epoch_stop", metadata=number, **at(trained_s))
        if epoch.score:
            log.start("eval_start", metadata=number, **at(trained_s))
            log.end("eval_stop", metadata=number, **at(epoch.clock_s))
            log.event("eval_accuracy", round(epoch.score.top1 / 100, 6), metadata=number, **at(epoch.clock_s))
        began_s = epoch.clock_s
        if epoch is run.at_target:  # MLPerf's run ends there, even if ours goes on
            break
    if run.at_target or run.has_finished:
        log.end("run_stop", metadata={"status": "success" if run.at_target else "aborted"}, **at(began_s))
    return {"mlperf.log": text.getvalue().splitlines()}


def _submission(run: TrainingLog) -> dict[str, Any]:
    job, case, environment = run.job, run.job.case, run.environment
    device = environment.framework.gpus[0].name if case.device_kind.is_accelerator else environment.host.cpu
    return {
        "submission_benchmark": "resnet",
        "submission_org": "unsubmitted",
        # No recipe meets the closed rules: an epoch's last images are left out, and pixels are scaled.
        "submission_division": "open",
        "submission_status": "research",
        "submission_platform": f"{case.devices}x{device}",
        "cache_clear": False,
        "seed": job.seed,
        "model_bn_span": job.batch_size,
        "global_batch_size": job.optimizer_batch,
        "gradient_accumulation_steps": job.accumulation,
        "trainmark_workload": {
            "model": case.model,
            "image_size": case.image_size,
            "target": run.training.target,
            **({"max_side": case.data.max_side} if case.data.max_side else {}),
        },
        "trainmark_interruptions": len(run.resumed_at_steps),
    }


def _optimizer(run: TrainingLog) -> dict[str, Any]:
    job, recipe, schedule = run.job, run.job.case.recipe, run.training.schedule
    name = "lars" if recipe.optimizer == "lars" else "sgd"
    keys: dict[str, Any] = {
        "opt_name": name,
        f"{name}_opt_base_learning_rate": round(recipe.learning_rate(job.optimizer_batch), 12),
        f"{name}_opt_end_learning_rate": schedule.end_rate,
        f"{name}_opt_learning_rate_decay_steps": max(0, schedule.epochs - schedule.warmup_epochs)
        * job.steps_per_epoch,
        f"{name}_opt_momentum": recipe.momentum,
        f"{name}_opt_weight_decay": recipe.weight_decay,
    }
    if schedule.shape == "polynomial":
        keys[f"{name}_opt_learning_rate_decay_poly_power"] = schedule.polynomial_power
    if name == "lars":
        return keys | {"lars_epsilon": 0.0, "lars_opt_learning_rate_warmup_epochs": schedule.warmup_epochs}
    return keys | {"opt_learning_rate_warmup_epochs": schedule.warmup_epochs}
