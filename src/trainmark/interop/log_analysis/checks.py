"""Checking a recomputed figure against what else its log says. One that conflicts is not reported."""

import math

import numpy as np

from trainmark.interop.log_analysis.window import Window
from trainmark.interop.log_parsing.log import Log, Reported
from trainmark.interop.log_parsing.steps import Lines
from trainmark.interop.log_parsing.values import HARMLESS_CLOCK_LOSS
from trainmark.spec.imagenet import TRAIN_IMAGES
from trainmark.util.messages import Diagnostic, join, msg
from trainmark.util.units import format_throughput

# Two figures conflict if one is under this share of the other.
_AGREEMENT = 0.8
# By how much the log's own throughput must differ to be explained, and to be warned of.
_EXPLAINED_GAP, _WARNED_GAP = 0.001, 0.005
# By how much rounding may move a throughput before it is warned of, and before it is withheld.
_WARNED_ERROR, _MAX_ERROR = 0.005, 0.1
_MAX_BATCH_FACTOR = 1024
_USE_RECOMPUTED = "Use the recomputed throughput."


def no_throughput(cause: str) -> Diagnostic:
    return Diagnostic("conflicting_rates", cause, "No throughput is given. Check the log, or measure again.")


def set_back_step(window: Window, line_ips: Lines, images_per_step: float | None) -> int | None:
    """The step before which the clock ran backwards, or too slowly for the line's own throughput."""
    lines = window.lines[1:]
    usual_s = max(window.usual_step_s, 0) * lines["span"]
    # A mean of throughputs errs high, and one slow step's errs low, so both must show it.
    least_s = np.minimum(usual_s, (images_per_step or np.nan) * lines["span"] / line_ips)
    lost_s = np.where(lines["seconds"] < _AGREEMENT * least_s, least_s - lines["seconds"], 0)
    lost_s = np.where(lines["seconds"] < 0, usual_s - lines["seconds"], lost_s)
    if lost_s.max() <= HARMLESS_CLOCK_LOSS * max(window.seconds, 0):
        return None
    return int(lines["step"][lost_s.argmax()])


def set_back_before(log: Log, reached: float, epoch: int) -> str | None:
    """Why the time until this epoch's evaluation cannot be trusted, if so."""
    lines = log.steps.lines
    clocks = [
        log.started or 0.0,
        *(score.clock for each, score in sorted(log.scores.items()) if each <= epoch),
    ]
    # The lines after the evaluation do not count. Their clock is its own, unless a reader has made it.
    is_later = (lines["clock"] > reached) & (lines["epoch"] >= epoch)
    seconds = lines["seconds"][1 : is_later.argmax() if is_later.any() else None]
    lost_s = -min(seconds.min(initial=0), np.diff(clocks).min())
    if lost_s > HARMLESS_CLOCK_LOSS * abs(reached - clocks[0]):
        return msg("The clock was set back by at least {:,.0f} s during the run.", lost_s)
    return None


def batch_mismatch(
    window: Window, line_ips: Lines, images_per_step: float, *, is_exact: bool, is_logged: bool
) -> Diagnostic | None:
    """A line's images/s and its time tell the global batch, which checks a path or a flag.

    An inexact one, such as a mean of steps' throughputs, implies too many images where steps are uneven.
    """
    lines = window.lines[1:]
    implied = line_ips * lines["seconds"] / lines["span"]
    if not len(implied := implied[np.isfinite(implied)]):
        return None
    usual = float(np.median(implied))
    least = usual if is_exact else 0 if is_logged else float(np.quantile(implied, 0.1))
    if usual >= _AGREEMENT * images_per_step and images_per_step >= _AGREEMENT * least:
        return None
    cause = msg("The lines' images/s fit about {:,.0f} images a step, not {:,.0f}.", usual, images_per_step)
    remedy = "No throughput is given. Check the path's name, --devices and --batch-size."
    return Diagnostic("batch_mismatch", cause, remedy)


def is_too_coarse(window: Window) -> bool:
    return window.error_s > _MAX_ERROR * window.seconds


