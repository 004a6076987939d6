"""Searching workers, batch size and switches, one at a time, until the time is up."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from trainmark.analysis import throughput
from trainmark.analysis.diagnosis import Diagnosis
from trainmark.analysis.diagnosis.advice import INPUT
from trainmark.config.settings import WINDOW_SETTINGS, Settings
from trainmark.config.suitefile import suite_text
from trainmark.config.values import as_text
from trainmark.launch.cluster.agents import Cluster
from trainmark.plan.jobs import cannot_fit, make_job
from trainmark.plan.planning import Plan
from trainmark.results.reading import OUTCOME_FILE, read_run
from trainmark.results.record import RunRecord
from trainmark.results.units import unit_of
from trainmark.runners.diagnose.stages import replanned
from trainmark.runners.scratch import scratch_run
from trainmark.runners.tuning.tuner import Tuner
from trainmark.spec.job import MEASURE, Case
from trainmark.spec.switches import flag_of
from trainmark.util.errors import CheckFailure, UsageError
from trainmark.util.files import write_record
from trainmark.util.output import print_note
from trainmark.util.units import counted

# A change must win by this much twice, the second time against a fresh run of the best so far.
_MIN_GAIN = 1.02
_SLOW_TO_TRY = ("compile", "xla")
_NOT_FOR_A_SUITE = (*WINDOW_SETTINGS, "repeats", "node_rank", "detach", "tag")

# From the best case so far, the settings to try. None says that it has no such move.
Move = Callable[[Case], dict[str, Any] | None]


@dataclass(frozen=True)
class Trial:
    changes: dict[str, Any]
    images_per_second: float | None
    failure: str | None


@dataclass
class Search:
    changes: dict[str, Any] = field(default_factory=dict)
    gain: float = 1.0  # from the confirming runs alone, which are free of selection bias
    trials: list[Trial] = field(default_factory=list)
    is_complete: bool = False

    def describe(self) -> str:
        gain = f"{_as_flags(self.changes)} gains {self.gain - 1:.0%}"
        best = gain if self.changes else "nothing was faster"
        rest = "" if self.is_complete else " It ended before it had tried everything."
        return f"The search made {counted(len(self.trials), 'run')}: {best}.{rest}"


class _OutOfTime(Exception):
    pass


class Searcher:
    def __init__(self, request: Settings, plan: Plan, cluster: Cluster | None, tuner: Tuner) -> None:
        self._request, self._plan, self._cluster, self._tuner = request, plan, cluster, tuner
        self.found, self._deadline = Search(), 0.0
        self._runs: list[RunRecord] = []

    def search(self, diagnosis: Diagnosis, seconds: float) -> None:
        """After Ctrl-C, as when the time is up, what it has found so far still holds."""
        print_note("Searching")
        self._deadline = time.monotonic() + seconds
        best, tried = throughput.images_per_second(diagnosis.stages.all_devices), [diagnosis.stages.case]
        self._runs.append(diagnosis.stages.all_devices)
        with contextlib.suppress(_OutOfTime, KeyboardInterrupt):
            for move in _moves(diagnosis):
                while (
                    (change := move(self._best_case())) and (case := self._case(change)) and case not in tried
                ):
                    tried.append(case)
                    if not (faster := self._confirmed_throughput(change, best)):
                        break
                    best = faster
            self.found.is_complete = True

    def best_suite(self) -> str:
        case = self._best_case()
        best = self._request | Settings(workers=case.workers if case.loader else None)
        return suite_text((best | Settings.of(self.found.changes)).without(*_NOT_FOR_A_SUITE))

    def _best_case(self) -> Case:
        return self._plan_with({}).cases[0]

    def _confirmed_throughput(self, change: dict[str, Any], best: float) -> float | None:
        if self._measure(change) < _MIN_GAIN * best:
            return None
        before, after = self._measure({}), self._measure(change)
        if not before or after < _MIN_GAIN * before:
            return None
        self.found.changes |= change
        self.found.gain *= after / before
        return after

    def _plan_with(self, change: dict[str, Any]) -> Plan:
        plan = replanned(self._plan, [self._request | Settings.of(self.found.changes | change)])
        return self._tuner.tune(plan, self._check_time) if change else self._tuner.tune(plan)

    def _case(self, change: dict[str, Any]) -> Case | None:
        try:
            return self._plan_with(change).cases[0]
        except (UsageError, CheckFailure):  # the settings exclude each other, or their check fails
            return None

    def _measure(self, change: dict[str, Any]) -> float:
        """0 for a run that fails."""
        self._check_time()
        plan, changes = self._plan_with(change), self.found.changes | change
        job = make_job(plan, 0, MEASURE, plan.cases[0].batch_size or 1, self._runs)
        refusal = cannot_fit(plan, job)
        with scratch_run(job, self._check_time, self._cluster, refusal) as (folder, outcome):
            write_record(folder / OUTCOME_FILE, outcome)
            self._runs.append(run := read_run(folder))
        speed = throughput.images_per_second(run) if run.succeeded else None
        self.found.trials.append(Trial(changes, speed, run.outcome.code))
        result = unit_of(job.case).describe(speed) if speed else run.outcome.code
        print_note(f"  {_as_flags(changes)}: {result}")
        return speed or 0.0

    def _check_time(self, *_: object) -> None:
        if time.monotonic() > self._deadline:
            raise _OutOfTime


def _as_flags(changes: dict[str, Any]) -> str:
    return " ".join(f"{flag_of(name)} {as_text(value)}" for name, value in changes.items()) or "as given"


def _moves(diagnosis: Diagnosis) -> list[Move]:
    """The likeliest first. A move that wins is made again."""
    job, switches = diagnosis.stages.all_devices.job, diagnosis.stages.case.switches
    most_workers = 2 * len(job.cpus(0))

    def scaled(name: str, factor: float, lowest: int, highest: int) -> Move:
        def move(case: Case) -> dict[str, Any] | None:
            value = int(getattr(case, name) * factor)
            return {name: value} if lowest <= value <= highest else None

        return move

    def flipped(name: str) -> Move:
        return lambda case: None if name in case.switch_overrides else {name: not case.switches[name]}

    workers = [scaled("workers", factor, 1, most_workers) for factor in (2, 0.5)]
    smallest = 1 if job.case.family.takes_tokens else 2
    batches = [scaled("batch_size", factor, smallest, 16 * job.batch_size) for factor in (2, 0.5)]
    is_starved = diagnosis.advice[0].code == INPUT
    names = sorted(switches, key=lambda name: (name in _SLOW_TO_TRY, switches[name]))
    sizes = [*workers, *batches] if is_starved else [*batches, *workers]
    return [lambda case: {"profile": "tuned"}, *sizes, *map(flipped, names)]
