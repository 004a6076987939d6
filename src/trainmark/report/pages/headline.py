"""What a page says first: its verdict, its best figures, and its warnings."""

from trainmark.analysis.scaling import is_base
from trainmark.report.naming import Row, cases_having
from trainmark.report.pages.blocks import Block, Headline, Highlight, Note, Notes, listed
from trainmark.report.pages.words import Words
from trainmark.report.tables import base_label, describe_time_range, describe_top1_range
from trainmark.results.model import CaseResult, Result, RunResult, Verdict
from trainmark.results.peak import DATA_SHEET
from trainmark.spec.outcome import OK, REMEDIES
from trainmark.util.messages import Diagnostic, Message, join, msg
from trainmark.util.units import format_clock, format_throughput

_MAX_UNFOLDED = 5


def headline(result: Result, rows: list[Row], say: Words) -> Headline:
    cases, highlights = result.cases, _highlights(rows, say)
    measured = [case for case in cases if case.throughputs or case.own_images_per_second or case.top1s]
    runs = sum(sum(run.succeeded for run in case.runs) or len(case.scored_runs) for case in measured)
    extent = say("{} of {:,} case(s) measured, in {:,} run(s).", len(measured), len(cases), runs)
    codes = {warning.code for case in cases for warning in case.warnings}
    if not measured:
        return Headline("bad", say("Nothing was measured"), extent)
    if unscored := sum(not case.top1s for case in measured):
        some = say("Accuracy was not measured in {:,} case(s).", unscored)
        extent += " " + (say("Accuracy was not measured.") if unscored == len(measured) else some)
    if not all(verdict.passed for verdict in result.acceptance):
        return Headline("bad", say("Acceptance failed"), extent, highlights)
    if result.has_gaps:
        return Headline("bad", say("Incomplete"), extent, highlights)
    verdict = say("Acceptance passed") if result.acceptance else say("Measured")
    if any(case.has_missed_target for case in cases):
        return Headline("warning", say("Target not reached"), extent, highlights)
    caveats = [msg("{:,} kind(s) of warning", len(codes))] if codes else []
    caveats += [msg("{:,} path(s) not read", len(result.unread))] if result.unread else []
    if caveats:
        return Headline("warning", say("{}, with {}", verdict, join(" and ", caveats)), extent, highlights)
    return Headline("good", say("{}, with no warnings", verdict), extent, highlights)


def _highlights(rows: list[Row], say: Words) -> list[Highlight]:
    highlights = []
    by_unit: dict[str, list[tuple[float, Row]]] = {}
    for row in rows:
        if rate := row.case.images_per_second:
            by_unit.setdefault(row.case.unit.label, []).append((rate * row.case.unit.per_sample, row))
    for label, timed in by_unit.items():
        best, row = max(timed, key=lambda each: each[0])
        unit = say("{} at best", label) if timed[1:] else say.text(label)
        highlights.append(Highlight(format_throughput(best), unit, row.full_label))
    if used := [row for row in rows if row.case.mfu]:
        # A share of a measured rate is the higher for the same work, so it does not compete with the others.
        row = max(used, key=lambda row: (row.case.mfu_basis == DATA_SHEET, row.case.mfu))
        unit = say("MFU") if row.case.mfu_basis == DATA_SHEET else say("MFU, of the measured GEMM rate")
        highlights.append(Highlight(f"{row.case.mfu:.1%}", unit, row.full_label))
    if scaled := [row for row in rows if row.case.efficiency and not is_base(row.case)]:
        row = max(scaled, key=lambda row: (row.case.devices, row.case.images_per_second))
        unit = say("speed-up, {} of the ideal", share := f"{row.case.efficiency:.1%}")
        if row.case.base:
            unit = say("speed-up over {}, {} of the ideal", base_label(row.case, say), share)
        highlights.append(Highlight(f"{row.case.relative_speedup:.2f}×", unit, row.full_label))
    if trained := [(row.case.time_to_target_s, row) for row in rows if row.case.time_to_target_s]:
        seconds, row = min(trained, key=lambda each: each[0])
        unit = say("to {}% top-1", f"{row.case.target:g}") if row.case.target else say("time to target")
        spread = describe_time_range(row.case, say)
        detail = row.full_label + _basis(row.case, len(row.case.times_to_target_s), spread, say)
        highlights.append(Highlight(format_clock(seconds), unit, detail))
    elif scored := [(row.case.best_top1, row) for row in rows if row.case.best_top1 is not None]:
        top1, row = max(scored, key=lambda each: each[0])
        runs = len(row.case.top1s)
        unit = say("median best top-1") if runs > 1 else say("best top-1")
        detail = row.full_label + _basis(row.case, runs, describe_top1_range(row.case, say), say)
        highlights.append(Highlight(f"{top1:.2f}%", unit, detail))
    return highlights


def _basis(case: CaseResult, runs: int, spread: str, say: Words) -> str:
    notes = [say("the median of {} runs, from {}", runs, spread)] if runs > 1 else []
    notes += [] if any(run.succeeded for run in case.scored_runs) else [say("before it was cut short")]
    return "".join(f"; {note}" for note in notes)


def acceptance(result: Result, say: Words) -> list[Block]:
    def note(verdict: Verdict) -> Note:
        case = result.cases[verdict.case_number - 1]

        def word(value: float | None) -> str:
            if value is None:
                return say("no figure")
            if verdict.quantity == "efficiency":
                return say("{} efficiency", f"{value:.1%}")
            return say.text(case.unit.of_samples.describe(value))

        subject = say("Case {} passes" if verdict.passed else "Case {} FAILS", verdict.case_number)
        measured = word(verdict.measured)
        if verdict.quantity == "efficiency" and case.base:
            measured = say("{} from {}", measured, base_label(case, say))
        return Note(subject, say("{}, for a minimum of {}.", measured, word(verdict.minimum)))

    return listed(map(note, result.acceptance))


def warning_notes(by_case: list[list[Diagnostic]], say: Words) -> list[Note]:
    return [
        Note(cases, say.coded(warning.code, warning.message), warning.code)
        for warning, cases in cases_having(by_case, say).items()
    ]


def warnings(result: Result, say: Words) -> list[Block]:
    """Of many, only each kind's first is in plain view, so that they do not bury the figures."""
    notes = warning_notes([case.warnings for case in result.cases], say)
    if len(notes) <= _MAX_UNFOLDED:
        return listed(notes)
    firsts = {note.code: note for note in reversed(notes)}
    rest = [note for note in notes if note is not firsts[note.code]]
    folded = [Notes(rest, say("{} more of these kinds", len(rest)))] if rest else []
    return [Notes([note for note in notes if note is firsts[note.code]]), *folded]


def not_measured(result: Result, say: Words) -> list[Block]:
    failures = [
        Note(say("Case {}", number), say.coded(run.code, _failure(run)), run.code)
        for number, case in enumerate(result.cases, 1)
        for run in case.runs
        if not run.succeeded and case.status != OK
    ]
    unread = [Note(each.source, say.coded("unread", each.reason)) for each in result.unread]
    return listed(dict.fromkeys(failures + unread))


def _failure(run: RunResult) -> str:
    """Of one that was stored without its template, only the remedy can be translated."""
    text, remedy = run.message or run.status, REMEDIES.get(run.code or "", "")
    cause = text.removesuffix(f" {remedy}")
    return text if isinstance(text, Message) or cause == text else join(" ", [cause, remedy])
