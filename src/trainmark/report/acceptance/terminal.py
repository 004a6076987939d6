"""The short summary that `trainmark accept` ends with."""

from collections.abc import Iterable
from pathlib import Path

from trainmark.report import layout
from trainmark.report.acceptance import findings
from trainmark.report.acceptance.findings import STATUS_TITLES, Finding
from trainmark.report.acceptance.page import subtitle
from trainmark.report.pages.blocks import Column
from trainmark.report.pages.words import Words
from trainmark.results.acceptance import Acceptance
from trainmark.spec.acceptance import FAIL, NOT_TESTED, PASS

_MOST_FINDINGS = 3  # of one test
_MOST_COMMANDS = 20
_say = Words()


def render(verdict: Acceptance, folder: Path, files: Iterable[str]) -> str:
    """The verdict comes last, where a terminal and the end of a CI log show it."""
    top, written = findings.headline(verdict, _say), [name for name in files if (folder / name).is_file()]
    failures = findings.findings(verdict, verdict.failures, _MOST_FINDINGS, _say)
    warnings = [
        f"[{code}] {own[0].message}" + (f" And {len(own) - 1:,} more of this kind." if own[1:] else "")
        for code, own in findings.grouped(verdict.warnings, lambda each: each.code).items()
    ]
    parts = [
        [f"Acceptance test: {subtitle(verdict, _say).replace(' ·', ',')}"],
        _checks(verdict),
        layout.section("Not tested", map(_line, findings.untested(verdict, _MOST_FINDINGS, _say))),
        layout.section("Warnings", warnings),
        layout.section("Failures", [*map(_line, failures), *findings.shared_causes(verdict, _say)]),
        _drain(verdict),
        [f"The reports are in {folder}: {', '.join(written)}"] if written else [],
        [f"{top.verdict}. {top.reason}"],
    ]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _checks(verdict: Acceptance) -> list[str]:
    rows = findings.by_check(verdict)
    tallies = list(map(findings.counts, rows.values()))
    results = [
        "FAIL" if each[FAIL] else "not tested" if not each[PASS] else "partly" if each[NOT_TESTED] else "pass"
        for each in tallies
    ]
    return layout.aligned(
        [
            Column("check", [findings.check_title(verdict, name, _say) for name in rows], is_text=True),
            Column("result", results, is_text=True),
            *(Column(title, [f"{each[key]:,}" for each in tallies]) for key, title in STATUS_TITLES.items()),
        ]
    )


def _line(finding: Finding) -> str:
    return f"{finding.test} ({finding.where.replace('↔', 'with')}): {finding.reason}"


def _drain(verdict: Acceptance) -> list[str]:
    """A command is never wrapped, since it is pasted."""
    commands = verdict.drain_commands
    more = [f"  # and {len(commands) - _MOST_COMMANDS:,} more, on the page and in the JSON file"]
    lines = [f"  {each}" for each in commands[:_MOST_COMMANDS]] + more * bool(commands[_MOST_COMMANDS:])
    return [f"Hosts to drain: {findings.host_list(verdict.drain, _say)}", *lines] if verdict.drain else []
