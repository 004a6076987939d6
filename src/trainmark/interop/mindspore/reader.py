"""MindSpore's `LossMonitor` and `TimeMonitor` lines, whose "epoch" is one sink of steps."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainmark.interop.log_parsing.log import PRECISIONS, Log, Reader, Score
from trainmark.interop.log_parsing.values import columns, count, found, losses, numbers, per_cent
from trainmark.util.messages import msg

_LINE = re.compile(
    r"poch(?:: (\d{1,9}),? step: (\d{1,9}), loss is ([^\s,]*)"
    r"|(?<!Eval epoch) time: ([\d.]+)(?: ms)?, per step time: (?:([\d.]+)\s)?)"
)
# MindSpore's models for 2.x print both in one line, without the step.
_WHOLE_LINE = re.compile(
    r"epoch: \[(\d{1,9})/\d+\],? loss: ([^\s,]+), epoch time: (\d+)\.(\d{3}) s, (per step time: )"
)
_TWO_LINES = r"epoch: \1 step: 0, loss is \2\nepoch time: \3\4 ms, \5"
_SCORE = re.compile(r"epoch:? (\d{1,6}), (.{1,300}?(?:, eval_cost:|\}\n))")
_TOP1, _TOP5 = (
    r"(?:^acc|'acc'|'accuracy'|'?top_1_accuracy'?): ([\d.e-]+)[,}]",
    r"'top_5_accuracy': ([\d.e-]+)[,}]",
)
# Ranks' output is buffered, so a sink stays open to late lines until this many more have begun.
_OPEN_SINKS = 2000


class MindSporeReader(Reader):
    TOOL = "MindSpore"
    MARKERS = (", loss is ", ", epoch time: ", "dataset_path=")

    def __init__(self) -> None:
        super().__init__()
        self.log.setup.framework, self.log.is_dated, self.log.has_timestamps = "mindspore", False, False
        self._timings = np.empty((0, 4))  # sink, its steps, loss, milliseconds
        self._last_loss_lines: dict[int | None, str] = {}  # by rank
        self._sink, self._step, self._clock = 0.0, 0.0, 0.0

    def parse(self, text: str, rank: int | None) -> None:
        if arguments := found(r"Namespace\((.{0,9999})\)\n", text):
            self._parse_arguments(arguments)
        if ", epoch time: " in text:
            text = _WHOLE_LINE.sub(_TWO_LINES, text)
        for epoch, scores in _SCORE.findall(text) if "acc" in text else ():
            if (top1 := per_cent(found(_TOP1, scores), 100)) is not None:
                self.log.add_score(int(epoch), Score(math.nan, top1, per_cent(found(_TOP5, scores), 100)))
        (sinks, steps, loss_texts, took, step_ms), _ = columns(
            _LINE, self._last_loss_lines.get(rank, "") + text
        )
        # A time belongs to the sink that the last loss line before it names.
        is_loss_line = np.fromiter(map(bool, sinks), bool, len(sinks))
        owners = np.maximum.accumulate(np.where(is_loss_line, np.arange(len(sinks)), -1))
        timed = np.flatnonzero(~is_loss_line & (owners >= 0))
        rows = owners[timed].tolist()
        sink, step = (numbers([column[row] for row in rows]) for column in (sinks, steps))
        sink_ms, each_ms = (numbers([column[row] for row in timed.tolist()]) for column in (took, step_ms))
        counted = self._steps_of(sink, step, sink_ms / np.where(each_ms > 0, each_ms, np.nan))
        new = np.column_stack([sink, counted, losses([loss_texts[row] for row in rows]), sink_ms])
        self._timings = np.concatenate([self._timings, new[np.isfinite(sink_ms) & (counted > 0)]])
        if len(owners) and (last := owners[-1]) >= 0:
            self._last_loss_lines[rank] = (
                f"epoch: {sinks[last]} step: {steps[last]}, loss is {loss_texts[last]}\n"
            )
        if len(self._timings) > 100 * _OPEN_SINKS:
            last_sink = self._timings[:, 0].max()
            self._close(last_sink - _OPEN_SINKS if last_sink - self._sink > 2 * _OPEN_SINKS else last_sink)

    def _steps_of(self, sink: NDArray[Any], named: NDArray[Any], timed: NDArray[Any]) -> NDArray[Any]:
        """In each sink. Its last loss line may come before its last step, or count the steps of all sinks."""
        timed = np.where(timed < 1e9, timed.round(), named)
        is_rounding = abs(timed - named) <= 0.0005 * named
        is_plausible = (named == 0) | (named == sink * timed) | ((timed / 2 <= named) & (named <= timed))
        if len(odd := np.flatnonzero(~is_rounding & ~is_plausible)):
            at = sink[odd[0]], timed[odd[0]], named[odd[0]]
            self.log.why_no_throughput = msg(
                "Epoch {:.0f} lasts {:,.0f} steps, but its loss is of step {:,.0f}.", *at
            )
        return np.where(is_rounding, named, timed)

    def _parse_arguments(self, arguments: str) -> None:
        setup, given = self.log.setup, dict(re.findall(r"\b(\w+)='?([\w.]+)", arguments))
        setup.batch_size, setup.model = count(given.get("batch_size")), given.get("net")
        setup.precision = given.get("dtype") if given.get("dtype") in PRECISIONS else None
        if given.get("run_distribute") == "False":
            setup.devices = 1

    def _close(self, until: float) -> None:
        """The ranks are in step, so a sink's time is the mean of theirs."""
        sinks = self._timings[:, 0]
        closing = self._timings[(sinks > self._sink) & (sinks <= until)]
        self._timings = self._timings[sinks > until]
        if not len(closing):
            return
        sinks, first, which, ranks = np.unique(
            closing[:, 0], return_index=True, return_inverse=True, return_counts=True
        )
        clocks = self._clock + np.cumsum(np.bincount(which, closing[:, 3]) / ranks) / 1000
        steps = self._step + np.cumsum(closing[first, 1])
        if not self._sink:
            self.log.ranks_seen = int(np.median(ranks) + 0.5)
            self._step = (sinks[0] - 1) * closing[first[0], 1]
            steps += self._step
            self.log.steps.add(None, 0, [self._step], [0.0])
        values = closing[first, 2]
        self.log.steps.add(None, 0, steps, clocks, np.where(np.isnan(values), "", values.astype(object)))
        self._sink, self._step, self._clock = sinks[-1], steps[-1], clocks[-1]

    def finish(self) -> list[Log]:
        self._close(np.inf)
        return [self.log]
