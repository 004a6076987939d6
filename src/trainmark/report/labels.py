"""A case's data, recipe, software and network, each described in a line."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

from trainmark.results.model import CaseResult
from trainmark.results.record import RunRecord
from trainmark.spec import loaders
from trainmark.spec.cluster import Transport
from trainmark.spec.data_formats import FORMAT_NAMES
from trainmark.spec.dataset import TOKENS, DataSet
from trainmark.spec.frameworks import FRAMEWORKS
from trainmark.spec.job import Case
from trainmark.spec.machine import Environment
from trainmark.util.messages import Message, join, msg
from trainmark.util.units import counted
from trainmark.workloads.base import Family


def distinct(texts: Iterable[str | None], separator: str = ", ") -> str:
    return separator.join(dict.fromkeys(filter(None, texts)))


def loader_name(case: Case) -> str | None:
    known = FRAMEWORKS.get(case.framework)
    own = known.own_loader if known and case.loader == loaders.FRAMEWORK else None
    return own.name if own else case.loader


def describe_framework(name: str, environment: Environment) -> str:
    if name not in FRAMEWORKS:
        return name
    versions, framework = environment.framework.versions, FRAMEWORKS[name]
    below = f" on {describe_framework(framework.backend, environment)}" if framework.backend != name else ""
    return f"{framework.title} {versions.get(framework.package)}{below}"


def format_time(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC"


def date_names(times: Sequence[datetime]) -> list[str]:
    """As short as tells them apart."""
    forms = ("%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y-%m-%d %H:%M:%S")
    named = ([f"{time:{form}}" for time in times] for form in forms)
    return max(named, key=lambda names: len(set(names)))


def describe_dates(cases: Iterable[CaseResult]) -> str:
    times = sorted({case.started for case in cases if case.started})
    ends = list(dict.fromkeys(map(format_time, times[:1] + times[-1:])))
    return msg("{} to {}", *ends) if ends[1:] else "".join(ends)


def describe_versions(cases: Sequence[CaseResult]) -> Message:
    """Of their frameworks and their GPUs' drivers, as far as they are known."""
    frameworks = (
        f"{FRAMEWORKS[case.framework].title if case.framework in FRAMEWORKS else case.framework} {version}"
        for case in cases
        if (version := case.framework_version)
    )
    drivers = distinct(case.driver_version for case in cases)
    return join(", ", [distinct(frameworks), drivers and msg("driver {}", drivers)])


def describe_tags(tags: Mapping[str, str]) -> str:
    return "; ".join(f"{key}={value}" for key, value in tags.items())


def describe_origin(cases: Sequence[CaseResult]) -> Message:
    """When they ran, with which versions and tags."""
    tags = distinct((describe_tags(case.tags) for case in cases), " / ")
    return join(", ", [describe_dates(cases), describe_versions(cases), tags])


def describe_choice(case: Case) -> str:
    """What the check on the device made of each fast path that it verified."""
    if not case.tuning:
        return ""
    notes = {name: f" ({speedup:.2f}x)" for name, speedup in case.tuning.speedups.items()}
    kernels = Counter(case.chosen_kernels.values())
    notes |= {name: f" ({count} of {kernels.total()} passes)" for name, count in kernels.items()}
    chosen, rest = list[str](), list[str]()
    for name in case.tuning.verified:
        group = chosen if case.switches.get(name) or name == case.loader else rest
        group.append(name + notes.get(name, ""))
    groups = {"verified and chosen": chosen, "verified, not faster": rest}
    parts = [f"{title}: {', '.join(names)}" for title, names in groups.items() if names]
    return "; ".join(parts) or "no fast path was verified"


def describe_transport(transport: Transport) -> str:
    details = [*transport.adapters, *["GPUDirect"] * transport.gpu_direct]
    network = f" over {transport.network}" if transport.network else ""
    return f"{transport.library}{network}" + (f" ({', '.join(details)})" if details else "")


def describe_network(runs: list[RunRecord]) -> str:
    """The interfaces that joined their hosts, and how their gradients travelled."""
    interfaces = distinct(host.interface for run in runs if run.job.case.nodes > 1 for host in run.job.hosts)
    transports = {
        (rank.transport.library, rank.transport.network): rank.transport
        for run in runs
        for rank in run.ranks
        if rank.transport
    }
    return distinct([interfaces, *map(describe_transport, transports.values())], "; ")


def describe_workload(case: Case) -> Message:
    workload = case.workload
    parameters = (
        None if case.family is Family.RESNET else msg("{:,} parameter(s)", workload.parameter_count())
    )
    pixels = msg("{} px", case.image_size) if case.image_size else None
    length = msg("sequences of {:,} token(s)", case.sequence_length) if case.sequence_length else None
    return join(", ", [workload.title, parameters, pixels, length])


def describe_step(case: Case) -> str:
    """Empty for an image model, whose step has none of these settings."""
    if case.family.takes_images:
        return ""
    norm, batches = case.recipe.max_gradient_norm, case.batches_per_step
    parts = [
        msg("AdamW at {:g}", case.recipe.fixed_learning_rate or 0),
        msg("gradients clipped at {:g}", norm) if norm else None,
        msg("sharding {}", case.sharding),
        msg("activation checkpointing") if case.activation_checkpointing else None,
        msg("{:,} batches accumulated", batches) if batches > 1 else None,
    ]
    return join(", ", parts)


def describe_input(case: Case) -> str:
    if case.family is Family.TASK:
        return "the task's own batches, which stay on the device"
    if case.family.takes_tokens and case.data.kind == "synthetic":
        return "synthetic, random tokens that stay on the device"
    return describe_data(case.data)


def describe_data(data: DataSet) -> str:
    if data.kind == TOKENS:
        return f"{counted(data.tokens or 0, 'token')} in {data.path}"
    if data.kind == "synthetic":
        return "synthetic, one random batch that stays on the device"
    contents = f"{counted(data.images or 0, 'image')} in {counted(data.classes or 0, 'class')}"
    if data.kind == "sample":
        return f"sample, generated JPEGs ({contents})"
    whole = ", the whole of ImageNet" if data.check and data.check.is_whole_imagenet else ""
    whole += f", resized to at most {data.max_side} px" if data.max_side else ""
    return f"{FORMAT_NAMES.get(data.format or '', 'images')} in {data.path} ({contents}{whole})"


def describe_window(case: Case) -> str:
    if case.training:
        return ""
    window = counted(case.steps, "step")
    if case.min_seconds:
        window = f"at least {window} and {case.min_seconds:g} s"
    return f"{window}, after {case.warmup} to warm up"


def describe_recipe(case: Case) -> str:
    if not (training := case.training):
        return ""
    changes = ", ".join(
        f"{each.setting} {each.value} (was {each.recipe_value})" for each in training.overrides
    )
    return (
        f"{training.recipe_name}, {counted(training.schedule.epochs, 'epoch')} at an optimiser's batch of "
        f"{training.optimizer_batch_size:,}, target {training.target:g}% top-1"
        + (f", with {changes}" if changes else "")
    )
