"""A result as JSON. Its keys are a promise: docs/reference.md lists them."""

import statistics
from collections.abc import Callable, Iterable
from typing import Any

from trainmark.analysis import throughput
from trainmark.analysis.cost import Pricing, cost_of
from trainmark.analysis.diagnosis import diagnose
from trainmark.analysis.published import Reference, references_for
from trainmark.report.diagnosis import diagnosis_document
from trainmark.report.labels import loader_name
from trainmark.results.model import CaseResult, Result, RunResult, Unread
from trainmark.results.record import RankRecord, RunRecord, training_folder
from trainmark.results.training import TrainingRun
from trainmark.spec.events import GpuSample
from trainmark.spec.history import Epoch
from trainmark.util.files import FORMAT_VERSION, to_json
from trainmark.util.messages import Diagnostic

Document = dict[str, Any]

# Keys that are the model's attributes of the same name.
_OF_OUR_CASE = (
    "status images_per_second images_per_second_per_device statistics speedup efficiency time_to_target_s "
    "best_top1 best_top1_range time_to_target_range_s time_to_target_speedup compute_images_per_second "
    "data_wait_share peak_memory_bytes flops_per_second"
)
RATES = "samples_per_second tokens_per_second mfu mfu_basis"
SCALING = "base_devices relative_speedup"
_OF_EVERY_CASE = f"{RATES} peak_flops_per_second parameters {SCALING}"
_OF_ANY_CASE = (
    "tool origin status framework model image_size device_type device_name nodes devices batch_size "
    "precision target settings environment images_per_second own_images_per_second speedup efficiency "
    "time_to_target_s best_top1"
)
_OF_A_LOGGED_RUN = (
    "source status code message images_per_second warmup steps window_s compute_images_per_second "
    "time_to_target_s total_s best_top1"
)
_OF_A_TRAINING_RUN = "images_per_second compute_images_per_second data_wait_share total_s time_to_target_s"

_RUN_FIGURES: dict[str, Callable[[RunRecord], Any]] = {
    "images_per_second": throughput.images_per_second,
    "steps": lambda run: run.steps,
    "images": lambda run: run.steps * run.job.global_batch,
    "window_s": throughput.window_s,
    "data_wait_share": throughput.data_wait_share,
    "peak_memory_bytes": throughput.peak_memory_bytes,
    "startup_s": lambda run: max(rank.startup_s for rank in run.ranks),
    "warmup_s": lambda run: max(sum(rank.warmup_step_s) for rank in run.ranks),
    "compile_s": throughput.compile_s,
    "first_loss": lambda run: run.ranks[0].first_loss,
    "last_loss": lambda run: run.ranks[0].last_loss,
    "skipped_steps": lambda run: run.ranks[0].skipped_steps,
    "skipped_images": lambda run: run.skipped_images,
    "data_cycled": throughput.is_cycled,
    "timeline": throughput.timeline,
}
_LAUNCH_FIGURES = ("peak_memory_bytes", "startup_s")  # the others are of a window


def summary_document(result: Result) -> Document:
    """What bench and train print. Several results, or logs, have other keys than one folder of ours."""
    acceptance = [to_json(verdict) | {"passed": verdict.passed} for verdict in result.acceptance]
    if not (record := result.record):
        return {
            "format_version": FORMAT_VERSION,
            "cases": list(map(_any_case_document, result.cases)),
            "acceptance": acceptance,
            "unread": unread_documents(result.unread),
        }
    invocations = record.invocations
    return {
        "format_version": FORMAT_VERSION,
        "folder": str(record.folder.absolute()),
        "command": invocations[-1].command if invocations else None,
        "started": invocations[0].started if invocations else None,
        "tags": record.tags,
        "succeeded": result.succeeded,
        "acceptance": acceptance,
        "environment": to_json(invocations[0].environment) if invocations else None,
        "environments": to_json(result.environments),
        "missing": to_json(result.missing),
        "cluster": to_json(invocations[-1].cluster) if invocations else None,
        "cases": list(map(_our_case_document, result.cases)),
    }


def report_document(result: Result, pricing: Pricing) -> Document:
    """With the published results, the cost and the diagnosis, where there are any."""
    document, references = summary_document(result), list(map(references_for, result.cases))
    # With nothing to add, the document of one folder stays the very one that bench printed.
    if not result.record or pricing.applies_to(result.cases) or any(references):
        for entry, case, published in zip(document["cases"], result.cases, references, strict=True):
            entry["published"] = list(map(_reference_document, published))
            entry["cost"] = to_json(cost_of(case, pricing))
    if result.record and (found := diagnose(result.record)):
        document["diagnosis"] = diagnosis_document(found)
    return document


def warning_documents(warnings: Iterable[Diagnostic]) -> list[Document]:
    return [to_json(warning) | {"message": warning.message} for warning in warnings]


def unread_documents(unread: Iterable[Unread]) -> list[Document]:
    return [{"source": each.source, "reason": each.reason} for each in unread]


def attributes(source: object, names: str) -> Document:
    return {name: to_json(getattr(source, name)) for name in names.split()}


def origin_document(case: CaseResult) -> Document:
    started = case.started and case.started.isoformat()
    return {"started": started, **attributes(case, "framework_version driver_version tags")}


