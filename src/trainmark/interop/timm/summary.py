"""timm's summary.csv, which has each epoch's scores and no times."""

import csv
import math
import re
from collections.abc import Sequence
from pathlib import Path

from trainmark.interop.log_parsing.log import Log, Reader, Score
from trainmark.interop.log_parsing.values import count, loss, number, per_cent
from trainmark.interop.timm import folder

_COLUMNS = [re.compile(name, re.IGNORECASE) for name in ("epoch", "train.loss", "eval.(?:top|prec)1")]
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 4096


class SummaryReader(Reader):
    TOOL = "timm"
    MARKERS = ()

    def __init__(self) -> None:
        super().__init__()
        log = self.log
        log.setup.framework, log.has_any_model, log.is_dated, log.has_timestamps = (
            "pytorch",
            True,
            False,
            False,
        )
        self._separator, self._names = ",", list[str]()

    @classmethod
    def recognises(cls, text: str) -> bool:
        return any(map(_is_header, text[:_HEADER_WITHIN].splitlines()))

    def parse(self, text: str, rank: int | None) -> None:
        for line in text.splitlines():
            if _is_header(line):  # older versions repeat it when they resume
                self._separator = max(_SEPARATORS, key=line.count)
                names = (re.sub(r"\W", "_", name.lower()) for name in self._cells(line))
                self._names = [name.replace("prec", "top") for name in names]
            elif self._names and len(cells := self._cells(line)) >= len(self._names):
                self._add(
                    {name: cell.replace(",", ".") for name, cell in zip(self._names, cells, strict=False)}
                )

    def _cells(self, line: str) -> list[str]:
        try:
            return [
                cell.strip()
                for cell in next(csv.reader([line], delimiter=self._separator, skipinitialspace=True))
            ]
        except csv.Error:
            return []

    def _add(self, row: dict[str, str]) -> None:
        log, epoch, top1 = self.log, count(number(row.get("epoch")) + 1), per_cent(row.get("eval_top1"))
        if epoch is None or top1 is None:
            return
        while log.scores and next(reversed(log.scores)) >= epoch:  # it was resumed from before these
            log.scores.popitem()
        top5, train_loss = per_cent(row.get("eval_top5")), loss(row.get("train_loss"))
        log.has_diverged = math.isinf(train_loss)
        top5 = top5 if top5 is not None and top5 >= top1 else None  # else it was cut off
        log.add_score(epoch, Score(math.nan, top1, top5, train_loss if math.isfinite(train_loss) else None))

    def finish(self) -> list[Log]:
        self.log.is_from_scratch = 1 in self.log.scores
        return [self.log]

    @classmethod
    def with_neighbours(cls, logs: list[Log], path: Path, wanted_steps: Sequence[int]) -> list[Log]:
        return [folder.complete_summary(logs[0], path, wanted_steps)]


def _is_header(line: str) -> bool:
    return all(column.search(line) for column in _COLUMNS)
