"""The log of pytorch/examples' imagenet/main.py, in which every rank prints, and none names the batch."""

import math
import re

import numpy as np

from trainmark.devices import CPU, GPU
from trainmark.interop.log_parsing.epoch_reader import EpochReader
from trainmark.interop.log_parsing.log import Log, Score, model_name
from trainmark.interop.log_parsing.values import found, losses, numbers
from trainmark.spec.imagenet import TRAIN_IMAGES
from trainmark.workloads.imagenet import IMAGE_SIZE

_MODEL = re.compile(r"=> (creating|using pre-trained) model '([^'\n]{1,80})'")
_GPU = r"Use GPU: (\d{1,4}) for training"
_DEVICE = r"Using device: (\w+)"
_ROUNDING_S = 0.0005


class ExamplesReader(EpochReader):
    TOOL = "pytorch/examples"
    MARKERS = ("=> creating model '", "=> using pre-trained model '")
    RUN_START = re.compile(f"{_MODEL.pattern}|{_GPU}|{_DEVICE}")
    # Each figure is the step's own, and then in brackets the epoch's mean so far.
    STEP = re.compile(
        r"Epoch: \[(\d{1,6})\]\[ *+(\d{1,9})/(\d{1,9})\][ \t]++Time +[\d.]++ +\( *+([\d.]++)\)"
        r"[ \t]++Data [^)\n]{1,30}\)[ \t]++Loss +(\S++) "
    )
    SCORE = re.compile(r"\* +(?:Acc|Prec)@1 +(?P<top1>[\d.]++) +(?:Acc|Prec)@5 +(?P<top5>\d++\.\d{3})")

    def __init__(self) -> None:
        super().__init__()
        self._gpus: set[str] = set()
        self._ranks, self._names_device = 0, False
        self._first_number: int | None = None  # of an epoch's first step: 0, or 1 in newer versions

    @classmethod
    def recognises(cls, text: str) -> bool:
        return super().recognises(text) or bool(re.search(_GPU, text))

    def starts_run(self, line: str) -> bool:
        """Redirected output is buffered, so another rank's opening lines may follow a rank's first steps."""
        if self._names_device:
            return bool(re.search(_DEVICE, line))
        return not self._gpus or found(_GPU, line) in self._gpus

    def starts_over(self, line: str) -> bool:
        return bool(self._names_device or self._gpus) and self.starts_run(line)

    def is_stale(self, epoch: int, score: Score) -> bool:
        before = self.log.scores.get(epoch - 1)
        return self._ranks > 1 and bool(before and (before.top1, before.top5) == (score.top1, score.top5))

    def parse_setup(self, text: str) -> None:
        log, setup = self.log, self.log.setup
        if model := _MODEL.search(text):
            setup.model, setup.image_size = model_name(model[2]), IMAGE_SIZE
            setup.data = setup.data or "folder"
        if "=> using pre-trained model" in text or "=> loaded checkpoint" in text:
            log.is_from_scratch = False
        if "=> Dummy data is used!" in text:
            setup.data = "synthetic"
        device = found(_DEVICE, text)
        self._names_device |= bool(device)
        if device == "cpu" or "using CPU, this will be slow" in text:
            setup.device_type = CPU.name
        elif device == "cuda" or re.search(_GPU, text):
            setup.device_type = GPU.name

    def parse_others(self, text: str) -> None:
        self._gpus.update(re.findall(_GPU, text))
        self._ranks += len(_MODEL.findall(text))

    def parse_steps(self, texts: list[list[str]]) -> None:
        epochs, steps, totals, mean_s = map(numbers, texts[:4])
        if self._first_number is None:
            self._first_number = int(steps[0] % 10 == 1)
        done = steps + 1 - self._first_number
        done = np.where(done < totals, done, np.nan)  # an epoch's last batch is smaller
        self.timer.add(epochs, steps, done * mean_s, done * _ROUNDING_S, losses(texts[4]))

    def finish(self) -> list[Log]:
        self.timer.finish()
        self.log.min_devices = len(self._gpus)
        setup, steps = self.log.setup, self.log.steps_per_epoch
        if setup.data == "synthetic" and steps:
            # Its dummy data set has ImageNet's size, so an epoch's steps tell the batch if only one fits.
            batch = math.ceil(TRAIN_IMAGES / steps)
            if math.ceil(TRAIN_IMAGES / batch) == steps > math.ceil(TRAIN_IMAGES / (batch + 1)):
                setup.global_batch = batch
        return super().finish()
