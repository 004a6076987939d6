"""Timing collectives over message sizes as nccl-tests does, and checking every value of their results."""

import functools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed

from trainmark.backends.common.clocks import Mark
from trainmark.backends.pytorch.microbenchmarks import CollectiveTimer
from trainmark.spec.collectives import ALL_GATHER, ALL_TO_ALL, REDUCE_SCATTER, SWEPT, Sweep, SweepPoint
from trainmark.spec.events import HardwareReading
from trainmark.spec.job import ALL_REDUCE
from trainmark.util.files import from_json
from trainmark.worker.loop import CommonLoop
from trainmark.worker.transport import report_transport

_VALUE_BYTES = 4
# Values are made and compared in blocks, which bounds the memory that this takes.
_BLOCK = 2**24
# A prime, so that a part which lands in the wrong place shows.
_PERIOD = 1021
_FEWEST_ROUNDS, _SLOW_CALL_S, _LONGEST_POINT_S = 3, 0.5, 20.0


class Message:
    """One collective's input and result. All values are small whole numbers, which fp32 sums exactly."""

    def __init__(self, collective: str, part: int, rank: int, ranks: int, buffers: Tensor) -> None:
        """`part` is a rank's share of the values."""
        self._collective, self._part, self._rank, self._ranks = collective, part, rank, ranks
        self._period, whole = min(_PERIOD, 2**23 // ranks), part * ranks
        self._input = buffers[0, : part if collective == ALL_GATHER else whole]
        self._result = buffers[1, : part if collective == REDUCE_SCATTER else whole]
        if collective == ALL_REDUCE:  # PyTorch's is in place
            self._result = self._input
        self.call: Callable[[], object] = self._call()

    def count_wrong_values(self) -> int:
        """Runs it once, on fresh values."""
        self._result.fill_(-1)
        for start in range(0, len(self._input), _BLOCK):
            block = self._input[start : start + _BLOCK]
            block.copy_(self._value(_indexes(block, start), self._rank))
        self.call()
        wrong = 0
        for start in range(0, len(self._result), _BLOCK):
            block = self._result[start : start + _BLOCK]
            wrong += int(torch.count_nonzero(block != self._expected(_indexes(block, start))))
        return wrong

    def _call(self) -> Callable[[], object]:
        if self._collective == ALL_REDUCE:
            return functools.partial(distributed.all_reduce, self._input)
        # PyTorch 2.14 renamed the first two.
        name, older = {
            ALL_GATHER: ("all_gather_single", "all_gather_into_tensor"),
            REDUCE_SCATTER: ("reduce_scatter_single", "reduce_scatter_tensor"),
            ALL_TO_ALL: ("all_to_all_single", "all_to_all_single"),
        }[self._collective]
        function = getattr(distributed, name, None) or getattr(distributed, older)
        return functools.partial(function, self._result, self._input)

    def _value(self, index: Tensor, rank: Tensor | int) -> Tensor:
        return index % self._period + rank % self._period

    def _expected(self, index: Tensor) -> Tensor:
        own = self._rank * self._part if self._collective in (REDUCE_SCATTER, ALL_TO_ALL) else 0
        if self._collective in (ALL_GATHER, ALL_TO_ALL):
            return self._value(own + index % self._part, index // self._part)
        of_ranks = sum(rank % self._period for rank in range(self._ranks))
        return (own + index) % self._period * self._ranks + of_ranks


def run(loop: CommonLoop, arguments: dict[str, Any]) -> None:
    sweep, case = from_json(Sweep, arguments), loop.job.case
    if sweep.forces_ring:  # NCCL reads it with the first collective on a GPU
        os.environ["NCCL_ALGO"] = "Ring"
    loop.events.write(HardwareReading.of(sweep))  # from here, a hang is noticed in minutes
    device = torch.device("cuda" if case.device_kind.is_cuda else "cpu")
    buffers = torch.zeros(2, sweep.judged_bytes // _VALUE_BYTES, device=device)
    _all_reduce_max(device, 0)  # it connects
    report_transport(loop.job, loop.events)
    for collective in sweep.collectives:
        for size in sweep.sizes:
            # As in nccl-tests, each rank's part is a multiple of 16 bytes.
            if not (part := size // case.devices // 16 * 16 // _VALUE_BYTES):
                continue
            message = Message(collective, part, loop.rank, case.devices, buffers)
            is_judged, wrong = size == sweep.judged_bytes, message.count_wrong_values()
            budget_s = sweep.seconds / len(SWEPT) / 2 / (1 if is_judged else len(sweep.sizes))
            seconds = _time(message.call, device, min(budget_s, _LONGEST_POINT_S))
            if not is_judged and 4 * seconds > sweep.longest_s:  # one stall must not end the sweep
                seconds = min(seconds, _time(message.call, device, 0.0))
            if is_judged and seconds < _SLOW_CALL_S:  # again, now that the links have been under load
                wrong += message.count_wrong_values()
            whole_bytes, is_right = part * case.devices * _VALUE_BYTES, not _all_reduce_max(device, wrong)
            point = SweepPoint(collective, size, whole_bytes, seconds, is_right, wrong)
            loop.events.write(HardwareReading.of(point))
            if not is_judged and 4 * seconds > sweep.longest_s:
                return


def _time(call: Callable[[], object], device: torch.device, budget_s: float) -> float:
    """The slowest rank's seconds for one call."""

    def by_host() -> float:
        largest(0)  # a barrier
        began = time.perf_counter()
        call()
        return time.perf_counter() - began

    def wants_more() -> bool:
        is_few = len(rounds) < _FEWEST_ROUNDS and rounds[0] < _SLOW_CALL_S
        return is_few or time.perf_counter() - began < budget_s

    on_gpu, largest = device.type == "cuda", functools.partial(_all_reduce_max, device)
    one_round = CollectiveTimer(call, _mark, largest) if on_gpu else by_host
    began, rounds = time.perf_counter(), [one_round()]
    while largest(int(wants_more())):
        rounds.append(one_round())
    # On a processor, other work only ever slows a round.
    seconds = statistics.median(rounds) if on_gpu else min(rounds)
    return largest(max(1, round(seconds * 1e9))) / 1e9


def _all_reduce_max(device: torch.device, value: int) -> int:
    """On the device, since the loop's goes round a ring of sockets, which is slow with many ranks."""
    values = torch.tensor([value], device=device)
    distributed.all_reduce(values, distributed.ReduceOp.MAX)
    return int(values)


def _indexes(block: Tensor, start: int) -> Tensor:
    return torch.arange(start, start + len(block), dtype=torch.int32, device=block.device)


def _mark() -> Mark:
    event: Mark = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
    return event
