"""Deriving the result model, with its figures and warnings, from the record of one of our result folders."""

import itertools
import statistics
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime

from trainmark.analysis import throughput
from trainmark.analysis.acceptance import judge
from trainmark.analysis.checks import damage_warnings, find_warnings
from trainmark.analysis.scaling import with_own_speedups
from trainmark.results.model import INCOMPLETE, CaseResult, Evaluation, Rank, Result, RunResult, Trace, Unread
from trainmark.results.record import Goal, ResultRecord, RunRecord
from trainmark.results.training import CUT_SHORT, TrainingRun, training_runs
from trainmark.spec.job import FIT, Case
from trainmark.spec.machine import Environment
from trainmark.spec.outcome import OK, OUT_OF_MEMORY
from trainmark.util.messages import Diagnostic, msg
from trainmark.util.units import format_bytes

# Findings of the preflight that say nothing about a case on one host.
_BETWEEN_HOSTS = ("no_rdma", "degraded_rdma", "low_memlock", "link_down", "unlike_hosts")


def summarise(record: ResultRecord) -> Result:
    latest = record.invocations[-1] if record.invocations else None
    cases = with_own_speedups(list(map(_checked, outline(record))))
    unread = [Unread(each.framework, each.message) for each in (latest.missing if latest else [])]
    # After damage, the thresholds that can still be read may not be the last ones.
    return Result(cases, unread, [] if record.damage else list(judge(cases)), [record])


def outline(record: ResultRecord) -> list[CaseResult]:
    """Its cases, with no speed-ups and only the warnings of damage. A skimmed record is enough."""
    return [_outline(record, index, goal) for index, goal in enumerate(_goals(record))]


def _goals(record: ResultRecord) -> list[Goal]:
    return record.invocations[-1].goals if record.invocations else [Goal(repeats=1)] * len(record.cases)


def _checked(case: CaseResult) -> CaseResult:
    assert case.spec
    return replace(case, warnings=case.warnings + find_warnings(case, case.spec) + case.preflight_warnings)


def _outline(record: ResultRecord, index: int, goal: Goal) -> CaseResult:
    spec, invocations = record.cases[index], record.invocations
    machine = invocations[0].environment_of(spec) if invocations else None
    launches = record.runs_of(index) or _failed_trial(record.runs_of(index, FIT))
    seeds = training_runs(launches) if spec.training else []
    runs = [seed.run for seed in seeds] or launches
    started_at = _unix_time(invocations[0].started) if invocations else None
    hosts = list(dict.fromkeys(host.name for run in runs for host in run.job.hosts))
    preflight = _preflight_warnings(record, spec, hosts) if runs else []
    return replace(
        CaseResult.planned(spec),
        runs=list(map(_training_run, seeds)) or [_bench_run(run, started_at) for run in runs],
        origin=str(record.folder),
        status=_status(runs, goal),
        device_name=_device_name(spec, machine) if machine else None,
        batch_size=next(
            (run.job.batch_size for run in reversed(runs) if run.job.batch_size), spec.batch_size
        ),
        environment=_environment(machine) if machine else {},
        hosts=hosts or ([machine.host.name] if machine else []),
        command=invocations[-1].command if invocations else None,
        tags=record.tags,
        invoked_at=started_at,
        warnings=damage_warnings(record.damage, runs),
        preflight_warnings=preflight,
        goal=goal,
        machine=machine,
        host_records={host.name: host for each in invocations if each.cluster for host in each.cluster.hosts},
    )


def _failed_trial(trials: list[RunRecord]) -> list[RunRecord]:
    """The trial that explains why a batch search found nothing."""
    if not trials or trials[-1].succeeded:
        return []
    if trials[-1].outcome.status == OUT_OF_MEMORY and any(trial.succeeded for trial in trials):
        return []
    return trials[-1:]


def _status(runs: list[RunRecord], goal: Goal) -> str:
    if sum(run.succeeded for run in runs) >= goal.repeats:
        return OK
    last = next((run for run in runs if run.has_diverged), runs[-1] if runs else None)
    return last.outcome.status if last and not last.succeeded else INCOMPLETE


