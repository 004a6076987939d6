"""The collectives of a case's step, and the messages with which a diagnosis or `accept` times each alone."""

import statistics
from dataclasses import dataclass

from trainmark.spec.job import ALL_REDUCE, REDUCE_GRADIENTS, Case

# Each also is the purpose of the job that times it, as `REDUCE_GRADIENTS` is the all-reduce's.
ALL_GATHER, REDUCE_SCATTER = "all_gather", "reduce_scatter"
TITLES = {ALL_GATHER: "all-gather", REDUCE_SCATTER: "reduce-scatter", REDUCE_GRADIENTS: "all-reduce"}
ALL_TO_ALL = "all_to_all"
SWEPT = (ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL)

# A longer message reaches no more bandwidth, and only takes memory.
_LONGEST_ON_ACCELERATOR, _LONGEST_ON_CPU = 2**28, 2**26


@dataclass(frozen=True)
class Collective:
    purpose: str
    ranks: int  # of one group. Under HSDP several groups work at once
    length: int  # of the timed message, whole: what an all-gather gives, and a reduce-scatter takes
    element_bytes: int
    step_length: float  # of all the messages of one step

    @property
    def message_bytes(self) -> int:
        return self.length * self.element_bytes

    @property
    def bus_bytes(self) -> float:
        return bus_bytes(self.purpose, self.message_bytes, self.ranks)


@dataclass(frozen=True)
class Sweep:
    """What the ranks of `accept` are asked: each collective, over sizes that end with `judged_bytes`."""

    collectives: list[str]
    judged_bytes: int
    seconds: float  # for all repetitions together
    longest_s: float  # it stops before a size at which one call would take longer
    forces_ring: bool = False

    @property
    def sizes(self) -> list[int]:
        """From 1 KiB, each four times the last."""
        return [size for shift in range(40, -1, -2) if (size := self.judged_bytes >> shift) >= 2**10]


@dataclass(frozen=True)
class SweepPoint:
    collective: str
    asked_bytes: int
    message_bytes: int  # rounded down, so that the ranks have equal parts
    seconds: float  # of the slowest rank
    is_right: bool  # on all ranks
    wrong_values: int  # on this one


def bus_bytes(collective: str, message_bytes: int, ranks: int) -> float:
    """What a whole message sends over each rank's link, as nccl-tests counts it."""
    passes = 2 if collective in (ALL_REDUCE, REDUCE_GRADIENTS) else 1
    return message_bytes * passes * (ranks - 1) / ranks


def collectives_of(case: Case) -> dict[str, Collective]:
    """By purpose. Weights are gathered in the case's precision, and gradients are summed in fp32."""
    parameters, shards, found = case.workload.parameter_count(), case.shards, []
    longest = _LONGEST_ON_ACCELERATOR if case.device_kind.is_accelerator else _LONGEST_ON_CPU
    if shards > 1:
        layer = statistics.median_low(
            each.parameter_count for each in case.workload.backward_costs(case.size)
        )
        length, moved = max(1, min(layer, longest) // shards) * shards, parameters * case.batches_per_step
        weight_bytes = 2 if case.precision in ("bf16", "fp16") else 4
        # Weights are gathered for the forward pass, and again for the backward pass.
        found.append(Collective(ALL_GATHER, shards, length, weight_bytes, 2 * moved))
        found.append(Collective(REDUCE_SCATTER, shards, length, 4, moved))
    if (replicas := case.devices // shards) > 1:
        length = found[0].length // shards if found else min(parameters, longest)
        found.append(Collective(REDUCE_GRADIENTS, replicas, length, 4, parameters / shards))
    return {each.purpose: each for each in found}
