"""Splitting a step's time along its critical path: that of the rank whose gradients came last."""

import statistics
from dataclasses import astuple, dataclass

from trainmark.analysis import throughput
from trainmark.analysis.diagnosis.stages import Stages
from trainmark.results.record import RunRecord
from trainmark.spec.collectives import ALL_GATHER, REDUCE_SCATTER

# On one device these run the step as one graph, so the update is timed as the rest minus the all-reduce.
_SINGLE_GRAPH_FRAMEWORKS = ("tensorflow", "horovod", "mindspore")


@dataclass(frozen=True)
class Breakdown:
    """The mean seconds of a step."""

    compute_s: float
    input_s: float
    communication_s: float  # the part that compute does not hide
    slowest_rank_s: float

    @property
    def step_s(self) -> float:
        return self.compute_s + self.input_s + self.communication_s + self.slowest_rank_s


def break_down(run: RunRecord, stages: Stages) -> Breakdown:
    waits, computes, lags, tails = critical_path(run)
    # After its gradients a rank all-reduces and updates. Alone, it only updates.
    alone = run if len(run.ranks) == 1 else stages.one_device or stages.synthetic
    update_s = min(tails, statistics.fmean(step[-1] for step in _steps(alone))) if alone else 0.0
    if len(run.ranks) > 1 and run.job.case.framework in _SINGLE_GRAPH_FRAMEWORKS and stages.all_reduce_s:
        update_s = max(0.0, tails - stages.all_reduce_s)
    if sharded := _sharded_update_s(run):
        update_s = min(tails, *sharded)
    decoding_s = _decoding_s(run, stages, computes + update_s)
    return Breakdown(computes + update_s - decoding_s, waits + decoding_s, tails - update_s, lags)


def critical_path(run: RunRecord) -> list[float]:
    """The means of `_steps`: the wait for input, compute, the lag, and what follows the last gradient."""
    return [statistics.fmean(each) for each in zip(*_steps(run), strict=True)]


def measured_update_s(run: RunRecord, one_device: RunRecord | None) -> float | None:
    """How much of what follows the last gradient is the optimizer's, where the runs show it."""
    if sharded := _sharded_update_s(run):
        return min(sharded)
    if len(run.ranks) == 1:
        return critical_path(run)[-1]
    is_split = run.job.case.framework not in _SINGLE_GRAPH_FRAMEWORKS and not run.job.case.training
    return critical_path(one_device)[-1] if one_device and is_split else None


def exposed_collectives(run: RunRecord, breakdown: Breakdown) -> dict[str, float]:
    """A sharded step's communication by collective, split as it is on the rank that waits least."""
    waits = [astuple(rank.sharding_waits) for rank in run.ranks if rank.sharding_waits]
    if not sum(least := min(waits, key=sum, default=())):
        return {}
    shares = zip((ALL_GATHER, REDUCE_SCATTER), least, strict=True)
    return {name: breakdown.communication_s * seconds / sum(least) for name, seconds in shares}


def slowest_rank(run: RunRecord) -> tuple[int, float]:
    """The rank that computes longest, and its time over the typical rank's."""
    seconds = [sum(rank.compute_s) for rank in run.ranks]
    return seconds.index(max(seconds)), max(seconds) / (statistics.median_low(seconds) or 1)


def _sharded_update_s(run: RunRecord) -> list[float]:
    """For each rank, what a step leaves beside its input, its passes and its collectives."""
    return [
        max(0.0, sum(rank.step_s) - sum(rank.wait_s) - sum(rank.compute_s) - sum(astuple(waits))) / run.steps
        for rank in run.ranks
        if (waits := rank.sharding_waits)
    ]


def _steps(run: RunRecord) -> list[tuple[float, float, float, float]]:
    """For each step: the last rank's wait, a typical compute, the last rank's lag behind it, and the rest."""
    steps = []
    for step in range(run.steps):
        last = max(run.ranks, key=lambda rank: rank.wait_s[step] + rank.compute_s[step])
        wait, compute = last.wait_s[step], last.compute_s[step]
        typical = min(compute, statistics.median_low(rank.compute_s[step] for rank in run.ranks))
        steps.append((wait, typical, compute - typical, max(0.0, last.step_s[step] - wait - compute)))
    return steps


def _decoding_s(run: RunRecord, stages: Stages, compute_s: float) -> float:
    """On a CPU the loader takes time from the step's own cores: at most what it needs alone."""
    case, supply = run.job.case, stages.loader_images_per_second
    if case.device_kind.is_accelerator or not supply or not stages.synthetic:
        return 0.0
    needed_s = stages.all_devices.job.global_batch / supply * min(1, case.workers / case.cores_per_device)
    excess_s = compute_s - throughput.window_s(stages.synthetic) / stages.synthetic.steps
    return max(0.0, min(excess_s, needed_s))
