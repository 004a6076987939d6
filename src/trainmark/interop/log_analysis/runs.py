"""The throughput, accuracy and time to train of one logged run."""

from array import array
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from trainmark.interop.log_analysis import checks
from trainmark.interop.log_analysis.cases import LoggedCase
from trainmark.interop.log_analysis.setup import resolve
from trainmark.interop.log_analysis.window import Window, find_stall, find_window, step_times
from trainmark.interop.log_parsing.log import Log, Setup
from trainmark.interop.log_parsing.paths import setup_of_path
from trainmark.interop.log_parsing.steps import Lines
from trainmark.interop.log_parsing.text import Unreadable
from trainmark.results.model import CaseResult, Evaluation, OwnFigure, RunResult, Trace
from trainmark.spec.outcome import FAILED
from trainmark.util.messages import Diagnostic, join, msg

DEFAULT_TARGET = 75.9  # MLPerf's and AI-Rank's


@dataclass(frozen=True)
class LogOptions:
    warmup: int | None = None
    steps: int | None = None
    target: float | None = None
    setup: Setup = field(default_factory=Setup)  # for what neither a log nor its path says

    @property
    def wanted_steps(self) -> list[int]:
        return [] if self.warmup is None else [self.warmup, self.warmup + (self.steps or 0)]


def case_of_log(log: Log, path: Path, options: LogOptions) -> CaseResult:
    """A case of one run, or `Unreadable` if the window is empty and the log has nothing else."""
    if log.why_not_training:
        raise Unreadable(log.why_not_training)
    path = log.found_in or path
    of_path = setup_of_path(path)
    setup, warnings = resolve(log, of_path, options.setup)
    unflagged, _ = resolve(log, of_path, replace(options.setup, nodes=None))
    lines = log.steps.lines
    start = log.started or (float(lines["clock"][0]) if len(lines) else None)
    run = RunResult(
        str(path),
        started_at=start if log.is_dated else None,
        trace=_trace(lines, start or 0.0, setup.global_batch),
        compute_images_per_second=log.compute_ips,
    )
    run, target = _with_accuracy(run, log, options.target, warnings)
    run = _with_throughput(run, log, setup, options, warnings)
    if (
        log.steps_per_epoch
        and setup.global_batch
        and not any(each.code == "batch_mismatch" for each in warnings)
    ):
        warnings += filter(None, [checks.other_data(log.steps_per_epoch, setup.global_batch)])
    if log.is_cut_short:
        cause = "The log ends before the tool's closing lines."
        warnings.append(Diagnostic("unfinished_log", cause, "Check that the run did not fail."))
    if log.has_diverged or np.isinf(lines["loss"][~np.isnan(lines["loss"])][-1:]).any():
        message = msg("The loss is not a number. Lower the learning rate, or use a wider precision.")
        run = replace(run, status=FAILED, code="non_finite_loss", message=message, time_to_target_s=None)
    known = {name: value for name, value in vars(setup).items() if name != "devices_per_node"}
    if setup.devices and setup.batch_size:
        known["global_batch"] = None  # it follows from them
    return LoggedCase(
        [run],
        tool=log.tool,
        **known,
        target=target,
        settings=log.settings,
        environment=log.environment,
        warnings=warnings + log.warnings,
        has_flagged_nodes=setup.nodes != unflagged.nodes and not options.setup.devices,
        has_any_model=log.has_any_model,
        is_found_beside=bool(log.found_in),
    )


def _with_throughput(
    run: RunResult, log: Log, setup: Setup, options: LogOptions, warnings: list[Diagnostic]
) -> RunResult:
    own_ips = log.reported and log.reported.ips * _ips_factor(log, setup)
    run = replace(run, own_figure=OwnFigure(own_ips) if own_ips else None)
    if log.why_no_throughput:
        if not log.scores:
            raise Unreadable(log.why_no_throughput)
        warnings.append(checks.no_throughput(log.why_no_throughput))
        return run
    try:
        if not len(log.steps.lines):
            raise Unreadable(msg("The log has no timed steps."))
        window = find_window(log.steps.lines, log.warmup, options.warmup, options.steps)
    except Unreadable as error:
        is_default_window = options.warmup is None and options.steps is None
        if is_default_window and own_ips and log.reported and not log.reported.may_be_far_higher:
            remedy = (
                "Its throughput is its own figure, which counts evaluation, and may count the warm-up."
                if log.reported.counts_evaluation
                else "Its throughput is its own figure, which may count the warm-up."
            )
            warnings.append(Diagnostic("not_recomputed", error.reason, remedy))
            return replace(run, images_per_second=own_ips)
        if not log.scores:
            raise
        warnings.append(Diagnostic("no_window", error.reason, "Only its accuracy is reported."))
        return run
    return _over_window(run, log, setup, window, warnings)


def _ips_factor(log: Log, setup: Setup) -> int:
    """What turns the log's images/s into those of all devices; 0 if that is unknown."""
    return (setup.devices or 0) if log.reported and log.reported.is_per_device else 1


