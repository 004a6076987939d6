"""Planning a short job, and running it on several groups of hosts side by side."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from trainmark.config.settings import Settings
from trainmark.launch.supervisor import run_side_by_side
from trainmark.plan.host_data import HostData
from trainmark.plan.hosts import Hosts
from trainmark.plan.jobs import make_job
from trainmark.plan.planning import Plan, plan_on
from trainmark.plan.preflight.survey import Survey
from trainmark.plan.runtimes import Runtimes
from trainmark.results.reading import OUTCOME_FILE, read_run
from trainmark.results.record import RunRecord
from trainmark.spec.dataset import DataSet
from trainmark.spec.events import EventReader, HardwareReading, events_path
from trainmark.spec.job import JOB_FILE, HardwareTest, Job
from trainmark.spec.outcome import INTERRUPTED, OK, Outcome
from trainmark.util.files import from_json, write_record
from trainmark.workloads.external import ExternalModel

T = TypeVar("T")

SYNTHETIC_DATA = HostData(DataSet("synthetic"))
# For a job that trains nothing.
MODEL_FREE = Settings(
    model="tiny", data="synthetic", image_size=32, batch_size=2, profile="stock", hang_timeout=120.0
)


@dataclass(frozen=True)
class GroupRun:
    hosts: list[str]
    folder: Path
    job: Job
    outcome: Outcome

    @property
    def succeeded(self) -> bool:
        return self.outcome.status == OK

    def place_of(self, rank: int) -> tuple[str, int]:
        """Its host, and its device's index there."""
        node, device = divmod(rank, self.job.case.devices_per_host)
        return self.hosts[node], device

    def readings(self, kind: type[T], rank: int) -> list[T]:
        """The records of that type which a rank of a hardware test reported, even if it then failed."""
        return [
            from_json(kind, event.values)
            for _, event in EventReader(events_path(self.folder, rank)).read()
            if isinstance(event, HardwareReading) and event.kind == kind.__name__
        ]

    def record(self) -> RunRecord:
        """Of a job that times steps."""
        return read_run(self.folder)


@dataclass
class HostJobs:
    survey: Survey
    runtimes: Runtimes
    new_folder: Callable[[str], Path]  # for a run, given its name
    models: Mapping[tuple[object, ...], ExternalModel] = field(default_factory=dict)

    def plan(self, request: Settings, nodes: int, held: HostData = SYNTHETIC_DATA) -> Plan:
        """One case, with all the devices of so many hosts. The plan's own hosts are the first ones."""
        request = replace(request.without("topology"), nodes=nodes)
        data, environment = {request.data_or_default: held.data}, self.runtimes.environment_for(request)
        hosts = Hosts(environment, data, self.runtimes.environments, models=dict(self.models))
        plan = plan_on([request], hosts, is_partial=True)
        paths = {held.data: held.index_path} if held.index_path else {}
        last = {"cases": plan.cases[-1:], "goals": plan.goals[-1:], "requests": plan.requests[-1:]}
        return replace(plan, index_paths=paths, cluster=self.survey.record, **last)  # type: ignore[arg-type]

    def run(
        self, plan: Plan, purpose: str, groups: list[list[str]], test: HardwareTest | None = None
    ) -> list[GroupRun]:
        """The plan's case on each group. No host may be in two."""
        record, case = self.survey.record, plan.cases[0]
        places = {host.name: node for node, host in enumerate(self.survey.cluster.hosts)}
        jobs: dict[Path, Job] = {}
        for names in groups:
            cluster = replace(record, hosts=[self.survey.records[name] for name in names])
            job = make_job(replace(plan, cluster=cluster), 0, purpose, case.batch_size or 1, [])
            hosts = [
                replace(each, first_device=places[each.name] * case.devices_per_host) for each in job.hosts
            ]
            folder = self.new_folder(test.name if test else purpose)
            jobs[folder] = replace(job, hosts=hosts, test=test)
            write_record(folder / JOB_FILE, jobs[folder])
        outcomes = run_side_by_side(jobs, self.survey.cluster) if jobs else []
        if any(outcome.code == INTERRUPTED for outcome in outcomes):
            raise KeyboardInterrupt
        for folder, outcome in zip(jobs, outcomes, strict=True):
            write_record(folder / OUTCOME_FILE, outcome)
        return list(map(GroupRun, groups, jobs, jobs.values(), outcomes))
