"""The log of timm's train.py, whose throughputs are of all devices and count the wait for data."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trainmark.devices import CPU, GPU
from trainmark.interop.log_parsing.epoch_reader import EpochReader
from trainmark.interop.log_parsing.log import Log, Reported
from trainmark.interop.log_parsing.values import count, found, losses, numbers
from trainmark.interop.timm import folder
from trainmark.util.messages import msg

_TIME_AND_IPS = r"([\d.]++)s, *+([\d.]++)/s"
_ROUNDING_S, _ROUNDING_IPS = 0.0005, 0.005
_MAX_ODD_LINES = 0.1  # the share of the first epoch's lines that may show another batch
_DEVICE_TYPES = {"cuda": GPU.name, "cpu": CPU.name}
_PRECISIONS = {
    r"AMP not enabled\. Training in (?:torch\.)?float32\.": "fp32",
    r"AMP not enabled\. Training in torch\.bfloat16\.": "bf16",
    r"AMP not enabled\. Training in torch\.float16\.": "fp16",
    r"Using NVIDIA APEX AMP\.": "fp16",
    # The line for PyTorch's own AMP is the same for fp16 and bf16.
}


class TimmReader(EpochReader):
    TOOL = "timm"
    MARKERS = (
        " created, param count:",
        " per process.Process ",
        " per process. Process ",
        "with a single process on ",
    )
    RUN_START = re.compile("Training (?:with a single process|in distributed mode)")
    # Each figure is the step's own, and then in brackets the epoch's mean so far.
    STEP = re.compile(
        r"Train: (\d{1,6}) \[ *+(\d{1,9})/(\d{1,9}) \( *+\d{1,3}%\)\][ \t]++Loss: ++(\S++) .{0,200}?"
        rf"Time: {_TIME_AND_IPS}[ \t]++\({_TIME_AND_IPS}\)"
    )
    # An evaluation's last line. That of the EMA weights follows, and timm goes by it.
    SCORE = re.compile(
        r"Test(?: \(EMA\))?: \[ *+(\d{1,9})/\1\].{0,200}?(?:Acc|Prec)@1: +[\d.]++ \( *+(?P<top1>[\d.]++)\)"
        r"[ \t]++(?:Acc|Prec)@5: +[\d.]++ \( *+(?P<top5>[\d.]++)\)"
    )
    CLOSING = "*** Best metric: "

    def __init__(self) -> None:
        super().__init__()
        self._batch: tuple[float, float] | None = None  # the least and the most that fit its lines
        self._lines = self._odd_lines = 0  # of the first epoch
        self._last_ips = 0.0

    def starts_over(self, line: str) -> bool:
        return "single process" in line or "Process 0," in line

    def parse_setup(self, text: str) -> None:
        log, setup = self.log, self.log.setup
        if alone := count(found(r"Training with a single process on (\d+) ", text)):
            setup.nodes, setup.devices = 1, alone
        setup.find_counts(text, devices=r"per process\. ?Process \d+, total (\d+)[,.]")
        setup.find_counts(text, image_size=r"input_size: [(\[]\d+, \d+, (\d+)[)\]]")
        if device := found(r"(?:on 1 device \(|, total \d+, device )([a-z]+)", text):
            setup.device_type = _DEVICE_TYPES.get(device)
        elif re.search(r"1 GPU per process|single process on \d+ GPUs", text):
            setup.device_type = GPU.name
        if model := re.search(r"Model (\S{1,99}) created, param count: ?(\d{1,15})\s", text):
            setup.model = folder.model_title(model[1], int(model[2]))
        for pattern, precision in _PRECISIONS.items():
            setup.precision = precision if re.search(pattern, text) else setup.precision
        if "Training in mixed precision" in text or "AMP not enabled" in text:
            log.is_mixed_precision = "AMP not enabled" not in text
        if re.search(r"Loading pretrained weights|Loaded checkpoint '|Loaded \S* ?from checkpoint '", text):
            log.is_from_scratch = False

    def parse_steps(self, texts: list[list[str]]) -> None:
        epochs, steps, totals = map(numbers, texts[:3])
        step_s, ips, mean_s, mean_ips = map(numbers, texts[4:])
        # A time and its throughput multiply to the images of a step, as far as they were not rounded.
        least, most = (
            extreme(
                *(
                    (s + sign * _ROUNDING_S) * (r + sign * _ROUNDING_IPS)
                    for s, r in ((step_s, ips), (mean_s, mean_ips))
                )
            )
            for extreme, sign in ((np.maximum, -1), (np.minimum, 1))
        )
        is_sound = (least <= most) & (most < 1e9) & (mean_ips > _ROUNDING_IPS)
        if not self._batch and is_sound.any():
            self._batch = least[is_sound][0], most[is_sound][0]
        low, high = self._batch or (np.nan, np.nan)
        fits = is_sound & (least <= high) & (most >= low)
        narrowed = least[fits].max(initial=low), most[fits].min(initial=high)
        self._batch = narrowed if narrowed[0] <= narrowed[1] else self._batch
        is_first = epochs == self.first_epoch
        self._lines += int(is_first.sum())
        self._odd_lines += int(
            (is_first & ~fits & (steps + 1 < totals)).sum()
        )  # the last step may be smaller
        self._last_ips = float(next(iter(mean_ips[is_first & fits][-1:]), self._last_ips))
        # The throughput has more digits than the time. Until the end, the clock lacks the batch as a factor.
        mean_ips = np.where(fits, mean_ips, np.nan)
        elapsed = (steps + 1) / mean_ips
        errors = elapsed * _ROUNDING_IPS / (mean_ips - _ROUNDING_IPS)
        self.timer.add(epochs, steps, elapsed, errors, losses(texts[3]), (least + most) / 2)

    def finish(self) -> list[Log]:
        log = self.log
        if self._batch:
            low, high = self._batch
            devices = log.setup.devices or 1
            if (least := math.ceil(low / devices)) == math.floor(high / devices):
                log.setup.global_batch = least * devices
            # The throughput is right although the batch is not known to the image.
            log.images_per_step = log.setup.global_batch or float(low + high) / 2
            self.timer.finish(log.images_per_step)
        if self._odd_lines > max(1, _MAX_ODD_LINES * self._lines):
            log.why_no_throughput = msg("Its batch changes from step to step.")
        elif self._lines > 1 and self._last_ips:
            log.reported = Reported(self._last_ips, counts_warmup=True, is_of_first_epoch=True)
        return super().finish()

    @classmethod
    def with_neighbours(cls, logs: list[Log], path: Path, wanted_steps: Sequence[int]) -> list[Log]:
        return folder.complete_logs(logs, path)
