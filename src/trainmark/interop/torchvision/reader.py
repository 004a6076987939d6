"""The log of torchvision's references/classification/train.py, in which only the first rank prints."""

import math
import re
from typing import Any

import numpy as np

from trainmark.devices import CPU, GPU
from trainmark.interop.log_parsing.epoch_reader import EpochReader
from trainmark.interop.log_parsing.log import Log, Reported, model_name
from trainmark.interop.log_parsing.values import count, found, losses, numbers

_DURATION = r"(?:(\d{1,5}) days?, )?(\d\d?):(\d\d):(\d\d)"
_EPOCH_END = re.compile(rf"Epoch: \[(\d{{1,6}})\] Total time: {_DURATION}")
# `time` and `data` are means of the last 20 steps, with four decimals. Durations are cut to whole seconds.
_AVERAGED_STEPS, _ROUNDING_S, _CUT_S = 20, 0.00005, 0.5
_DEVICE_TYPES = {"cuda": GPU.name, "cpu": CPU.name}


class TorchvisionReader(EpochReader):
    TOOL = "torchvision"
    MARKERS = ("cache_dataset=",)
    RUN_START = re.compile(r"Namespace\(")
    STEP = re.compile(
        rf"Epoch: \[(\d{{1,6}})\][ \t]++\[ *+(\d{{1,9}})/(\d{{1,9}})\][ \t]++eta: {_DURATION}"
        r"[ \t]++lr: \S++[ \t]++img/s: (\S++)[ \t]++loss: (\S++) "
        r".{0,200}?time: ([\d.]++)[ \t]++data: (\d++\.\d{4})"
    )
    SCORE = re.compile(r"Acc@1 (?P<top1>[\d.]++) Acc@5 (?P<top5>\d++\.\d{3})")
    CLOSING = "Training time "

    def __init__(self) -> None:
        super().__init__()
        self.log.has_exact_ips = False  # one step's throughput, with the mean wait of twenty
        self._recent: dict[tuple[float, float], tuple[float, float]] = {}  # elapsed and error, by place
        self._ips_sum, self._ips_lines = 0.0, 0

    def starts_over(self, line: str) -> bool:
        return "cache_dataset=" in line

    def parse_setup(self, text: str) -> None:
        if "cache_dataset=" not in text or not (arguments := found(r"Namespace\((.{0,9999})", text)):
            return
        log, setup = self.log, self.log.setup
        given = dict(re.findall(r"\b(\w++)='?([^',)]*+)", arguments))
        setup.model = model_name(given["model"]) if given.get("model") else None
        setup.image_size, setup.data = count(given.get("train_crop_size")), "folder"
        setup.batch_size = count(given.get("batch_size"))
        setup.devices = {"False": 1, "True": count(given.get("world_size"))}.get(given.get("distributed", ""))
        setup.device_type = _DEVICE_TYPES.get(given.get("device", "").partition(":")[0])
        if "True" not in (given.get("amp"), given.get("apex")):
            setup.precision = "fp32"
        elif setup.device_type == GPU.name and given.get("apex_opt_level") != "O0":
            setup.precision = "fp16"
        log.settings |= {name: "on" for name in ("apex", "sync_bn", "model_ema") if given.get(name) == "True"}
        if any(
            given.get(name, "") not in ("", "None", "False") for name in ("resume", "weights", "pretrained")
        ):
            log.is_from_scratch = False

    def parse_steps(self, texts: list[list[str]]) -> None:
        epochs, steps, totals = map(numbers, texts[:3])
        eta = _seconds(*(numbers([each or "0" for each in column]) for column in texts[3:7]))
        ips, mean_s, wait_s = map(numbers, (texts[7], *texts[9:]))
        # `eta` is the epoch's mean step time so far, times the steps that are left with this one.
        share = (steps + 1) / np.where(
            steps + 1 < totals, totals - steps, np.nan
        )  # the last batch is smaller
        lines = zip(
            *(each.tolist() for each in (epochs, steps, mean_s, eta * share, _CUT_S * share)), strict=True
        )
        elapsed, errors = np.array([self._elapsed(*line) for line in lines]).T
        # Its img/s is of one process and one step, and leaves out the wait for data.
        images = np.where(steps >= _AVERAGED_STEPS, ips * (mean_s - wait_s), np.nan)
        self.timer.add(epochs, steps, elapsed, errors, losses(texts[8]), images)
        is_counted = (steps > 0) & (share > 0) & (ips > 0) & (ips < 1e15)
        self._ips_sum += float(ips[is_counted].sum())
        self._ips_lines += int(is_counted.sum())

    def _elapsed(
        self, epoch: float, step: float, mean_s: float, by_eta: float, eta_error: float
    ) -> tuple[float, float]:
        """With its error. `eta` is exact early in an epoch; `time` adds to the line of 20 steps before."""
        before = (0.0, 0.0) if step < _AVERAGED_STEPS else self._recent.get((epoch, step - _AVERAGED_STEPS))
        best = by_eta, eta_error
        if before:
            averaged = min(step + 1, _AVERAGED_STEPS)
            added, error = before[0] + averaged * mean_s, before[1] + averaged * _ROUNDING_S
            if error < eta_error and abs(added - by_eta) <= 2 * (error + eta_error):
                best = added, error
        if not math.isnan(best[0]):
            self._recent[epoch, step] = best
            if len(self._recent) > 2 * _AVERAGED_STEPS:
                del self._recent[next(iter(self._recent))]
        return best

    def parse_others(self, text: str) -> None:
        """Near an epoch's end `eta` says little, and the epoch's total may say more."""
        total = self.log.steps_per_epoch
        for epoch, *duration in _EPOCH_END.findall(text) if total and self._recent else ():
            (last_epoch, _), (_, last_error) = next(reversed(self._recent.items()))
            seconds = _seconds(*(float(each or 0) for each in duration))
            error = _CUT_S + seconds / (total or 1)  # with the smaller last batch
            if int(epoch) == last_epoch and error < last_error:
                self.timer.add(last_epoch, np.array([(total or 1) - 1]), seconds, error, np.nan)

    def finish(self) -> list[Log]:
        self.timer.finish()
        if self._ips_lines:
            ips = self._ips_sum / self._ips_lines
            self.log.reported = Reported(ips, is_per_device=True, is_mean_of_ips=True, skips_data_wait=True)
        return super().finish()


def _seconds(days: Any, hours: Any, minutes: Any, seconds: Any) -> Any:
    """The middle of the second that it was cut to."""
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds + _CUT_S
