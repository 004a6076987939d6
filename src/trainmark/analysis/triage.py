"""Where the time of a step moved between two results, and how their memory, clocks and power did."""

import statistics
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass

from trainmark.analysis.diagnosis.breakdown import critical_path, measured_update_s
from trainmark.results.model import CaseResult, RunResult
from trainmark.results.record import RunRecord

INPUT, COMPUTE, COMMUNICATION, STRAGGLERS = "input", "compute", "communication", "stragglers"
# Where the runs do not tell the parts apart.
COMMUNICATION_AND_UPDATE, OTHER = "communication_and_update", "other"

OneDeviceRuns = Mapping[Hashable, RunRecord]


@dataclass(frozen=True)
class Resources:
    """Clocks are the slowest GPU's, the temperature is the hottest one's, and power is of all together."""

    peak_memory_bytes: int | None
    sm_clock_mhz: float | None
    memory_clock_mhz: float | None
    power_w: float | None
    temperature_c: float | None
    throttle_reasons: list[str] | None


@dataclass(frozen=True)
class Triage:
    """Each pair is BASE's, then NEW's."""

    step_s: dict[str, tuple[float, float]]  # by part, of those that both sides measured
    resources: tuple[Resources, Resources]
    is_rescaled: bool  # NEW's steps do other work, so its times are for the work of one of BASE's

    @property
    def change_s(self) -> float:
        return sum(new - base for base, new in self.step_s.values())

    @property
    def largest_move(self) -> str | None:
        """The part that moved furthest in the direction of the whole step."""
        moves = {name: (new - base) * self.change_s for name, (base, new) in self.step_s.items()}
        return max(moves, key=moves.__getitem__) if self.change_s else None


def one_device_runs(cases: Iterable[CaseResult]) -> OneDeviceRuns:
    """They show how long the update takes, which on several devices is timed with the all-reduce."""
    return {_family(run): run for case in cases if case.devices == 1 for run in case.successful_records}


def _family(run: RunRecord) -> Hashable:
    case = run.job.case
    return run.folder.parent, case.scaling_key(), frozenset(case.switches.items())


def triage(base: CaseResult, new: CaseResult, alone: OneDeviceRuns) -> Triage:
    resources = _resources(base), _resources(new)
    work = [(case.images_per_step or 0) * case.unit.per_sample for case in (base, new)]
    sides = [[_parts(case, run, alone) for run in case.successful_runs] for case in (base, new)]
    # The finest split that every run has.
    if not (levels := min(len(run) for side in sides for run in side)):
        return Triage({}, resources, False)
    before, after = (_means([run[levels - 1] for run in side]) for side in sides)
    scale = work[0] / work[1]
    step_s = {name: (before.get(name, 0.0), scale * after.get(name, 0.0)) for name in before | after}
    return Triage(step_s, resources, scale != 1)


def _means(runs: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.fmean(run[name] for run in runs) for name in runs[0]}


def _parts(case: CaseResult, run: RunResult, alone: OneDeviceRuns) -> list[dict[str, float]]:
    """A step's seconds, in ever finer splits, as far as the run has them."""
    if not (run.images_per_second and case.images_per_step) or run.data_wait_share is None:
        return []
    step_s, record = case.images_per_step / run.images_per_second, run.record
    splits = [{INPUT: step_s * run.data_wait_share, OTHER: step_s * (1 - run.data_wait_share)}]
    is_whole = record and record.steps and all(len(rank.step_s) == record.steps for rank in record.ranks)
    if not (record and is_whole and sum(path := critical_path(record))):
        return splits
    # So that the parts add up to the step that the throughput stands for.
    scale = step_s / sum(path)
    wait, compute, lag, tail = (scale * each for each in path)
    splits.append({INPUT: wait, COMPUTE: compute, COMMUNICATION_AND_UPDATE: tail, STRAGGLERS: lag})
    if case.devices == 1:
        splits.append({INPUT: wait, COMPUTE: compute + tail})
    elif (measured := measured_update_s(record, alone.get(_family(record)))) is not None:
        update = min(tail, scale * measured)
        splits.append({INPUT: wait, COMPUTE: compute + update, COMMUNICATION: tail - update, STRAGGLERS: lag})
    return splits


def _resources(case: CaseResult) -> Resources:
    ranks = [rank for run in case.successful_records for rank in run.ranks]

    def over_gpus(name: str, extreme: Callable[[list[float]], float]) -> float | None:
        by_rank: dict[int, list[float]] = {}
        for rank in ranks:
            known = [value for each in rank.gpu_window_samples if (value := getattr(each, name)) is not None]
            by_rank.setdefault(rank.rank, []).extend(known)
        is_whole = by_rank and all(by_rank.values())
        return extreme([statistics.median(each) for each in by_rank.values()]) if is_whole else None

    samples = [each for rank in ranks for each in rank.gpu_window_samples]
    return Resources(
        case.peak_memory_bytes or None,
        over_gpus("sm_clock_mhz", min),
        over_gpus("memory_clock_mhz", min),
        case.median(lambda run: run.power_w),
        over_gpus("temperature_c", max),
        sorted({reason for each in samples for reason in each.throttle_reasons}) if samples else None,
    )
