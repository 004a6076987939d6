"""Judging figures against the user's criteria or else their reference, and always against the fleet."""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from trainmark.spec.acceptance import (
    CRITERIA,
    FAIL,
    FLEET,
    NOT_TESTED,
    PASS,
    REFERENCE,
    Criteria,
    Figure,
    Limit,
    Measurement,
    Row,
)
from trainmark.util.messages import join, msg

# Healthy GPUs differ by some 5 %. With 2 % noise, a tenth is five standard deviations from a healthy
# device, and three from one that is 15 % slow.
ACCELERATOR_TOLERANCE = 0.10
# A processor shares its caches, its memory and often its cores with other work.
CPU_TOLERANCE = 0.25

_Key = tuple[str, str | None, int | None, str | None, str]


@dataclass(frozen=True)
class _Tries:
    """A figure as it was first measured, with all its values of that cycle."""

    figure: Figure
    values: list[float]

    @property
    def best(self) -> float:
        return max(self.values)


def format_figure(value: float, unit: str | None, more_digits: int = 0) -> str:
    if not unit:
        return f"{value:.{1 + more_digits}%}"
    digits = more_digits + (max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0)
    return f"{value:,.{digits}f} {unit}"


def judge_figures(measurements: Iterable[Measurement], criteria: Criteria) -> list[Row]:
    """A figure counts with its better try. In a soak, it counts with its worst cycle."""
    cycles: dict[int, dict[_Key, _Tries]] = {}
    for measurement in measurements:
        own = cycles.setdefault(measurement.cycle, {})
        for figure in measurement.figures:
            key = figure.name, figure.host, figure.device, figure.peer, figure.conditions
            value = figure.value if math.isfinite(figure.value) else 0.0
            own.setdefault(key, _Tries(figure, [])).values.append(value)
    worst: dict[tuple[_Key, str], Row] = {}
    for tried in cycles.values():
        medians, shared = _fleet_medians(tried.values()), _short_everywhere(tried.values())
        for key, tries in tried.items():
            for row in _rows(tries, criteria, medians):
                if row.basis == REFERENCE and row.drains and (row.name, row.conditions) in shared:
                    note = msg("No like host reaches it either, so none is drained for it.")
                    row = replace(row, reason=join(" ", [row.reason, note]), drains=False)
                worst[key, row.basis] = min(worst.get((key, row.basis), row), row, key=_margin)
    judged = {key for (key, _), row in worst.items() if row.status != NOT_TESTED}
    return [row for (key, _), row in worst.items() if row.status != NOT_TESTED or key not in judged]


def _margin(row: Row) -> float:
    return row.measured / row.limit if row.measured is not None and row.limit else math.inf


def _fleet_medians(tried: Iterable[_Tries]) -> dict[tuple[str, str], tuple[float, int]]:
    """With their counts. Second tries are left out, since they ran with less beside them."""
    alike: dict[tuple[str, str], list[float]] = {}
    for each in tried:
        if each.figure.tolerance is not None:
            alike.setdefault((each.figure.name, each.figure.conditions), []).append(each.values[0])
    return {key: (statistics.median_high(values), len(values)) for key, values in alike.items()}


def _short_everywhere(tried: Iterable[_Tries]) -> set[tuple[str, str | None]]:
    """The kinds of figure that miss their reference on all of several hosts, as by the servers' design."""
    hosts: dict[tuple[str, str | None], set[str | None]] = {}
    reached: set[tuple[str, str | None]] = set()
    for each in tried:
        figure = each.figure
        hosts.setdefault((figure.name, figure.conditions), set()).add(figure.host)
        if not figure.reference or each.best >= figure.reference.minimum:
            reached.add((figure.name, figure.conditions))
    return {kind for kind, names in hosts.items() if len(names) > 1} - reached


def _rows(
    tries: _Tries, criteria: Criteria, medians: Mapping[tuple[str, str], tuple[float, int]]
) -> Iterator[Row]:
    figure, limits = tries.figure, {}
    if figure.name in criteria.minimums:
        limits[CRITERIA] = criteria.minimums[figure.name]
    elif figure.reference:
        limits[REFERENCE] = figure.reference
    median, count = medians.get((figure.name, figure.conditions), (0.0, 0))
    if figure.tolerance is not None and count > 1 and median > 0:
        tolerance = criteria.tolerance_for(figure.tolerance)
        shown = format_figure(median, figure.unit)
        source = msg("{:.0%} below {}, the median of {:,}", tolerance, shown, count)
        limits[FLEET] = Limit((1 - tolerance) * median, source)
    row = Row(
        figure.name,
        figure.host,
        figure.device,
        NOT_TESTED,
        msg("It was measured, but has no criterion, no reference and nothing like it to compare with."),
        REFERENCE,
        tries.best,
        figure.unit,
        tries=tries.values if tries.values[1:] else [],
        conditions=figure.conditions,
        peer=figure.peer,
        drains=figure.drains,
    )
    if not limits:
        yield row
    for basis, limit in limits.items():
        status = PASS if tries.best >= limit.minimum else FAIL
        reason = _reason(tries, limit, status)
        yield replace(
            row, status=status, reason=reason, basis=basis, limit=limit.minimum, source=limit.source
        )


def _reason(tries: _Tries, limit: Limit, status: str) -> str:
    unit = tries.figure.unit
    for more in range(4):  # a near miss must not read as "495 is below 495"
        best, minimum = (format_figure(each, unit, more) for each in (tries.best, limit.minimum))
        if best != minimum or status == PASS:
            break
    values = join(", then ", [format_figure(value, unit, more) for value in tries.values])
    history = msg("The tries gave {}.", values) if tries.values[1:] else None
    if status == PASS:
        return join(" ", [msg("{} reaches {} ({}).", best, minimum, limit.source), history])
    return join(" ", [msg("{} is below {} ({}).", best, minimum, limit.source), history])
