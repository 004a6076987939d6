"""Short measurements that find the slow link, host or device."""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from trainmark.analysis import throughput
from trainmark.analysis.links import LINK_TOLERANCE, NO_PARTNER, SLOW_HOST, Links, pair_rounds
from trainmark.analysis.stragglers import HostSpeed, find_stragglers, slow_hosts_and_devices
from trainmark.config.settings import Settings
from trainmark.launch.cluster.agents import ask_all
from trainmark.launch.cluster.connectivity import Edge, NetworkFault, both_ways, ring_rounds
from trainmark.plan.host_data import HostData
from trainmark.plan.planning import Plan, require_room
from trainmark.plan.preflight.survey import Survey
from trainmark.plan.runtimes import Runtimes
from trainmark.results.record import RunRecord
from trainmark.runners.preflight.host_jobs import SYNTHETIC_DATA, HostJobs
from trainmark.runners.preflight.host_training import NO_FAST_PATHS, host_speed, short_window
from trainmark.runners.preflight.streams import time_streams
from trainmark.spec.cluster import ClusterRecord, HostDiagnostic, Transport
from trainmark.spec.collectives import bus_bytes
from trainmark.spec.dataset import DataSet
from trainmark.spec.job import ALL_REDUCE, MEASURE
from trainmark.util.output import print_note
from trainmark.util.units import format_bits
from trainmark.workloads.external import ExternalModel
from trainmark.workloads.registry import REFERENCE_WORKLOAD

GRADIENT_BYTES = 4 * REFERENCE_WORKLOAD.parameter_count()
TOLERANCE = 0.15
CORE_TOLERANCE = 0.4
_STREAM_S, _SPIN_S = 0.3, 0.5
Models = dict[tuple[object, ...], ExternalModel]
_ALL_REDUCE = Settings(model="tiny", image_size=32, batch_size=2, profile="stock", hang_timeout=120.0)


@dataclass(frozen=True)
class AllReduce:
    hosts: list[str]
    ranks: int
    seconds: float
    bus_bytes_per_second: float  # what each rank's link carried, as nccl-tests reckons it
    transport: Transport | None


@dataclass(frozen=True)
class Stream:
    source: str
    target: str
    bytes_per_second: float


@dataclass
class Preflight:
    cluster: ClusterRecord
    data: DataSet | None = None
    streams: list[Stream] = field(default_factory=list)
    all_reduce: AllReduce | None = None
    speeds: list[HostSpeed] = field(default_factory=list)
    pairs: list[AllReduce] = field(default_factory=list)
    speed_unit: str = "images/s"

    @property
    def passes(self) -> bool:
        return not any(finding.is_error for finding in self.cluster.findings)


