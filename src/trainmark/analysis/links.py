"""Telling the slow end of a link, by pairing hosts anew. `doctor` and `accept` share it.

A pair is as slow as its slower end. So one good figure clears both ends, and a host is to blame only if
it is slow with two partners that are cleared.
"""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# One TCP stream's bandwidth varies with the cores that carry it, and sockets' collectives with it.
LINK_TOLERANCE = 0.6
MOST_EXTRA_ROUNDS = 5
# A slow host; a pair that is slow only together; a slow figure of which either end may be the cause;
# and a host whose only partners were slow hosts, so that nothing is known of it.
SLOW_HOST, SLOW_PAIR, UNTOLD, NO_PARTNER = "slow_host", "slow_pair", "untold", "no_partner"
_WITNESSES, _TRIES = 2, 3
# How many hosts are considered as one's partner, which keeps a round's planning linear.
_CANDIDATES = 16

Edge = tuple[str, str]


class End(NamedTuple):
    host: str
    receives: bool = False  # only where the two directions are measured apart


class LinkFault(NamedTuple):
    kind: str
    end: End
    edge: Edge  # that gave the value
    value: float  # the best of its tries
    limit: float
    usual: float
    partners: list[str]  # of a slow host, those that are cleared

    @property
    def host(self) -> str:
        return self.end.host


@dataclass
class Links:
    """One metric's figures of pairs. A pair that failed has 0."""

    tolerance: float | None  # below the median of the like ends' best figures
    floors: Mapping[End, float] = field(default_factory=dict)  # whatever the others do
    models: Mapping[str, str] = field(default_factory=dict)  # by host. Only equal ones are compared
    is_directed: bool = False
    by_pair: dict[tuple[End, End], list[float]] = field(default_factory=dict)
    by_end: dict[End, list[tuple[End, float]]] = field(default_factory=dict)  # with each try's partner

    def add(self, figures: Mapping[Edge, float]) -> None:
        for (first, second), value in figures.items():
            one, other = End(first), End(second, self.is_directed)
            pair = (other, one) if (other, one) in self.by_pair else (one, other)
            self.by_pair.setdefault(pair, []).append(value)
            self.by_end.setdefault(one, []).append((other, value))
            self.by_end.setdefault(other, []).append((one, value))

    def standing(self) -> "Standing":
        return Standing(self, 0.5)


