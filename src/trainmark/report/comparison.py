"""A comparison as a page, and as JSON. docs/reference.md lists the keys."""

from collections import Counter
from collections.abc import Iterable

from trainmark.analysis.comparison import (
    NO_REGRESSION,
    NOT_COMPARABLE,
    REGRESSION,
    THROUGHPUT,
    Comparison,
    Pair,
    Rules,
)
from trainmark.analysis.differences import Change
from trainmark.analysis.ratios import FASTER, INCONCLUSIVE, MAX_RUNS_NEEDED, SAME, SLOWER
from trainmark.report import junit, triage
from trainmark.report.document import (
    RATES,
    Document,
    attributes,
    origin_document,
    unread_documents,
    warning_documents,
)
from trainmark.report.junit import JUnitCase, Problem
from trainmark.report.labels import describe_origin, distinct
from trainmark.report.naming import Row, cases_having, rows_of
from trainmark.report.pages.blocks import UNKNOWN, Block, Column, Headline, Note, Page, Section, Table, listed
from trainmark.report.pages.headline import warning_notes
from trainmark.report.pages.words import Words
from trainmark.report.tables import format_mfu, mfu_note
from trainmark.results.model import INCOMPLETE, CaseResult
from trainmark.spec.outcome import FAILED, OK
from trainmark.util.files import FORMAT_VERSION, to_json
from trainmark.util.units import counted, format_clock, format_throughput

_say = Words()
_VERDICTS = {
    REGRESSION: "REGRESSION",
    NOT_COMPARABLE: "Nothing could be compared",
    INCOMPLETE: "Incomplete",
    INCONCLUSIVE: "Inconclusive",
    NO_REGRESSION: "No regression found",
}


def comparison_page(comparison: Comparison, paths: tuple[str, str]) -> Page:
    pairs = comparison.pairs
    sides = {"BASE": [pair.base for pair in pairs], "NEW": [pair.new for pair in pairs]}
    unread = [
        Note(side, f"{each.source}: {each.reason}")
        for side, sources in zip(sides, comparison.unread, strict=True)
        for each in sources
    ]
    sections = [
        Section(
            "Cases",
            [_table(comparison), *mfu_note(sides["BASE"] + sides["NEW"], _say), _method(comparison.rules)],
        ),
        Section("Where the time moved", triage.time_blocks(pairs)),
        Section("Memory, clocks and power", triage.resource_blocks(pairs)),
        Section("Without a ratio", _grouped([] if pair.ratio else [pair.reason] for pair in pairs)),
        Section("Left open", _grouped([pair.reason] if pair.ratio else [] for pair in pairs)),
        Section("Failed or unfinished runs", _grouped(map(_unfinished, pairs))),
        Section("Not read", listed(unread)),
        Section("Measured", listed(Note(side, text) for side, text in _origins(comparison).items())),
        Section("Changed settings", _grouped(map(_change, pair.settings) for pair in pairs)),
        Section("Changed environment", _grouped(map(_change, pair.environment) for pair in pairs)),
    ]
    for side, cases in sides.items():
        notes = warning_notes([case.warnings if case else [] for case in cases], _say)
        sections.append(Section(f"Warnings in {side}", listed(notes)))
    return Page("Comparison", "", _headline(comparison, paths), sections)


def _origins(comparison: Comparison) -> dict[str, str]:
    sides = {"BASE": [pair.base for pair in comparison.pairs], "NEW": [pair.new for pair in comparison.pairs]}
    return {side: text for side, cases in sides.items() if (text := describe_origin([*filter(None, cases)]))}


