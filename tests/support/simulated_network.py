"""The network checks and the runner of `trainmark accept`, on hosts whose links are only numbers."""

import random
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

from simulated_fleet import Host

from trainmark.devices import CPU, GPU
from trainmark.results.acceptance_store import Subject, open_acceptance
from trainmark.runners.accept.checks import collectives, pairs, sweeps
from trainmark.runners.accept.fleet import Fleet
from trainmark.runners.accept.preflight import PREFLIGHT
from trainmark.runners.accept.rounds import Round
from trainmark.runners.accept.verdict import Judge
from trainmark.spec.acceptance import FAIL, PASS, Criteria, Measurement, Row
from trainmark.spec.cluster import Facts, HostRecord, Interface, Rdma, RdmaPort, Transport
from trainmark.spec.collectives import SweepPoint, bus_bytes
from trainmark.spec.outcome import OK, Outcome

H100 = "NVIDIA H100 80GB HBM3"


def host_record(name, gpu=H100, gpus=8, ports=(400,) * 8, megabits=25_000):
    rdma = Rdma(len(ports), [RdmaPort("mlx5", "InfiniBand", True, rate) for rate in ports], True, len(ports))
    environment = SimpleNamespace(
        framework=SimpleNamespace(gpus=[SimpleNamespace(name=gpu)]),
        host=SimpleNamespace(cpu="A CPU", installed_gpus=[gpu] * gpus),
    )
    interface = Interface("eth0", "10.0.0.1", "10.0.0.0/16", megabits, True)
    return HostRecord(name, Facts(name, [], 0.0, [], 0, None, rdma), {"pytorch": environment}, interface)


@dataclass
class Network:
    """Hosts are n0, n1 and so on. A speed is a share of the healthy one."""

    count: int = 4
    sending: dict = field(default_factory=dict)  # by host
    receiving: dict = field(default_factory=dict)
    inside: dict = field(default_factory=dict)
    together: dict = field(default_factory=dict)  # by frozenset of two
    hanging: set = field(default_factory=set)
    corrupt: set = field(default_factory=set)
    on_sockets: set = field(default_factory=set)
    dying: str | None = None  # in the second round
    noise: float = 0.0
    seed: int = 0
    has_gpus: bool = True
    level: str = "quick"
    hardware: dict = field(default_factory=dict)  # for `host_record`

    def accept(self, monkeypatch, *chosen, criteria=None, failed=()):
        """`failed` are the hosts that an earlier check drains."""
        self.random, self.rounds, self.sweeps = random.Random(self.seed), [], []
        self.hosts = {f"n{number}": Host(f"n{number}") for number in range(self.count)}
        monkeypatch.setattr(pairs, "time_streams", self._streams)
        monkeypatch.setattr(sweeps.Swept, "transports", lambda swept: map(self._transport, swept.run.hosts))
        names, criteria = list(self.hosts), criteria or Criteria()
        named = lambda some: [self.hosts[name] for name in some]  # noqa: E731
        cluster = SimpleNamespace(named=named, options=SimpleNamespace(launcher="ssh"))
        records = {name: host_record(name, **self.hardware) for name in names}
        jobs = SimpleNamespace(run=self._run)
        fleet = Fleet(cluster, records, names, jobs, None, None, self.level, 120.0, criteria)
        fleet.model_free_plan = self._plan
        checks = (PREFLIGHT, *(each for each in collectives.CHECKS if each.name in chosen))
        surveyed = Measurement(
            rows=[Row("preflight", name, None, FAIL if name in failed else PASS, "") for name in names],
            hosts=names,
        )
        with open_acceptance(Path(f"out{len(list(Path().iterdir()))}"), Subject({})) as store:
            judge = Judge(store, checks, names, criteria, "quick", "ssh", set(chosen))
            return Round(fleet, judge, 0.0).complete("2026-01-01T00:00:00+00:00", ["trainmark"], surveyed)

    def _plan(self, nodes):
        own, kind = self.hardware.get("gpus", 8), GPU if self.has_gpus else CPU
        case = SimpleNamespace(devices=nodes * own, devices_per_host=own, device_kind=kind, runtime="pytorch")
        return SimpleNamespace(cases=[case])

    def _begin_round(self, groups):
        names = [name for group in groups for name in group]
        assert len(names) == len(set(names)), "a host is in two groups"
        self.rounds.append(groups)
        if self.dying and self.rounds[1:]:
            self.hosts[self.dying].error = "it was killed"

    def _speed(self, source, target):
        own = self.sending.get(source, 1), self.receiving.get(target, 1)
        return min(*own, self.together.get(frozenset((source, target)), 1))

    def _noisy(self, value):
        return value * self.random.gauss(1, self.noise)

    def _streams(self, cluster, records, edges, seconds):
        self._begin_round(edges)
        return {edge: self._noisy(20e9 / 8 * self._speed(*edge)) * (self.dying not in edge) for edge in edges}

    def _transport(self, host):
        is_rdma = host not in self.on_sockets
        return host, Transport("nccl", "IB" if is_rdma else "Socket", is_rdma)

    def _run(self, plan, purpose, groups, test):
        self._begin_round(groups)
        self.sweeps.append(test.arguments)
        return [self._run_group(plan.cases[0], group, test.arguments) for group in groups]

    def _run_group(self, case, hosts, sweep):
        speed = 460e9 * self.inside.get(hosts[0], 1)
        if hosts[1:]:
            speed = 360e9 * min(map(self._speed, hosts, hosts[1:] + hosts[:1]))
        points, is_right, outcome = [], self.corrupt.isdisjoint(hosts), Outcome(OK)
        judged = sweep["judged_bytes"]
        for name, size in ((name, size) for name in sweep["collectives"] for size in (judged // 4, judged)):
            seconds = bus_bytes(name, size, case.devices) / self._noisy(speed)
            points.append(SweepPoint(name, size, size, seconds, is_right, int(not is_right)))
            if size < judged and 4 * seconds > sweep["longest_s"]:
                break
        if self.hanging.intersection(hosts):
            points, outcome = [], Outcome.failure("rank_hung", "Rank 0 hung")
        if any(self.hosts[name].error for name in hosts):
            points, outcome = [], Outcome.failure("lost_peer", "Rank 0 lost a peer")
        return SimpleNamespace(
            hosts=hosts,
            folder=Path("run"),
            job=SimpleNamespace(case=case, name_rank=str),
            outcome=outcome,
            succeeded=outcome.status == OK,
            readings=lambda kind, rank: points if rank == 0 else [],
        )