def coarse_times(window: Window) -> Diagnostic | None:
    if window.error_s <= _WARNED_ERROR * window.seconds:
        return None
    share = window.error_s / window.seconds
    cause = msg("The log's times are rounded, so the throughput may be off by up to {:.1%}.", share)
    remedy = msg("Time more steps, from early in the epoch, and of one run alone.")
    if is_too_coarse(window):
        return Diagnostic("coarse_times", cause, msg("No throughput is given. {}", remedy))
    return Diagnostic("coarse_times", cause, remedy)


def batch_against_epoch(steps: int, global_batch: int) -> Diagnostic | None:
    """For a batch that the log does not state. Flags often give all devices' batch as each one's."""
    for factor in range(2, _MAX_BATCH_FACTOR + 1):
        batch, rest = divmod(global_batch, factor)
        if not rest and TRAIN_IMAGES // batch <= steps <= math.ceil(TRAIN_IMAGES / batch):
            cause = msg(
                "Its {:,} steps an epoch fit ImageNet at {:,} images a step, not {:,}.",
                steps,
                batch,
                global_batch,
            )
            remedy = (
                "No throughput is given. --batch-size is per device, and --devices counts those of all hosts."
            )
            return Diagnostic("batch_mismatch", cause, remedy)
    return None


def other_data(steps: int, global_batch: int) -> Diagnostic | None:
    if abs(steps * global_batch - TRAIN_IMAGES) <= global_batch + 0.01 * TRAIN_IMAGES:
        return None
    cause = msg("An epoch of {:,} steps of {:,} images is not ImageNet's.", steps, global_batch)
    remedy = (
        "If it trained on ImageNet, check --devices and --batch-size. Otherwise do not compare its accuracy."
    )
    return Diagnostic("partial_data", cause, remedy)


def own_figure_conflict(reported: Reported, own_ips: float, recomputed: list[float]) -> Diagnostic | None:
    """For lines without throughputs of their own. `recomputed` is over the window, and over all lines."""
    if own_ips >= _AGREEMENT * min(recomputed) and (
        reported.may_be_far_higher or _AGREEMENT * own_ips <= max(recomputed)
    ):
        return None
    ours, theirs = format_throughput(recomputed[0]), format_throughput(own_ips)
    return no_throughput(msg("The lines' times give {} images/s, but the log says {}.", ours, theirs))


def explain_gap(
    reported: Reported, excess: float, window: Window, lines: Lines, has_stall: bool
) -> list[Diagnostic]:
    """Why the log's own throughput is higher than the recomputed one, by the fraction `excess`."""
    if abs(excess) < _EXPLAINED_GAP:
        return []
    gaps = []

    def add(code: str, cause: str) -> None:
        gaps.append(Diagnostic(code, cause, _USE_RECOMPUTED))

    if reported.is_queued and excess > 0:
        add("queued_work", msg("It times the queueing of work, not the work."))
    if reported.skips_data_wait and excess > 0:
        add("data_wait_skipped", msg("It leaves out the wait for data."))
    if has_stall and excess > 0:
        add("stall_hidden", msg("It hides a stall."))
    if reported.counts_warmup and excess < 0 and window.first > 0:
        add("warmup_counted", msg("It counts the warm-up."))
    if reported.is_mean_of_ips and excess > 0:
        add("mean_of_rates", msg("It is a mean of steps' throughputs, in which slow steps weigh too little."))
    if reported.is_running_average:
        add("running_average", msg("It is a mean of running averages, in which early steps weigh too much."))
    if lines["epoch"][-1] > lines["epoch"][0] and not reported.is_of_first_epoch:
        add("more_epochs", msg("It covers all epochs, and the window only the first."))
    if not gaps:
        add("other_steps", msg("It covers more steps than the window, or uses another clock."))
    return gaps


def gap_warning(own_ips: float, excess: float, gaps: list[Diagnostic]) -> Diagnostic | None:
    if abs(excess) < _WARNED_GAP:
        return None
    size = msg("{:.1%} higher" if excess > 0 else "{:.1%} lower", abs(excess))
    cause = msg("The log's own figure, {} images/s, is {}.", format_throughput(own_ips), size)
    return Diagnostic("own_figure_differs", join(" ", [cause, *(gap.cause for gap in gaps)]), _USE_RECOMPUTED)
