"""Training on every host alone, and its scaling over them all. docs/accept-training.md explains both."""

import statistics
from dataclasses import replace

from trainmark.analysis import throughput
from trainmark.plan import memory
from trainmark.plan.planning import Plan
from trainmark.results.peak import MEASURED_GEMM, peak_of
from trainmark.results.record import RunRecord
from trainmark.results.units import unit_of
from trainmark.runners.accept import training_plans as plans
from trainmark.runners.accept.check import Check
from trainmark.runners.accept.fleet import Fleet, failed_runs, not_tested
from trainmark.runners.preflight.host_jobs import SYNTHETIC_DATA, GroupRun
from trainmark.runners.preflight.host_training import host_speed
from trainmark.spec.acceptance import FAIL, Figure, Limit, Measurement, Metric, Row
from trainmark.spec.job import MEASURE, Case
from trainmark.spec.levels import QUICK
from trainmark.spec.outcome import OUT_OF_MEMORY
from trainmark.util.errors import CheckFailure
from trainmark.util.messages import Diagnostic, join, msg
from trainmark.workloads.base import Family
from trainmark.workloads.imagenet import IMAGE_SIZE
from trainmark.workloads.registry import REFERENCE_MODEL

TRAINING, SCALING = "training", "scaling"
_HOST_SHARE, _SCALING_SHARE = 0.12, 0.22
_LLAMA_PART = 2 / 3  # of the scaling's time, since its steps are long

_HOST = Metric("host_throughput", msg("Training throughput of a host"), "samples/s", "host")
_DEVICE = Metric("device_throughput", msg("Training throughput of a device"), "samples/s", "device")
_THROUGHPUT = Metric("throughput", msg("Training throughput of all hosts"), "samples/s", "cluster")
_EFFICIENCY = Metric("efficiency", msg("Scaling efficiency"), "", "cluster")
_LLAMA_THROUGHPUT = Metric("llama_throughput", msg("Llama's throughput"), "tokens/s", "cluster")
_LLAMA_EFFICIENCY = Metric("llama_efficiency", msg("Llama's scaling efficiency"), "", "cluster")
_LLAMA_MFU = Metric("llama_mfu", msg("Llama's MFU"), "", "cluster")
_OF_THE_MODEL = (_HOST, _DEVICE, _THROUGHPUT, _EFFICIENCY)
_OF_LLAMA = (_LLAMA_THROUGHPUT, _LLAMA_EFFICIENCY, _LLAMA_MFU)

# From the PyTorch series of analysis/published.toml.
_PUBLISHED_DEVICES, _PUBLISHED_BATCH = 32, 256
_LEAST_EFFICIENCY = Limit(0.70, msg("published PyTorch runs of ResNet-50 on up to 32 GPUs reach 84 to 99 %"))


def _is_tuned(fleet: Fleet, metrics: tuple[Metric, ...]) -> bool:
    """The fast paths take minutes to check and compile. A user's minimum is of what `bench` gives."""
    return fleet.level != QUICK or any(each.name in fleet.criteria.minimums for each in metrics)


def _train_each_host(fleet: Fleet, hosts: list[str]) -> Measurement:
    plan = plans.model_plan(fleet, 1, fleet.seconds(_HOST_SHARE), _is_tuned(fleet, _model_metrics(fleet)))
    if refusal := memory.model_too_large(plan.cases[0], plan.environment):
        return Measurement(rows=not_tested(TRAINING, hosts, refusal))
    # One host checks the fast paths for all, and one that computes wrongly would turn them off.
    checker = [min(hosts, key=lambda name: name in fleet.drained)]
    try:
        plan = plans.tuned(fleet, plan, checker)
    except CheckFailure as failure:
        if fleet.alive(checker):
            return Measurement(rows=[Row(TRAINING, None, None, FAIL, str(failure))])
        return _train_each_host(fleet, left) if (left := fleet.alive(hosts)) else Measurement()
    runs = fleet.run(plan, MEASURE, [[name] for name in hosts])
    figures = [figure for run in runs if run.succeeded for figure in _host_figures(fleet, run.record())]
    return Measurement(figures, failed_runs(TRAINING, runs), _tuning_warnings(plan))


