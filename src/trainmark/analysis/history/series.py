"""Sorting the cases of many results into series."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import date, datetime

from trainmark.analysis.comparison import WORK, with_implied
from trainmark.analysis.differences import TAG_PREFIX, environment_of, settings_of
from trainmark.results.model import CaseResult, RunResult
from trainmark.spec.outcome import OK
from trainmark.util.errors import UsageError, suggest

HOST, DEVICE, SWITCHES = "host", "device_name", "switches"
# These change with the code and the host, which are what a history is to show.
_MAY_CHANGE = ("workload_fingerprint", "cores_per_device")
# What the user asked for. A case with another value is another series.
_IDENTITY = (
    *("tool", "framework", "profile", "sharding", "activation_checkpointing", "recipe"),
    *(name for name in WORK if name not in _MAY_CHANGE),
)
ALLOWABLE = (*_IDENTITY, *_MAY_CHANGE, SWITCHES, HOST, DEVICE)
# Hosts that take turns and have fewer results each are a scheduler's pool.
_RESULTS_OF_A_HOST = 10


@dataclass(frozen=True, eq=False)
class Point:
    """One case of one result."""

    folder: str  # or its first log
    started: datetime
    case: CaseResult  # without its runs' steps, since a history holds thousands
    settings: dict[str, str]
    environment: dict[str, str]  # with its tags

    @classmethod
    def of(cls, case: CaseResult, folder: str, started: datetime) -> "Point":
        hosts = {HOST: ", ".join(sorted(case.hosts))} if case.hosts else {}
        runs = [
            RunResult(run.source, run.status, run.code, run.message, run.images_per_second)
            for run in case.runs
        ]
        light = replace(case, runs=runs, machine=None, host_records={}, invoked_at=started.timestamp())
        return cls(folder, started, light, settings_of(case), environment_of(case) | hosts)

    @property
    def throughput(self) -> float:
        """In its case's unit. 0 if it has none."""
        return (self.case.images_per_second or 0.0) * self.case.unit.per_sample

    @property
    def has_failed(self) -> bool:
        return self.case.status != OK or self.case.is_broken or not self.throughput

    def fact(self, name: str) -> str | None:
        return (
            self.environment.get(TAG_PREFIX + name) or self.environment.get(name) or self.settings.get(name)
        )


@dataclass(frozen=True)
class Group:
    points: list[Point]  # from the oldest
    names: tuple[str, ...]  # of the facts that part it from others of the same case


def groups_of(
    points: Iterable[Point], by: Iterable[str] = (), allowed: frozenset[str] = frozenset()
) -> list[Group]:
    ordered = sorted(points, key=lambda point: point.started)
    names, allowed = tuple(_known(name, ordered) for name in by), with_implied(allowed)
    groups: dict[Hashable, dict[Hashable, Point]] = {}
    models = _first_names(ordered)
    for point in ordered:
        # A copied folder would pass for a night with no noise.
        mark = point.started, tuple(point.case.throughputs), point.has_failed, *point.settings.values()
        key = _identity(point, models[point.case.model], allowed), *map(point.fact, names)
        groups.setdefault(key, {}).setdefault((mark, point.fact(HOST)), point)
    return [part for group in groups.values() for part in _parted(Group([*group.values()], names), allowed)]


def _known(name: str, points: list[Point]) -> str:
    facts = {fact.removeprefix(TAG_PREFIX) for point in points for fact in point.environment | point.settings}
    for spelling in (name.removeprefix(TAG_PREFIX), name.lower().replace("-", "_")):
        if spelling in facts:
            return spelling
    tags = {key for point in points for key in point.case.tags}
    raise UsageError(
        f"No result has {name!r:.60}, which --by names. {suggest(name, [*sorted(tags), HOST, DEVICE])}"
    )


def _first_names(points: list[Point]) -> dict[str | None, str | None]:
    """A user's model goes by its path. In another checkout, its fingerprint shows that it is the same."""
    names: dict[str | None, str | None] = {}
    by_code: dict[str, str | None] = {}
    for case in (point.case for point in points):
        code = case.spec.workload_fingerprint if case.spec and case.spec.external else None
        name = names.setdefault(case.model, by_code.get(code, case.model) if code else case.model)
        if code:
            by_code.setdefault(code, name)
    return names


def _identity(point: Point, model: str | None, allowed: frozenset[str]) -> Hashable:
    spec, facts = point.case.spec, {name: point.settings.get(name) for name in _IDENTITY} | {"model": model}
    if spec:
        facts["batch_size"] = str(spec.batch_size)  # not what a search for the largest found
        facts["global_batch"] = None
        facts[SWITCHES] = str(sorted((spec.switch_overrides | spec.options).items()))
    return point.case.unit.noun, *(value for name, value in facts.items() if name not in allowed)


def _parted(group: Group, allowed: frozenset[str]) -> Iterator[Group]:
    """A value that replaces another is a change. Values that are measured side by side are two series."""
    points = group.points
    settings = dict.fromkeys(name for point in points for name in point.settings)
    # The fast paths are left out, since the check may choose others on any night.
    chosen = dict.fromkeys([DEVICE, *(name for point in points for name in point.case.settings), HOST])
    shares_a_result = len({point.folder for point in points}) < len(points)
    fitting = itertools.chain(
        (name for name in settings if shares_a_result and _differs_in_a_result(points, name)),
        (name for name in chosen if name not in allowed and _runs_side_by_side(points, name)),
    )
    if (name := next(fitting, None)) is None:
        yield group
        return
    parts: dict[str | None, list[Point]] = {}
    for point in points:
        parts.setdefault(_value(point, name), []).append(point)
    for part in parts.values():
        yield from _parted(Group(part, (*group.names, name)), allowed)


def _value(point: Point, name: str) -> str | None:
    return (point.environment if name == HOST else point.settings).get(name)


def _differs_in_a_result(points: list[Point], name: str) -> bool:
    return len({(point.folder, _value(point, name)) for point in points}) > len({p.folder for p in points})


def _runs_side_by_side(points: list[Point], name: str) -> bool:
    values = [_value(point, name) for point in points]
    if (kinds := len(set(values))) == 1:
        return False
    take_turns = sum(a != b for a, b in itertools.pairwise(values)) > 2 * kinds
    if take_turns and (name == DEVICE or (name == HOST and len(values) >= _RESULTS_OF_A_HOST * kinds)):
        return True
    days: dict[str | None, set[date]] = {}
    for point, value in zip(points, values, strict=True):
        days.setdefault(value, set()).add(point.started.date())
    lasting = [each for each in days.values() if len(each) > 1]  # a container has a new name each time
    counts = Counter(day for each in lasting for day in each)
    return any(sum(counts[day] > 1 for day in each) >= max(2, len(each) / 2) for each in lasting)
