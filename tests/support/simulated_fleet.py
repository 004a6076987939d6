"""The runner of `trainmark accept`, on hosts that are only numbers."""

import random
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

from trainmark.analysis.accept.figures import ACCELERATOR_TOLERANCE
from trainmark.results.acceptance_store import Subject, open_acceptance
from trainmark.runners.accept.check import Check
from trainmark.runners.accept.fleet import Fleet
from trainmark.runners.accept.preflight import PREFLIGHT
from trainmark.runners.accept.rounds import Round
from trainmark.runners.accept.verdict import Judge
from trainmark.spec.acceptance import FAIL, PASS, Criteria, Figure, Measurement, Metric, Row

DEVICE_METRICS = ("gemm", "memory_bandwidth", "host_to_device", "device_to_host", "device_throughput")


@dataclass
class Host:
    name: str
    error: str | None = None
    is_at_fault: bool = True

    def failure(self):
        return self.error


@dataclass
class Simulation:
    """Noise is drawn at each measurement, and `spread` once for each figure of a device."""

    count: int = 4
    devices: int = 2
    noise: float = 0.0
    spread: float = 0.0
    seed: int = 0
    speeds: dict = field(default_factory=dict)  # by host and device
    corrupt: set = field(default_factory=set)  # hosts
    unhealthy: set = field(default_factory=set)
    before: object = lambda check, hosts: None  # called as each measurement begins

    def __post_init__(self):
        self.hosts = {f"node{number}": Host(f"node{number}") for number in range(1, self.count + 1)}
        self.random, self._own, self.calls = random.Random(self.seed), {}, []
        metrics = tuple(Metric(name, name, "GB/s", "device") for name in DEVICE_METRICS)
        efficiency = (Metric("efficiency", "Efficiency", "", "cluster"),)
        self.checks = (
            PREFLIGHT,
            Check(
                "health",
                "Health",
                self._logged("health", self._health),
                "fleet",
                runs_ranks=False,
                surrounds_load=True,
            ),
            Check("device", "Device", self._logged("device", self.measure), "host", metrics, is_in_soak=True),
            Check("sdc", "SDC", self._logged("sdc", self._sdc), "host", is_in_soak=True),
            Check("scaling", "Scaling", self._logged("scaling", self._scaling), "healthy", efficiency),
        )

    def measure(self, hosts):
        places = [
            (name, host, device)
            for host in hosts
            for device in range(self.devices)
            for name in DEVICE_METRICS
        ]
        return Measurement([Figure(*at, self._value(at), "GB/s", "", ACCELERATOR_TOLERANCE) for at in places])

    def accept(self, out="out", criteria=None, soak_s=0.0, chosen=None):
        self.calls, names = [], list(self.hosts)
        criteria, chosen = criteria or Criteria(), chosen or {each.name for each in self.checks}
        named = lambda some: [self.hosts[name] for name in some]  # noqa: E731
        cluster = SimpleNamespace(named=named, options=SimpleNamespace(launcher="ssh"))
        fleet = Fleet(cluster, dict.fromkeys(names), names, None, None, None, "quick", 1.0, criteria)
        surveyed = Measurement(rows=[Row("preflight", name, None, PASS, "") for name in names], hosts=names)
        with open_acceptance(Path(out), Subject({})) as store:
            judge = Judge(store, self.checks, names, criteria, "quick", "ssh", chosen)
            return Round(fleet, judge, soak_s).complete("2026-01-01T00:00:00+00:00", ["trainmark"], surveyed)

    def _value(self, place):
        own = self._own.setdefault(place, self.random.gauss(1, self.spread))
        return 100 * own * self.speeds.get(place[1:], 1) * self.random.gauss(1, self.noise)

    def _logged(self, name, measure):
        def logged(fleet, hosts):
            self.calls.append((name, hosts))
            self.before(name, hosts)
            return measure(fleet.alive(hosts))

        return logged

    def _health(self, hosts):
        return Measurement(
            rows=[Row("health", name, None, FAIL if name in self.unhealthy else PASS, "") for name in hosts]
        )

    def _sdc(self, hosts):
        return Measurement(
            rows=[Row("sdc", name, 0, FAIL if name in self.corrupt else PASS, "") for name in hosts]
        )

    def _scaling(self, hosts):
        return Measurement([Figure("efficiency", None, None, 0.9, "", f"{len(hosts)} hosts", None)])
