"""The part of a log that is timed: from one line's timestamp to a later one's, in the first epoch."""

from dataclasses import dataclass

import numpy as np

from trainmark.analysis.checks import MAX_EARLY_SLOWNESS
from trainmark.interop.log_parsing.steps import Lines
from trainmark.interop.log_parsing.text import Unreadable
from trainmark.util.messages import Diagnostic, join, msg

# A stall is this many times as slow as the usual step, and costs at least this share of the window.
_STALL_FACTOR, _STALL_SHARE = 2.0, 0.01
_WARMUP_LINES = 20


@dataclass(frozen=True)
class Window:
    lines: Lines  # the first opens it
    warning: Diagnostic | None = None  # if it is not quite the window that was asked for

    @property
    def first(self) -> int:
        return int(self.lines["step"][0])

    @property
    def last(self) -> int:
        return int(self.lines["step"][-1])

    @property
    def steps(self) -> int:
        return self.last - self.first

    @property
    def seconds(self) -> float:
        return float(self.lines["clock"][-1] - self.lines["clock"][0])

    @property
    def error_s(self) -> float:
        """How far rounding in the log may have moved `seconds`."""
        return float(self.lines["error"][[0, -1]].sum())

    @property
    def usual_step_s(self) -> float:
        return float(np.median(step_times(self.lines[1:])))


def step_times(lines: Lines) -> Lines:
    return np.asarray(lines["seconds"] / lines["span"])


def find_window(
    all_lines: Lines, declared_warmup: int | None, warmup: int | None, steps: int | None
) -> Window:
    """Or `Unreadable`, if it is empty."""
    lines = all_lines[all_lines["epoch"] == all_lines["epoch"][0]]
    numbers = lines["step"]
    extent = msg("The first epoch's lines run from step {:.0f} to {:.0f}", numbers[0], numbers[-1])
    if len(lines) < 2:
        raise Unreadable(msg("The first epoch has only one timed line, and a window needs two."))
    first = _detect_warmup(lines, declared_warmup) if warmup is None else warmup
    last = first + steps if steps else int(numbers[-1])
    window = Window(lines[(numbers >= first) & (numbers <= last)])
    if last > numbers[-1] + lines["span"][-1]:
        raise Unreadable(msg("{}, short of step {}. Lower --warmup or --steps.", extent, last))
    # A window that ends before it starts is for the check of the clock to name.
    if len(window.lines) < 2 or (window.seconds < 1e-6 and window.lines["seconds"][1:].min() >= 0):
        remedy = msg("Lower --warmup." if first >= numbers[-1] else "Raise --steps.")
        raise Unreadable(msg("{}, and the window after step {} is empty. {}", extent, first, remedy))
    if (window.first, window.last) == (first, last):
        return window
    steps_timed = window.first, window.last
    cause = msg("Steps {} to {} were timed, as the log has no line at {} or {}.", *steps_timed, first, last)
    warning = Diagnostic("window_moved", cause, "Choose --warmup and --steps that fall on its lines.")
    return Window(window.lines, warning)


def _detect_warmup(lines: Lines, declared: int | None) -> int:
    """The tool's own, or else the first line and any slow ones soon after it."""
    numbers = lines["step"]
    if declared is not None and declared <= numbers[-2]:
        return int(numbers[np.searchsorted(numbers, declared)])
    start = int(numbers[0] == 0 and len(lines) > 2)
    times = step_times(lines[start + 1 :])
    is_slow = times > (1 + MAX_EARLY_SLOWNESS) * np.median(times)
    early = np.flatnonzero(is_slow[: min(_WARMUP_LINES, max(1, len(times) // 10))])
    skipped = int(early[-1]) + 1 if len(early) else 0
    while skipped < len(times) // 2 and is_slow[skipped]:
        skipped += 1
    return int(numbers[start + skipped])


def find_stall(window: Window) -> Diagnostic | None:
    lines, usual_s = window.lines[1:], window.usual_step_s
    lost_s = np.where(
        step_times(lines) > _STALL_FACTOR * usual_s, lines["seconds"] - usual_s * lines["span"], 0
    )
    if len(lines) < 3 or usual_s <= 0 or lost_s.sum() < _STALL_SHARE * window.seconds:
        return None
    worst, stalls = lines[lost_s.argmax()], np.count_nonzero(lost_s)
    last, span = int(worst["step"]), int(worst["span"])
    place = msg("Step {}", last) if span == 1 else msg("Steps {} to {}", last - span + 1, last)
    cause = msg("{} took {:,.1f} s, where {:,.2f} s is usual.", place, worst["seconds"], usual_s * span)
    cost = msg("{:,} stall(s) took {:.0%} of the window.", stalls, lost_s.sum() / window.seconds)
    remedy = "Find the cause, or leave it out with --warmup and --steps."
    return Diagnostic("stall", join(" ", [cause, cost]), remedy)
