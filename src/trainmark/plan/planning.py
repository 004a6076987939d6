"""The planner: requests and a description of the hosts in, cases out.

Whatever can be refused is refused here, before anything starts.
"""

import importlib.util
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from trainmark.config.settings import (
    RECIPE_ONLY_SETTINGS,
    SETTINGS,
    STEP_SETTINGS,
    TRAINING_SETTINGS,
    WINDOW_SETTINGS,
    Settings,
)
from trainmark.launch.cluster.agents import Cluster
from trainmark.plan import defaults, memory
from trainmark.plan.datasets import FoundData, generate_sample, with_local_tokens
from trainmark.plan.families import Cell, check_by_name, own_cells
from trainmark.plan.hosts import Hosts, describe_hosts, imagined_hosts
from trainmark.plan.resolving import resolve_case, with_devices
from trainmark.plan.runtimes import require_safetensors
from trainmark.plan.stored_recipes import as_stored
from trainmark.plan.training import resolve_training
from trainmark.plan.training_inputs import inputs_key
from trainmark.plan.weights import find_weights
from trainmark.results.reading import RESULT_FILE, stored_cases
from trainmark.results.record import Goal, Invocation
from trainmark.results.store import read_resumable
from trainmark.spec import loaders
from trainmark.spec.dataset import SYNTHETIC
from trainmark.spec.job import Case
from trainmark.spec.machine import Environment
from trainmark.spec.switches import FRAMEWORK_SETTINGS, frameworks_with
from trainmark.util.errors import UsageError
from trainmark.workloads.base import Workload

# By format of --logs, the module that writes it and that module's package.
_LOG_PACKAGES = {
    "tensorboard": ("tensorboardX", "tensorboardX"),
    "mlperf": ("mlperf_logging", "mlperf-logging"),
}


@dataclass(frozen=True, kw_only=True)
class Plan(Hosts):
    """The hosts, with the cases to run on them."""

    cases: list[Case]
    goals: list[Goal]  # by case
    requests: list[Settings]  # by case

    def environment_of(self, case: Case) -> Environment:
        return self.environments.get(case.runtime, self.environment)

    def invocation(self, command: list[str]) -> Invocation:
        started = datetime.now(UTC).isoformat(timespec="seconds")
        tags = {key: value for request in self.requests for key, value in request.tags.items()}
        hosts = self.environments, self.missing, self.cluster
        return Invocation(started, command, self.environment, self.goals, *hosts, tags=tags)


def make_plan(
    requests: list[Settings], dry_run: bool, announce: Callable[[str], None], cluster: Cluster | None = None
) -> Plan:
    """For the cluster's hosts, or else for this one."""
    _check_without_hosts(requests)
    requests, hosts = describe_hosts(requests, cluster, dry_run, announce)
    plan = plan_on(requests, hosts, is_partial=bool(hosts.missing))
    named = hosts.data.get("sample")
    if not named or named in hosts.index_paths:
        return plan
    sample = generate_sample(FoundData(named), dry_run, announce)  # only now, since it takes a while
    if sample.checked:
        plan.index_paths[sample.data] = str(sample.checked.main.index.path)
    cases = [replace(case, data=sample.data) if case.data == named else case for case in plan.cases]
    return replace(plan, cases=cases, data=plan.data | {"sample": sample.data})


def check_before_connecting(requests: list[Settings], out: Path | None) -> None:
    """Refuses what no hosts could run, before a dry run or hours in a queue."""
    _check_without_hosts(requests)
    for weights, model in dict.fromkeys((request.weights, request.model) for request in requests):
        if weights and not weights.startswith("hf:"):
            find_weights(weights, model)
    if out and not (out / RESULT_FILE).exists():  # whether a result can be completed depends on the hosts
        read_resumable(out, [], next(imagined_hosts(requests)).environment)
    refusals = []
    for hosts in imagined_hosts(requests):
        try:
            plan_on(requests, replace(hosts, data=with_local_tokens(hosts.data)))
        except UsageError as refusal:
            refusals.append(refusal)
        else:
            return
    raise refusals[0]


