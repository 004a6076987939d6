"""The hosts under test, as a check sees them."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from trainmark.analysis.accept.figures import ACCELERATOR_TOLERANCE, CPU_TOLERANCE
from trainmark.config.settings import Settings
from trainmark.launch.cluster.agents import Cluster, gather
from trainmark.launch.cluster.remote_host import REPLY_TIMEOUT_S, HostLost
from trainmark.plan.host_data import HostData
from trainmark.plan.planning import Plan
from trainmark.runners.preflight.host_jobs import MODEL_FREE, SYNTHETIC_DATA, GroupRun, HostJobs
from trainmark.runners.tuning.tuner import Tuner
from trainmark.spec.acceptance import FAIL, NOT_TESTED, Criteria, Measurement, Row
from trainmark.spec.cluster import HostRecord, name_some
from trainmark.spec.job import HARDWARE_TEST, Case, HardwareTest
from trainmark.spec.outcome import OUT_OF_MEMORY
from trainmark.util.files import from_json, to_json
from trainmark.util.messages import msg, with_messages
from trainmark.util.output import print_note

T = TypeVar("T")

# The settings that say where a job runs, and not what it trains.
_PLACEMENT = (
    "devices",
    "device_type",
    "cores_per_device",
    "python",
    "precision",
    "require_rdma",
    "hang_timeout",
    "memory_budget",
)
# Failures that the command, its model or its data cause, and no host.
_NOT_THE_HOSTS = (OUT_OF_MEMORY, "disk_full", "model_error", "bad_image", "bad_tokens", "data_changed")


@dataclass
class Fleet:
    cluster: Cluster
    records: dict[str, HostRecord]  # of every host that answered
    fit: list[str]  # those that passed the preflight, and can run ranks
    jobs: HostJobs  # on those
    request: Settings  # the user's, with the defaults of the model
    data: HostData | None  # of --data, if it was given and all of those have it
    level: str
    load_s: float  # how long all checks together should measure. Starting their ranks comes on top
    criteria: Criteria
    node_counts: list[int] = field(default_factory=list)  # of --topology, if it was given
    cycle: int = 0  # of a soak
    has_load: bool = True  # false if --checks names only checks that read the hosts
    drained: set[str] = field(default_factory=set)  # by the checks before the one that runs
    measured: Callable[[str], list[Measurement]] = lambda _: []  # by a check's name, those that count

    @functools.cached_property
    def tuner(self) -> Tuner:
        """One for the whole command, so that a second try has the fast paths of the first."""
        return Tuner(self.cluster, print_note)

    def seconds(self, share: float) -> float:
        return share * self.load_s

    @property
    def placement(self) -> Settings:
        """The user's settings for the devices, without those for the model and its data."""
        kept = Settings.of(
            {name: value for name, value in self.request.given().items() if name in _PLACEMENT}
        )
        return kept | Settings(slots=self.request.slots)

    @property
    def case(self) -> Case:
        """Of one host and no model: its kind of device, their count and their precision."""
        return self.model_free_plan(1).cases[0]

    @property
    def tolerance(self) -> float:
        """How far a device may be below the fleet's median."""
        return ACCELERATOR_TOLERANCE if self.case.device_kind.is_accelerator else CPU_TOLERANCE

    def model_free_plan(self, nodes: int) -> Plan:
        return self.jobs.plan(MODEL_FREE | self.placement, nodes)

    def model_plan(self, nodes: int, own: Settings, held: HostData = SYNTHETIC_DATA) -> Plan:
        """Of --model. What the user gave overrides `own`."""
        data = self.request.data if held.data != SYNTHETIC_DATA.data else "synthetic"
        return self.jobs.plan(own | self.request | Settings(data=data), nodes, held)

    def alive(self, names: Iterable[str]) -> list[str]:
        return [host.name for host in self.cluster.named(list(names)) if not host.failure()]

    def run(
        self, plan: Plan, purpose: str, groups: list[list[str]], test: HardwareTest | None = None
    ) -> list[GroupRun]:
        """Side by side. A group with a host that is lost already is left out."""
        alive = set(self.alive(self.fit))
        return self.jobs.run(plan, purpose, [each for each in groups if alive.issuperset(each)], test)

    def run_test(self, module: str, arguments: object, plan: Plan, groups: list[list[str]]) -> list[GroupRun]:
        """Every rank runs that module of `backends.pytorch.hardware_tests`, with a record of arguments."""
        return self.run(plan, HARDWARE_TEST, groups, HardwareTest(module, to_json(arguments)))

    def ask(
        self,
        names: list[str],
        method: str,
        kind: type[T],
        timeout_s: float = REPLY_TIMEOUT_S,
        **arguments: Any,
    ) -> tuple[dict[str, T], dict[str, str]]:
        """The agents' answers and their errors, by host. A lost host has neither."""
        replies = gather([host.ask(method, timeout_s, **arguments) for host in self.cluster.named(names)])
        answers, errors = {}, {}
        for name, reply in zip(names, replies, strict=True):
            if not isinstance(reply, Exception):
                answers[name] = from_json(kind, with_messages(reply))
            elif not isinstance(reply, HostLost):
                errors[name] = str(reply)
        return answers, errors


def failed_runs(name: str, runs: list[GroupRun]) -> list[Row]:
    """A row for each run that failed. The runner itself reports a lost host."""
    failed = [run for run in runs if not run.succeeded and run.outcome.code != "host_lost"]
    # The same failure everywhere is the software's. A lone host is to blame for a crash or a hang.
    codes = {run.outcome.code for run in failed}
    is_common = len(failed) == len(runs) and len(codes) == 1 and (len(runs) > 1 or codes == {"error"})
    rows = []
    for run in failed:
        reason = msg("{} The logs are in {}", run.outcome.message or "", run.folder)
        if run.hosts[1:]:
            rows.append(
                Row(
                    name,
                    None,
                    None,
                    FAIL,
                    msg("On {}: {}", name_some(run.hosts), reason),
                    code=run.outcome.code,
                )
            )
        else:
            drains = not is_common and run.outcome.code not in _NOT_THE_HOSTS
            rows.append(Row(name, run.hosts[0], None, FAIL, reason, drains=drains, code=run.outcome.code))
    return rows


def not_tested(name: str, hosts: Iterable[str | None], reason: str) -> list[Row]:
    """A host of None is the whole cluster."""
    return [Row(name, host, None, NOT_TESTED, reason) for host in hosts]
