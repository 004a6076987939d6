"""From requests to a plan. Whatever can be refused is refused here, before anything starts."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from trainmark.launch.probing import probe_environment
from trainmark.results.record import Goal
from trainmark.spec.errors import UsageError
from trainmark.spec.job import Case, DataSet
from trainmark.spec.machine import Environment
from trainmark.suite import defaults
from trainmark.suite.datasets import find_data, made_sample
from trainmark.suite.matrix import Request
from trainmark.suite.resolving import resolve_case, with_devices

_DEFAULTS = {"framework": "pytorch", "data": "sample"}


@dataclass(frozen=True)
class Plan:
    cases: list[Case]
    goals: list[Goal]
    environment: Environment


def make_plan(requests: list[Request], dry_run: bool, announce: Callable[[str], None]) -> Plan:
    requests = [_DEFAULTS | request for request in requests]
    data = {setting: find_data(setting, dry_run) for setting in {request["data"] for request in requests}}
    plan = plan_for(requests, data, probe_environment(requests[0]["framework"]))
    if "sample" not in data:
        return plan
    sample = made_sample(data["sample"], dry_run, announce)
    cases = [replace(case, data=sample) if case.data.kind == "sample" else case for case in plan.cases]
    return replace(plan, cases=cases)


def plan_for(requests: list[Request], data: dict[str, DataSet], environment: Environment) -> Plan:
    requests = [settled for request in requests for settled in with_devices(_DEFAULTS | request, environment)]
    plan = Plan([], [], environment)
    for request in requests:
        most_devices = max(
            other["devices"] for other in requests if other["device_type"] == request["device_type"]
        )
        case = resolve_case(request, data[request["data"]], environment, most_devices)
        goal = Goal(
            repeats=request.get("repeats", 1 if "duration" in request else defaults.REPEATS),
            hang_timeout_s=request.get("hang_timeout"),
            min_rate=request.get("min_rate"),
            min_efficiency=request.get("min_efficiency"),
        )
        # Two requests can come to one case, as amp and bf16 do.
        if case not in plan.cases:
            plan.cases.append(case)
            plan.goals.append(goal)
        elif goal != plan.goals[plan.cases.index(case)]:
            raise UsageError("Two cases differ only in their repeats or limits. Merge them into one.")
    _refuse_idle_settings(plan, {name for request in requests for name in request})
    return plan


def _refuse_idle_settings(plan: Plan, given: set[str]) -> None:
    if "loss_scale" in given and not any(case.loss_scale for case in plan.cases):
        raise UsageError("--loss-scale applies only to fp16. Add --precision fp16, or remove it.")
    if "memory_budget" in given and not any(case.memory_budget_bytes for case in plan.cases):
        raise UsageError("--memory-budget applies only to a CPU. Add --device-type cpu, or remove it.")
    judged = [case for case, goal in zip(plan.cases, plan.goals, strict=True) if goal.min_efficiency]
    scaled = [case for case in judged if case.devices > 1]
    bases = [case for case in plan.cases if case.devices == 1]
    if judged and not (scaled and all(any(map(case.scales_with, bases)) for case in scaled)):
        raise UsageError(
            "--min-efficiency compares several devices with one. Give both, as in --devices 1,2."
        )
