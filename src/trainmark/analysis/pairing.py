"""Which case of one result goes with which of another, in time that grows with the number of cases."""

import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace

from trainmark.analysis.differences import settings_of
from trainmark.results.model import CaseResult, RunResult
from trainmark.results.record import joined_tags
from trainmark.spec.outcome import OK

# So many cases of each side are compared with each other at a time.
_AT_ONCE = 32


def pooled(cases: list[CaseResult]) -> list[CaseResult]:
    """Several results of one case on one machine are one set of launches."""
    pools: dict[Hashable, list[CaseResult]] = {}
    for case in cases:
        key = frozenset(settings_of(case).items()), frozenset(case.environment.items())
        pools.setdefault(key, []).append(case)
    return [
        replace(
            pool[0],
            runs=_without_copies([run for case in pool for run in case.runs]),
            status=next((case.status for case in pool if case.status != OK), OK),
            tags=joined_tags(case.tags for case in pool),
            warnings=list(dict.fromkeys(warning for case in pool for warning in case.warnings)),
        )
        for pool in pools.values()
    ]


def _without_copies(runs: list[RunResult]) -> list[RunResult]:
    """A copied folder or log would pass for repeats that have no noise."""
    kept: dict[Hashable, RunResult] = {}
    for number, run in enumerate(runs):
        marks = run.started_at, run.images_per_second
        kept.setdefault(marks if all(marks) else number, run)
    return list(kept.values())


@dataclass(frozen=True, eq=False)
class _Entry:
    case: CaseResult
    settings: dict[str, str]


def paired(
    base_cases: list[CaseResult], new_cases: list[CaseResult], work: set[str]
) -> list[tuple[CaseResult | None, CaseResult | None]]:
    """The most alike pair up first, and above all those that agree in the settings named by `work`."""
    bases, news = ([_Entry(case, settings_of(case)) for case in side] for side in (base_cases, new_cases))
    names = _shared_settings(bases, news)
    has_several_frameworks = any(len({each.case.framework for each in side}) > 1 for side in (bases, news))

    def values(entry: _Entry) -> tuple[str, ...]:
        return tuple(entry.settings.get(name, "") for name in names)

    keys: list[Callable[[_Entry], Hashable]] = [
        lambda entry: (values(entry), frozenset(entry.case.environment.items())),
        values,
        lambda entry: tuple(entry.settings.get(name) for name in names if name in work),
        lambda entry: None,
    ]
    partners: dict[_Entry, _Entry] = {}
    for key in keys:
        taken = partners.keys() | partners.values()
        groups: dict[Hashable, tuple[list[_Entry], list[_Entry]]] = {}
        for side, entries in enumerate((bases, news)):
            for entry in sorted((each for each in entries if each not in taken), key=values):
                group = key(entry), has_several_frameworks and entry.case.framework
                groups.setdefault(group, ([], []))[side].append(entry)
        for before, after in groups.values():
            partners.update(_nearest(deque(before), deque(after), work))
    taken = set(partners.values())
    return [
        *((base.case, partners[base].case if base in partners else None) for base in bases),
        *((None, new.case) for new in news if new not in taken),
    ]


def _shared_settings(bases: list[_Entry], news: list[_Entry]) -> list[str]:
    """The settings with a value that both sides have, and those with the most such values first."""
    shared = {
        name: len({each.settings.get(name) for each in bases} & {each.settings.get(name) for each in news})
        for name in dict.fromkeys(name for each in bases + news for name in each.settings)
    }
    return sorted(filter(shared.get, shared), key=lambda name: -shared[name])


def _nearest(bases: deque[_Entry], news: deque[_Entry], work: set[str]) -> Iterator[tuple[_Entry, _Entry]]:
    """Both sides are sorted by their settings, so alike cases come up at about the same time."""
    while bases and news:
        few = [[side.popleft() for _ in range(min(len(side), _AT_ONCE))] for side in (bases, news)]
        taken: set[_Entry] = set()
        pairs = itertools.product(few[0], few[1])
        for base, new in sorted(pairs, key=lambda pair: _distance(pair[0], pair[1], work)):
            if taken.isdisjoint((base, new)):
                taken |= {base, new}
                yield base, new
        for side, entries in zip((bases, news), few, strict=True):
            side.extendleft(entry for entry in reversed(entries) if entry not in taken)


def _distance(base: _Entry, new: _Entry, work: set[str]) -> tuple[int, int]:
    names = {name for name, _ in base.settings.items() ^ new.settings.items()}
    return len(names & work), len(names)