def _host_figures(fleet: Fleet, run: RunRecord) -> list[Figure]:
    speed, case, tolerance = host_speed(run), run.job.case, fleet.tolerance

    def figure(metric: Metric, device: int | None, value: float) -> Figure:
        conditions = plans.conditions(case, plans.device_name(fleet, case, speed.host, device or 0))
        return Figure(metric.name, speed.host, device, value, _unit(case), conditions, tolerance)

    devices = [figure(_DEVICE, index, value) for index, value in enumerate(speed.devices)]
    return [figure(_HOST, None, speed.images_per_second), *devices]


def host_throughputs(fleet: Fleet, hosts: list[str], conditions: str | None = None) -> list[float]:
    """What these hosts trained alone, each at its best try."""
    best, names = dict[str | None, float](), set(hosts)
    for each in (figure for measurement in fleet.measured(TRAINING) for figure in measurement.figures):
        if each.name == _HOST.name and each.host in names and conditions in (None, each.conditions):
            best[each.host] = max(best.get(each.host, 0.0), each.value)
    return list(best.values())


def _scale(fleet: Fleet, hosts: list[str]) -> Measurement:
    seconds, nodes = fleet.seconds(_SCALING_SHARE) / max(2, len(fleet.node_counts)), len(hosts)
    own_s = seconds if fleet.request.model else (1 - _LLAMA_PART) * seconds
    is_tuned = _is_tuned(fleet, _model_metrics(fleet))
    plan = plans.model_plan(fleet, nodes, own_s, is_tuned, fleet.data or SYNTHETIC_DATA)
    found = [
        _Study(fleet, hosts, is_default_llama=False).measure(plans.with_smaller(plan, fleet.node_counts))
    ]
    if not fleet.request.model and fleet.alive(hosts) == hosts:
        if llama := plans.llama_study(fleet, nodes, _LLAMA_PART * seconds, _is_tuned(fleet, _OF_LLAMA)):
            found.append(_Study(fleet, hosts, is_default_llama=True).measure(llama))
        else:
            reason = msg("No Llama fits these devices in this precision. Give --model one that does.")
            found.append(Measurement(rows=not_tested(_LLAMA_THROUGHPUT.name, [None], reason)))
    return Measurement(
        [figure for each in found for figure in each.figures],
        [row for each in found for row in each.rows],
        [warning for each in found for warning in each.warnings],
    )


