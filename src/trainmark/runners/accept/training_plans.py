"""What the training checks of `trainmark accept` run: which model, on which topologies, and for how long."""

import itertools
from dataclasses import replace

from trainmark.config.settings import Settings
from trainmark.plan import forecast, memory
from trainmark.plan.host_data import HostData
from trainmark.plan.planning import Plan
from trainmark.report.labels import describe_workload
from trainmark.runners.accept.fleet import Fleet
from trainmark.runners.preflight.host_jobs import SYNTHETIC_DATA
from trainmark.runners.preflight.host_training import NO_FAST_PATHS, short_window
from trainmark.spec import loaders
from trainmark.spec.job import Case
from trainmark.spec.levels import QUICK
from trainmark.spec.machine import Environment
from trainmark.spec.switches import DDP, FSDP, HSDP
from trainmark.spec.tuning import COMPILE, PINNED_BUFFERS, step_paths
from trainmark.util.errors import UsageError
from trainmark.util.messages import join, msg

_LEAST_STEPS = 3
# The largest first. The last runs however slow it is.
_GPU_LLAMAS = (
    Settings(model="llama-8b", sharding=HSDP),  # so that a host's work is the same on every topology
    Settings(model="llama-8b", sharding=HSDP, activation_checkpointing=True),
    Settings(model="llama-1b"),
    Settings(model="llama-135m"),
)
_CPU_LLAMAS = (Settings(model="llama-135m", sequence_length=256, batch_size=1), Settings(model="llama-tiny"))
_FOR_ANY_MODEL = ("profile", "seed", "steps", "warmup")


def model_plan(
    fleet: Fleet, nodes: int, seconds: float, is_tuned: bool, held: HostData = SYNTHETIC_DATA
) -> Plan:
    return fleet.model_plan(nodes, _own_settings(fleet, seconds, is_tuned), held)


def llama_study(fleet: Fleet, nodes: int, seconds: float, is_tuned: bool) -> Plan | None:
    """Of the largest Llama that should fit on every topology, and whose steps fit in the window."""
    given = {name: value for name, value in fleet.request.given().items() if name in _FOR_ANY_MODEL}
    own = _own_settings(fleet, seconds, is_tuned) | Settings(data="synthetic", warmup=_LEAST_STEPS)
    llamas = _GPU_LLAMAS if fleet.case.device_kind.is_accelerator else _CPU_LLAMAS
    for llama in llamas:
        request = own | llama | fleet.placement | Settings.of(given)
        if nodes == 1 and llama.sharding:
            request |= Settings(sharding=FSDP)
        try:
            plan = fleet.jobs.plan(request, nodes)
        except UsageError:  # such as a precision that sharding lacks
            continue
        study = with_smaller(plan, fleet.node_counts)
        case, environment = study.cases[-1], plan.environment
        base = _smaller_cases(case, fleet.node_counts)[:1]
        step_s = forecast.step_seconds(case, environment, case.batch_size or 1)
        is_quick = llama is llamas[-1] or _LEAST_STEPS * step_s <= seconds
        # The check of the fast paths may yet turn the compiler off, which saves memory.
        uncompiled = (each.switched({COMPILE: False}) for each in (*base, *study.cases))
        if is_quick and not any(memory.verdict(each, environment) for each in uncompiled):
            return study
    return None


def with_smaller(plan: Plan, node_counts: list[int]) -> Plan:
    """Its case, after those that it scales from. As in `bench`, all have the batch of the tightest."""
    [largest], [request], environment = plan.cases, plan.requests, plan.environment
    candidates, given = (
        _smaller_cases(largest, node_counts),
        largest.batch_size if request.batch_size else None,
    )
    if largest.nodes > 1 and node_counts:
        smaller = [each for each in candidates if not memory.model_too_large(each, environment)]
    else:
        least = [replace(each, batch_size=given or 1) for each in candidates]
        smaller = list(itertools.islice((each for each in least if not memory.verdict(each, environment)), 1))
    cases = [*smaller, largest]
    batch = given or min(memory.default_batch(each, environment, largest.devices_per_host) for each in cases)
    return replace(plan, cases=[replace(each, batch_size=batch) for each in cases])


def _smaller_cases(case: Case, node_counts: list[int]) -> list[Case]:
    """From the smallest."""
    if case.nodes == 1:
        return [replace(case, devices=count) for count in range(1, case.devices) if case.devices % count == 0]
    counts = sorted(set(node_counts)) or [2**power for power in range(case.nodes.bit_length())]
    return [replace(case, nodes=n, devices=n * case.devices_per_host) for n in counts if n < case.nodes]


def _own_settings(fleet: Fleet, seconds: float, is_tuned: bool) -> Settings:
    # At the longer levels, checking and compiling the fast paths take the other half.
    window = short_window(fleet.request, _LEAST_STEPS, seconds if fleet.level == QUICK else seconds / 2)
    return window if is_tuned else window | NO_FAST_PATHS | Settings(loader=loaders.SHARED)


def tuned(fleet: Fleet, plan: Plan, hosts: list[str]) -> Plan:
    """With the fast paths that pass their check on the last case, which all the cases share."""
    cluster = replace(fleet.jobs.survey.record, hosts=[fleet.records[name] for name in hosts])
    [chosen] = fleet.tuner.tune(replace(plan, cases=plan.cases[-1:], cluster=cluster)).cases
    return replace(plan, cases=[replace(chosen, nodes=one.nodes, devices=one.devices) for one in plan.cases])


def topology(case: Case) -> str:
    return f"{case.nodes}n{case.devices_per_host}g"


def device_name(fleet: Fleet, case: Case, host: str, index: int = 0) -> str:
    environment: Environment = fleet.records[host].environments[case.runtime]
    return environment.framework.gpus[index].name if case.device_kind.is_accelerator else environment.host.cpu


def conditions(case: Case, device: str) -> str:
    """All that its throughput depends on."""
    paths = [name for name in (*step_paths(case.family), PINNED_BUFFERS) if case.switches.get(name)]
    loader = case.loader and msg("the loader {} with {:,} worker(s)", case.loader, case.workers)
    parts = [
        describe_workload(case),
        msg("batch {}", case.batch_size),
        case.precision,
        case.profile if case.profile != "tuned" else None,
        case.sharding if case.sharding != DDP else None,
        msg("activation checkpointing") if case.activation_checkpointing else None,
        msg("synthetic data") if case.data.kind == "synthetic" else case.data.path or case.data.kind,
        loader,
        msg("{} of {} with {:,} core(s) each", topology(case), device, case.cores_per_device),
        msg("fast paths: {}", " ".join(paths)) if paths else msg("no fast paths"),
    ]
    return join(", ", parts)
