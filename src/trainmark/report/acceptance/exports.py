"""A verdict for programs: JSON, CSV and JUnit. Each has every row."""

from pathlib import Path
from typing import Any

from trainmark.report import junit
from trainmark.report.acceptance.findings import counts, headline
from trainmark.report.junit import JUnitCase, Problem
from trainmark.report.labels import describe_tags
from trainmark.report.pages import spreadsheet
from trainmark.report.pages.words import Words
from trainmark.results.acceptance import Acceptance
from trainmark.spec.acceptance import FAIL, NOT_TESTED, PASS, STATUSES, Row
from trainmark.util.files import to_json

_GROUP = "trainmark.accept"
_PROBLEMS: dict[str, Problem] = {PASS: None, FAIL: "failure", NOT_TESTED: "skipped"}
_COLUMNS = "check name host device peer status measured unit limit basis source conditions reason"


def document(verdict: Acceptance, folder: Path) -> dict[str, Any]:
    found = counts(verdict.checks)
    return {**to_json(verdict), "counts": {each: found[each] for each in STATUSES}, "folder": str(folder)}


def csv_text(verdict: Acceptance) -> str:
    shared = {
        "complete": verdict.complete,
        "ended": verdict.ended,
        "level": verdict.level,
        "versions": describe_tags({"trainmark": verdict.version} | verdict.versions),
        "tags": describe_tags(verdict.tags),
    }
    drained = set(verdict.drain)
    rows = [
        {name: getattr(row, name) for name in _COLUMNS.split()}
        | {"tries": " ".join(map(str, row.tries)), "drain": row.host in drained, **shared}
        for row in verdict.checks
    ]
    return spreadsheet.render_rows(rows) if rows else ""


def junit_text(verdict: Acceptance) -> str:
    tests = [
        JUnitCase(f"{_GROUP}.{row.check}", _test_name(row), _PROBLEMS[row.status], row.reason)
        for row in verdict.checks
    ]
    is_whole = verdict.complete and (verdict.passed or bool(verdict.failures))
    tests.append(
        JUnitCase(_GROUP, "complete", None if is_whole else "error", headline(verdict, Words()).reason)
    )
    facts = {"level": verdict.level, "ended": verdict.ended, "drain": ",".join(verdict.drain)}
    facts |= {
        f"version.{name}": each for name, each in ({"trainmark": verdict.version} | verdict.versions).items()
    }
    facts |= {f"tag.{key}": value for key, value in verdict.tags.items()}
    return junit.render("trainmark accept", tests, facts, verdict.started)


def _test_name(row: Row) -> str:
    device, peer = (
        "" if row.device is None else f" device {row.device}",
        f" with {row.peer}" if row.peer else "",
    )
    details = ", ".join(filter(None, [row.conditions, row.basis]))
    return f"{row.name} on {row.host or 'the cluster'}{device}{peer} ({details})"