def plan_on(requests: list[Settings], hosts: Hosts, is_partial: bool = False) -> Plan:
    """A partial plan lacks some of the requests, for which a setting may have been meant."""
    plan = Plan(**{**vars(hosts), "cases": [], "goals": [], "requests": []})
    given = {name for request in requests for name in request.given()}
    cells = own_cells([Cell(each, hosts.workload_for(each)) for each in requests], hosts.data, is_partial)
    for request, case in _resolve_all(cells, hosts):
        # Two requests can come to one case, as amp and bf16 do.
        if case not in plan.cases:
            plan.cases.append(case)
            plan.goals.append(_goal(request))
            plan.requests.append(request)
        elif _goal(request) != plan.goals[plan.cases.index(case)]:
            raise UsageError("Two cases differ only in their repeats or limits. Merge them into one.")
    if not is_partial:
        require_room(plan)
        _refuse_unused_settings(plan, given)
    return plan


def require_room(plan: Plan) -> None:
    """Where some case can fit, the others are out of memory, which is a result."""
    if all(memory.model_too_large(case, plan.environment_of(case)) for case in plan.cases):
        largest = max(plan.cases, key=lambda case: case.devices)
        raise UsageError(memory.model_too_large(largest, plan.environment_of(largest)))


def _resolve_all(cells: list[Cell], hosts: Hosts) -> list[tuple[Settings, Case]]:
    """Each case with its request, whose devices are filled in."""
    # In a suite that also trains, all the shared recipe keys are for its training.
    ignored = RECIPE_ONLY_SETTINGS + (STEP_SETTINGS if any(cell.request.trains for cell in cells) else ())
    counts = [
        with_devices(each if each.trains else each.without(*ignored), hosts.environment_for(each))
        for each, _ in cells
    ]
    requests = [each for group in counts for each in group]
    training_counts = [request.total_devices for request in requests if request.trains]

    def resolve(request: Settings, workload: Workload) -> Case:
        environment = hosts.environment_for(request)
        data = SYNTHETIC if request.data == SYNTHETIC.kind else hosts.data[request.data_or_default]
        most = max(other.devices or 1 for other in requests if other.device_type == request.device_type)
        if not request.trains:
            return resolve_case(request, workload, data, environment, most)
        require_safetensors(request, environment)
        inputs = hosts.inputs[inputs_key(request)]
        return resolve_training(request, workload, data, inputs, environment, training_counts, most)

    resolved = []
    for cell, group in zip(cells, counts, strict=True):
        pairs = [(request, resolve(request, cell.workload)) for request in group]
        # Of the default device counts, those that cannot hold the model are left out.
        resolved += [pair for pair in pairs if _has_room(*pair, hosts)] or pairs[-1:]
    return _with_shared_batches(resolved, hosts)


def _has_room(request: Settings, case: Case, hosts: Hosts) -> bool:
    return not memory.model_too_large(case, hosts.environment_for(request))


def _with_shared_batches(resolved: list[tuple[Settings, Case]], hosts: Hosts) -> list[tuple[Settings, Case]]:
    """More shards leave room for a larger default batch, and a speed-up needs the same one throughout."""
    cases = [case for _, case in resolved]
    studies: dict[Hashable, list[int]] = {}
    for index, (request, case) in enumerate(resolved):
        if not (request.batch_size or request.trains):
            studies.setdefault(replace(case, batch_size=None).scaling_key(), []).append(index)
    for study in studies.values():
        fitting = [index for index in study if _has_room(*resolved[index], hosts)] or study
        batch = min(cases[index].batch_size or 1 for index in fitting)
        for index in study:
            cases[index] = replace(cases[index], batch_size=batch)
    return [(request, case) for (request, _), case in zip(resolved, cases, strict=True)]


