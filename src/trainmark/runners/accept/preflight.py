"""Finding the hosts that can be tested. One that cannot fails, and does not stop the others."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from trainmark.config.settings import Settings
from trainmark.launch.cluster.agents import Cluster
from trainmark.plan.host_data import HostData
from trainmark.plan.hosts import data_question
from trainmark.plan.models import ModelFinder
from trainmark.plan.preflight.network import choose_network
from trainmark.plan.preflight.survey import _PASSABLE, _weakest, gpus_wanted
from trainmark.plan.preflight.survey import Survey as _Survey
from trainmark.plan.runtimes import Runtimes, require_some
from trainmark.runners.accept.check import Check
from trainmark.runners.preflight.host_jobs import HostJobs
from trainmark.spec.acceptance import FAIL, PASS, Measurement, Row
from trainmark.spec.cluster import HostDiagnostic, HostRecord
from trainmark.util.messages import Diagnostic, msg
from trainmark.util.output import print_note

NAME = "preflight"
# The runner measures it, before it has a fleet, and whenever it loses a host.
PREFLIGHT = Check(
    NAME,
    msg("Preflight"),
    lambda *_: Measurement(),
    "fleet",
    row_titles={NAME: msg("Preflight")},
    runs_ranks=False,
)
# Others are of the software, the data or another job, which draining would not help.
_DRAINING = ("no_login", "missing_devices", "link_down", "no_rdma")


class Survey(_Survey):
    def choose_network(self) -> bool:
        records = list(self.records.values())
        interfaces, faults = choose_network(self.hosts, records, self.cluster.options.interface)
        for record, interface in zip(records, interfaces, strict=False):
            self.records[record.name] = replace(record, interface=interface)
        self.findings += faults
        return bool(interfaces)

    @property
    def errors(self) -> list[HostDiagnostic]:
        passed_over = () if self.cluster.options.is_strict else _PASSABLE
        return [each for each in self.findings if each.is_error and each.code not in passed_over]

    def drop_unfit(self) -> bool:
        unfit = self.records.keys() & {name for each in self.errors for name in each.hosts}
        self.records = {name: record for name, record in self.records.items() if name not in unfit}
        return bool(unfit)

    def narrowed(self, runtimes: Runtimes) -> Runtimes:
        records = self.records.values()
        weakest = {
            name: _weakest([each.environments[name] for each in records]) for name in runtimes.environments
        }
        return replace(runtimes, environments=weakest)


@dataclass(frozen=True)
class Surveyed:
    records: dict[str, HostRecord]
    jobs: HostJobs  # on the hosts that passed
    request: Settings
    data: HostData | None
    measurement: Measurement


def survey_hosts(request: Settings, cluster: Cluster, new_folder: Callable[[str], Path]) -> Surveyed:
    print_note("Checking the hosts")
    survey, runtimes, held = Survey(cluster), Runtimes([request], {}, []), None
    survey.log_in()
    if survey.records:
        runtimes = require_some(survey.load_frameworks([request]), print_note)
        survey.judge(gpus_wanted([request]))
    records = dict(survey.records)

    def until_settled(is_settled: Callable[[], bool]) -> None:
        """A question that one host spoils is asked again without it."""
        survey.drop_unfit()
        while survey.records and not is_settled():
            if not survey.drop_unfit():
                survey.records.clear()

    def has_data() -> bool:
        nonlocal held
        return bool(held := survey.find_data(data_question(request)))

    until_settled(lambda: all(each.interface for each in survey.records.values()) or survey.choose_network())
    if request.data not in (None, "synthetic"):
        until_settled(has_data)
    fit = Survey(cluster, survey.records)
    models = ModelFinder(fit.describe_model, print_note)
    if fit.records:
        runtimes = fit.narrowed(runtimes)
        [request] = models.before_data(runtimes.requests)
    jobs = HostJobs(fit, runtimes, new_folder, models.found)
    return Surveyed(records | fit.records, jobs, request, held, _measurement(survey))


def _measurement(survey: Survey) -> Measurement:
    names, errors = [host.name for host in survey.cluster.hosts], survey.errors
    rows = [row for each in errors for row in _failures(each)]
    failed = {row.host for row in rows}
    rows += [
        Row(NAME, name, None, PASS, msg("It answers, and has its framework, its devices and a network."))
        for name in names
        if name not in failed
    ]
    warnings = [
        Diagnostic(each.code, each.cause, each.remedy) for each in survey.findings if each not in errors
    ]
    return Measurement(rows=rows, warnings=warnings, hosts=names)


def _failures(error: HostDiagnostic) -> list[Row]:
    hosts: list[str | None] = [*error.hosts] or [None]
    return [Row(NAME, name, None, FAIL, error.message, drains=error.code in _DRAINING) for name in hosts]


def lost(host: str, check: Check, cause: str) -> Row:
    return Row(NAME, host, None, FAIL, msg("It was lost in the check {}: {}.", check.name, cause))
