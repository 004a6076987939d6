"""Each series with its changes, and whether any has regressed of late."""

import itertools
import math
import statistics
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from trainmark.analysis.comparison import NO_REGRESSION, REGRESSION
from trainmark.analysis.differences import Change, changed_kernels, changes
from trainmark.analysis.history.series import Group, Point
from trainmark.analysis.ratios import INCONCLUSIVE
from trainmark.results.model import INCOMPLETE, CaseResult, Unread
from trainmark.spec.outcome import FAILED, OUT_OF_MEMORY

if TYPE_CHECKING:
    from trainmark.analysis.history.trend import Step, Trend

# A series' statuses, beside REGRESSION, FAILED, OUT_OF_MEMORY and NO_REGRESSION.
OVERDUE, TOO_FEW, UNSETTLED, ENDED = "overdue", "too_few_results", "unsettled", "ended"
MIN_RESULTS = 5
_SMALLEST_CHANGE = 0.01


@dataclass(frozen=True)
class Rules:
    threshold: float = 0.02
    recent: int = 7  # of a series' last results
    since: datetime | None = None
    by: tuple[str, ...] = ()
    allowed: frozenset[str] = frozenset()
    fail_on_inconclusive: bool = False


@dataclass(frozen=True)
class LevelChange:
    """A step of a series' level, with what differs between the results before it and those after it."""

    step: "Step"
    point: Point  # the first after it
    last_before: Point  # it lies between these two
    first_after: Point
    environment: list[Change]  # with the tags
    settings: list[Change]
    is_regression: bool


@dataclass(frozen=True)
class Series:
    results: list[Point]  # from the oldest
    points: list[Point]  # those of them that have a throughput
    names: tuple[str, ...]  # of the facts that part it from others of the same case
    status: str
    trend: "Trend | None" = None
    changes: list[LevelChange] = field(default_factory=list)
    is_drifting_down: bool = False  # beyond the threshold, and into its recent results

    @property
    def case(self) -> CaseResult:
        return (self.points or self.results)[-1].case

    @property
    def failed(self) -> list[Point]:
        return [] if self.status == OUT_OF_MEMORY else [each for each in self.results if each.has_failed]


@dataclass(frozen=True)
class Gap:
    """What could not be placed in a series."""

    unread: Unread
    started: datetime | None = None


@dataclass(frozen=True)
class History:
    rules: Rules
    series: list[Series]
    gaps: list[Gap]

    def having(self, *statuses: str) -> list[Series]:
        return [each for each in self.series if each.status in statuses]

    @property
    def open_gaps(self) -> list[Gap]:
        """Those that may be a series' latest result."""
        ends = [each.results[-1].started for each in self.series if each.status != ENDED]
        return [
            gap
            for gap in self.gaps
            if gap.unread.has_runs and not (gap.started and ends and gap.started < min(ends))
        ]

    @property
    def outcome(self) -> str:
        if self.having(REGRESSION):
            return REGRESSION
        if self.having(FAILED) or self.open_gaps or self.series == self.having(ENDED, OUT_OF_MEMORY):
            return INCOMPLETE
        return INCONCLUSIVE if self.having(OVERDUE, TOO_FEW, UNSETTLED) else NO_REGRESSION

    @property
    def passed(self) -> bool:
        outcome = self.outcome
        return outcome == NO_REGRESSION or (outcome == INCONCLUSIVE and not self.rules.fail_on_inconclusive)


def judge(groups: list[Group], rules: Rules) -> list[Series]:
    return [_series(group, missed, rules) for group, missed in zip(groups, _missed(groups), strict=True)]