class _Study:
    """One model on each topology, with one launch for each."""

    def __init__(self, fleet: Fleet, hosts: list[str], is_default_llama: bool) -> None:
        self._fleet, self._hosts, self._is_default_llama = fleet, hosts, is_default_llama
        self._total, self._efficiency = _OF_LLAMA[:2] if is_default_llama else (_THROUGHPUT, _EFFICIENCY)
        self._rows: list[Row] = []

    def measure(self, plan: Plan) -> Measurement:
        if refusal := memory.model_too_large(plan.cases[-1], plan.environment):  # on the hosts that are left
            return Measurement(rows=not_tested(self._total.name, [None], refusal))
        try:
            plan = plans.tuned(self._fleet, plan, self._hosts)
        except CheckFailure as failure:
            is_whole = self._fleet.alive(self._hosts) == self._hosts  # else the runner starts it again
            return Measurement(rows=[Row(SCALING, None, None, FAIL, str(failure))] * is_whole)
        base, *larger = plan.cases
        if not larger:
            reason = msg("There is no smaller topology that the model can run on, so nothing to scale from.")
            self._rows += not_tested(self._efficiency.name, [None], reason)
        base_rate = self._base_throughput(plan, base) if larger else None
        figures = []
        for case in larger or [base]:
            for run in self._run(plan, case, [self._hosts[: case.nodes]]):
                figures += self._totals(run) if case is plan.cases[-1] else []
                figures += [self._scaled(run, base, base_rate)] if base_rate else []
        figures += self._under_llamas_names(figures, base)
        return Measurement(figures, self._rows, _tuning_warnings(plan))

    def _base_throughput(self, plan: Plan, case: Case) -> float | None:
        """The median of all the groups of that size, so that no one host decides it."""
        if known := host_throughputs(self._fleet, self._hosts, self._conditions(case)):
            return statistics.median(known)
        # Groups that read at once would share the storage, and hide what it costs the largest topology.
        count = len(self._hosts) // case.nodes if case.data.kind == "synthetic" else 1
        groups = [self._hosts[n * case.nodes : (n + 1) * case.nodes] for n in range(count)]
        runs = self._run(plan, case, groups)
        return statistics.median(map(throughput.images_per_second, runs)) if runs else None

    def _run(self, plan: Plan, case: Case, groups: list[list[str]]) -> list[RunRecord]:
        """Those that succeed."""
        runs: list[GroupRun] = self._fleet.run(replace(plan, cases=[case]), MEASURE, groups)
        if self._is_default_llama and runs and all(run.outcome.code == OUT_OF_MEMORY for run in runs):
            reason = msg("{} did not fit, against our estimate. Give --model a smaller one.", case.model)
            self._rows += not_tested(self._efficiency.name, [None], reason)
        else:
            self._rows += failed_runs(SCALING, runs)
        return [run.record() for run in runs if run.succeeded]

    def _totals(self, run: RunRecord) -> list[Figure]:
        case, rate = run.job.case, throughput.images_per_second(run)
        conditions = self._conditions(case)
        value, unit = (rate * case.size, self._total.unit) if self._is_default_llama else (rate, _unit(case))
        figures = [Figure(self._total.name, None, None, value, unit, conditions, None)]
        device = plans.device_name(self._fleet, case, self._hosts[0])
        if case.family is Family.LLAMA and (peak := peak_of([run], device)):
            mfu = rate * case.workload.training_flops(case.size) / peak.flops_per_second
            basis = msg("of the measured GEMM rate") if peak.basis == MEASURED_GEMM else None
            figures.append(
                Figure(_LLAMA_MFU.name, None, None, mfu, "", join(", ", [conditions, basis]), None)
            )
        return figures

    def _scaled(self, run: RunRecord, base: Case, base_rate: float) -> Figure:
        case = run.job.case
        value = throughput.images_per_second(run) / case.devices / (base_rate / base.devices)
        conditions = join(", ", [self._conditions(case), msg("scaled from {}", plans.topology(base))])
        return Figure(self._efficiency.name, None, None, value, "", conditions, None, least_efficiency(run))

    def _under_llamas_names(self, figures: list[Figure], case: Case) -> list[Figure]:
        """Where --model is a Llama, for the criteria that name it so."""
        if self._is_default_llama or case.family is not Family.LLAMA:
            return []
        names = {_THROUGHPUT.name: (_LLAMA_THROUGHPUT, case.size), _EFFICIENCY.name: (_LLAMA_EFFICIENCY, 1)}
        pairs = ((each, *names[each.name]) for each in figures if each.name in names)
        return [
            replace(each, name=metric.name, value=each.value * scale, unit=metric.unit)
            for each, metric, scale in pairs
            if metric.name in self._fleet.criteria.minimums
        ]

    def _conditions(self, case: Case) -> str:
        return plans.conditions(case, plans.device_name(self._fleet, case, self._hosts[0]))


def least_efficiency(run: RunRecord) -> Limit | None:
    """Only for a run like the published ones."""
    case = run.job.case
    is_alike = (
        (case.model, case.image_size, case.data.kind) == (REFERENCE_MODEL, IMAGE_SIZE, "synthetic")
        and case.device_kind.is_cuda
        and case.devices <= _PUBLISHED_DEVICES
        and run.job.batch_size >= _PUBLISHED_BATCH
        and (case.nodes == 1 or all(rank.transport and rank.transport.is_rdma for rank in run.ranks))
    )
    return _LEAST_EFFICIENCY if is_alike else None


def _model_metrics(fleet: Fleet) -> tuple[Metric, ...]:
    return _OF_THE_MODEL + (_OF_LLAMA if fleet.request.model else ())


def _unit(case: Case) -> str:
    return unit_of(case).of_samples.label


def _tuning_warnings(plan: Plan) -> list[Diagnostic]:
    return tuning.warnings if (tuning := plan.cases[-1].tuning) else []


HOST_CHECKS = (
    Check(
        TRAINING, msg("Training on each host"), _train_each_host, "host", (_HOST, _DEVICE), is_in_soak=True
    ),
)
SCALING_CHECKS = (Check(SCALING, msg("Scaling"), _scale, "healthy", (_THROUGHPUT, _EFFICIENCY, *_OF_LLAMA)),)
