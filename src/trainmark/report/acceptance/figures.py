"""The measured figures and their limits: a summary, and then each of them."""

import statistics
from collections.abc import Iterator

from trainmark.report.acceptance.findings import (
    BASES,
    MARKS,
    PARTLY,
    TONES,
    counts,
    figure_text,
    grouped,
    is_figure,
    margin,
    place,
    row_title,
)
from trainmark.report.pages.blocks import UNKNOWN, Block, Column, Heading, Table, Tone
from trainmark.report.pages.words import Words
from trainmark.results.acceptance import Acceptance
from trainmark.spec.acceptance import EXACT, FAIL, NOT_TESTED, PASS, Row
from trainmark.util.messages import join

# Of one table. Beyond them it shows the lines that are nearest to their limits, or below them.
MOST_LINES = 32
_DEVICES_ACROSS = 8
_MOST_SOURCES = 3


def _by_kind(verdict: Acceptance) -> list[list[Row]]:
    """Figures that can be compared, with those of a metric together."""
    rows = (row for row in verdict.checks if is_figure(row))
    metrics = grouped(rows, lambda row: row.name).values()
    return [own for each in metrics for own in grouped(each, lambda row: (row.conditions, row.unit)).values()]


def _title(verdict: Acceptance, row: Row, say: Words) -> str:
    return " · ".join(filter(None, [_name(verdict, row, say), say.text(row.conditions or "")]))


def _name(verdict: Acceptance, row: Row, say: Words) -> str:
    return row_title(verdict, row.name, say) + (f" ({row.unit})" if row.unit else "")


def outcome(title: str, groups: list[list[Row]], say: Words) -> Column:
    """The worst status in each group, with its count."""
    cells, tones = [], list[Tone | None]()
    for rows in groups:
        found = counts(rows)
        status = FAIL if found[FAIL] else PASS if set(found) == {PASS} else NOT_TESTED
        texts = {
            FAIL: say("{:,} of {:,} failed", found[FAIL], len(rows)),
            PASS: say("{:,} passed", len(rows)),
            NOT_TESTED: say("not tested"),
        }
        partly = f"{PARTLY} {say('{:,} passed, {:,} not tested', found[PASS], found[NOT_TESTED])}"
        cells.append(partly if status == NOT_TESTED and found[PASS] else f"{MARKS[status]} {texts[status]}")
        tones.append(TONES[status])
    return Column(title, cells, is_text=True, tones=tones)


def _limits(rows: list[Row], say: Words) -> str:
    if not (limits := sorted(row.limit for row in rows if row.limit is not None)):
        return UNKNOWN
    low, high = (figure_text(each, rows[0].unit, False) for each in (limits[0], limits[-1]))
    return low if low == high else say("{} to {}", low, high)


def _basis(row: Row, say: Words) -> str:
    return (
        say("measured, but with no limit to judge it by")
        if row.limit is None
        else say.text(BASES.get(row.basis, row.basis))
    )


def _sources(rows: list[Row], say: Words) -> str:
    sources = list(dict.fromkeys(row.source for row in sorted(rows, key=margin) if row.source))
    listed, more = join("; ", map(say.text, sources[:_MOST_SOURCES])), len(sources[_MOST_SOURCES:])
    named = say("{} and {:,} more", listed, more) if more else say.text(listed)
    return say("{}: {}", _basis(rows[0], say), named) if named else _basis(rows[0], say)


def summary(verdict: Acceptance, say: Words) -> list[Block]:
    """A line for each limit."""
    conditions, groups = list[str](), list[list[Row]]()
    for rows in _by_kind(verdict):
        by_basis = list(grouped(rows, lambda row: row.basis).values())
        conditions += [say.text(rows[0].conditions or ""), *[""] * len(by_basis[1:])]
        groups += by_basis
    if not groups:
        return []
    values = [[row.measured or 0.0 for row in rows] for rows in groups]

    def figures(title: str, numbers: Iterator[float]) -> Column:
        return Column(
            title, [figure_text(n, rows[0].unit, False) for n, rows in zip(numbers, groups, strict=True)]
        )

    columns = [
        Column(say("figure"), [_name(verdict, rows[0], say) for rows in groups], True, details=conditions),
        figures(say("lowest"), map(min, values)),
        figures(say("median"), map(statistics.median_high, values)),
        Column(say("limit"), [_limits(rows, say) for rows in groups]),
        outcome(say("result"), groups, say),
        Column(say("basis and source of the limit"), [_sources(rows, say) for rows in groups], is_text=True),
    ]
    method = say(
        "A figure must reach the criterion, or else the reference, and must also be near the fleet's median. "
        "One that falls short is measured again, and its better try counts."
    )
    soak = [say("In a soak, the worst cycle counts.")] if verdict.soak_cycles else []
    return [Table(columns), say.text(join(" ", [method, *soak]))]


