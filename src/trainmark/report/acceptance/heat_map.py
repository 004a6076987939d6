"""Hosts by checks."""

from trainmark.report.acceptance.findings import MARKS, by_check, check_title, counts, grouped, host_list
from trainmark.report.pages.blocks import UNKNOWN, Block, Column, Table, Tone
from trainmark.report.pages.words import Words
from trainmark.results.acceptance import Acceptance
from trainmark.spec.acceptance import FAIL, NOT_TESTED, PASS, Row
from trainmark.util.messages import join

# Beyond these, hosts with the same marks share a line.
_MOST_LINES = 16
_PARTLY, _NO_ROW = "◐", UNKNOWN
_TONES: dict[str, Tone] = {
    MARKS[PASS]: "good",
    MARKS[FAIL]: "bad",
    MARKS[NOT_TESTED]: "warning",
    _PARTLY: "warning",
}


def blocks(verdict: Acceptance, say: Words) -> list[Block]:
    checks = {name: grouped(rows, lambda row: row.host) for name, rows in by_check(verdict).items()}

    def marks(host: str | None) -> tuple[str, ...]:
        return tuple(_mark(each.get(host, [])) for each in checks.values())

    lines = [(host, marks(host)) for host in verdict.hosts]
    if lines[_MOST_LINES:]:
        alike = sorted(grouped(verdict.hosts, marks).items(), key=lambda each: MARKS[FAIL] not in each[0])
        lines = [(_names(hosts, say), own) for own, hosts in alike]
    lines.append((say("the cluster"), marks(None)))
    columns = [Column(say("host"), [name for name, _ in lines], is_text=True)]
    for name, cells in zip(checks, zip(*(own for _, own in lines), strict=True), strict=True):
        columns.append(
            Column(check_title(verdict, name, say), list(cells), tones=list(map(_TONES.get, cells)))
        )
    legend = {
        MARKS[PASS]: say("passed"),
        MARKS[FAIL]: say("failed a test"),
        _PARTLY: say("passed as far as tested"),
        MARKS[NOT_TESTED]: say("not tested"),
        _NO_ROW: say("no result of its own"),
    }
    key = say.text(join("; ", (f"{mark} {meaning}" for mark, meaning in legend.items())))
    return [Table(columns, is_grid=True), key]


def _mark(rows: list[Row]) -> str:
    if (found := counts(rows))[FAIL]:
        return MARKS[FAIL]
    return _PARTLY if len(found) > 1 else MARKS[rows[0].status] if rows else _NO_ROW


def _names(hosts: list[str], say: Words) -> str:
    names = host_list(hosts, say, 4)
    return say("{:,} hosts: {}", len(hosts), names) if hosts[2:] else names
