"""A verdict for node_exporter's textfile collector, which refuses timestamps and a repeated series."""

import re
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from trainmark.report.acceptance.findings import by_check, counts, grouped, is_figure, parse_time
from trainmark.results.acceptance import Acceptance
from trainmark.spec.acceptance import STATUSES, Row
from trainmark.util.units import printable

_PREFIXES = {"": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}
_BASE_UNITS = {"B": ("bytes", 1), "b": ("bytes", 1 / 8), "FLOP": ("flops", 1)}
_RATE = re.compile(f"({'|'.join(_PREFIXES)})({'|'.join(_BASE_UNITS)})/s")


class _Gauges(Collector):
    def __init__(self) -> None:
        self._helps: dict[str, str] = {}
        self._series: dict[str, dict[tuple[tuple[str, str], ...], float]] = {}

    def add(self, name: str, meaning: str, amount: float, /, **labels: object) -> None:
        """Of two amounts for one series, the lower stays."""
        name = "trainmark_accept_" + re.sub("[^a-z0-9]+", "_", name.lower())
        key = tuple(
            (label, "" if value is None else printable(str(value))) for label, value in labels.items()
        )
        self._helps.setdefault(name, printable(meaning))
        series = self._series.setdefault(name, {})
        series[key] = min(series.get(key, amount), amount)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, series in self._series.items():
            family = GaugeMetricFamily(name, self._helps[name])
            for labels, amount in series.items():
                family.add_sample(name, dict(labels), amount)
            yield family


def render(verdict: Acceptance) -> str:
    gauges, drained = _Gauges(), set(verdict.drain)
    gauges.add("passed", "1 if the test is complete and nothing failed.", verdict.passed)
    gauges.add("complete", "1 if the test ran to its end.", verdict.complete)
    if ended := parse_time(verdict.ended):
        gauges.add("end_timestamp_seconds", "When the last check ended.", ended.timestamp())
    gauges.add("info", "How the test ran.", 1, level=verdict.level, launcher=verdict.launcher)
    for name, version in ({"trainmark": verdict.version} | verdict.versions).items():
        gauges.add("version_info", "The versions that the test ran with.", 1, software=name, version=version)
    for key, value in verdict.tags.items():
        gauges.add("tag_info", "The tags of the test.", 1, key=key, value=value)
    for host in verdict.hosts:
        gauges.add("drain", "1 if the host should be drained.", host in drained, host=host)
    for check, rows in by_check(verdict).items():
        for place, own in grouped(rows, lambda row: row.host).items():
            found, meaning = counts(own), "The tests of each status. The cluster's have an empty host."
            for status in STATUSES:
                gauges.add("tests", meaning, found[status], check=check, host=place, status=status)
    for row in verdict.checks:
        _add_figure(gauges, row, verdict.row_titles.get(row.name, row.name))
    registry = CollectorRegistry()
    registry.register(gauges)
    return generate_latest(registry).decode()


def _add_figure(gauges: _Gauges, row: Row, title: str) -> None:
    if row.measured is None or not is_figure(row):
        return
    unit, scale = _base_unit(row.unit)
    labels = {"host": row.host, "device": row.device, "peer": row.peer, "conditions": row.conditions}
    gauges.add(f"{row.name}_{unit}", f"{title}, as measured.", row.measured * scale, **labels)
    if row.limit is not None:
        gauges.add(
            f"{row.name}_limit_{unit}", f"{title}, its limit.", row.limit * scale, **labels, basis=row.basis
        )


def _base_unit(unit: str | None) -> tuple[str, float]:
    """Its name in a metric's, and how many of it `unit` is."""
    if not unit:
        return "ratio", 1
    if rate := _RATE.fullmatch(unit):
        name, scale = _BASE_UNITS[rate[2]]
        return f"{name}_per_second", scale * _PREFIXES[rate[1]]
    return re.sub("/s$", "_per_second", unit), 1