def with_stored_choices(plan: Plan, out: Path | None) -> Plan:
    """A resumed sweep keeps the choices that it began with, whatever a new check or release would choose."""
    stored = stored_cases(out) if out else []
    kept = list(map(as_stored, plan.cases, plan.requests, stored))
    return replace(plan, cases=kept) if len(stored) == len(plan.cases) else plan


def _goal(request: Settings) -> Goal:
    trains = request.trains
    interval_s = request.checkpoint_interval or defaults.CHECKPOINT_INTERVAL_S
    return Goal(
        repeats=request.repeats or (1 if trains or request.duration else defaults.REPEATS),
        hang_timeout_s=request.hang_timeout,
        min_rate=request.min_rate,
        min_efficiency=request.min_efficiency,
        checkpoint_interval_s=interval_s if trains else None,
        logs=list(request.logs or ()) if trains else [],
        require_rdma=bool(request.require_rdma),
    )


def _check_without_hosts(requests: list[Settings]) -> None:
    check_by_name(requests)
    given = [(request.framework_or_default, request.given()) for request in requests]
    for name in FRAMEWORK_SETTINGS:
        asking = {framework for framework, values in given if values.get(name)}
        if asking and not asking.intersection(owners := frameworks_with(name)):
            raise UsageError(
                f"{SETTINGS[name].flag} applies only to {', '.join(owners)}. "
                f"Add --framework {owners[0]}, or remove it."
            )
    training = [request for request in requests if request.trains]
    if any(request.data == "synthetic" for request in training):
        raise UsageError("Synthetic data cannot be learnt. Give --data a folder, or sample.")
    for kind, (module, package) in _LOG_PACKAGES.items():
        if any(kind in (request.logs or ()) for request in training) and not importlib.util.find_spec(module):
            raise UsageError(f"--logs {kind} needs a package. Install it with: pip install {package}")


def _refuse_unused_settings(plan: Plan, given: set[str]) -> None:
    trains = [request.trains for request in plan.requests]
    if (unused := given & TRAINING_SETTINGS.difference(STEP_SETTINGS)) and not any(trains):
        raise UsageError(
            f"{min(unused)} applies only to training. Use trainmark train, or give the case a recipe."
        )
    if (unused := given & WINDOW_SETTINGS) and all(trains):
        raise UsageError(
            f"{min(unused)} applies only to a timed window. A recipe has epochs and warmup_epochs."
        )
    if "loss_scale" in given and not any(case.loss_scale for case in plan.cases):
        raise UsageError("--loss-scale applies only to fp16. Add --precision fp16, or remove it.")
    if "memory_budget" in given and not any(case.memory_budget_bytes for case in plan.cases):
        raise UsageError("--memory-budget applies only to a CPU. Add --device-type cpu, or remove it.")
    used = {case.loader for case in plan.cases} - {None}
    if "decoder" in given and used and loaders.SHARED not in used:
        raise UsageError("--decoder applies only to --loader trainmark. Remove it.")
    judged = [case for case, goal in zip(plan.cases, plan.goals, strict=True) if goal.min_efficiency]
    if judged and not _have_bases(judged, plan.cases):
        raise UsageError(
            "--min-efficiency compares a topology with a smaller one. Give both, as in --devices 1,2 "
            "or --topology 1n8g,4n8g."
        )


def _have_bases(judged: list[Case], cases: list[Case]) -> bool:
    """Whether some of them have a smaller case to scale from, and the others are such bases."""
    studies: dict[Hashable, set[tuple[int, int]]] = {}
    for case in cases:
        studies.setdefault(case.scaling_key(), set()).add((case.devices, case.nodes))
    sizes = [((case.devices, case.nodes), studies[case.scaling_key()]) for case in judged if case.devices > 1]
    return any(own > min(study) for own, study in sizes) and all(len(study) > 1 for _, study in sizes)