def _preflight_warnings(record: ResultRecord, spec: Case, hosts: list[str]) -> list[Diagnostic]:
    """What any invocation found on the hosts that the case ran on."""
    names = set(hosts)
    found = (
        Diagnostic(finding.code, msg("Before the runs: {}", finding.cause), finding.remedy)
        for invocation in record.invocations
        for finding in (invocation.cluster.findings if invocation.cluster else [])
        if not (names and finding.hosts) or not names.isdisjoint(finding.hosts)
        if spec.nodes > 1 or finding.code not in _BETWEEN_HOSTS
    )
    return list(dict.fromkeys(found))


def _unix_time(text: str) -> float | None:
    try:
        time = datetime.fromisoformat(text)
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    except ValueError:
        return None


def _device_name(spec: Case, machine: Environment) -> str | None:
    if spec.device_kind.is_accelerator:
        return next((gpu.name for gpu in machine.framework.gpus), None)
    return machine.host.cpu


def _environment(machine: Environment) -> dict[str, str]:
    host = machine.host
    gpus = Counter(gpu.name for gpu in machine.framework.gpus)
    facts = {
        "host": host.name,
        "gpus": ", ".join(f"{count} x {name}" for name, count in gpus.items()),
        "gpu_driver": host.gpu_driver,
        "cpu": host.cpu,
        "cores": str(len(host.cores)),
        "memory": format_bytes(host.memory_bytes),
        "os": host.os,
        "kernel": host.kernel,
        "architecture": host.architecture,
        "kernel_compiler": machine.framework.kernel_compiler,
        **host.versions,
        **machine.framework.versions,
        **host.variables,
    }
    return {name: value for name, value in facts.items() if value}


def _launch(record: RunRecord) -> RunResult:
    """What benchmarks and training runs have in common."""
    own_times, outcome = throughput.own_step_s(record), record.outcome
    draws = [[each.power_w for each in rank.gpu_window_samples if each.power_w] for rank in record.ranks]
    return RunResult(
        str(record.folder),
        outcome.status,
        outcome.code,
        outcome.message,
        ranks=[Rank(rank.rank, rank.step_s, own) for rank, own in zip(record.ranks, own_times, strict=True)],
        power_w=sum(map(statistics.fmean, draws)) if draws and all(draws) else None,
        record=record,
    )


def _bench_run(record: RunRecord, started_at: float | None) -> RunResult:
    run = replace(_launch(record), started_at=started_at)
    if not record.succeeded:
        return run
    first = record.ranks[0]
    step_s = first.warmup_step_s + first.step_s
    return replace(
        run,
        images_per_second=throughput.images_per_second(record),
        warmup=len(first.warmup_step_s),
        steps=record.steps,
        window_s=throughput.window_s(record),
        trace=Trace(range(1, len(step_s) + 1), list(itertools.accumulate(step_s)), step_s),
        data_wait_share=throughput.data_wait_share(record),
    )


def _training_run(seed: TrainingRun) -> RunResult:
    intervals = [each for each in seed.intervals if each.batches]
    start = next((launch.history.start for launch in seed.launches if launch.history.start), None)
    last = _launch(seed.run)
    evaluations = [
        Evaluation(
            each.epoch,
            each.clock_s,
            each.score.top1 if each.score else None,
            each.score.top5 if each.score else None,
            each.stats.loss,
            each.stats.images / each.stats.seconds,
        )
        for each in seed.epochs
    ]
    run = replace(
        last,
        ranks=[replace(rank, step_s=()) for rank in last.ranks],  # theirs are of log intervals
        started_at=start.started_at if start else None,
        trace=Trace(
            [each.batch for each in intervals],
            [each.clock_s for each in intervals],
            [each.step_s / each.batches for each in intervals],
            [each.loss for each in intervals],
        ),
        # Scores with an epoch missing may hide the one that reached the target.
        evaluations=evaluations if seed.has_scores or last.code not in CUT_SHORT else [],
        time_to_target_s=seed.time_to_target_s if seed.has_scores else None,
        training=seed,
    )
    if not run.succeeded:
        return run
    seconds = sum(epoch.stats.seconds for epoch in seed.epochs)
    wait_share = sum(epoch.stats.wait_s for epoch in seed.epochs) / seconds
    return replace(
        run,
        images_per_second=seed.images / seconds,
        warmup=0,
        steps=seed.images // seed.run.job.global_batch,
        window_s=seconds,
        total_s=seed.epochs[-1].clock_s,
        compute_images_per_second=seed.images / seconds / (1 - wait_share),
        data_wait_share=wait_share,
    )
