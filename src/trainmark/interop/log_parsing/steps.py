"""A log's timed lines, in bounded memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainmark.interop.log_parsing.values import loss, number

# Twice as many are held. Of a longer log, the rest is thinned out.
KEPT_LINES = 5000
_KEPT_FIRST, _KEPT_SLOWEST = 500, 50

Lines = NDArray[Any]
_LINE = np.dtype(
    [
        (name, float)
        for name in (
            "epoch",
            "step",  # as the log numbers it
            "count",  # the same, counting on over epochs
            "clock",
            "error",  # how far rounding may have moved a clock that was worked out
            "span",  # steps since the line before; NaN in an epoch's first line
            "seconds",  # which they took
            "loss",  # NaN where the line has none, and infinite where it is not a number
            "ips",  # the line's own images/s: of all devices, unless the log reports them per device
            "row",  # from 1, in the columns that are being added
        )
    ]
)


class Steps:
    """A table with a row for each line that logs a training step."""

    def __init__(self) -> None:
        self.lines: Lines = np.empty(0, _LINE)
        self.wanted: Sequence[int] = ()  # the lines around these steps outlast any thinning
        self._rank: int | None = None

    def uses_rank(self, rank: int | None) -> bool:
        """One rank's lines are used, since hosts' clocks differ."""
        return rank is None or self._rank in (None, rank)

    def add(
        self,
        rank: int | None,
        epoch: Any,
        step: Any,
        clock: Any,
        losses: Any = (),
        throughputs: Any = (),
        errors: Any = 0,
    ) -> None:
        """Adds lines, given as columns. `clock` is in seconds, and `epoch` may be one number for all.

        A line that is no further than one before is another rank's, and is dropped.
        `losses` and `throughputs` may be text, which is read only for the lines that are kept.
        """
        if not self.uses_rank(rank):
            return
        self._rank = self._rank if rank is None else rank
        new = np.zeros(len(step), _LINE)
        new["epoch"], new["step"], new["clock"], new["error"] = epoch, step, clock, errors
        new["row"], new["loss"], new["ips"] = np.arange(1, len(new) + 1), np.nan, np.nan
        last = self.lines[-1:]
        lines = np.concatenate([last, _where(np.isfinite(new["clock"]), new)])
        lines = _where(_advances(lines["epoch"] * 2.0**32 + lines["step"]), lines)
        if len(lines) > len(last):
            _link(lines, last)
            self.lines = np.concatenate([self.lines, lines[len(last) :]])
        if len(self.lines) > 2 * KEPT_LINES:
            self._thin()
        added = self.lines[np.count_nonzero(self.lines["row"] == 0) :]
        for name, read, values in (("loss", loss, losses), ("ips", number, throughputs)):
            if len(values):
                added[name] = [read(values[row - 1]) for row in added["row"].astype(int).tolist()]
        added["row"] = 0

    def _thin(self) -> None:
        lines = self.lines
        first = lines[: np.searchsorted(lines["epoch"], lines["epoch"][0], "right")]
        evenly = np.linspace(lines["count"][0], lines["count"][-1], KEPT_LINES)
        wanted = np.searchsorted(first["step"], self.wanted)
        slowness = np.nan_to_num(first["seconds"] / first["span"])
        kept = [
            np.arange(_KEPT_FIRST),
            np.searchsorted(lines["count"], evenly),
            wanted - 1,
            wanted,
            np.argpartition(slowness, -min(_KEPT_SLOWEST, len(first)))[-_KEPT_SLOWEST:],
            # Where a clock was set back.
            np.argpartition(slowness, min(_KEPT_SLOWEST, len(first) - 1))[:_KEPT_SLOWEST],
            np.argpartition(np.nan_to_num(lines["seconds"]), _KEPT_SLOWEST)[:_KEPT_SLOWEST],
            np.array([len(first) - 1, len(first), len(lines) - 1]),
        ]
        self.lines = lines[np.unique(np.concatenate(kept).clip(0, len(lines) - 1))]


def _advances(places: NDArray[Any]) -> NDArray[Any]:
    # A garbled number that leaps out of an orderly row would hide all the lines after it.
    before, after = places[:-2], places[2:]
    places[1:-1][(before < after) & (after < places[1:-1])] = -np.inf
    return np.asarray(places > np.maximum.accumulate(np.concatenate([[-np.inf], places[:-1]])))


def _where(is_kept: NDArray[Any], lines: Lines) -> Lines:
    return lines if is_kept.all() else lines[is_kept]


def _link(lines: Lines, last: Lines) -> None:
    """Fills in what follows from the line before. `lines` starts with `last`, if there is one."""
    advance, is_same_epoch = np.diff(lines["step"]), np.diff(lines["epoch"]) == 0
    start = last["count"][0] if len(last) else lines["step"][0]
    since_last = np.where(advance > 0, advance, np.maximum(lines["step"][1:], 1))
    lines["count"] = start + np.concatenate([[0], np.cumsum(since_last)])
    lines["span"] = np.concatenate([[np.nan], np.where(is_same_epoch, advance, np.nan)])
    lines["seconds"] = np.concatenate([[np.nan], np.diff(lines["clock"])])
