"""Where a comparison's time moved, and its memory, clocks and power, as tables and as JSON."""

import math
from collections.abc import Callable
from typing import Any

from trainmark.analysis.comparison import Pair
from trainmark.analysis.ratios import FASTER, SLOWER
from trainmark.analysis.triage import COMMUNICATION_AND_UPDATE, OTHER
from trainmark.report.document import Document
from trainmark.report.pages.blocks import UNKNOWN, Block, Column, Note, Table, listed, or_unknown
from trainmark.util.files import to_json
from trainmark.util.units import format_bytes

_CAVEATS = {
    COMMUNICATION_AND_UPDATE: "Communication and the optimizer's update are timed together. In PyTorch, "
    "a case of one device in both sweeps tells them apart.",
    OTHER: "A log gives only its wait for input, and the rest of its step is listed as other.",
}
_RESOURCES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "peak_memory_bytes": ("peak memory", format_bytes),
    "sm_clock_mhz": ("lowest SM clock", "{:,.0f} MHz".format),
    "memory_clock_mhz": ("lowest memory clock", "{:,.0f} MHz".format),
    "power_w": ("total power", "{:,.0f} W".format),
    "temperature_c": ("hottest GPU", "{:.0f} C".format),
    "throttle_reasons": ("throttling", lambda reasons: ", ".join(reasons) or "none"),
}


def _words(part: str) -> str:
    return part.replace("_", " ")


def _ms(seconds: float, sign: str = "") -> str:
    return f"{1000 * seconds:{sign}z,.1f}"


def _moved_to(pair: Pair) -> str | None:
    """Only for a change that the comparison has shown. A time to the target may change with no step's."""
    if not (pair.triage and pair.triage.step_s and pair.ratio and pair.verdict in (SLOWER, FASTER)):
        return None
    base, new = map(sum, zip(*pair.triage.step_s.values(), strict=True))
    return pair.triage.largest_move if math.log(base / new) / math.log(pair.ratio.value) >= 0.5 else None


def describe_move(pair: Pair) -> str | None:
    triage = pair.triage
    if not (triage and (part := _moved_to(pair))):
        return None
    base, new = triage.step_s[part]
    whole = f"{_ms(abs(triage.change_s))} ms {'longer' if triage.change_s > 0 else 'shorter'}"
    return f"A step is {whole}. The largest move is in {_words(part)}: {_ms(new - base, '+')} ms."


def time_blocks(pairs: list[Pair]) -> list[Block]:
    timed = {
        number: pair.triage for number, pair in enumerate(pairs, 1) if pair.triage and pair.triage.step_s
    }
    rows = [(number, part, *times) for number, each in timed.items() for part, times in each.step_s.items()]
    if not rows:
        return []
    numbers, parts, bases, news = zip(*rows, strict=True)
    columns = [
        Column.of("case", numbers),
        Column("part of a step", list(map(_words, parts)), is_text=True),
        Column.of("BASE ms", bases, _ms),
        Column.of("NEW ms", news, _ms),
        Column("change", [_ms(new - base, "+") for base, new in zip(bases, news, strict=True)]),
    ]
    moves = (Note(f"Case {n}", text) for n, pair in enumerate(pairs, 1) if (text := describe_move(pair)))
    caveats = [text for part, text in _CAVEATS.items() if part in parts]
    if any(each.is_rescaled for each in timed.values()):
        caveats.append("Where the batches differ, NEW's times are for the work of one step of BASE.")
    return [Table(columns), *listed(moves), *caveats]


def resource_blocks(pairs: list[Pair]) -> list[Block]:
    known = {number: pair.triage.resources for number, pair in enumerate(pairs, 1) if pair.triage}

    def cell(values: list[Any], form: Callable[[Any], str]) -> str:
        return UNKNOWN if values == [None, None] else " -> ".join(or_unknown(each, form) for each in values)

    columns = [
        Column(title, [cell([getattr(side, name) for side in sides], form) for sides in known.values()])
        for name, (title, form) in _RESOURCES.items()
    ]
    table = Table.of_known([Column.of("case", known), *columns])
    return [table] if known and table.columns[1:] else []


def triage_document(pair: Pair) -> Document:
    if not (triage := pair.triage):
        return {"step_s": None, "time_moved_to": None, "resources": None}
    return {
        "step_s": {part: {"base": base, "new": new} for part, (base, new) in triage.step_s.items()},
        "time_moved_to": _moved_to(pair),
        "resources": dict(zip(("base", "new"), to_json(triage.resources), strict=True)),
    }
