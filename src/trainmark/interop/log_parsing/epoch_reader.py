"""The base of readers for PyTorch scripts that print meters in each epoch, and then a score."""

import math
import re
from typing import ClassVar

from trainmark.interop.log_parsing.epoch_timer import EpochTimer
from trainmark.interop.log_parsing.log import Log, Reader, Score
from trainmark.interop.log_parsing.values import columns, count, per_cent
from trainmark.util.messages import msg


class EpochReader(Reader):
    STEP: ClassVar[re.Pattern[str]]  # its first groups are the epoch from 0, the step and the epoch's steps
    SCORE: ClassVar[re.Pattern[str]]  # with the groups top1 and top5; of an epoch's scores, the last counts
    CLOSING: ClassVar[str | None] = None  # text that a finished run prints

    def __init__(self) -> None:
        super().__init__()
        log = self.log
        log.setup.framework, log.has_any_model, log.is_cut_short = "pytorch", True, bool(self.CLOSING)
        self.timer = EpochTimer(log)
        self.first_epoch: int | None = None
        self._epoch = 0  # the highest so far
        self._has_evaluated = self._has_trained = False

    @classmethod
    def recognises(cls, text: str) -> bool:
        return super().recognises(text) or bool(cls.STEP.search(text))

    @property
    def has_figures(self) -> bool:
        return self.timer.has_lines or self._has_evaluated

    def parse_setup(self, text: str) -> None:
        """Called with the blocks up to the first step's."""
        raise NotImplementedError

    def parse_steps(self, texts: list[list[str]]) -> None:
        """Called with a column for each group of `STEP`."""
        raise NotImplementedError

    def parse_others(self, text: str) -> None:
        """Called after `parse_steps`, with the text between those lines."""

    def is_stale(self, epoch: int, score: Score) -> bool:
        """Whether it is another rank's copy of an earlier epoch's score."""
        return False

    def parse(self, text: str, rank: int | None) -> None:
        if self.first_epoch is None:
            self.parse_setup(text)
            self._has_trained |= "Epoch: " in text or "Train: " in text  # perhaps in a fork's own lines
        start = 0
        for match in self.SCORE.finditer(text):
            self._parse_training(text[start : match.start()])
            start, self._has_evaluated = match.end(), True
            if self.first_epoch is not None and (top1 := per_cent(match["top1"])) is not None:
                score = Score(math.nan, top1, per_cent(match["top5"]))
                if not self.is_stale(self._epoch + 1, score):
                    self.log.scores.pop(self._epoch + 1, None)
                    self.log.add_score(self._epoch + 1, score)
        self._parse_training(text[start:])

    def _parse_training(self, text: str) -> None:
        texts, others = columns(self.STEP, text)
        if epochs := texts[0]:
            if self.first_epoch is None:
                self.first_epoch, self.log.steps_per_epoch = int(epochs[0]), count(texts[2][0])
            self._epoch = max(self._epoch, int(epochs[-1]))
            self.parse_steps(texts)
        self.parse_others(others)
        if self.CLOSING and self.CLOSING in others:
            self.log.is_cut_short = False

    def finish(self) -> list[Log]:
        if self.first_epoch:
            self.log.is_from_scratch = False
        if self._has_evaluated and not self._has_trained:
            self.log.why_not_training = msg("It only evaluated a model, so it did not train.")
        return [self.log]
