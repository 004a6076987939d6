"""NVIDIA's log of a run that is over, or of a training so far."""

import math
from collections.abc import Iterator
from typing import Any

from trainmark.interop.nvidia.writer import PyTorchLog, TensorFlowLog
from trainmark.interop.writing import TrainingLog
from trainmark.results.model import CaseResult, RunResult
from trainmark.spec.history import Epoch, LogInterval
from trainmark.util.errors import UsageError

_UNDATED = 946_728_000.0  # noon on 1 January 2000, for a run whose log has no date
_YEAR_5000 = 9.6e10


def training_files(run: TrainingLog) -> dict[str, list[str]]:
    """The logs of `train --logs dll`."""
    log, lines = PyTorchLog({"print_freq": 1}), list[str]()
    log.job, log.started_at, log.show = run.job, run.started_at, lines.append
    log.open(_parameters(run))
    log.write_metadata()
    history: list[LogInterval | Epoch] = [*run.intervals, *run.epochs]
    for each in sorted(history, key=lambda each: each.clock_s):
        log.on_epoch(each, with_lr=False) if isinstance(each, Epoch) else log.on_steps(0, each)
    if run.has_finished:
        log.on_success()
    return {"dll.log": lines, "raport.json": log.json_lines}


def _parameters(run: TrainingLog) -> dict[str, Any]:
    job, case, schedule = run.job, run.job.case, run.training.schedule
    return {
        "data": case.data.path,
        **({"trainmark_max_side": case.data.max_side} if case.data.max_side else {}),
        "data_backend": case.loader,
        "arch": case.model,
        "num_classes": case.classes,
        "image_size": case.image_size,
        "workers": case.workers,
        "epochs": schedule.epochs,
        "batch_size": job.batch_size,
        "optimizer_batch_size": job.optimizer_batch,
        "lr": case.recipe.learning_rate(job.optimizer_batch),
        "lr_schedule": schedule.shape,
        "warmup": schedule.warmup_epochs,
        "label_smoothing": case.recipe.label_smoothing,
        "mixup": case.recipe.mixup,
        "momentum": case.recipe.momentum,
        "weight_decay": case.recipe.weight_decay,
        "nesterov": case.recipe.optimizer == "nesterov",
        "pretrained_weights": run.training.weights,
        "amp": case.precision in ("fp16", "bf16"),
        "precision": case.precision,
        "memory_format": "nhwc" if case.switches["channels_last"] else "nchw",
        "seed": job.seed,
        "distributed": case.devices > 1,
        "world_size": case.devices,
        "framework": case.framework,
        "nodes": case.nodes,
        "target": run.training.target,
        "interruptions": len(run.resumed_at_steps),
    }


def run_logs(case: CaseResult) -> list[str]:
    """Each timed run as the lines that DLPerf's and Paddle Perf's scripts read."""
    return [_run_log(case, run) for run in case.successful_runs if run.images_per_second]


def _run_log(case: CaseResult, run: RunResult) -> str:
    assert case.devices and case.batch_size and run.images_per_second
    is_tensorflow, start = case.framework == "tensorflow", run.started_at or _UNDATED
    global_batch = case.devices * case.batch_size
    points = list(_points(run, global_batch / run.images_per_second))
    if not all(0 < start + clock_s < _YEAR_5000 for _, clock_s, *_ in [(0, 0.0), *points]):
        raise UsageError(f"The times in {run.source} are damaged. Leave it out of the export.")
    parameters = {
        "arch": case.model,
        "framework": case.framework,
        "data": case.data,
        "image_size": case.image_size,
        "device_type": case.device_type,
        "device_name": case.device_name,
        "nodes": case.nodes,
        "world_size": case.devices,
        "batch_size": case.batch_size,
        "amp": case.precision in ("fp16", "bf16"),
        "precision": case.precision,
        "warmup_steps": run.warmup,
    }
    known = {name: value for name, value in parameters.items() if value is not None or name == "framework"}
    line, clock_s = (TensorFlowLog if is_tensorflow else PyTorchLog).line, 0.0
    lines = [line(start, "PARAMETER", known)]
    for step, clock_s, step_s, loss in points:
        metrics = {} if is_tensorflow or not math.isfinite(loss) else {"train.loss": loss}
        if step_s > 0:
            metrics["total_ips" if is_tensorflow else "train.total_ips"] = global_batch / step_s
        lines.append(line(start + clock_s, [0, step], metrics))
    summary = {"train_throughput" if is_tensorflow else "train.total_ips": run.images_per_second}
    return "\n".join([*lines, line(start + clock_s, [], summary), ""])


def _points(run: RunResult, mean_step_s: float) -> Iterator[tuple[int, float, float, float]]:
    """Step, clock, step time and loss up to the window's end, with times scaled to the run's throughput.

    The trace is of one rank, and a training's clock also runs during evaluation.
    """
    trace, warmup = run.trace, run.warmup or 0
    losses = trace.loss or [math.nan] * len(trace.step)
    points = [
        (int(step), (step - before) * step_s, step_s, loss)
        for before, step, step_s, loss in zip(
            [0, *trace.step], trace.step, trace.step_s, losses, strict=False
        )
        if 0 < step <= warmup + (run.steps or 0)
    ]
    if not (window_s := sum(seconds for step, seconds, *_ in points if step > warmup)):
        return
    clock_s, scale = 0.0, mean_step_s * (points[-1][0] - warmup) / window_s
    if not warmup:
        yield 0, clock_s, 0.0, math.nan
    for step, seconds, step_s, loss in points:
        factor = scale if step > warmup else 1
        clock_s += seconds * factor
        yield step, clock_s, step_s * factor, loss