class Trials:
    """Each adds its figures and its errors to `found`."""

    def __init__(self, survey: Survey, runtimes: Runtimes, held: HostData | None, found: Preflight) -> None:
        self._survey, self._runtimes, self._held = survey, runtimes, held
        self._names, self._found = list(survey.records), found

    def time_hosts(
        self, tolerance: float, given: Settings, models: dict[tuple[object, ...], ExternalModel]
    ) -> None:
        """The user's settings override the trial's own."""
        print_note("Training on each host")
        own = NO_FAST_PATHS | short_window(given, steps=5, seconds=5.0)
        plan = self._plan(own | given, 1, self._held or SYNTHETIC_DATA, models)
        require_room(plan)
        if not plan.cases[0].family.takes_images:
            self._found.speed_unit = "samples/s"

        def measure(names: list[str]) -> Iterator[HostSpeed]:
            return map(host_speed, self._runs(plan, MEASURE, [[name] for name in names]))

        speeds = {each.host: each for each in measure(self._names)}
        errors = slow_hosts_and_devices(
            speeds, tolerance, lambda name: next(measure([name]), None), self._found.speed_unit
        )
        self._found.cluster.findings.extend(errors)
        self._found.speeds = list(speeds.values())

    def time_cores(self) -> None:
        """Before the links, which a host that is short of CPU would also slow."""

        def measure(names: list[str]) -> dict[str, float]:
            answers = ask_all(self._survey.cluster.named(names), "spin", seconds=_SPIN_S)
            return {name: each for name, each in zip(names, answers, strict=True) if isinstance(each, float)}

        speeds = measure([name for name in self._names if {name} not in self._slow()])
        slow, usual = find_stragglers(speeds, CORE_TOLERANCE, lambda name: measure([name]).get(name))
        for name in slow:
            cause = f"A core of {name} does {speeds[name] / usual:.0%} of the work that it does elsewhere."
            self._add_error("slow_host", cause, "Check its load, its CPU quota and its clock.", [name])

    def time_streams(self) -> None:
        print_note("Timing TCP between neighbours")
        links, best = Links(LINK_TOLERANCE, is_directed=True), dict[Edge, float]()
        for edges in pair_rounds(both_ways(ring_rounds(self._names)), [links]):
            speeds = time_streams(self._survey.cluster, self._survey.records, edges, _STREAM_S)
            best |= {edge: max(speed, best.get(edge, 0.0)) for edge, speed in speeds.items()}
            links.add(self._unexplained(speeds))
        self._blame_links(links, "carries")
        self._found.streams = [Stream(*edge, speed) for edge, speed in best.items()]

    def time_all_reduce(self) -> None:
        plan = self._plan(self._runtimes.requests[0] | _ALL_REDUCE, len(self._names))
        if plan.cases[0].devices > 1:
            print_note("Timing an all-reduce over all hosts")
            self._found.all_reduce = next(iter(self._all_reduces(plan, [self._names])), None)

    def time_pairs(self, tolerance: float) -> None:
        print_note("Timing an all-reduce between neighbours")
        plan, pairs = self._plan(self._runtimes.requests[0] | _ALL_REDUCE, 2), dict[Edge, AllReduce]()
        links = Links(tolerance)
        for edges in pair_rounds(ring_rounds(self._names), [links]):
            timed = self._all_reduces(plan, list(map(list, edges)))
            found = {(each.hosts[0], each.hosts[1]): each for each in timed}
            for edge, each in found.items():
                pairs[edge] = min(pairs.get(edge, each), each, key=lambda one: one.seconds)
                if not (each.transport and each.transport.is_rdma):
                    links.tolerance = max(tolerance, LINK_TOLERANCE)
            links.add(self._unexplained({edge: each.bus_bytes_per_second for edge, each in found.items()}))
        self._blame_links(links, "all-reduces at")
        self._found.pairs = list(pairs.values())

    def _unexplained(self, speeds: dict[Edge, float]) -> dict[Edge, float]:
        """A slow host has slow links too, and a link is named once."""
        slow = self._slow()
        return {edge: speed for edge, speed in speeds.items() if not any(each <= set(edge) for each in slow)}

    def _blame_links(self, links: Links, verb: str) -> None:
        """Where the slow end cannot be told, both are named."""
        standing, named = links.standing(), list[set[str]]()
        for fault in standing.faults():
            hosts = [fault.host] if fault.kind == SLOW_HOST else list(fault.edge)
            if fault.kind != NO_PARTNER and set(hosts) not in named:
                named.append(set(hosts))
                cause = (
                    f"{NetworkFault(hosts, []).subject} {verb} {format_bits(fault.value)} from "
                    f"{fault.edge[0]} to {fault.edge[1]}, against {format_bits(fault.usual)} elsewhere."
                )
                remedy = "Check the cable, the switch's port and any rate limit."
                self._add_error("slow_link", cause, remedy, hosts)

    def _slow(self) -> list[set[str]]:
        return [set(each.hosts) for each in self._found.cluster.findings if each.code.startswith("slow_")]

    def _all_reduces(self, plan: Plan, groups: list[list[str]]) -> list[AllReduce]:
        found = []
        for run in self._runs(plan, ALL_REDUCE, groups):
            ranks = len(run.ranks)
            seconds = throughput.slowest_step_s(run)
            transports = [rank.transport for rank in run.ranks]
            worst = min(transports, key=lambda each: bool(each and each.is_rdma))
            speed = bus_bytes(ALL_REDUCE, GRADIENT_BYTES, ranks) / seconds
            found.append(AllReduce([host.name for host in run.job.hosts], ranks, seconds, speed, worst))
        return found

    def _runs(self, plan: Plan, purpose: str, groups: list[list[str]]) -> list[RunRecord]:
        """Those that succeed, side by side."""
        with tempfile.TemporaryDirectory(prefix="trainmark-") as root:
            jobs = HostJobs(self._survey, self._runtimes, lambda _: Path(tempfile.mkdtemp(dir=root)))
            runs = [each.record() for each in jobs.run(plan, purpose, groups)]
            for run, names in zip(runs, groups, strict=True):
                if not run.succeeded:
                    kept = tempfile.mkdtemp(prefix="trainmark-doctor-")
                    shutil.copytree(run.folder, kept, dirs_exist_ok=True)
                    code, cause = run.outcome.code or "", run.outcome.message or ""
                    self._add_error(code, cause, f"The logs are in {kept}", names)
        return [run for run in runs if run.succeeded]

    def _plan(
        self, request: Settings, nodes: int, held: HostData = SYNTHETIC_DATA, models: Models | None = None
    ) -> Plan:
        return HostJobs(self._survey, self._runtimes, Path, models or {}).plan(request, nodes, held)

    def _add_error(self, code: str, cause: str, remedy: str, hosts: list[str]) -> None:
        self._found.cluster.findings.append(HostDiagnostic(code, cause, remedy, hosts, is_error=True))
