"""Loads that keep one device busy, and their rates."""

import itertools
import math
import statistics
import time
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from trainmark.backends.pytorch.base import PyTorchRank
from trainmark.worker.loop import CommonLoop

_FEWEST_CALLS = 5
# A GPU is given so much work at a time that waiting for it costs nothing.
_BATCH_S = 0.05


def device_of(loop: CommonLoop) -> torch.device:
    return cast(PyTorchRank, loop.backend)._hardware.device


def sustained_rate(call: Callable[[], object], seconds: float, tick: Callable[[], None]) -> float:
    """Calls a second on a GPU, after the first third of the time, in which it still heats up."""

    def timed_s(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize()
        return time.perf_counter() - began

    timed_s(1)  # it loads the kernel
    count, times_s = math.ceil(min(_BATCH_S, seconds / 6) / timed_s(1)), list[float]()
    end = time.perf_counter() + seconds
    while len(times_s) < 3 or time.perf_counter() < end:
        times_s.append(timed_s(count))
        tick()
    return count / statistics.fmean(times_s[len(times_s) // 3 :])


def undisturbed_rate(call: Callable[[], object], seconds: float, tick: Callable[[], None]) -> float:
    """Calls a second on a CPU, by the fastest tenth. A short call often runs whole, even on a busy core."""
    times_s, end = list[float](), time.perf_counter() + seconds
    while len(times_s) < _FEWEST_CALLS or time.perf_counter() < end:
        began = time.perf_counter()
        call()
        times_s.append(time.perf_counter() - began)
        tick()
    return 1 / sorted(times_s)[len(times_s) // 10]


def copies(target: Tensor, source: Tensor, piece_bytes: int) -> Callable[[], object]:
    """Each call copies the next piece, which no cache still holds."""
    pairs = itertools.cycle(zip(target.split(piece_bytes), source.split(piece_bytes), strict=True))
    return lambda: Tensor.copy_(*next(pairs), non_blocking=True)
