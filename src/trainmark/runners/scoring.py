"""`eval`: scoring given weights on a data set."""

import shlex
import tempfile
from collections.abc import Callable
from dataclasses import replace

from trainmark.config.settings import Settings
from trainmark.config.values import LARGEST_BATCH
from trainmark.devices import device_kind
from trainmark.launch.cluster.agents import Cluster
from trainmark.launch.watch import RankState
from trainmark.plan.host_data import WeightsClasses
from trainmark.plan.hosts import describe_hosts
from trainmark.plan.jobs import make_job
from trainmark.plan.models import require_image_model
from trainmark.plan.planning import Plan, plan_on
from trainmark.plan.runtimes import require_safetensors
from trainmark.plan.weights import CheckedWeights, find_weights
from trainmark.report.labels import describe_data
from trainmark.report.layout import section, table
from trainmark.report.naming import varying_settings
from trainmark.runners.command import Command, Output
from trainmark.runners.on_hosts import on_hosts, require_linux
from trainmark.runners.progress import scoring_display
from trainmark.runners.scratch import scratch_run
from trainmark.spec.events import EventReader, events_path
from trainmark.spec.history import Score
from trainmark.spec.job import EVALUATE, Case, GivenWeights, Job
from trainmark.spec.outcome import OK
from trainmark.spec.tuning import FAST_PATHS
from trainmark.util.errors import CheckFailure, UsageError
from trainmark.util.files import select_keys, to_json
from trainmark.util.output import EXIT_FAILED, EXIT_OK, print_note
from trainmark.workloads.external import TIMM, TORCHVISION, Origin
from trainmark.workloads.registry import WORKLOADS

# A score should not depend on the device, and there is no training step to speed up.
_DEFAULTS = Settings(precision="fp32", switches=dict.fromkeys(FAST_PATHS, False))
_CASE_KEYS = "model framework python nodes devices precision batch_size image_size"


def evaluate(requests: list[Settings], weights_name: str, command: Command) -> Output:
    """All requests have the same data."""
    require_linux("Weights are scored")

    def work(requests: list[Settings], cluster: Cluster | None) -> Output:
        weights, plan, jobs = _plan(requests, weights_name, cluster)
        with scoring_display() as show:
            scores = [_score(job, show, cluster) for job in jobs]
        data = plan.cases[0].data
        cases = [
            to_json(score) | select_keys(job.case, _CASE_KEYS)
            for job, score in zip(jobs, scores, strict=True)
        ]
        about = {"weights": weights_name, "weights_digest": weights.digest, "data": to_json(data)}
        document = cases[0] | about | {"missing": to_json(plan.missing), "cases": cases}
        heading = [
            f"Weights   {weights_name} ({len(weights.classes):,} classes)",
            f"Data      {describe_data(data)}",
        ]
        warnings = [f"[{each.code}] {each.message}" for each in (data.check.warnings if data.check else [])]
        parts = [heading, _table(plan.cases, scores), section("Warnings", warnings)]
        text = "\n\n".join("\n".join(lines) for lines in parts if lines)
        return Output(text, document, EXIT_FAILED if plan.missing else EXIT_OK)

    return on_hosts(requests, command, work)


def _plan(
    requests: list[Settings], weights_name: str, cluster: Cluster | None
) -> tuple[CheckedWeights, Plan, list[Job]]:
    if any(request.batch_size == LARGEST_BATCH for request in requests):
        raise UsageError("A score does not depend on the batch. Give --batch-size a number, or remove it.")
    model, *others = {request.model for request in requests}
    if others:
        raise UsageError("Weights are of one model. Give --model one name.")
    require_image_model(model)
    weights = find_weights(weights_name, model)
    _require_named(weights, weights_name, model)
    classes = len(weights.classes)
    defaults = replace(_DEFAULTS, model=weights.model, image_size=weights.image_size)
    requests, hosts = describe_hosts(
        [defaults | request for request in requests],
        cluster,
        False,
        print_note,
        WeightsClasses(weights_name, weights.classes),
    )
    for index, request in enumerate(requests):
        environment = hosts.environment_for(request)
        require_safetensors(request, environment)
        gpus = len(environment.framework.gpus) if device_kind(request.device_type).is_accelerator else 0
        requests[index] = replace(request, devices=request.devices or gpus or 1)
    plan = plan_on(requests, hosts)
    plan = replace(plan, cases=[replace(case, classes=classes, decoder="pillow") for case in plan.cases])
    [inputs], given = hosts.inputs.values(), GivenWeights(str(weights.path), list(range(classes)))
    jobs = [
        make_job(plan, index, EVALUATE, case.batch_size or 1, []) for index, case in enumerate(plan.cases)
    ]
    return weights, plan, [replace(job, validation=inputs.validation, weights=given) for job in jobs]


def _require_named(weights: CheckedWeights, name: str, model: str | None) -> None:
    """A file of weights may come from anyone, so it never chooses code to run or a place to download from."""
    is_harmless = weights.model in WORKLOADS or Origin.of(weights.model).place in (TORCHVISION, TIMM)
    if weights.model != (model or (is_harmless and weights.model)):
        raise UsageError(
            f"{name} is of the model {weights.model[:300]}. To build that, give "
            f"--model {shlex.quote(weights.model[:300])}."
        )


def _score(job: Job, show: Callable[[list[RankState]], None], cluster: Cluster | None) -> Score:
    with scratch_run(job, show, cluster) as (folder, outcome):
        if outcome.status != OK:
            kept = tempfile.mkdtemp(prefix="trainmark-eval-")
            folder.rename(kept)
            raise CheckFailure(f"{outcome.message} The logs are in {kept}")
        [score] = [each for _, each in EventReader(events_path(folder, 0)).read() if isinstance(each, Score)]
    return score


def _table(cases: list[Case], scores: list[Score]) -> list[str]:
    def share(percent: float, images: int) -> str:
        return f"{percent:.2f}% ({round(percent * images / 100):,})"

    columns = varying_settings(cases) | {
        "devices": [str(case.devices) for case in cases],
        "precision": [case.precision for case in cases],
        "px": [str(case.image_size) for case in cases],
        "images": [f"{score.images:,}" for score in scores],
        "top-1": [share(score.top1, score.images) for score in scores],
        "top-5": [share(score.top5, score.images) for score in scores],
    }
    if any(score.skipped_images for score in scores):
        columns["skipped"] = [f"{score.skipped_images:,}" for score in scores]
    return table(columns)