def exact_tests(verdict: Acceptance, say: Words) -> list[Block]:
    """Those that ran."""
    tests = grouped((row for row in verdict.checks if row.basis == EXACT), lambda row: row.name)
    if not (ran := {name: rows for name, rows in tests.items() if set(counts(rows)) != {NOT_TESTED}}):
        return []
    examples = [min(rows, key=lambda row: (row.status != FAIL, row.status != PASS)) for rows in ran.values()]
    details = [say("{}: {}", place(row, say), say.text(row.reason)) for row in examples]
    columns = [
        Column(say("test"), [row_title(verdict, name, say) for name in ran], is_text=True),
        outcome(say("result"), list(ran.values()), say),
        Column(say("for example"), details, is_text=True),
    ]
    return [Table(columns)]


def every_figure(verdict: Acceptance, say: Words) -> list[Block]:
    if not (kinds := _by_kind(verdict)):
        return []
    blocks: list[Block] = [say("An arrow leads from a try to the next. ✗ marks a figure below a limit.")]
    order = {host: index for index, host in enumerate(verdict.hosts)}
    for kind in kinds:
        rows = sorted(kind, key=lambda row: (order.get(row.host or "", -1), row.device or 0))
        lines = list(
            grouped(rows, lambda row: (row.host, row.peer, (row.device or 0) // _DEVICES_ACROSS)).values()
        )
        worst = sorted(range(len(lines)), key=lambda index: _urgency(lines[index]))[:MOST_LINES]
        blocks.append(Heading(_title(verdict, rows[0], say)))
        blocks.append(_table([lines[index] for index in sorted(worst)], say))
        if lines[MOST_LINES:]:
            blocks.append(
                say(
                    "These are the {} worst of {:,} lines. The CSV and JSON files have all.",
                    MOST_LINES,
                    len(lines),
                )
            )
    return blocks


def _urgency(rows: list[Row]) -> tuple[bool, bool, float, float]:
    is_sound, is_first_try = all(row.status != FAIL for row in rows), not any(row.tries for row in rows)
    return is_sound, is_first_try, min(map(margin, rows)), min(row.measured or 0 for row in rows)


def _table(lines: list[list[Row]], say: Words) -> Table:
    """A host's devices are side by side."""

    def name(rows: list[Row]) -> str:
        host, peer, first = rows[0].host, rows[0].peer, (rows[0].device or 0) // _DEVICES_ACROSS
        own = f"{host} ↔ {peer}" if peer else host or say("the cluster")
        return f"{own} (+{first * _DEVICES_ACROSS})" if first else own

    by_slot = [
        grouped(rows, lambda row: -1 if row.device is None else row.device % _DEVICES_ACROSS)
        for rows in lines
    ]
    columns = [Column(say("host"), list(map(name, lines)), is_text=True)]
    for slot in sorted({slot for each in by_slot for slot in each}):
        cells = [each.get(slot, []) for each in by_slot]
        tones: list[Tone | None] = ["bad" if counts(rows)[FAIL] else None for rows in cells]
        title = say("measured") if slot < 0 else say("device {}", slot)
        columns.append(Column(title, list(map(_cell, cells)), tones=tones))
    limited = [
        grouped((row for row in rows if row.limit is not None), lambda row: row.basis) for rows in lines
    ]
    for basis in dict.fromkeys(basis for each in limited for basis in each):
        title = say("{} limit", BASES.get(basis, basis))
        columns.append(Column(title, [_limits(each.get(basis, []), say) for each in limited]))
    return Table(columns)


def _cell(rows: list[Row]) -> str:
    if not rows:
        return ""
    row = min(rows, key=margin)
    values = " → ".join(figure_text(each, row.unit, False) for each in row.tries or [row.measured or 0.0])
    return f"{MARKS[FAIL]} {values}" if row.status == FAIL else values