def _missed(groups: list[Group]) -> list[int]:
    """How many results each lacks at its end: by the cases that it last ran with, or by its own pace."""
    newest = max((group.points[-1].started for group in groups), default=datetime.min)
    followers: dict[str, int] = {}  # by folder, the most results that one of its cases has had since
    for group in groups:
        for count, point in enumerate(reversed(group.points)):
            followers[point.folder] = max(count, followers.get(point.folder, 0))

    def missed(points: list[Point]) -> int:
        pauses = [b.started - a.started for a, b in itertools.pairwise(points[-10:])]
        silence, by_others = newest - points[-1].started, followers[points[-1].folder]
        if pauses and (
            usual := sorted(pauses)[len(pauses) // 2]
        ):  # a weekly sweep may share a nightly's case
            by_others = min(by_others, round(silence / usual - 0.4))
        return max(by_others, math.floor(silence / max([timedelta(days=1), *pauses]) - 0.25), 0)

    return [missed(group.points) for group in groups]


def _series(group: Group, missed: int, rules: Rules) -> Series:
    from trainmark.analysis.history.trend import find_trend  # NumPy is slow to import

    results, has_ended = group.points, missed > rules.recent
    if not (points := [each for each in results if each.throughput]):
        never_fits = all(each.case.status == OUT_OF_MEMORY and not each.case.is_broken for each in results)
        return Series(
            results, [], group.names, OUT_OF_MEMORY if never_fits else ENDED if has_ended else FAILED
        )
    smallest = min(rules.threshold, _SMALLEST_CHANGE)
    trend = find_trend([each.throughput for each in points], _run_noise(points), smallest)
    first_recent, least = len(points) - rules.recent, 1 - rules.threshold

    def is_regression(step: "Step") -> bool:
        """A recent drop that later changes have not made good."""
        since = math.prod(each.ratio for each in trend.steps if each.index >= step.index)
        return not has_ended and step.index >= first_recent and step.ratio < 1 and since < least

    found = [_change(points, step, is_regression(step)) for step in trend.steps]
    drift, is_drifting = trend.drift, False
    if drift and drift.last >= first_recent and not has_ended:
        recovery = math.prod(max(each.ratio, 1) for each in trend.steps if each.index >= first_recent)
        is_drifting = drift.ratio * recovery < least
    statuses = {
        ENDED: has_ended,
        REGRESSION: is_drifting or any(each.is_regression for each in found),
        FAILED: results[-1].has_failed,
        OVERDUE: missed > 0,
        TOO_FEW: len(points) < MIN_RESULTS,
        UNSETTLED: _may_have_dropped(points, trend, rules) or len(recent_dips(points, trend, rules)) > 1,
        NO_REGRESSION: True,
    }
    status = next(name for name, holds in statuses.items() if holds)
    return Series(results, points, group.names, status, trend, found, is_drifting)


def _may_have_dropped(points: list[Point], trend: "Trend", rules: Rules) -> bool:
    """Whether its last results are lower than those of the same level before them, if not beyond doubt."""
    start = max((step.index for step in trend.steps), default=0)
    ratios = [point.throughput / level for point, level in zip(points, trend.levels, strict=True)][start:]
    return any(
        max(ratios[-count:]) < (1 - rules.threshold) * statistics.median(ratios[:-count])
        for count in range(1, min(len(ratios), rules.recent + 1))
    )


def recent_dips(points: list[Point], trend: "Trend", rules: Rules) -> list[Point]:
    """Outliers below the threshold. The levels leave them out, however often they come."""
    return [
        points[index]
        for index in trend.outliers
        if index >= len(points) - rules.recent
        and points[index].throughput < (1 - rules.threshold) * trend.levels[index]
    ]


def _run_noise(points: list[Point]) -> float:
    """The usual standard error of one result, from its own runs."""
    errors = [
        statistics.stdev(map(math.log, runs)) / math.sqrt(len(runs))
        for point in points[-20:]
        if (runs := point.case.throughputs)[1:]
    ]
    return statistics.median(errors) if errors else 0.0


def _change(points: list[Point], step: "Step", is_regression: bool) -> LevelChange:
    """Noise may shift a step by a result or two, so whatever changed where it may be is listed."""
    ends = [(points[step.index - 1], points[step.index]), (points[step.earliest - 1], points[step.latest])]
    environment = {each.name: each for a, b in ends for each in changes(a.environment, b.environment)}
    settings = {
        each.name: each
        for a, b in ends
        for each in changes(a.settings, b.settings) + changed_kernels(a.case, b.case)
    }
    return LevelChange(
        step, points[step.index], *ends[1], [*environment.values()], [*settings.values()], is_regression
    )
