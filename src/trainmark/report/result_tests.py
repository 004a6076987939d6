"""A result as JUnit tests: one for each case, for each minimum, and for whatever was not read."""

from trainmark.report import junit
from trainmark.report.junit import JUnitCase, Problem
from trainmark.report.labels import describe_dates, describe_versions, distinct
from trainmark.report.naming import Row, rows_of
from trainmark.report.pages.blocks import Notes
from trainmark.report.pages.headline import acceptance
from trainmark.report.pages.words import Words
from trainmark.results.model import Result
from trainmark.results.record import joined_tags
from trainmark.spec.outcome import OK, OUT_OF_MEMORY
from trainmark.util.units import counted

_GROUP = "trainmark.report"
_say = Words()


def result_junit(result: Result) -> str:
    cases, rows = result.cases, rows_of(result.cases, _say)
    tests = list(map(_case_test, rows))
    notes = [note for block in acceptance(result, _say) if isinstance(block, Notes) for note in block.notes]
    for verdict, note in zip(result.acceptance, notes, strict=True):
        name = f"{rows[verdict.case_number - 1].test_name}: minimum {verdict.quantity}"
        tests.append(JUnitCase(_GROUP, name, None if verdict.passed else "failure", note.text))
    missing = {each.framework for each in result.missing}
    for each in result.unread:
        problem: Problem = "error" if each.has_runs or each.source in missing else "skipped"
        tests.append(JUnitCase(_GROUP, each.source, problem, each.reason))
    if not result.succeeded and not any(test.problem in ("failure", "error") for test in tests):
        tests.append(JUnitCase(_GROUP, "result", "error", "Nothing was measured."))
    facts = {"date": describe_dates(cases), "versions": describe_versions(cases)}
    facts |= {f"tag.{key}": value for key, value in joined_tags(case.tags for case in cases).items()}
    started = min((case.started for case in cases if case.started), default=None)
    properties = {name: value for name, value in facts.items() if value}
    return junit.render("trainmark report", tests, properties, started.isoformat() if started else None)


def _case_test(row: Row) -> JUnitCase:
    case, runs = row.case, counted(len(row.case.successful_runs), "run")
    problem: Problem = None
    lines = [f"{case.unit.describe(case.images_per_second)} in {runs}."] if case.images_per_second else []
    if case.is_broken or case.status not in (OK, OUT_OF_MEMORY):
        problem = "error"
    elif case.has_missed_target:
        problem = "failure"
        lines.append("It did not reach the target.")
    elif not (case.throughputs or case.top1s):  # a batch that never fits is a result, and no pass
        problem = "skipped"
    lines += [] if case.status == OK else [f"Status: {case.status.replace('_', ' ')}."]
    lines += [run.message or run.status for run in case.runs if not run.succeeded]
    lines += [f"[{each.code}] {each.message}" for each in case.warnings]
    return JUnitCase(_GROUP, row.test_name, problem, distinct(lines, "\n"))
