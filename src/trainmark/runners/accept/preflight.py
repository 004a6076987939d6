"""Finding the hosts that can be tested. One that cannot fails, and does not stop the others."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from trainmark.config.settings import Settings
from trainmark.launch.cluster.agents import Cluster
from trainmark.launch.cluster.remote_host import RemoteHost
from trainmark.plan.host_data import HostData
from trainmark.plan.hosts import data_question
from trainmark.plan.models import ModelFinder
from trainmark.plan.preflight.survey import Survey, gpus_wanted
from trainmark.plan.runtimes import Runtimes, require_some
from trainmark.runners.accept.check import Check
from trainmark.runners.accept.mpirun import launches, restart_in_parts
from trainmark.runners.preflight.host_jobs import HostJobs
from trainmark.spec.acceptance import FAIL, PASS, Measurement, Row
from trainmark.spec.cluster import MPI, HostDiagnostic, HostRecord
from trainmark.util.messages import Diagnostic, join, msg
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
    cluster.connect()
    if cluster.options.launcher == MPI and cluster.hosts[1:] and any(host.error for host in cluster.hosts):
        restart_in_parts(cluster, cluster.hosts, launches())
    survey.ask_facts()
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
    return Surveyed(records | fit.records, jobs, request, held, _measurement(survey, held))


def _measurement(survey: Survey, held: HostData | None) -> Measurement:
    names, errors = [host.name for host in survey.cluster.hosts], survey.errors
    rows = [row for each in errors for row in _failures(each)]
    blameless = {host.name for host in survey.cluster.hosts if not host.is_at_fault}
    if names[1:] and not survey.records:  # what stops every host is seldom theirs
        blameless = set(names)
    rows = [replace(row, drains=False) if row.host in blameless else row for row in rows]
    failed = {row.host for row in rows}
    rows += [
        Row(NAME, name, None, PASS, msg("It answers, and has its framework, its devices and a network."))
        for name in names
        if name not in failed
    ]
    warnings = [
        Diagnostic(each.code, each.cause, each.remedy) for each in survey.findings if each not in errors
    ]
    warnings += held.data.check.warnings if held and held.data.check else []
    return Measurement(rows=rows, warnings=warnings, hosts=names)


def _failures(error: HostDiagnostic) -> list[Row]:
    hosts: list[str | None] = [*error.hosts] or [None]
    return [Row(NAME, name, None, FAIL, error.message, drains=error.code in _DRAINING) for name in hosts]


def lost(host: RemoteHost, check: Check) -> Row:
    reason = msg("It was lost in the check {}: {}.", check.name, host.failure() or "")
    return Row(NAME, host.name, None, FAIL, reason, drains=host.is_at_fault)


def lost_by_mpirun(check: Check, cause: str) -> Row:
    reason = msg("mpirun ended in the check {}, and every host then answered again: {}.", check.name, cause)
    return Row(NAME, None, None, FAIL, join(" ", [reason, msg("--launcher ssh can tell which one failed.")]))
