"""A history as a page, and as JUnit tests."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta

from trainmark.analysis.comparison import NO_REGRESSION, REGRESSION
from trainmark.analysis.differences import Change
from trainmark.analysis.history.series import Point
from trainmark.analysis.history.verdict import (
    ENDED,
    MIN_RESULTS,
    OVERDUE,
    TOO_FEW,
    UNSETTLED,
    History,
    LevelChange,
    Series,
    recent_dips,
)
from trainmark.analysis.ratios import INCONCLUSIVE
from trainmark.report import junit
from trainmark.report.history import failure_of, series_names
from trainmark.report.junit import JUnitCase, Problem
from trainmark.report.labels import (
    date_names,
    describe_dates,
    describe_origin,
    describe_tags,
    describe_versions,
    distinct,
)
from trainmark.report.pages.blocks import (
    UNKNOWN,
    Block,
    Chart,
    Column,
    Headline,
    Note,
    Notes,
    Page,
    Section,
    Table,
    Tone,
    listed,
)
from trainmark.report.pages.words import Words
from trainmark.results.model import INCOMPLETE
from trainmark.spec.outcome import FAILED, OUT_OF_MEMORY
from trainmark.util.messages import Message, join, msg

STATUSES = {
    REGRESSION: msg("REGRESSION"),
    FAILED: msg("LATEST FAILED"),
    OVERDUE: msg("no new result"),
    TOO_FEW: msg("too few results"),
    UNSETTLED: msg("low, but no clear change"),
    NO_REGRESSION: msg("no recent regression"),
    OUT_OF_MEMORY: msg("never fits in memory"),
    ENDED: msg("ended"),
}
_VERDICTS = {
    REGRESSION: msg("REGRESSION"),
    INCOMPLETE: msg("Incomplete"),
    INCONCLUSIVE: msg("Inconclusive"),
    NO_REGRESSION: msg("No recent regression"),
}
_LISTED = 10  # of a series' changes, outliers or failures, and of what changed at one. JSON has them all
_LATEST_RESULTS = 7
_TONES: dict[str, Tone] = {REGRESSION: "bad", FAILED: "bad", NO_REGRESSION: "good"}
_TONES |= dict.fromkeys((OVERDUE, TOO_FEW, UNSETTLED), "warning")
_HIDDEN_DROP = 0.1  # a pass that could hide more says so
_AHEAD = timedelta(days=1)  # a log's local time counts as UTC


def page_of(history: History, say: Words, title: str | None, charts: list[Chart]) -> Page:
    numbered = list(enumerate(history.series, 1))

    def notes(find: Callable[[Series, Words], Iterator[Note]]) -> list[Block]:
        return listed(
            Note(say("Series {}", number), note.text, note.code)
            for number, series in numbered
            for note in _last(list(find(series, say)), say)
        )

    names = series_names(history, say)
    sections = [
        Section(say("Series"), [_table(history, names, say), _method(history, say)], "series"),
        Section(say("Changes"), notes(_changes), "changes"),
        Section(say("Slow drift"), notes(_drift), "drift"),
        Section(say("Trends"), _trends(history, charts, say), "trends"),
        Section(say("Failed or unfinished results"), notes(_failures), "failed"),
        Section(say("Single outliers"), notes(_outliers), "outliers"),
        Section(say("Not read"), _gaps(history, say), "not-read"),
        Section(say("Warnings in the latest results"), notes(_warnings), "warnings"),
        Section(say("Latest results"), [_latest_table(numbered, say)], "latest"),
    ]
    latest = [series.results[-1].case for series in history.series if series.status != ENDED]
    every = (point.case for series in history.series for point in series.results)
    subtitle = distinct([say.text(describe_dates(every)), say.text(describe_versions(latest))], " · ")
    return Page(title or say("Benchmark history"), subtitle, headline(history, say), sections)


def headline(history: History, say: Words) -> Headline:
    outcome, counts = history.outcome, Counter(series.status for series in history.series)
    tally = join(", ", (msg("{}: {:,}", STATUSES[name], counts[name]) for name in STATUSES if counts[name]))
    reasons = [msg("{:,} series ({}).", len(history.series), tally)]
    current = [series for series in history.series if series.status != ENDED]
    if drops := [each.step.ratio for series in current for each in series.changes if each.is_regression]:
        reasons.append(msg("The largest recent change is {}.", _percent(min(drops))))
    drifting = (series.trend.drift for series in current if series.trend and series.is_drifting_down)
    if drifts := [each.ratio for each in drifting if each]:
        reasons.append(msg("The largest continuing drift is {}.", _percent(min(drifts))))
    reasons += _caveats(history)
    if failed := len({point.folder for series in history.series for point in series.failed}):
        reasons.append(msg("{:,} result(s) failed or did not finish.", failed))
    if unread := sum(gap.unread.has_runs for gap in history.gaps):
        reasons.append(msg("{:,} result(s) could not be used.", unread))
    if codes := sorted({each.code for series in current for each in series.results[-1].case.warnings}):
        reasons.append(msg("Warnings: {}.", ", ".join(codes)))
    is_clean, verdict = outcome == NO_REGRESSION and not reasons[1:], _VERDICTS[outcome]
    if outcome == NO_REGRESSION and not is_clean:
        verdict = msg("No recent regression, with caveats")
    reason = say.text(join(" ", reasons))
    return Headline("good" if is_clean else "warning" if history.passed else "bad", say.text(verdict), reason)


def _caveats(history: History) -> Iterator[Message]:
    """What fails nothing, and may still hide a regression."""
    rules = history.rules
    others = [
        (each, each.trend) for each in history.series if each.trend and each.status not in (REGRESSION, ENDED)
    ]
    if lower := sum(trend.levels[-1] < (1 - rules.threshold) * trend.levels[0] for _, trend in others):
        yield msg("{:,} series fell earlier, and did not recover.", lower)
    if dips := {point.folder for each, trend in others for point in recent_dips(each.points, trend, rules)}:
        yield msg("{:,} recent result(s) fell, and the next recovered.", len(dips))
    hidden = max((trend.detectable for each, trend in others if each.status != TOO_FEW), default=0.0)
    if hidden > max(_HIDDEN_DROP, rules.threshold):
        yield msg("The noise could hide a drop of {:.0%} in the latest result.", hidden)
    newest = max((series.results[-1] for series in history.series), key=lambda point: point.started)
    if newest.started > datetime.now(UTC) + _AHEAD:
        yield msg("{} is dated in the future, so it counts as the latest. Check the clocks.", newest.folder)


def _percent(ratio: float) -> str:
    return f"{ratio - 1:+z.1%}"


def _size(ratio: float, interval: tuple[float, float]) -> str:
    return msg("{} (95% interval {} to {})", _percent(ratio), *map(_percent, interval))


def _dates(series: Series) -> dict[Point, str]:
    return dict(zip(series.results, date_names([each.started for each in series.results]), strict=True))


def _figure(point: Point, say: Words) -> str:
    figure = point.case.images_per_second
    return say.text(point.case.unit.describe(figure)) if figure else UNKNOWN


def _table(history: History, names: list[str], say: Words) -> Table:
    every = history.series
    trends = [series.trend if series.points[1:] else None for series in every]
    columns = [
        Column.of(say("series"), range(1, len(every) + 1)),
        Column(say("latest"), [_figure(series.results[-1], say) for series in every], is_main=True),
        Column(
            say("status"),
            [say.text(STATUSES[series.status]) for series in every],
            is_text=True,
            tones=[_TONES.get(series.status) for series in every],
        ),
        Column(say("what"), names, is_text=True),
        Column.of(say("results"), (len(series.results) for series in every)),
        Column.of(
            say("level since the first"),
            (_overall(series) for series in every),
            _percent,
        ),
        Column.of(say("noise"), (trend and trend.noise for trend in trends), "{:.1%}".format),
        Column.of(
            say("drop seen at once"), (trend and trend.detectable for trend in trends), "{:.1%}".format
        ),
    ]
    return Table.of_known(columns)


def _overall(series: Series) -> float | None:
    """A few results have one level only because nothing can be told from them."""
    trend = series.trend
    is_known = trend and (trend.steps or len(series.points) >= MIN_RESULTS)
    return trend.levels[-1] / trend.levels[0] if trend and is_known else None


def _method(history: History, say: Words) -> str:
    return say(
        "A regression is a drop of over {:g}% within a series' last {:,} result(s), or a drift of that size "
        "that goes on. A smaller drop than the one seen at once takes a few results to show. A series "
        "needs {} results to pass. Dates are in UTC.",
        100 * history.rules.threshold,
        history.rules.recent,
        MIN_RESULTS,
    )


def _trends(history: History, charts: list[Chart], say: Words) -> list[Block]:
    key = say(
        "Dots are results, lines their level, dashes changes, and crosses failures. "
        "The axis does not start at 0."
    )
    count = len(history.series) - len(charts)
    omitted = [say("{:,} series have no chart.", count)] if count else []
    return [key, *charts, *omitted] if charts else []


def _last(notes: list[Note], say: Words) -> list[Note]:
    more = [Note("", say("{:,} earlier one(s) are left out. --json lists them.", len(notes) - _LISTED))]
    return more + notes[-_LISTED:] if len(notes) > _LISTED else notes


def _changes(series: Series, say: Words) -> Iterator[Note]:
    dates = _dates(series)
    for change in series.changes:
        step, before, after = change.step, change.last_before, change.first_after
        parts: list[str] = [
            msg(
                "{} from {} ({}).", _size(step.ratio, step.interval), dates[change.point], change.point.folder
            )
        ]
        if change.point is series.points[-1]:
            parts.append(msg("Only the latest result shows it so far."))
        if step.earliest < step.latest:
            parts.append(
                msg(
                    "It may have begun anywhere from {} to {}.",
                    dates[series.points[step.earliest]],
                    dates[after],
                )
            )
        parts.append(_changed(change))
        if change.is_regression and before.case.spec:
            command = shlex.join(["trainmark", "compare", before.folder, after.folder])
            parts.append(msg("To see where the time moved, run: {}", command))
        yield Note("", say.text(join(" ", parts)), REGRESSION if change.is_regression else None)


def _changed(change: LevelChange) -> str:
    def describe(each: Change) -> str:
        return f"{each.name} {each.base or UNKNOWN} -> {each.new or UNKNOWN}"

    if not (changed := change.environment + change.settings):
        return msg("Nothing that the results record changed there.")
    text = "; ".join(map(describe, changed[:_LISTED]))
    return msg(
        "Changed there: {}.",
        msg("{} and {:,} more", text, len(more)) if (more := changed[_LISTED:]) else text,
    )


def _drift(series: Series, say: Words) -> Iterator[Note]:
    if drift := series.trend and series.trend.drift:
        first, last = (_dates(series)[series.points[end]] for end in (drift.first, drift.last))
        text = say("{} from {} to {}, with no single step.", _size(drift.ratio, drift.interval), first, last)
        yield Note("", text, REGRESSION if series.is_drifting_down else None)


def _failures(series: Series, say: Words) -> Iterator[Note]:
    dates = _dates(series)
    for point in series.failed:
        code, cause = failure_of(point)
        yield Note("", f"{dates[point]} ({point.folder}): {say.coded(code, cause)}", code)


def _outliers(series: Series, say: Words) -> Iterator[Note]:
    dates, trend = _dates(series), series.trend
    for index, level in [(index, trend.levels[index]) for index in trend.outliers] if trend else []:
        point = series.points[index]
        yield Note("", f"{dates[point]} ({point.folder}): {_percent(point.throughput / level)}")


def _warnings(series: Series, say: Words) -> Iterator[Note]:
    for each in series.results[-1].case.warnings if series.status != ENDED else []:
        yield Note("", say.coded(each.code, each.message), each.code)


def _gaps(history: History, say: Words) -> list[Block]:
    """Those that bear on the verdict come first."""
    open_gaps = set(history.open_gaps)
    gaps = sorted(history.gaps, key=lambda gap: (gap not in open_gaps, not gap.unread.has_runs))
    notes = [Note(gap.unread.source, say.coded("unread", gap.unread.reason)) for gap in gaps[:_LISTED]]
    more = [say("{:,} more are left out. --json lists them.", len(gaps) - _LISTED)] if gaps[_LISTED:] else []
    return [Notes(notes), *more] if notes else []


def _latest_table(numbered: list[tuple[int, Series]], say: Words) -> Table:
    dates = {point: name for _, series in numbered for point, name in _dates(series).items()}
    shown = max(1, min(_LATEST_RESULTS, 14 // len(numbered)))
    numbers, points = zip(
        *((n, point) for n, series in numbered for point in series.results[-shown:]), strict=True
    )
    cases = [point.case for point in points]
    failed = {point for _, series in numbered for point in series.failed}
    columns = [
        Column.of(say("series"), numbers),
        Column(say("date"), [dates[point] for point in points], is_text=True),
        Column(say("throughput"), [_figure(point, say) for point in points]),
        Column(
            say("status"), [say("failed") if each in failed else UNKNOWN for each in points], is_text=True
        ),
        Column(
            say("versions"), [say.text(describe_versions([case])) or UNKNOWN for case in cases], is_text=True
        ),
        Column(say("tags"), [describe_tags(case.tags) or UNKNOWN for case in cases], is_text=True),
        Column(say("folder"), [point.folder for point in points], is_text=True),
    ]
    return Table.of_known(columns)


def history_junit(history: History) -> str:
    """A test for each series, and one for the whole. Some test fails exactly if the history does not pass."""
    say, group = Words(), "trainmark.history"
    is_strict = history.rules.fail_on_inconclusive
    problems: dict[str, Problem] = {REGRESSION: "failure", FAILED: "error", NO_REGRESSION: None}
    problems |= dict.fromkeys((OVERDUE, TOO_FEW, UNSETTLED) if is_strict else (), "failure")
    tests = []
    for series, name in zip(history.series, series_names(history, say), strict=True):
        finders = (_changes, _drift, _failures, _warnings)
        lines = [
            STATUSES[series.status],
            *(n.text for find in finders for n in _last([*find(series, say)], say)),
        ]
        tests.append(JUnitCase(group, name, problems.get(series.status, "skipped"), "\n".join(lines)))
    tests += [JUnitCase(group, gap.unread.source, "error", gap.unread.reason) for gap in history.open_gaps]
    said = headline(history, say)
    whole: Problem = None if history.outcome == NO_REGRESSION else "skipped" if history.passed else "failure"
    tests.append(JUnitCase(group, "verdict", whole, f"{said.verdict}. {said.reason}"))
    newest = max((series.results[-1] for series in history.series), key=lambda point: point.started)
    facts = {"latest": describe_origin([newest.case])}
    return junit.render("trainmark history", tests, facts, newest.started.isoformat())
