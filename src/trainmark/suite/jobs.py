"""Settling what a case leaves to the moment of its launch."""

from trainmark.launch.cores import assign_cores
from trainmark.results.record import Run
from trainmark.spec.job import FIT, Job
from trainmark.spec.outcome import OUT_OF_MEMORY, Outcome
from trainmark.spec.units import format_bytes
from trainmark.suite import defaults
from trainmark.suite.planning import Plan

# A trial leaves this much of the budget spare, so that the batch that it finds fits every time.
_TRIAL_MARGIN = 0.03


def make_job(plan: Plan, index: int, purpose: str, batch_size: int, earlier_runs: list[Run]) -> Job:
    case, host = plan.cases[index], plan.environment.host
    budget = case.memory_budget_bytes or defaults.memory_budget_bytes(host)
    images_read = sum(run.images_read for run in earlier_runs if run.job.case.data == case.data)
    return Job(
        case=case,
        case_index=index,
        purpose=purpose,
        batch_size=batch_size,
        cores=assign_cores(host.cores, case.devices, case.cores_per_device),
        index_path=plan.index_paths.get(case.data),
        data_offset=images_read % (case.data.images or 1),
        memory_budget_bytes=int(budget * (1 - _TRIAL_MARGIN)) if purpose == FIT else budget,
        hang_timeout_s=plan.goals[index].hang_timeout_s,
    )


def device_memory_bytes(plan: Plan, job: Job) -> int:
    if job.case.device_type == "gpu":
        return min(gpu.memory_bytes for gpu in plan.environment.framework.gpus[: job.case.devices])
    return job.memory_budget_bytes // job.case.devices


def cannot_fit(plan: Plan, job: Job) -> Outcome | None:
    """Spares the host a launch whose convolutions' outputs alone, half its activations, are too large."""
    case = job.case
    least = job.batch_size * defaults.activation_bytes(case.workload, case.image_size, case.precision) // 2
    memory = device_memory_bytes(plan, job)
    if least <= memory:
        return None
    cause = f"Batch {job.batch_size} needs over {format_bytes(least)} on a device with {format_bytes(memory)}"
    return Outcome.failure(OUT_OF_MEMORY, cause)
