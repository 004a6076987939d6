"""Timing GEMMs and copies on all of a host's devices. docs/accept-device.md has the method."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trainmark.backends.pytorch.hardware_tests.loads import (
    copies,
    device_of,
    sustained_rate,
    undisturbed_rate,
)
from trainmark.backends.pytorch.microbenchmarks import matmuls
from trainmark.backends.pytorch.model import AUTOCAST_TYPES
from trainmark.spec.device_rates import (
    DEVICE_TO_HOST,
    GEMM,
    HOST_LINK,
    HOST_TO_DEVICE,
    MEMORY_BANDWIDTH,
    DeviceArguments,
    DeviceRate,
)
from trainmark.spec.events import HardwareReading
from trainmark.util.files import from_json
from trainmark.worker.loop import CommonLoop
from trainmark.worker.pcie import pcie_links

_GPU_GEMM_SIZE, _GPU_COPY_BYTES, _PINNED_BYTES = 8192, 2**30, 2**28
# For one thread. A call then takes a millisecond or two, which is less than the scheduler's time slice.
_CPU_GEMM_SIZE, _CPU_COPY_BYTES = 384, 2**22
_CPU_BUFFER_BYTES, _CPU_FEWEST_PIECES = 2**27, 4
# Other work on a processor comes and goes, so its loads take turns, and each counts with its best.
_CPU_ROUNDS, _CPU_SHORTEST_S = 8, 1.5
# Of the time, on a GPU. Copies go in two directions.
_GEMM_SHARE, _MEMORY_SHARE, _COPY_SHARE, _TURNS_SHARE = 0.6, 0.15, 0.05, 0.15
_LONGEST_TURN_S, _REPORT_S = 0.5, 10.0


class _Meter:
    def __init__(self, loop: CommonLoop) -> None:
        self._loop, self._reported_at = loop, time.monotonic()
        self._rate = sustained_rate if loop.job.case.device_kind.is_accelerator else undisturbed_rate

    def rate(self, call: Callable[[], object], seconds: float) -> float:
        return self._rate(call, seconds, self._tick)

    def rate_with_all(self, call: Callable[[], object], seconds: float) -> float:
        call()  # it may load a library, or start threads
        self._loop.barrier()  # devices share power, cooling, memory and PCIe switches
        return self.rate(call, seconds)

    def reading(self, metric: str, per_second: float, size: int) -> DeviceRate:
        return DeviceRate(metric, per_second, self._loop.backend.device.name, size)

    def report(self, reading: DeviceRate) -> None:
        self._loop.events.write(HardwareReading.of(reading))

    def _tick(self) -> None:
        if time.monotonic() - self._reported_at > _REPORT_S:
            self._loop.events.write(HardwareReading("progress", {}))
            self._reported_at = time.monotonic()


def run(loop: CommonLoop, arguments: dict[str, Any]) -> None:
    seconds, meter, device = from_json(DeviceArguments, arguments).seconds, _Meter(loop), device_of(loop)
    on_gpu, threads = loop.job.case.device_kind.is_accelerator, loop.backend.device.threads
    size, piece, total = _GPU_GEMM_SIZE, _GPU_COPY_BYTES, _GPU_COPY_BYTES
    if not on_gpu:
        size, piece = 128 * round(_CPU_GEMM_SIZE * threads ** (1 / 3) / 128), _CPU_COPY_BYTES * threads
        total = piece * max(_CPU_FEWEST_PIECES, _CPU_BUFFER_BYTES // piece)

    # Zeros would draw far less power than training does.
    dtype = AUTOCAST_TYPES.get(loop.job.case.precision, torch.float32)
    methods = matmuls(torch.randn(size, size, dtype=dtype, device=device)).values()
    source = torch.empty(total // 8, dtype=torch.int64, device=device).random_().view(torch.uint8)
    copy, gemms, copied = copies(source.clone(), source, piece), list[float](), list[float]()
    gemm_s, copy_s, rounds = _GEMM_SHARE * seconds, _MEMORY_SHARE * seconds, 1
    if not on_gpu:
        gemm_s = copy_s = max(seconds, _CPU_SHORTEST_S) / 2 / (rounds := _CPU_ROUNDS)
    for _ in range(rounds):
        gemms += [meter.rate_with_all(each, gemm_s / len(methods)) for each in methods]
        copied.append(meter.rate_with_all(copy, copy_s))
    meter.report(meter.reading(GEMM, 2 * size**3 * max(gemms), size))
    meter.report(meter.reading(MEMORY_BANDWIDTH, 2 * piece * max(copied), piece))  # it reads and writes
    if on_gpu:
        _copy_with_host(loop, meter, source[:_PINNED_BYTES], seconds)


def _copy_with_host(loop: CommonLoop, meter: _Meter, resident: Tensor, seconds: float) -> None:
    size, pinned = len(resident), torch.empty_like(resident, device="cpu", pin_memory=True)
    calls = {DEVICE_TO_HOST: copies(pinned, resident, size), HOST_TO_DEVICE: copies(resident, pinned, size)}
    for metric, call in calls.items():
        meter.report(meter.reading(metric, size * meter.rate_with_all(call, _COPY_SHARE * seconds), size))
    # A shared switch halves a copy as a halved link does, so each GPU also copies alone.
    ranks = loop.job.case.devices
    turn_s = min(_LONGEST_TURN_S, _TURNS_SHARE * seconds / ranks / len(calls))
    for rank in range(ranks):
        loop.barrier()
        if rank == loop.rank:
            slower = min(meter.rate(call, turn_s) for call in calls.values())
            rated, link = pcie_links(loop.backend.device.gpu_uuid)  # before it idles, and slows its link
            meter.report(replace(meter.reading(HOST_LINK, size * slower, size), rated_link=rated, link=link))
    loop.barrier()