def comparison_junit(comparison: Comparison, paths: tuple[str, str]) -> str:
    """A test for each case, and one for the whole. Some test fails exactly if the command does."""
    pairs, headline = comparison.pairs, _headline(comparison, paths)
    unsettled = comparison.unsettled if comparison.rules.fail_on_inconclusive else []

    def test(row: Row, pair: Pair) -> JUnitCase:
        ratio = f"NEW's speed is {pair.ratio.value:.3f} of BASE's" if pair.ratio else None
        interval = f" ({_interval(pair)})." if pair.ratio and pair.ratio.interval else "."
        sides = filter(None, (pair.base, pair.new))
        lines = [f"{_verdict(pair)}.", ratio and ratio + interval, pair.reason, triage.describe_move(pair)]
        lines += [*_unfinished(pair), *map(_change, pair.settings + pair.environment)]
        lines += [f"[{each.code}] {each.message}" for case in sides for each in case.warnings]
        problem: Problem = None if pair.verdict in (SAME, FASTER) else "skipped"
        if pair.verdict in (SLOWER, FAILED) or any(pair is each for each in unsettled):
            problem = "failure"
        elif any(case and case.is_broken for case in (pair.base, pair.new)):
            problem = "error"
        return JUnitCase("trainmark.compare", row.test_name, problem, distinct(lines, "\n"))

    tests = list(map(test, rows_of([pair.case for pair in pairs], _say), pairs))
    is_clear = comparison.outcome == NO_REGRESSION
    whole: Problem = None if is_clear else "skipped" if comparison.passed else "failure"
    tests.append(JUnitCase("trainmark.compare", "verdict", whole, f"{headline.verdict}. {headline.reason}"))
    started = max((pair.new.started for pair in pairs if pair.new and pair.new.started), default=None)
    return junit.render(
        "trainmark compare", tests, _origins(comparison), started.isoformat() if started else None
    )


def _headline(comparison: Comparison, paths: tuple[str, str]) -> Headline:
    pairs, outcome, passed = comparison.pairs, comparison.outcome, comparison.passed
    counts = Counter(pair.verdict.replace("_", " ") for pair in pairs)
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    verdict, reasons = _VERDICTS[outcome], [f"Of {counted(len(pairs), 'case')}: {tally}."]
    codes = sorted(
        {each.code for pair in pairs for case in (pair.base, pair.new) if case for each in case.warnings}
    )
    if outcome in (INCOMPLETE, INCONCLUSIVE):
        verdict += "" if passed else ", so NOT SETTLED"
        reasons += _open_points(comparison)
    elif outcome == NO_REGRESSION and codes:
        verdict += ", with warnings"
    if codes:
        reasons.append(f"Warnings: {', '.join(codes)}.")
    verdict = f"NEW ({paths[1]}) against BASE ({paths[0]}): {verdict}"
    reason, is_clean = " ".join(reasons), outcome == NO_REGRESSION and not codes
    if not passed:
        return Headline("bad", verdict, reason)
    return Headline("good" if is_clean else "warning", verdict, reason)


def _open_points(comparison: Comparison) -> list[str]:
    pairs = comparison.pairs
    points = [f"{side} has failed or damaged runs." for side in comparison.broken_sides]
    if lacking := sum(pair.new is None for pair in pairs):
        points.append(f"NEW lacks {counted(lacking, 'case')}.")
    if unfinished := sum(bool(_unfinished(pair)) for pair in pairs):
        points.append(f"Runs failed or are missing in {counted(unfinished, 'case')}.")
    if unread := sum(map(len, comparison.unread)):
        points.append(f"{counted(unread, 'path')} could not be read.")
    if ratios := [pair.ratio.value for pair in comparison.having(INCONCLUSIVE) if pair.ratio]:
        points.append(f"The {'lowest ' if ratios[1:] else ''}unsettled ratio is {min(ratios):.3f}.")
    return points


def _unfinished(pair: Pair) -> list[str]:
    notes = []
    for side, case in (("BASE", pair.base), ("NEW", pair.new)):
        failures = Counter(run.code or run.status for run in (case.runs if case else []) if run.has_failed)
        notes += [
            f"In {side}, {counted(count, 'run')} failed with {code}." for code, count in failures.items()
        ]
        if case and case.status != OK and not failures:
            notes.append(f"{side} is {case.status.replace('_', ' ')}.")
    return notes