class Standing:
    """What the figures so far say, where the usual speed is that quantile of the ends' best."""

    def __init__(self, links: Links, quantile: float) -> None:
        self._links, self._tries = links, links.by_end
        self.best = {end: max(value for _, value in tries) for end, tries in self._tries.items()}
        groups = {end: (end.receives, links.models.get(end.host)) for end in self.best}
        alike: dict[object, list[float]] = {}
        for end, value in self.best.items():
            alike.setdefault(groups[end], []).extend([value] if value else [])
        usual = {group: _quantile(values or [0.0], quantile) for group, values in alike.items()}
        self._usual = {end: usual[group] for end, group in groups.items()}
        share = 0.0 if links.tolerance is None else 1 - links.tolerance
        self._limits = {
            end: max(share * usual, links.floors.get(end, 0.0), math.ulp(0))
            for end, usual in self._usual.items()
        }
        self.cleared = {end for end, value in self.best.items() if value >= self._limits[end]}

    def is_slow(self, pair: tuple[End, End]) -> bool:
        return max(self._links.by_pair[pair]) < min(self._limits[end] for end in pair)

    def is_to_blame(self, end: End) -> bool:
        is_proven = len(self._witnesses(end)) >= _WITNESSES and len(self._tries[end]) >= _TRIES
        return is_proven and end not in self.cleared

    def faults(self) -> list[LinkFault]:
        found = []
        for end in self._suspects():
            other, value = max(self._tries[end], key=lambda each: each[1])
            partners, kind = self._partners(end), UNTOLD
            if self.is_to_blame(end):
                partners, kind = self._witnesses(end), SLOW_HOST
            elif all(map(self.is_to_blame, partners)):
                kind = NO_PARTNER
            names, limit = [each.host for each in partners], self._limits[end]
            found.append(LinkFault(kind, end, _edge(end, other), value, limit, self._usual[end], names))
        for pair in self._slow_pairs():
            end, value = min(pair, key=self._limits.__getitem__), max(self._links.by_pair[pair])
            found.append(
                LinkFault(SLOW_PAIR, end, _edge(*pair), value, self._limits[end], self._usual[end], [])
            )
        return found

    def pair_up(self, busy: set[str], shuffle: Callable[[list[End]], None]) -> Iterator[Edge]:
        """The pairs that would tell most. It adds their hosts to `busy`."""

        def paired(one: End, other: End) -> Edge:
            busy.update((one.host, other.host))
            return _edge(one, other)

        # Those that have met no cleared partner come first, since they may be healthy.
        suspects = [end for end in self._suspects() if not self.is_to_blame(end)]
        suspects.sort(key=lambda end: len(self._witnesses(end)))
        fastest = sorted((end for end in self.best if end in self.cleared), key=self.best.__getitem__)
        pools = self._by_partner(fastest)
        for end in suspects:
            if other := self._take_new(end, pools[end.receives], busy, self._limits[end]):
                yield paired(end, other)
        # Without any cleared host, the fault is most likely everyone's, and more rounds would tell nothing.
        suspects = [end for end in suspects if self.cleared or len(self._tries[end]) <= _TRIES]
        shuffle(suspects)
        pools = self._by_partner(suspects)
        for end in suspects:
            if other := self._take_new(end, pools[end.receives], busy, 0.0):
                yield paired(end, other)
        again = [
            (end, other)
            for end in suspects
            if len(self._tries[end]) < _TRIES
            for other in self._witnesses(end) or self._partners(end)
        ]
        again += [pair for pair in self._slow_pairs() if len(self._links.by_pair[pair]) < _TRIES]
        for one, other in again:
            if busy.isdisjoint((one.host, other.host)):
                yield paired(one, other)

    def _suspects(self) -> list[End]:
        return [end for end in self.best if end not in self.cleared]

    def _slow_pairs(self) -> list[tuple[End, End]]:
        return [pair for pair in self._links.by_pair if self.cleared.issuperset(pair) and self.is_slow(pair)]

    def _partners(self, end: End) -> list[End]:
        return list(dict.fromkeys(other for other, _ in self._tries[end]))

    def _witnesses(self, end: End) -> list[End]:
        """Its partners that have shown the speed which it lacks."""
        cleared = (other for other in self._partners(end) if other in self.cleared)
        return [other for other in cleared if self.best[other] >= self._limits[end]]

    def _by_partner(self, ends: list[End]) -> dict[bool, list[End]]:
        """By whether their partner receives."""
        senders, receivers = ([end for end in ends if end.receives == each] for each in (False, True))
        return {True: senders, False: receivers if self._links.is_directed else senders}

    def _take_new(self, end: End, pool: list[End], busy: set[str], least: float) -> End | None:
        """Removes a free one that it has not met from the pool's tail."""
        if end.host in busy:
            return None
        met, passed_over, found = self._partners(end), list[End](), None
        while pool and not found and len(passed_over) < _CANDIDATES:
            if (other := pool.pop()).host in busy:
                continue
            if other.host == end.host or other in met or self.best[other] < least:
                passed_over.append(other)
            else:
                found = other
        pool += reversed(passed_over)
        return found


def pair_rounds(first: Iterable[list[Edge]], metrics: Sequence[Links]) -> Iterator[list[Edge]]:
    """The first rounds, and then those that the figures call for. Add each round's before the next."""
    yield from first
    shuffle = random.Random(0).shuffle
    for _ in range(MOST_EXTRA_ROUNDS):
        busy: set[str] = set()
        # A bad host slows both its neighbours' figures, so a few of them can pull the median down.
        edges = [edge for links in metrics for edge in Standing(links, 0.75).pair_up(busy, shuffle)]
        if not edges:
            return
        yield edges


def far_pairs(names: list[str]) -> list[Edge]:
    """A round that a ring lacks. It crosses more switches, and shows if every second host is slow."""
    edges: list[Edge] = []
    for some in (names[0::2], names[1::2]):
        edges += zip(some[: len(some) // 2], some[len(some) // 2 :], strict=False)
    return edges


def _quantile(values: list[float], share: float) -> float:
    """No less than the high median."""
    return sorted(values)[max(len(values) // 2, int(share * (len(values) - 1)))]


def _edge(one: End, other: End) -> Edge:
    return (other.host, one.host) if one.receives else (one.host, other.host)
