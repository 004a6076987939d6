"""Running the sweep of collectives on groups of hosts, and reading what it found."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from trainmark.analysis.accept import bandwidth_limits
from trainmark.analysis.links import LINK_TOLERANCE
from trainmark.runners.accept.fleet import Fleet
from trainmark.runners.preflight.host_jobs import GroupRun
from trainmark.spec.acceptance import FAIL, PASS, Curve, Limit, Row
from trainmark.spec.cluster import Transport, name_some
from trainmark.spec.collectives import (
    ALL_GATHER,
    ALL_TO_ALL,
    REDUCE_SCATTER,
    SWEPT,
    Sweep,
    SweepPoint,
    bus_bytes,
)
from trainmark.spec.events import EventReader, events_path
from trainmark.spec.job import ALL_REDUCE
from trainmark.util.messages import msg

UNIT = "GB/s"
TITLES = {
    ALL_REDUCE: msg("All-reduce"),
    ALL_GATHER: msg("All-gather"),
    REDUCE_SCATTER: msg("Reduce-scatter"),
    ALL_TO_ALL: msg("All-to-all"),
}
_SMALL, _MEDIUM, _LARGE = 2**24, 2**28, 2**30
# An all-to-all connects every rank to every other, which takes ever more time and memory.
MOST_ALL_TO_ALL_RANKS = 1024
# Bounds on the time that one call may take.
_LONGEST_CALL_S = (8.0, 20.0)


def format_size(count: int) -> str:
    shift, unit = next(each for each in ((30, "GiB"), (20, "MiB"), (10, "KiB"), (0, "B")) if count >> each[0])
    return f"{count / 2**shift:g} {unit}"


@dataclass(frozen=True)
class Swept:
    """One group's run."""

    run: GroupRun
    sweep: Sweep

    @cached_property
    def points(self) -> list[SweepPoint]:
        return self.run.readings(SweepPoint, 0)

    @property
    def is_right(self) -> bool:
        return all(point.is_right for point in self.points)

    @cached_property
    def figures(self) -> dict[str, float]:
        """By collective, at the judged size only. A run that failed, or was wrong, has none."""
        judged = [each for each in self.points if each.asked_bytes == self.sweep.judged_bytes]
        is_sound = self.run.succeeded and self.is_right
        return {each.collective: self._bus_bytes_per_second(each) / 1e9 for each in judged if is_sound}

    def curves(self, scope: str) -> Iterator[Curve]:
        for name in self.sweep.collectives:
            if points := [each for each in self.points if each.collective == name]:
                sizes, seconds = [each.message_bytes for each in points], [each.seconds for each in points]
                speeds = list(map(self._bus_bytes_per_second, points))
                yield Curve(name, scope, self.run.hosts, self.run.job.case.devices, sizes, seconds, speeds)

    def wrong_results(self, name: str) -> list[Row]:
        """A wrong sum reaches every rank, so those that saw it need not be its cause."""
        first = next((each for each in self.points if not each.is_right), None)
        if not first:
            return []
        ranks, job = range(self.run.job.case.devices), self.run.job
        wrong = {
            rank: sum(each.wrong_values for each in self.run.readings(SweepPoint, rank)) for rank in ranks
        }
        reason = msg(
            "{} of {} gave the first wrong result. {:,} value(s) were wrong in all, as seen by rank {}. "
            "A device or a link corrupts data.",
            TITLES[first.collective],
            format_size(first.asked_bytes),
            sum(wrong.values()),
            name_some([job.name_rank(rank) for rank, count in wrong.items() if count]),
        )
        return [self._failure(name, reason)]

    def early_stop(self, name: str) -> list[Row]:
        """A figure at a smaller size would compare with nothing, so it gets a failure instead."""
        if not (self.run.succeeded and self.is_right) or len(self.figures) == len(self.sweep.collectives):
            return []
        last = self.points[-1]
        reason = msg(
            "{} of {} took {:.1f} s, which is too slow to go on to {}.",
            TITLES[last.collective],
            format_size(last.asked_bytes),
            last.seconds,
            format_size(self.sweep.judged_bytes),
        )
        return [self._failure(name, reason)]

    def transports(self) -> Iterator[tuple[str, Transport]]:
        """By host, as its first rank found it."""
        for node, host in enumerate(self.run.hosts):
            events = EventReader(events_path(self.run.folder, self.run.job.case.ranks_on(node)[0])).read()
            yield from ((host, event) for _, event in events if isinstance(event, Transport))

    def _failure(self, name: str, reason: str) -> Row:
        if self.run.hosts[1:]:
            return Row(name, None, None, FAIL, msg("On {}: {}", name_some(self.run.hosts), reason))
        return Row(name, self.run.hosts[0], None, FAIL, reason)

    def _bus_bytes_per_second(self, point: SweepPoint) -> float:
        return bus_bytes(point.collective, point.message_bytes, self.run.job.case.devices) / point.seconds


class Sweeper:
    """For groups of `nodes` hosts, out of `hosts`."""

    def __init__(self, fleet: Fleet, hosts: list[str], nodes: int, seconds: float) -> None:
        self._fleet, self._hosts, self._plan = fleet, hosts, fleet.model_free_plan(nodes)
        self.case = self._plan.cases[0]
        self.on_gpus = self.case.device_kind.is_accelerator
        self.has_rdma = self.on_gpus and 2 * sum(map(self.has_rdma_ports, hosts)) >= len(hosts)
        is_fast = self.on_gpus and (nodes == 1 or self.has_rdma)
        self.tolerance = fleet.tolerance if is_fast else LINK_TOLERANCE
        names = [each for each in SWEPT if each != ALL_TO_ALL or self.case.devices <= MOST_ALL_TO_ALL_RANKS]
        longest_s = min(max(seconds, _LONGEST_CALL_S[0]), _LONGEST_CALL_S[1])
        self.sweep = Sweep(names, _LARGE if is_fast else self._size_for_sockets(), seconds, longest_s)

    def run(self, groups: list[list[str]], forces_ring: bool = False) -> list[Swept]:
        sweep = replace(self.sweep, forces_ring=forces_ring)
        return [Swept(run, sweep) for run in self._fleet.run_test("collectives", sweep, self._plan, groups)]

    def has_rdma_ports(self, host: str) -> bool:
        return bool(self._fleet.records[host].facts.rdma.active_ports)

    def model(self, host: str) -> str:
        """Of its devices."""
        environment = self._fleet.records[host].environments[self.case.runtime]
        return environment.framework.gpus[0].name if self.on_gpus else environment.host.cpu

    def conditions(self, host: str) -> str:
        return f"{self.case.devices} x {self.model(host)}, {format_size(self.sweep.judged_bytes)}"

    def network_limits(self, share: float) -> dict[str, Limit]:
        """Of the all-reduce, by host. Gloo has none, since the processors set its speed."""

        def limit(host: str) -> Limit | None:
            record, gpus = self._fleet.records[host], self.case.devices_per_host
            installed = len(record.environments[self.case.runtime].host.installed_gpus)
            return bandwidth_limits.between_hosts(record, self.model(host), gpus, installed, share)

        return bandwidth_limits.attainable({host: limit(host) for host in self._hosts if self.on_gpus})

    def _size_for_sockets(self) -> int:
        interfaces = (self._fleet.records[host].interface for host in self._hosts)
        megabits = statistics.median_low((each and each.megabits) or 0 for each in interfaces)
        return _MEDIUM if self.on_gpus and megabits >= 10_000 else _SMALL


def right_results(name: str, host: str | None) -> Row:
    return Row(name, host, None, PASS, msg("Every value of every checked result was right."))