def _our_case_document(case: CaseResult) -> Document:
    assert case.spec and case.goal
    settings = to_json(case.spec)
    if case.spec.external:  # people share this document, and it is not the place for their code
        del settings["external"]["sources"]
    return {
        **settings,
        "runtime": case.spec.runtime,
        "loader_name": loader_name(case.spec),
        **attributes(case, "image_size batch_size"),
        "global_batch_size": case.images_per_step,
        "repeats": case.goal.repeats,
        **attributes(case, _OF_OUR_CASE),
        **attributes(case, _OF_EVERY_CASE),
        **origin_document(case),
        # The preflight's are under "cluster".
        "warnings": warning_documents(each for each in case.warnings if each not in case.preflight_warnings),
        "runs": list(map(_run_document, case.runs)),
    }


def _any_case_document(case: CaseResult) -> Document:
    common = attributes(case, _OF_ANY_CASE) | {"warnings": warning_documents(case.warnings)}
    if case.spec:
        return _our_case_document(case) | common
    return common | {
        **attributes(case, "time_to_target_speedup best_top1_range time_to_target_range_s"),
        "data": {"kind": case.data},
        "global_batch_size": case.images_per_step,
        **attributes(case, "images_per_second_per_device statistics mlperf_score_s"),
        **attributes(case, _OF_EVERY_CASE),
        **origin_document(case),
        "runs": list(map(_run_document, case.runs)),
    }


def _run_document(run: RunResult) -> Document:
    if run.record:
        return _launch_document(run.record) | (_training_document(run, run.training) if run.training else {})
    own = run.own_figure
    return attributes(run, _OF_A_LOGGED_RUN) | {
        "own_images_per_second": own and own.images_per_second,
        "gaps": warning_documents(own.gaps if own else []),
        "epochs": to_json(run.evaluations),
    }


def _launch_document(run: RunRecord) -> Document:
    known = _LAUNCH_FIGURES if run.job.case.training else _RUN_FIGURES.keys()
    return {
        "folder": run.folder.name,
        **to_json(run.outcome),
        **{
            name: figure(run) if run.succeeded and name in known else None
            for name, figure in _RUN_FIGURES.items()
        },
        # A throughput run never evaluates.
        "time_to_target_s": None,
        "best_top1": None,
        "hosts": to_json(run.job.hosts),
        "ranks": [
            _rank_document(run, rank, own_s)
            for rank, own_s in zip(run.ranks, throughput.own_step_s(run), strict=True)
        ],
    }


def _training_document(run: RunResult, seed: TrainingRun) -> Document:
    job, best = seed.run.job, run.best_evaluation if seed.has_scores else None
    steps = len(seed.epochs) * job.steps_per_epoch
    counts = {"steps": steps, **attributes(seed, "images skipped_steps skipped_images")}
    return {
        **attributes(run, _OF_A_TRAINING_RUN),
        **(counts if run.succeeded else dict.fromkeys(counts)),
        "epochs_to_target": best and seed.at_target and seed.at_target.epoch,
        "best_top1": best and best.top1,
        "best_top5": best and best.top5,
        "best_epoch": best and best.epoch,
        "seed": job.seed,
        "weights_folder": str(training_folder(seed.run.folder.parents[1].absolute(), job)),
        "launches": [{"folder": each.folder.name, **to_json(each.outcome)} for each in seed.launches],
        "resumed_at_steps": seed.resumed_at_steps,
        "epochs": list(map(_epoch_document, seed.epochs)),
    }


def _epoch_document(epoch: Epoch) -> Document:
    return {
        **attributes(epoch, "epoch clock_s learning_rate"),
        "loss": epoch.stats.loss,
        "images_per_second": epoch.stats.images / epoch.stats.seconds,
        "evaluation_s": epoch.evaluation_s,
        "validation_images": epoch.score and epoch.score.images,
        "validation_loss": epoch.score and epoch.score.loss,
        "top1": epoch.score and epoch.score.top1,
        "top5": epoch.score and epoch.score.top5,
    }


def _rank_document(run: RunRecord, rank: RankRecord, own_step_s: float) -> Document:
    return {
        **attributes(rank, "rank device"),
        "host": run.job.host_of(rank.rank),
        "cpus": run.job.cpus(rank.rank),
        **attributes(rank, "memory_node transport decoder resizer decoder_fallbacks skipped_files"),
        "own_step_s": own_step_s,
        "gpu": _gpu_document(rank.gpu_window_samples) if rank.gpu_window_samples else None,
    }


def _gpu_document(samples: list[GpuSample]) -> Document:
    def median(name: str) -> float | None:
        known = [value for sample in samples if (value := getattr(sample, name)) is not None]
        return statistics.median(known) if known else None

    return {
        **{name: median(name) for name in ("sm_clock_mhz", "memory_clock_mhz", "power_w", "temperature_c")},
        "throttle_reasons": sorted({reason for sample in samples for reason in sample.throttle_reasons}),
    }


def _reference_document(reference: Reference) -> Document:
    return {
        **to_json(reference.published),
        "tokens_per_second": reference.published.tokens_per_second,
        "url": reference.published.url,
        "ratio": reference.ratio,
        "differences": [
            {"name": change.name, "published": change.base, "here": change.new}
            for change in reference.differences
        ],
    }