def _over_window(
    run: RunResult, log: Log, setup: Setup, window: Window, warnings: list[Diagnostic]
) -> RunResult:
    images_per_step = log.images_per_step or setup.global_batch
    line_ips = window.lines["ips"][1:] * _ips_factor(log, setup)
    line_ips = np.where((line_ips > 0) & (line_ips < 1e15), line_ips, np.nan)
    step = checks.set_back_step(window, line_ips, images_per_step) if log.has_timestamps else None
    if step is not None or window.seconds < 1e-6:
        cause = msg("The clock was set back before step {}.", step or window.last)
        remedy = msg("Choose --warmup and --steps that leave it out.")
        if not log.scores:
            raise Unreadable(join(" ", [cause, remedy]))
        warnings.append(Diagnostic("clock_set_back", cause, msg("No throughput is given. {}", remedy)))
        return run
    window_s = window.seconds if log.has_whole_steps else None
    run = replace(run, warmup=window.first, steps=window.steps, window_s=window_s)
    stall = find_stall(window)
    warnings += filter(None, [window.warning, stall, checks.coarse_times(window)])
    if not images_per_step or checks.is_too_coarse(window):
        return run
    ips = images_per_step * window.steps / window.seconds
    if conflict := _conflict(run, log, window, line_ips, images_per_step):
        warnings.append(conflict)
        return run
    if log.reported and (own := run.own_figure):
        excess = own.images_per_second / ips - 1
        gaps = checks.explain_gap(log.reported, excess, window, log.steps.lines, bool(stall))
        warnings += filter(None, [checks.gap_warning(own.images_per_second, excess, gaps)])
        run = replace(run, own_figure=replace(own, gaps=gaps))
    return replace(run, images_per_second=ips)


def _conflict(
    run: RunResult, log: Log, window: Window, line_ips: Lines, images_per_step: float
) -> Diagnostic | None:
    is_stated = log.images_per_step or log.setup.global_batch or (log.setup.batch_size and log.setup.devices)
    if (
        log.steps_per_epoch
        and not is_stated
        and (mismatch := checks.batch_against_epoch(log.steps_per_epoch, int(images_per_step)))
    ):
        return mismatch
    if np.isfinite(line_ips).any():
        # A throughput per device fits any number of devices, so only the batch has to come from the log.
        is_per_device = bool(log.reported and log.reported.is_per_device)
        is_logged = bool(log.setup.batch_size and (log.setup.devices or is_per_device))
        return checks.batch_mismatch(
            window, line_ips, images_per_step, is_exact=log.has_exact_ips, is_logged=is_logged
        )
    if not (log.reported and run.own_figure):
        return None
    first, last = log.steps.lines[[0, -1]]
    spans = [(window.steps, window.seconds), (last["count"] - first["count"], last["clock"] - first["clock"])]
    throughputs = [float(images_per_step * steps / seconds) for steps, seconds in spans if seconds > 0]
    return checks.own_figure_conflict(log.reported, run.own_figure.images_per_second, throughputs)


def _with_accuracy(
    run: RunResult, log: Log, asked: float | None, warnings: list[Diagnostic]
) -> tuple[RunResult, float | None]:
    """Also returns the target accuracy that its time to train is for."""
    if not log.scores:
        if asked is not None:
            cause = "The log has no evaluation, so it has no time to train."
            warnings.append(Diagnostic("no_evaluation", cause, "Remove --target, or name another log."))
        return run, None

    def since_start(clock: float | None) -> float | None:
        return clock - log.started if clock and log.started and clock > log.started else None

    scores = sorted(log.scores.items())
    target: float | None = next(each for each in (asked, log.target, DEFAULT_TARGET) if each is not None)
    last_epoch, reached = next(
        ((epoch, score.clock) for epoch, score in scores if score.top1 >= (target or 0)),
        (scores[-1][0], None),
    )
    if log.reached_target:
        # The tool's own mark of its target follows the evaluation that met it, and ends its official time.
        before = [score.clock for _, score in scores if score.clock <= log.reached_target + 0.002]
        if before and before[-1] == reached:
            reached = log.reached_target
        elif asked is None:
            reached, target = log.reached_target, None
    clock_fault = log.why_no_time_to_train or (
        reached and log.started and checks.set_back_before(log, reached, last_epoch)
    )
    if not log.is_from_scratch:
        cause = "Training started from a checkpoint, so it has no valid time to train."
        warnings.append(Diagnostic("not_from_scratch", cause, "Use the log of a whole run."))
    elif clock_fault:
        remedy = "No time to train is given. Check the log."
        warnings.append(Diagnostic("conflicting_times", clock_fault, remedy))
    elif reached and not log.has_timestamps:
        cause = "The log has no timestamps, so it has no time to train."
        warnings.append(Diagnostic("no_start", cause, "Time the whole command."))
    elif reached and not since_start(reached):
        cause = "The log lacks the line that starts its clock, so it has no time to train."
        warnings.append(Diagnostic("no_start", cause, "Use the whole log."))
    if not reached:
        best = max(score.top1 for _, score in scores)
        cause = msg("Target not reached: the best top-1 was {:.2f}%, not {:g}%.", best, target)
        warnings.append(Diagnostic("target_not_reached", cause, "Train for longer, or lower --target."))
    run = replace(
        run,
        evaluations=[
            Evaluation(epoch, since_start(each.clock), each.top1, each.top5, each.loss, each.ips)
            for epoch, each in scores
        ],
        time_to_target_s=since_start(reached) if log.is_from_scratch and not clock_fault else None,
        total_s=None if clock_fault else since_start(log.ended),
    )
    return run, target


def _trace(lines: Lines, start: float, global_batch: int | None) -> Trace:
    step_s = step_times(lines)
    if not np.isfinite(step_s).any():
        return Trace()
    # An epoch's first line has no line before it to be timed from.
    by_ips = (global_batch or np.nan) / np.where(lines["ips"] > 0, lines["ips"], np.nan)
    step_s = np.where(np.isfinite(step_s), step_s, np.nan_to_num(by_ips, nan=np.nanmedian(step_s)))
    loss = np.where(np.isfinite(lines["loss"]), lines["loss"], np.nan)
    columns = [lines["count"], lines["clock"] - start, step_s, *([] if np.isnan(loss).all() else [loss])]
    return Trace(*(array("d", column.tobytes()) for column in columns))
