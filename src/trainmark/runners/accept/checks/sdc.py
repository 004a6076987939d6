"""The check for silent data corruption. Every device works alone, so no network can spoil it."""

from dataclasses import replace

from trainmark.analysis.accept.sdc import judge_hashes
from trainmark.config.settings import Settings
from trainmark.plan.memory import device_bytes
from trainmark.plan.planning import Plan
from trainmark.runners.accept.check import Check, Evidence
from trainmark.runners.accept.fleet import Fleet, failed_runs
from trainmark.spec.acceptance import Measurement, Row
from trainmark.spec.job import Case
from trainmark.spec.sdc import SDC, DeviceHashes, SdcArguments
from trainmark.spec.switches import DDP
from trainmark.util.messages import msg
from trainmark.workloads.base import Family, Workload
from trainmark.workloads.memory import Step, footprint

_SHARE = 0.20
# These save memory. The other switches pick kernels by a timing, or hide the layers' outputs.
_KEPT_SWITCHES = ("fused_attention", "chunked_loss")
_GPU_OVERHEAD_BYTES = 2 * 10**9  # the context, and the keys and products of the hash


def measure(fleet: Fleet, hosts: list[str]) -> Measurement:
    plan, layers, title = _plan(fleet)
    runs = fleet.run_test(SDC, SdcArguments(fleet.seconds(_SHARE), layers), plan, [[name] for name in hosts])
    hashes = [
        replace(last, host=run.hosts[0], device=rank, model=title)
        for run in runs
        for rank in range(run.job.case.devices)
        for last in run.readings(DeviceHashes, rank)[-1:]
    ]
    return Measurement(rows=failed_runs(SDC, runs), hashes=hashes)


def judge(evidence: Evidence) -> list[Row]:
    current, earlier = (
        [record for each in measurements for record in each.hashes]
        for measurements in (evidence.measurements, evidence.before_repair)
    )
    return judge_hashes(current, earlier)


def _plan(fleet: Fleet) -> tuple[Plan, int | None, str]:
    """With the layers of a Llama that is cut, and the model's name in a row."""
    plan = fleet.model_plan(1, Settings())
    title, memory = plan.cases[0].model, device_bytes(plan.cases[0], plan.environment)
    if not (fitted := fit_one_device(plan.cases[0], memory)):
        stand_in = "llama-1b" if plan.cases[0].device_kind.is_accelerator else "llama-tiny"
        plan = fleet.jobs.plan(Settings(model=stand_in, data="synthetic") | fleet.placement, 1)
        title = msg("{} (in place of {}, which does not fit on one device)", stand_in, title)
        fitted = fit_one_device(plan.cases[0], memory) or (plan.cases[0], None)
    case, layers = fitted
    if layers:
        title = msg("{} (cut to {:,} layer(s) to fit on one device)", title, layers)
    return replace(plan, cases=[replace(case, seed=case.seed + fleet.cycle)]), layers, title


def fit_one_device(case: Case, memory: int) -> tuple[Case, int | None] | None:
    """Halves the batch, and then a Llama's layers. None if another's model is too large even so."""
    case = case.switched({name: name in _KEPT_SWITCHES for name in case.switches})
    case, spec = replace(case, sharding=case.sharding and DDP), case.workload
    batch, smallest = case.batch_size or 1, 1 if case.family.takes_tokens else 2  # BatchNorm needs two
    while batch > smallest and _needed_bytes(case, spec, batch) > memory:
        batch = max(smallest, batch // 2)
    layers = None
    for count, shallower in case.workload.shallower().items():
        if _needed_bytes(case, spec, batch) > memory:
            layers, spec = count, shallower
    if case.external and _needed_bytes(case, spec, batch) > memory:
        return None
    return replace(case, batch_size=batch), layers


def _needed_bytes(case: Case, workload: Workload, batch: int) -> int:
    step = Step(
        batch=batch,
        size=case.size,
        element_bytes=2 if case.precision in ("bf16", "fp16") else 4,
        on_accelerator=case.device_kind.is_accelerator,
        shards=1,
        has_buckets=False,
        accumulates=False,
        checkpoints=bool(case.activation_checkpointing),
        is_only_step=False,
        switches=case.switches | {"fused_optimizer": True},
    )
    # There is no optimizer here.
    moments = {Family.RESNET: 0, Family.IMAGE_MODEL: 1}.get(case.family, 2)
    overhead = _GPU_OVERHEAD_BYTES * step.on_accelerator
    return footprint(workload, step).likely - 4 * moments * workload.parameter_count() + overhead


CHECKS = (Check(SDC, msg("Silent data corruption"), measure, "host", judge=judge, is_in_soak=True),)
