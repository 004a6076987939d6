"""Telling from the devices' hashes which of them compute wrongly. docs/accept-sdc.md has the rules."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from trainmark.spec.acceptance import FAIL, NOT_TESTED, PASS, Row
from trainmark.spec.sdc import (
    CERTAIN,
    DOUBTFUL,
    GEMM,
    MODEL,
    SDC,
    UNSEEDED,
    UNSEEDED_PYTHON,
    DeviceHashes,
    Repeats,
)
from trainmark.util.messages import join, msg

# A result that is one of two by a coin's toss differs in nearly half of its repeats, and noise in all.
_MOST_DIFFERING = 0.4
# So many repeats show that another's model is deterministic, if none differs and if some do.
_CLEAN_REPEATS, _MIXED_REPEATS = 8, 20
# Where it may not be, other devices must be clean for so many repeats, or be so unlikely to be by luck.
_WITNESS_REPEATS, _LUCK = 100, 1e-6
# More faulty hosts than both of these are less likely than a fault in the software.
_MOST_HOSTS, _MOST_HOST_SHARE = 2, 0.25

_Place = tuple[str, int]


@dataclass
class _Tally:
    """Of one test on one device, over all its runs."""

    determinism: str
    steps: int = 0
    repeats: int = 0
    differing: int = 0
    non_finite: int = 0

    def add(self, run: Repeats) -> None:
        self.determinism = DOUBTFUL if run.determinism == DOUBTFUL else self.determinism
        self.steps += run.steps
        self.repeats += run.steps - len(run.hashes)
        self.differing += run.differing
        self.non_finite += run.non_finite

    @property
    def mostly_repeats(self) -> bool:
        needed = 1 if self.determinism == CERTAIN else _MIXED_REPEATS if self.differing else _CLEAN_REPEATS
        return self.repeats >= needed and self.differing <= _MOST_DIFFERING * self.repeats


@dataclass
class _Test:
    """One test on all like devices."""

    name: str
    title: str
    tallies: dict[_Place, _Tally] = field(default_factory=dict)
    runs: list[tuple[_Place, Repeats]] = field(default_factory=list)
    is_void: bool = False  # its results say nothing about a device

    def add(self, place: _Place, run: Repeats) -> None:
        self.tallies.setdefault(place, _Tally(run.determinism)).add(run)
        self.runs.append((place, run))

    @property
    def determinism(self) -> str:
        found = {tally.determinism for tally in self.tallies.values()}
        return DOUBTFUL if DOUBTFUL in found else found.pop()


@dataclass
class _Findings:
    failures: dict[_Place, dict[str, tuple[str, bool]]] = field(default_factory=lambda: defaultdict(dict))
    agreeing: dict[_Place, dict[str, int]] = field(default_factory=lambda: defaultdict(dict))
    gaps: dict[str, None] = field(default_factory=dict)  # what could not be tested

    def fail(self, place: _Place, test: _Test, reason: str, drains: bool = True) -> None:
        known = self.failures[place].get(test.name)
        if not known or drains > known[1]:
            self.failures[place][test.name] = reason, drains


def judge_hashes(current: list[DeviceHashes], before_repair: list[DeviceHashes]) -> list[Row]:
    """A row for each device. What a GPU did before a repair counts for as long as that GPU is there."""
    places = {each.uuid: each for each in current if each.uuid}
    kept = [
        replace(each, host=now.host, device=now.device)
        for each in before_repair
        if each.uuid and (now := places.get(each.uuid))
    ]
    rows = list(_rows(current))
    if not kept:
        return rows
    failed = {(row.host, row.device) for row in rows if row.status == FAIL and row.drains}
    note = msg("That counts the test before the repair, since the same GPU is still there.")
    earlier = {
        (row.host, row.device): replace(row, reason=join(" ", [note, row.reason]))
        for row in _rows([*kept, *current])
        if row.status == FAIL and row.drains and (row.host, row.device) not in failed
    }
    return [earlier.pop((row.host, row.device), row) for row in rows] + list(earlier.values())


def _rows(records: list[DeviceHashes]) -> Iterator[Row]:
    tests, found = _tests(records), _Findings()
    for test in tests:
        _judge_repeats(test, found)
        if test.name not in UNSEEDED:
            _judge_non_finite(test, found)
    unsteady = set(found.failures)
    passed: dict[_Place, list[str]] = defaultdict(list)
    for test in tests:
        if not test.is_void and test.name not in UNSEEDED:
            _vote(test, found, unsteady)
            for place, tally in test.tallies.items():
                passed[place].append(msg("{:,} step(s) of {}", tally.steps, test.title))
    complete = {(each.host, each.device) for each in records if each.is_complete}
    for place in dict.fromkeys((each.host, each.device) for each in records):
        if failures := found.failures.get(place):
            drains = any(drains for _, drains in failures.values())
            reasons = [reason for reason, is_sure in failures.values() if is_sure == drains]
            remedy = msg("Have the device replaced, even if a second test passes.") if drains else None
            yield Row(SDC, *place, FAIL, join(" ", [*reasons, remedy]), drains=drains)
        elif place not in complete:  # the run's own failure has a row
            continue
        elif passed[place]:
            others = min(found.agreeing[place].values(), default=0)
            vote = msg("{:,} like device(s) agreed.", others) if others else None
            repeated = msg("It repeated itself bit for bit in {}.", join(" and ", passed[place]))
            yield Row(SDC, *place, PASS, join(" ", [repeated, vote]))
        else:
            yield Row(SDC, *place, NOT_TESTED, join(" ", found.gaps))
    if any(passed.values()) and found.gaps:
        yield Row(SDC, None, None, NOT_TESTED, join(" ", found.gaps))


def _tests(records: list[DeviceHashes]) -> list[_Test]:
    tests: dict[tuple[str, str, str], _Test] = {}
    present = {(each.kind, run.test) for each in records for run in each.tests}
    for each in records:
        runs = {run.test: run for run in each.tests}
        for name in UNSEEDED:  # seeds make no difference to steps that draw nothing
            if (each.kind, name) in present and MODEL in runs and each.is_complete:
                runs.setdefault(name, replace(runs[MODEL], differing=0))
        for name, run in runs.items():
            title = msg("GEMMs") if name == GEMM else each.model
            tests.setdefault((each.kind, name, title), _Test(name, title)).add((each.host, each.device), run)
    return list(tests.values())


def _judge_repeats(test: _Test, found: _Findings) -> None:
    """Each device against itself. The others only tell whether the test is deterministic."""
    tallies, determinism = test.tallies, test.determinism
    differing = {place: tally for place, tally in tallies.items() if tally.differing}
    hosts, all_hosts = ({host for host, _ in places} for places in (differing, tallies))
    is_alone, is_everywhere = len(tallies) == 1, len(differing) == len(tallies) > 1
    is_common = is_everywhere or len(hosts) > max(_MOST_HOSTS, _MOST_HOST_SHARE * len(all_hosts))
    steady = [tally.mostly_repeats for tally in tallies.values()]
    if determinism == CERTAIN:
        is_deterministic = is_alone or any(steady)
    elif determinism == DOUBTFUL and is_alone:
        # Models seldom draw from Python's generator. From PyTorch's they do, as for a rare stochastic depth.
        is_deterministic = any(steady) and test.name == UNSEEDED_PYTHON
    elif determinism == DOUBTFUL:
        is_deterministic = not is_common and _clean_devices_are_no_luck(test)
    else:
        is_deterministic = all(steady) if is_everywhere else any(steady)
    if differing and not is_deterministic:
        test.is_void = True
        if test.name not in UNSEEDED:
            gap = msg("No device repeats itself in {}, so those steps test nothing.", test.title)
            found.gaps[
                join(" ", [gap, msg("Give a deterministic --model.") if test.name == MODEL else None])
            ] = None
        return
    drains = determinism == CERTAIN or not is_common
    for place, tally in differing.items():
        reason = msg(
            "In {:,} of {:,} steps of {}, it gave another result for the same input.",
            tally.differing,
            tally.steps,
            test.title,
        )
        doubt = msg("So many devices did that the model may be at fault. Test again with a built-in --model.")
        found.fail(place, test, join(" ", [reason, None if drains else doubt]), drains)


def _clean_devices_are_no_luck(test: _Test) -> bool:
    """Whether they would have differed too, if the model's own randomness were the cause."""
    clean = sum(tally.repeats for tally in test.tallies.values() if not tally.differing)
    share = max(tally.differing / max(1, tally.steps) for tally in test.tallies.values())
    is_withdrawn = any(not run.steps for _, run in test.runs)
    return not is_withdrawn and (clean >= _WITNESS_REPEATS or (1 - share) ** clean < _LUCK)