def _table(comparison: Comparison) -> Table:
    pairs, rules = comparison.pairs, comparison.rules
    units = {_unit(case, rules) for pair in pairs for case in (pair.base, pair.new) if case}
    title_unit = f" {min(units)}" if len(units) == 1 else ""

    def figure(case: CaseResult | None) -> str:
        if not (case and (value := rules.figure(case))):
            return UNKNOWN
        text = format_throughput(value) if rules.metric == THROUGHPUT else format_clock(value)
        return text if title_unit else f"{text} {_unit(case, rules)}"

    rows = rows_of([pair.case for pair in pairs], _say)
    mfus = list(map(_mfu_change, pairs))
    columns = [
        Column.of("case", (row.number for row in rows)),
        Column("what", [row.full_label for row in rows], is_text=True),
        Column("runs", [f"{len(rules.samples(p.base))}, {len(rules.samples(p.new))}" for p in pairs]),
        Column(f"BASE{title_unit}", [figure(pair.base) for pair in pairs]),
        Column(f"NEW{title_unit}", [figure(pair.new) for pair in pairs]),
        *([Column("MFU", mfus)] if set(mfus) - {UNKNOWN} else []),
        Column("ratio", [f"{pair.ratio.value:.3f}" if pair.ratio else UNKNOWN for pair in pairs]),
        Column("interval", list(map(_interval, pairs))),
        Column("verdict", list(map(_verdict, pairs)), is_text=True),
    ]
    return Table(columns)


def _unit(case: CaseResult, rules: Rules) -> str:
    return case.unit.label if rules.metric == THROUGHPUT else "time"


def _mfu_change(pair: Pair) -> str:
    mfus = format_mfu(pair.base), format_mfu(pair.new)
    return UNKNOWN if set(mfus) == {UNKNOWN} else " to ".join(mfus)


def _interval(pair: Pair) -> str:
    if not (pair.ratio and pair.ratio.interval):
        return UNKNOWN
    return " to ".join(f"{end:.3f}" if end < 100 else f"{end:.0e}" for end in pair.ratio.interval)


def _verdict(pair: Pair) -> str:
    if not (pair.ratio and (runs := pair.ratio.runs_needed)):
        return pair.verdict.replace("_", " ")
    return f"{pair.verdict}: needs {'over ' if runs == MAX_RUNS_NEEDED else ''}{runs:,} runs a side"


def _method(rules: Rules) -> str:
    return (
        "The ratio is NEW's speed over BASE's, from the geometric means of their runs. The intervals hold "
        f"together with {100 * rules.confidence:g}% confidence. The threshold is {100 * rules.threshold:g}%."
    )


def _change(change: Change) -> str:
    return f"{change.name}: {change.base or 'none'} -> {change.new or 'none'}"


def _grouped(by_case: Iterable[Iterable[str | None]]) -> list[Block]:
    return listed(Note(cases, text) for text, cases in cases_having(list(by_case), _say).items() if text)


def comparison_document(comparison: Comparison) -> Document:
    return {
        "format_version": FORMAT_VERSION,
        **attributes(comparison, "passed outcome"),
        "regressions": len(comparison.regressions),
        **attributes(comparison.rules, "metric threshold confidence"),
        "unread": unread_documents([*comparison.unread[0], *comparison.unread[1]]),
        "cases": [_pair_document(pair, comparison.rules) for pair in comparison.pairs],
    }


def _pair_document(pair: Pair, rules: Rules) -> Document:
    def side(case: CaseResult | None) -> Document | None:
        if case is None:
            return None
        failed = [attributes(run, "source status code message") for run in case.runs if run.has_failed]
        return {
            **attributes(case, "origin status"),
            "figure": rules.figure(case),
            "unit": case.unit.label if rules.metric == THROUGHPUT else "s",
            "samples": rules.samples(case),
            **attributes(case, RATES),
            **origin_document(case),
            "failed_runs": failed,
            "warnings": warning_documents(case.warnings),
        }

    ratio = pair.ratio
    return {
        **attributes(pair.case, "framework model sequence_length nodes devices batch_size precision"),
        "verdict": pair.verdict,
        "ratio": ratio and ratio.value,
        "interval": ratio and ratio.interval,
        "runs_needed": ratio and ratio.runs_needed,
        "reason": pair.reason,
        "base": side(pair.base),
        "new": side(pair.new),
        **triage.triage_document(pair),
        "changed_settings": to_json(pair.settings),
        "changed_environment": to_json(pair.environment),
    }
