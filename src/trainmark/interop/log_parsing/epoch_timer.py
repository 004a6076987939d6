"""A clock for lines without timestamps, from the rounded mean step times that they print."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainmark.interop.log_parsing.log import Log
from trainmark.util.messages import msg

# Ranks' output is buffered, so a step stays open to late lines until this many more have been logged.
_OPEN_STEPS, _MAX_OPEN_LINES = 2000, 100_000
_EPOCH_PLACES = 2.0**32


class EpochTimer:
    """Takes each line's time since its epoch began, and puts the lines into `log.steps` on one clock."""

    def __init__(self, log: Log) -> None:
        self._log = log
        log.is_dated = log.has_timestamps = False
        self._open: list[NDArray[Any]] = []
        self._open_lines = 0
        self._place, self._elapsed, self._offset, self._first_spread = -1.0, 0.0, 0.0, 0.0

    @property
    def has_lines(self) -> bool:
        return bool(self._open_lines or len(self._log.steps.lines))

    def add(self, epoch: Any, step: Any, elapsed: Any, error: Any, loss: Any, images: Any = np.nan) -> None:
        """Adds columns of numbers. Rounding may have moved `elapsed` by `error`.

        `images` is what a line itself shows a step to hold, against which the batch is checked.
        """
        rows = np.column_stack(
            np.broadcast_arrays(epoch * _EPOCH_PLACES + step, elapsed, error, loss, images)
        )
        rows = rows[(rows[:, 1] > 0) & (rows[:, 1] < 1e12) & (rows[:, 2] < 1e12)]
        self._open.append(rows)
        self._open_lines += len(rows)
        if self._open_lines > _MAX_OPEN_LINES:
            self._close(_OPEN_STEPS)

    def _close(self, left_open: int) -> None:
        """The ranks are in step, so where several print, a line's time is the mean of theirs."""
        rows = np.concatenate(self._open)
        rows = rows[np.argsort(rows[:, 0], kind="stable")]
        rows = rows[rows[:, 0] > self._place]
        starts = np.flatnonzero(np.diff(rows[:, 0], prepend=-1))
        left_open = min(left_open, len(starts) // 2)
        end = starts[-left_open] if left_open else len(rows)
        self._open, self._open_lines = [rows[end:]], len(rows) - int(end)
        rows, starts = rows[:end], starts[starts < end]
        if not len(rows):
            return
        places, _, _, losses, images = rows[starts].T
        epochs, steps = np.divmod(places, _EPOCH_PLACES)
        elapsed = np.add.reduceat(rows[:, 1], starts) / np.diff(starts, append=len(rows))
        # Ranks start at different times. If they drift further apart, they are not of one run.
        spread = np.maximum.reduceat(rows[:, 1], starts) - np.minimum.reduceat(rows[:, 1], starts)
        is_first = np.diff(epochs, prepend=self._place // _EPOCH_PLACES) > 0
        first_spread = np.concatenate([[self._first_spread], spread[is_first]])[np.cumsum(is_first)]
        errors = np.maximum(np.maximum.reduceat(rows[:, 2], starts), abs(spread - first_spread) / 2)
        offsets = self._offset + np.cumsum(is_first * np.concatenate([[self._elapsed], elapsed[:-1]]))
        texts = np.where(np.isnan(losses), "", losses.astype(object))
        # Until `finish`, the column of throughputs holds the images.
        self._log.steps.add(None, epochs, steps, offsets + elapsed, texts, images, errors)
        self._place, self._elapsed = places[-1], elapsed[-1]
        self._offset, self._first_spread = offsets[-1], first_spread[-1]

    def finish(self, scale: float = 1) -> None:
        """`scale` turns the times that were added into seconds."""
        if self._open:
            self._close(0)
        lines = self._log.steps.lines
        if not len(lines):
            return
        lines["clock"] *= scale
        lines["error"] *= scale
        is_same_epoch = np.diff(lines["epoch"], prepend=-1) == 0
        for epoch in np.split(lines, np.flatnonzero(~is_same_epoch)[1:]):
            _straighten(epoch)
        lines["span"] = np.where(is_same_epoch, np.diff(lines["step"], prepend=0), np.nan)
        lines["seconds"] = np.diff(lines["clock"], prepend=np.nan)
        lines["ips"] *= lines["span"] / np.where(lines["seconds"] > 0, lines["seconds"], np.nan)
        lost_s = -lines["seconds"] - lines["error"] - np.roll(lines["error"], 1)
        is_backwards = is_same_epoch & (lines["epoch"] == lines["epoch"][0]) & (lost_s > 0)
        if is_backwards.any():
            step = lines["step"][is_backwards.argmax()]
            self._log.why_no_throughput = msg(
                "Its mean step time at step {:.0f} does not fit the line before.", step
            )


def _straighten(lines: NDArray[Any]) -> None:
    """Late in an epoch, a mean's last digit is worth seconds, so that each change of it looks like a stall.

    So the clock runs straight, and bends only at lines that rounding cannot explain (Douglas-Peucker).
    """
    steps, clocks, errors = lines["step"], lines["clock"], lines["error"]
    pieces = [(0, len(lines) - 1)]
    while pieces:
        first, last = pieces.pop()
        if last - first < 2:
            continue
        inner, ends = slice(first + 1, last), [first, last]
        straight = np.interp(steps[inner], steps[ends], clocks[ends])
        distance = abs(clocks[inner] - straight)
        # The ends are rounded too, so twice a line's error is allowed.
        excess = distance - 2 * errors[inner]
        if excess.max() > 0:
            bend = first + 1 + int(excess.argmax())
            pieces += [(first, bend), (bend, last)]
        else:
            clocks[inner] = straight
            errors[inner] += distance