def _judge_non_finite(test: _Test, found: _Findings) -> None:
    """A device that gives nothing but NaN repeats itself, whatever went into it."""
    finite = {run.inputs for _, run in test.runs if not run.non_finite}
    is_alone = len(test.tallies) == 1 and test.determinism == CERTAIN
    for place, run in test.runs:
        if run.non_finite == run.steps and (is_alone or run.inputs in finite):
            found.fail(place, test, msg("Its results of {} are not finite.", test.title))
    if all(run.non_finite == run.steps for _, run in test.runs):
        test.is_void = True
        found.gaps[msg("No device has a finite result of {}, so those steps test nothing.", test.title)] = (
            None
        )


def _vote(test: _Test, found: _Findings, unsteady: set[_Place]) -> None:
    """On each input's usual result. A device that has differed from itself has no say."""
    ballots: dict[tuple[str, int], dict[str, set[_Place]]] = defaultdict(lambda: defaultdict(set))
    for place, run in test.runs:
        for index, result in enumerate(run.hashes if place not in unsteady else []):
            ballots[run.inputs, index][result].add(place)
    compared: set[_Place] = set()
    for ballot in ballots.values():
        first, *others = sorted(ballot.values(), key=len, reverse=True)
        voters = first.union(*others)
        if len(first) == 1 and len(voters) > 2 and test.determinism != CERTAIN:
            continue  # the model depends on its process
        if len(voters) > 1:
            compared |= voters
        if others and len(first) == len(others[0]):
            reason = msg(
                "{:,} like device(s) disagree on {}, and no result has a majority. So none is drained. "
                "Test them beside one more like device to find the wrong one.",
                len(voters),
                test.title,
            )
            for place in voters:
                found.fail(place, test, reason, drains=False)
            continue
        for place in first:
            found.agreeing[place][test.name] = max(found.agreeing[place].get(test.name, 0), len(first) - 1)
        for place in set().union(*others):
            reason = msg("Its result of {} differs from that of {:,} like device(s).", test.title, len(first))
            found.fail(place, test, reason)
    if not compared and test.determinism != CERTAIN and len(test.tallies.keys() - unsteady) > 1:
        gap = msg("Devices could not vote on {}: each has its own weights, batches or results.", test.title)
        found.gaps[gap] = None
