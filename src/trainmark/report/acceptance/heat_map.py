"""Hosts by checks."""

from trainmark.report.acceptance.findings import (
    MARKS,
    PARTLY,
    by_check,
    check_title,
    counts,
    grouped,
    host_list,
)
from trainmark.report.pages.blocks import UNKNOWN, Block, Column, Table, Tone
from trainmark.report.pages.words import Words
from trainmark.results.acceptance import Acceptance
from trainmark.spec.acceptance import FAIL, NOT_TESTED, PASS, Row
from trainmark.util.messages import join

# Beyond these, hosts with the same marks share a line.
_MOST_LINES = 16
_IN_A_PAIR, _NO_ROW = "↔", UNKNOWN
_TONES: dict[str, Tone] = {
    MARKS[PASS]: "good",
    MARKS[FAIL]: "bad",
    MARKS[NOT_TESTED]: "warning",
    PARTLY: "warning",
    _IN_A_PAIR: "warning",
}


def blocks(verdict: Acceptance, say: Words) -> list[Block]:
    checks = {name: _marks(rows) for name, rows in by_check(verdict).items()}

    def marks(host: str | None) -> tuple[str, ...]:
        return tuple(each.get(host, _NO_ROW) for each in checks.values())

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
        _IN_A_PAIR: say("in a pair that failed, with neither host to blame"),
        PARTLY: say("passed as far as tested"),
        MARKS[NOT_TESTED]: say("not tested"),
        _NO_ROW: say("no result of its own"),
    }
    if not any(_IN_A_PAIR in own for _, own in lines):
        del legend[_IN_A_PAIR]
    key = say.text(join("; ", (f"{mark} {meaning}" for mark, meaning in legend.items())))
    return [Table(columns, is_grid=True), key]


def _marks(rows: list[Row]) -> dict[str | None, str]:
    """Of one check, by host. A pair's failure that is neither host's is the cluster's."""

    def is_shared(row: Row) -> bool:
        return row.status == FAIL and bool(row.peer) and not row.drains

    by_host = grouped(rows, lambda row: None if is_shared(row) else row.host)
    # What no host could be tested for is told once, for the cluster.
    has_gap = NOT_TESTED in counts(by_host.get(None, []))
    marks = {host: _mark(own, has_gap) for host, own in by_host.items()}
    ends = {end for row in rows if is_shared(row) for end in (row.host, row.peer)}
    return marks | {end: _IN_A_PAIR for end in ends if marks.get(end) != MARKS[FAIL]}


def _mark(rows: list[Row], has_gap: bool) -> str:
    if (found := counts(rows))[FAIL]:
        return MARKS[FAIL]
    if not found[PASS]:
        return MARKS[NOT_TESTED]
    return PARTLY if found[NOT_TESTED] or has_gap else MARKS[PASS]


def _names(hosts: list[str], say: Words) -> str:
    names = host_list(hosts, say, 4)
    return say("{:,} hosts: {}", len(hosts), names) if hosts[2:] else names
