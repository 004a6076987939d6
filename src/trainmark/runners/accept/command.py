"""`trainmark accept`: from the flags to the verdict."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trainmark.config.criteria import read_criteria
from trainmark.config.matrix import expand
from trainmark.config.settings import CLUSTER_SETTINGS, SETTINGS, Axes, Settings
from trainmark.config.values import LARGEST_BATCH, as_text
from trainmark.launch.cluster.agents import Cluster
from trainmark.launch.cluster.options import ClusterOptions
from trainmark.plan.families import check_by_name
from trainmark.plan.planning import require_room
from trainmark.report.acceptance import outputs
from trainmark.results.acceptance_store import (
    Subject,
    open_acceptance,
    require_usable,
)
from trainmark.runners.accept.checks import CHECKS, METRICS
from trainmark.runners.accept.fleet import Fleet
from trainmark.runners.accept.preflight import PREFLIGHT, Surveyed, survey_hosts
from trainmark.runners.accept.rounds import Round, now
from trainmark.runners.accept.verdict import Judge
from trainmark.runners.command import Command, Output
from trainmark.runners.on_hosts import on_hosts, require_linux
from trainmark.runners.preflight.host_jobs import SYNTHETIC_DATA
from trainmark.spec.acceptance import Criteria, Limit
from trainmark.spec.cluster import LOCAL
from trainmark.spec.frameworks import REFERENCE
from trainmark.spec.levels import QUICK, SOAK, STANDARD
from trainmark.util.errors import UsageError, suggest
from trainmark.util.output import EXIT_FAILED, EXIT_OK, print_note
from trainmark.util.units import format_duration

# What the checks measure for. Starting their ranks takes the rest of a level's time.
_LOAD_S = {QUICK: 120.0, STANDARD: 1400.0}
_SOAK_S = 4 * 3600.0
# A soak has at least so many cycles' worth of time.
_SOAK_PARTS = 4
_MINIMUM_FLAGS = {"min_rate": "throughput", "min_efficiency": "efficiency"}
# These may change when a test is resumed, or repeated after a repair.
_FREE_SETTINGS = {*CLUSTER_SETTINGS, *_MINIMUM_FLAGS, "topology", "tag", "hang_timeout", "memory_budget"}


@dataclass(frozen=True)
class _Options:
    criteria: Criteria
    level: str
    chosen: set[str]
    load_s: float
    soak_s: float
    subject: Subject


def run_accept(
    axes: Axes, criteria_file: Path | None, level: str, checks: str | None, command: Command
) -> Output:
    require_linux()
    criteria = _criteria(criteria_file, axes)
    requests = sorted(expand([{"framework": [REFERENCE]}], axes), key=lambda each: each.node_count)
    first, duration = requests[0], requests[0].duration
    if len({each.devices for each in requests}) > 1:
        raise UsageError("In accept, topologies differ only in their hosts. Give ones such as 1n8g,4n8g.")
    if first.batch_size == LARGEST_BATCH:
        raise UsageError("accept does not search for a batch. Give --batch-size a number, or remove it.")
    check_by_name(requests)
    soak_s = (duration or _SOAK_S) if level == SOAK else 0.0
    load_s = min(soak_s / _SOAK_PARTS, _LOAD_S[STANDARD]) or duration or _LOAD_S[level]
    free = _FREE_SETTINGS | ({"duration"} if soak_s else set())
    shared = {name: as_text(value) for name, value in first.given().items() if name not in free}
    options = _Options(criteria, level, _chosen(checks), load_s, soak_s, Subject({"level": level} | shared))
    if command.out and not first.node_rank and not first.detach:
        require_usable(command.out, options.subject)

    def work(requests: list[Settings], cluster: Cluster | None) -> Output:
        if command.dry_run:
            return _describe(options)
        with _on_this_host() if cluster is None else contextlib.nullcontext(cluster) as agents:
            return _accept(requests, agents, options, command)

    return on_hosts(requests, command, work)


def _criteria(file: Path | None, axes: Axes) -> Criteria:
    criteria = read_criteria(file, METRICS) if file else Criteria()
    flags = {
        metric: Limit(axes[name][0], SETTINGS[name].flag)
        for name, metric in _MINIMUM_FLAGS.items()
        if name in axes
    }
    return Criteria(criteria.minimums | flags, axes.get("tolerance", [criteria.tolerance])[0])


def _chosen(names: str | None) -> set[str]:
    known = [each.name for each in CHECKS]
    if names is None:
        return set(known)
    chosen = [name.strip().lower().replace("-", "_") for name in names.split(",")]
    for name in chosen:
        if name not in (*known, PREFLIGHT.name):
            raise UsageError(f"There is no check {name[:60]!r}. {suggest(name, known)}")
    return set(chosen)


def _describe(options: _Options) -> Output:
    checks = [each for each in CHECKS if each.name in options.chosen]
    seconds = options.soak_s or options.load_s
    lines = [f"{each.name}: {each.title}" for each in checks]
    lines += [
        "",
        f"Level {options.level}: it measures for {format_duration(seconds)}, besides starting ranks.",
    ]
    return Output("\n".join(lines), {"level": options.level, "check_names": [each.name for each in checks]})


@contextlib.contextmanager
def _on_this_host() -> Iterator[Cluster]:
    """Through an agent, so that one machine is tested by the same code as many."""
    cluster = Cluster(ClusterOptions(LOCAL, 1, sys.executable), print_note)
    try:
        yield cluster
    finally:
        cluster.close(EXIT_OK)


def _accept(requests: list[Settings], cluster: Cluster, options: _Options, command: Command) -> Output:
    started, request = now(), requests[-1].without("duration", *_MINIMUM_FLAGS)
    found = survey_hosts(request, cluster, lambda name: store.new_run_folder(name))
    fleet = Fleet(
        cluster,
        found.records,
        list(found.jobs.survey.records),
        found.jobs,
        found.request,
        found.data,
        options.level,
        options.load_s,
        options.criteria,
        [each.node_count for each in requests] if requests[1:] else [],
    )
    if fleet.fit:  # what cannot run is refused before any load
        require_room(fleet.model_plan(len(fleet.fit), Settings(), fleet.data or SYNTHETIC_DATA))
    with open_acceptance(command.out, options.subject) as store:
        hosts, launcher = [host.name for host in cluster.hosts], cluster.options.launcher
        checks = (PREFLIGHT, *CHECKS)
        judge = Judge(store, checks, hosts, options.criteria, options.level, launcher, options.chosen)
        judge.versions, judge.tags = _versions(found), dict(request.tags)
        by_name = {each.name: each for each in checks}
        fleet.measured = lambda name: judge.evidence(by_name[name]).measurements
        print_note(f"Results go to {store.folder}")
        verdict = Round(fleet, judge, options.soak_s).complete(started, command.line, found.measurement)
        outputs.write_files(verdict, store.folder)
    text, document = outputs.terminal_text(verdict, store.folder), outputs.document(verdict, store.folder)
    if verdict.passed:
        return Output(text, document)
    when = "After a repair" if verdict.complete else "To complete it"
    advice = f"{when}, repeat the command with --out {store.folder}"
    return Output(text, document, EXIT_FAILED, advice, was_interrupted=not verdict.complete)


def _versions(found: Surveyed) -> dict[str, str]:
    """Of the first host. The inventory shows who differs."""
    environment = next(
        (each for record in found.records.values() for each in record.environments.values()), None
    )
    if not environment:
        return {}
    driver = {"driver": environment.host.gpu_driver} if environment.host.gpu_driver else {}
    return environment.framework.versions | driver
