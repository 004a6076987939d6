"""From the figures of pairs to those of hosts, the pair matrix, and rows that say where a fault lies."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from trainmark.analysis.accept.figures import format_figure
from trainmark.analysis.links import NO_PARTNER, SLOW_HOST, SLOW_PAIR, End, LinkFault, Links, Standing
from trainmark.spec.acceptance import (
    CRITERIA,
    EXACT,
    FAIL,
    FLEET,
    NOT_TESTED,
    REFERENCE,
    Criteria,
    Figure,
    Limit,
    Link,
    Measurement,
    Row,
)
from trainmark.spec.cluster import name_some
from trainmark.util.messages import join, msg


@dataclass(frozen=True)
class LinkMetric:
    names: tuple[str, ...]  # one, or that of the sender's figure and that of the receiver's
    unit: str
    conditions: Mapping[str, str]  # by host, as are the references
    tolerance: float | None
    references: Mapping[str, Limit]
    criteria: Criteria

    @cached_property
    def links(self) -> Links:
        """With the limits that the figures will be judged by, so that whoever would fail is paired anew."""
        tolerance = self.tolerance and self.criteria.tolerance_for(self.tolerance)
        ends = (End(host, bool(side)) for host in self.conditions for side in range(len(self.names)))
        floors = {end: floor.minimum for end in ends if (floor := self.floor(end))}
        return Links(tolerance, floors, self.conditions, len(self.names) == 2)

    def name(self, end: End) -> str:
        return self.names[end.receives]

    def floor(self, end: End) -> Limit | None:
        return self.criteria.minimums.get(self.name(end)) or self.references.get(end.host)


def link_measurement(check: str, metrics: list[LinkMetric], drained: set[str]) -> Measurement:
    """A fault gets one row, from the first metric that shows it. `drained` have failed other checks."""
    found, rows = Measurement(), dict[tuple[str, object], Row]()
    for metric in metrics:
        standing = metric.links.standing()
        faults = standing.faults()
        found.figures.extend(_figures(metric, standing, {f.end for f in faults if f.kind == NO_PARTNER}))
        cells = [
            Link(
                metric.names[0], pair[0].host, pair[1].host, max(values), metric.unit, standing.is_slow(pair)
            )
            for pair, values in metric.links.by_pair.items()
        ]
        # The others' matrices would only repeat the first one's, unless they show more.
        slow = {(each.host, each.peer) for each in found.links if each.is_slow}
        if not found.links or any(each.is_slow and (each.host, each.peer) not in slow for each in cells):
            found.links.extend(cells)
        for fault in faults:
            subject = frozenset(fault.edge) if fault.kind == SLOW_PAIR else fault.host
            row = _row(check, metric, fault, bool(standing.cleared), drained)
            rows.setdefault((fault.kind, subject), row)
    found.rows.extend(
        row for (kind, subject), row in rows.items() if kind == SLOW_HOST or (SLOW_HOST, subject) not in rows
    )
    return found


def _figures(metric: LinkMetric, standing: Standing, untested: set[End]) -> Iterator[Figure]:
    """A cleared host has its best figure. A slow one has every try, and so needs no further one."""
    for end, tries in metric.links.by_end.items():
        values = [standing.best[end]] if end in standing.cleared else [value for _, value in tries if value]
        conditions, reference = metric.conditions[end.host], metric.references.get(end.host)
        figure = Figure(metric.name(end), end.host, None, 0.0, metric.unit, conditions, metric.tolerance)
        for value in values if end not in untested else []:
            yield replace(figure, value=value, reference=reference, drains=standing.is_to_blame(end))


def _row(check: str, metric: LinkMetric, fault: LinkFault, is_any_cleared: bool, drained: set[str]) -> Row:
    partners = name_some(fault.partners)
    if fault.kind == NO_PARTNER:
        return Row(check, fault.host, None, NOT_TESTED, msg("Its only partners, {}, are faulty.", partners))
    first, second = fault.edge
    # A host that is short of CPU can be fast in one try and slow in the next. Its partner is not to blame.
    culprit = next((host for host in fault.edge if host in drained and fault.kind == SLOW_PAIR), None)
    if fault.kind == SLOW_HOST:
        place = msg("The fault stayed with this host when it was paired with {}, which are sound.", partners)
        remedy = msg("Check its cables, adapters and switch ports, any rate limit, and its processors' load.")
    elif culprit:
        place = msg("{} has failed another check, which may be the cause.", culprit)
        remedy = msg("Test again once it is repaired.")
    elif fault.kind == SLOW_PAIR:
        place = msg("{} and {} fall short only together.", first, second)
        remedy = msg("Check the switches and the routes between them.")
    elif len(metric.conditions) == 2:
        place = msg("With two hosts, the faulty end cannot be told.")
        remedy = msg("Check both, or test them with a third.")
    elif is_any_cleared:
        place = msg(
            "It fell short with {}, and too few sound partners were left to tell the faulty end.", partners
        )
        remedy = msg("Test again once the other hosts are repaired.")
    else:
        place = msg("Every pair falls short, so no single host is to blame.")
        remedy = msg("Check what they share: the switches, rate limits, the MTU and the libraries' settings.")
    row = Row(check, fault.host, None, FAIL, "", EXACT, drains=fault.kind == SLOW_HOST)
    if fault.kind == SLOW_PAIR:
        row = replace(row, host=culprit) if culprit else replace(row, host=first, peer=second)
    if not fault.value:
        return replace(row, reason=join(" ", [msg("No try gave a valid figure."), place, remedy]))
    floor = metric.floor(fault.end)
    basis = FLEET
    source: str = msg("the others reach {}", format_figure(fault.usual, metric.unit))
    if floor and floor.minimum == fault.limit:
        basis = CRITERIA if metric.name(fault.end) in metric.criteria.minimums else REFERENCE
        source = floor.source
    value, limit = (format_figure(each, metric.unit) for each in (fault.value, fault.limit))
    figures = msg("From {} to {}, {} is below {} ({}).", first, second, value, limit, source)
    measured = replace(row, basis=basis, measured=fault.value, unit=metric.unit, limit=fault.limit)
    return replace(measured, reason=join(" ", [figures, place, remedy]), source=source)
