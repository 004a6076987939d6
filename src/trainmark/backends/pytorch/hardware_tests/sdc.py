"""Repeating the same steps on one device, and counting their results. docs/accept-sdc.md has the method."""

import functools
import gc
import hashlib
import itertools
import os
import random
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from trainmark import __version__
from trainmark.backends.pytorch.hardware_tests.hashing import Hasher
from trainmark.backends.pytorch.hardware_tests.loads import device_of
from trainmark.backends.pytorch.hardware_tests.replay import INPUTS, Gemms, ModelSteps, Result
from trainmark.spec.events import HardwareReading
from trainmark.spec.job import Job
from trainmark.spec.sdc import DOUBTFUL, GEMM, MODEL, UNSEEDED, DeviceHashes, Repeats, SdcArguments
from trainmark.util.files import from_json
from trainmark.worker import nvml
from trainmark.worker.host import cpu_features, read_text
from trainmark.worker.loop import CommonLoop
from trainmark.workloads.external import Origin

_MODEL_SHARE = 0.6
_FEWEST_STEPS = 4
# Another's model goes on past its time, for so many steps or seconds. The steps of the user's own code miss a
# fault in one step of 50 once in 2,000 tests.
_LIBRARY_STEPS, _CODE_STEPS, _PATIENCE_S = 32, 384, 30.0
_NOISE_SHARE = 0.75  # where more of the steps differ, further ones tell nothing new
_REPORT_S = 5.0

# What decides the kernels, and with them the order of their additions.
_PACKAGES = re.compile(r"(numpy|mkl|torchvision|timm|transformers|nvidia_(cublas|cudnn)\w*)-", re.I)
_VARIABLES = re.compile(r"(CUBLAS|CUDNN|MKL|ONEDNN|DNNL|ATEN|NVIDIA_TF32|TORCH_(CUDNN|BLAS|ALLOW|MKLDNN)).*")
_VECTOR_FEATURES = re.compile(r"(s?sse|avx|amx|fma|f16c|asimd|sve|sme|bf16|i8mm).*")


class _Tester:
    def __init__(self, loop: CommonLoop, device: torch.device) -> None:
        self._events, self._reported_at = loop.events, time.monotonic()
        kind = _digest(_kind(loop, device))
        self._device = DeviceHashes("", uuid=loop.backend.device.gpu_uuid, kind=kind)
        self.tests: dict[str, Repeats] = {}

    def repeat(
        self,
        test: str,
        work: Gemms | ModelSteps,
        step: Callable[[int], Result | None],
        seconds: float,
        wanted_steps: int = 0,
    ) -> None:
        """A step without a result withdraws the test."""
        counts: list[Counter[str]] = [Counter() for _ in range(INPUTS)]
        common, began, non_finite = [("", 0)] * INPUTS, time.monotonic(), 0
        for steps, index in enumerate(_order(), 1):
            if not (result := step(index)):
                self.tests[test] = Repeats(test, DOUBTFUL, "", [], 0, 0, 0)
                return
            counts[index][result.hash] += 1
            if (count := counts[index][result.hash]) > common[index][1]:
                common[index] = result.hash, count
            non_finite += not result.is_finite
            self.tests[test] = Repeats(
                test,
                DOUBTFUL if test in UNSEEDED else work.determinism,
                _digest(work.inputs),
                [each for each, count in common if count],
                steps,
                steps - sum(count for _, count in common),
                non_finite,
            )
            # The first wrong result goes out at once, in case a crash follows.
            is_first_wrong = count == 1 < len(counts[index]) and self.tests[test].differing == 1
            if is_first_wrong or time.monotonic() - self._reported_at > _REPORT_S:
                self.report()
            spent_s = time.monotonic() - began
            is_noise = steps >= _LIBRARY_STEPS and self.tests[test].differing > _NOISE_SHARE * steps
            has_enough = steps >= wanted_steps or spent_s >= _PATIENCE_S or is_noise
            if steps >= _FEWEST_STEPS and spent_s >= seconds and has_enough:
                self.report()
                return

    def report(self, is_complete: bool = False) -> None:
        record = replace(self._device, tests=list(self.tests.values()), is_complete=is_complete)
        self._events.write(HardwareReading.of(record))
        self._reported_at = time.monotonic()


def run(loop: CommonLoop, arguments: dict[str, Any]) -> None:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # older releases of PyTorch insist on it
    asked, job, device = from_json(SdcArguments, arguments), loop.job, device_of(loop)
    tester, hasher = _Tester(loop, device), Hasher(device)
    _repeat_model(tester, ModelSteps(job, asked.layers, device, hasher), job, _MODEL_SHARE * asked.seconds)
    gc.collect()  # the model's memory
    gemms = Gemms(job, device, hasher)
    tester.repeat(GEMM, gemms, gemms.step, (1 - _MODEL_SHARE) * asked.seconds)
    tester.report(is_complete=True)


def _repeat_model(tester: _Tester, model: ModelSteps, job: Job, seconds: float) -> None:
    is_code = bool(job.case.external) and Origin.of(job.case.model).is_code
    wanted_steps = _CODE_STEPS if is_code else _LIBRARY_STEPS if job.case.external else 0
    pieces = model.step(0).pieces  # it does not count, since a model may set itself up in its first step

    def unseeded(test: str, index: int) -> Result | None:
        """Other layers than before are the model's own choice, and no fault."""
        result = model.step(index, test)
        return result if result.pieces == pieces else None

    tester.repeat(MODEL, model, model.step, seconds, wanted_steps)
    for test in (
        sorted(model.drawn) if is_code else []
    ):  # a seed would freeze a fault that is planted at random
        tester.repeat(test, model, functools.partial(unseeded, test), 0, wanted_steps)


def _order() -> Iterator[int]:
    """Each input twice, and then at random, so that a periodic fault cannot keep to one of them."""
    draw = random.Random(0).randrange
    return itertools.chain(sorted([*range(INPUTS)] * 2), map(draw, itertools.repeat(INPUTS)))


def _digest(facts: object) -> str:
    return hashlib.blake2b(repr(facts).encode(), digest_size=6).hexdigest()


def _kind(loop: CommonLoop, device: torch.device) -> list[object]:
    installed = (each.name for folder in sys.path for each in Path(folder).glob("*.dist-info"))
    facts: list[object] = [
        __version__,
        torch.__version__,
        torch.backends.cpu.get_cpu_capability(),  # the host draws some weights
        loop.backend.device.name,
        sorted(set(filter(_PACKAGES.match, installed))),  # these names have the versions
        sorted(each for each in os.environ.items() if _VARIABLES.fullmatch(each[0])),
    ]
    if device.type == "cuda":
        processors = torch.cuda.get_device_properties(device).multi_processor_count
        return [*facts, processors, nvml.driver_version(), torch.version.cuda, torch.backends.cudnn.version()]
    caches = Path(f"/sys/devices/system/cpu/cpu{loop.job.cpus(loop.rank)[0]}/cache").glob("index*/size")
    features = sorted(filter(_VECTOR_FEATURES.fullmatch, cpu_features()))
    return [*facts, loop.backend.device.threads, features, [read_text(each) for each in sorted(caches)]]
