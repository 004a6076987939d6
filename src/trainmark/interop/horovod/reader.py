"""Horovod's synthetic benchmarks, whose "Iter" is several steps. The log does not say how many."""

import re

import numpy as np

from trainmark.devices import CPU, GPU
from trainmark.interop.log_parsing.log import Log, Reader, Reported, model_name
from trainmark.interop.log_parsing.values import columns, count, found, numbers, positive
from trainmark.util.messages import msg
from trainmark.workloads.imagenet import IMAGE_SIZE

_MODEL = r"Model: ([\w.-]{1,80}) *\n"
_ITERATION = re.compile(r"Iter #(\d{1,9}): ([\d.]++) img/sec per ")
_TOTAL = re.compile(r"Total img/sec on (\d{1,9}) (\w+)\(s\): ([\d.]++) \+-")
_ROUNDING_IPS = 0.05
_DEVICE_TYPES = {"GPU": GPU.name, "CPU": CPU.name}
# The scripts look a model up by name, in Keras or in torchvision.
_FAMILIES = ("ResNet", "VGG", "DenseNet", "Inception", "MobileNet", "EfficientNet")
# It strides in a block's first convolution, so it does less work than v1.5.
_KERAS_RESNET50 = "ResNet-50 v1"


class HorovodReader(Reader):
    TOOL = "Horovod"
    MARKERS = ("Running warmup...", " img/sec per ", "Total img/sec on ")
    RUN_START = re.compile(f"{_MODEL}|Batch size: |Running warmup|Iter #0: |Total img/sec on ")

    def __init__(self) -> None:
        super().__init__()
        log = self.log
        log.setup.data, log.setup.image_size, log.has_any_model = "synthetic", IMAGE_SIZE, True
        log.is_dated = log.has_timestamps = log.has_whole_steps = False
        self._iteration, self._clock, self._error = 0.0, 0.0, 0.0

    def starts_run(self, line: str) -> bool:
        """People keep only some lines of each run, such as its total."""
        if not (reported := self.log.reported):
            return self.starts_over(line)
        total = _TOTAL.search(line)
        return not total or positive(total[3]) != reported.ips  # the same total again is another rank's

    def starts_over(self, line: str) -> bool:
        return bool(found(_MODEL, f"{line}\n"))

    def parse(self, text: str, rank: int | None) -> None:
        log = self.log
        (iteration_texts, ips_texts), others = columns(_ITERATION, text)
        self._parse_setup(others)
        iterations, ips = numbers(iteration_texts) + 1, numbers(ips_texts)
        is_new = iterations > np.maximum.accumulate(np.concatenate([[self._iteration], iterations]))[:-1]
        if len(iterations := iterations[is_new]):
            ips = np.where(ips[is_new] > _ROUNDING_IPS, ips[is_new], np.nan)
            if not len(log.steps.lines):
                self._iteration = iterations[0] - 1
                log.steps.add(None, 0, [self._iteration], [0.0])
            if np.isnan(ips).any() or (np.diff(iterations, prepend=self._iteration) != 1).any():
                log.why_no_throughput = msg("Some of its iterations are missing, or have no throughput.")
            # An iteration counts as one mean step. Until the end, the clock lacks the batch as a factor.
            clocks = self._clock + np.cumsum(1 / ips)
            errors = self._error + np.cumsum(1 / (ips - _ROUNDING_IPS) - 1 / ips)
            log.steps.add(None, 0, iterations, clocks, throughputs=ips, errors=errors)
            self._iteration, self._clock, self._error = iterations[-1], clocks[-1], errors[-1]
        if (total := _TOTAL.search(others)) and (total_ips := positive(total[3])):
            if log.setup.devices not in (None, count(total[1])):
                log.why_no_throughput = msg("Its number of devices changed during the run.")
            log.setup.devices, log.setup.device_type = count(total[1]), _DEVICE_TYPES.get(total[2])
            log.reported = Reported(total_ips, is_mean_of_ips=True)

    def _parse_setup(self, text: str) -> None:
        log, setup = self.log, self.log.setup
        if model := found(_MODEL, text):
            is_keras = model.startswith(_FAMILIES)
            setup.model = _KERAS_RESNET50 if model == "ResNet50" else model_name(model)
            if is_keras or model.startswith(tuple(family.lower() for family in _FAMILIES)):
                setup.framework = "tensorflow" if is_keras else "pytorch"
            log.warmup = 1  # in the script for Keras's `fit`, the first iteration is the warm-up
        if "Running warmup..." in text or "Running benchmark..." in text:
            log.warmup = 0
        setup.find_counts(text, batch_size=r"Batch size: (\d+)\s", devices=r"Number of \wPUs: (\d+)\s")
        if kind := found(r"Number of (\wPU)s: ", text):
            setup.device_type = _DEVICE_TYPES.get(kind)

    def finish(self) -> list[Log]:
        log, setup, lines = self.log, self.log.setup, self.log.steps.lines
        for name in ("clock", "seconds", "error"):
            lines[name] *= setup.batch_size or np.nan
        lines["ips"] *= setup.devices or np.nan
        log.steps.lines = lines[np.isfinite(lines["clock"])]
        log.is_cut_short = not log.reported
        return [log]
