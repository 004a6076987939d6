"""Other people's published results, and those nearest to a case."""

import functools
import math
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from typing import Any

from trainmark.analysis.differences import Change
from trainmark.analysis.published_models import RESNET50, published_model
from trainmark.results.model import CaseResult
from trainmark.spec.dataset import RESIZED

MAX_SHOWN = 3
_HALF_PRECISIONS = ("fp16", "bf16", "amp", "mixed")
# Words that make a device's name that of another chip, or of a part of one.
_VARIANTS = {"mig", "ti", "d", "laptop"}


@dataclass(frozen=True, kw_only=True)
class Published:
    source: str  # a repository on GitHub
    software: str
    device: str  # up to its first word with a digit, it names the chip
    precision: str | None = None
    batch_size: int | None = None
    nodes: int | None = None
    devices: int | None = None
    images_per_second: float  # samples/s in all, or of one device where their number is unknown
    data: str | None = None
    note: str | None = None
    model: str = RESNET50
    sequence_length: int | None = None
    cores_per_device: int | None = None  # of a CPU
    citation: str | None = None  # where in the source

    @property
    def tokens_per_second(self) -> float | None:
        return self.sequence_length and self.sequence_length * self.images_per_second

    @property
    def url(self) -> str:
        return f"https://github.com/{self.source}"


@dataclass(frozen=True)
class Reference:
    published: Published
    ratio: float  # the case's throughput per device over the published one's
    differences: list[Change]  # from the published value to the case's


@functools.cache
def published_results() -> list[Published]:
    document = tomllib.loads(resources.files(__package__).joinpath("published.toml").read_text("utf-8"))
    return [result for series in document["series"] for result in _results(**series)]


def _results(rates: list[list[Any]], is_tokens_per_device: bool = False, **facts: Any) -> Iterator[Published]:
    for *counts, throughput in rates:
        nodes, devices = [None, None, *counts][-2:]
        if is_tokens_per_device:
            throughput *= (devices or 1) / facts["sequence_length"]
        yield Published(nodes=nodes, devices=devices, images_per_second=throughput, **facts)


def _is_on_chip(other: Published, case: CaseResult) -> bool:
    ours, theirs = set(_words(case.device_name or "")), _words(other.device)
    chip = theirs[: 1 + next(place for place, word in enumerate(theirs) if not word.isalpha())]
    cores = case.spec.cores_per_device if case.spec else None
    return ours.issuperset(chip) and ours.isdisjoint(_VARIANTS) and other.cores_per_device in (None, cores)


def _precision_kind(precision: str | None) -> str:
    return "half" if precision in _HALF_PRECISIONS else "fp8" if precision == "fp8" else "full"


def references_for(case: CaseResult) -> list[Reference]:
    """Of its model and chip: the nearest in precision, then in the number of devices, then in all else."""
    devices, per_device = case.devices, case.images_per_second_per_device
    if not (case.device_name and devices and per_device and (model := published_model(case))):
        return []

    def distance(other: Published) -> tuple[bool, float]:
        is_other_kind = _precision_kind(other.precision) != _precision_kind(case.precision)
        are_known = bool(case.precision and other.precision)
        return are_known and is_other_kind, abs(
            math.log2(other.devices / devices)
        ) if other.devices else math.inf

    on_chip = [
        each
        for each in published_results()
        if (each.model, each.sequence_length) == (model, case.sequence_length) and _is_on_chip(each, case)
    ]
    least = min(map(distance, on_chip), default=None)
    references = [
        Reference(each, per_device / (each.images_per_second / (each.devices or 1)), _differences(each, case))
        for each in on_chip
        if distance(each) == least
    ]
    return sorted(references, key=lambda reference: len(reference.differences))[:MAX_SHOWN]


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())


def _differences(other: Published, case: CaseResult) -> list[Change]:
    differences = []
    if not set(_words(other.device)) <= set(_words(case.device_name or "")):
        differences.append(Change("device_name", other.device, case.device_name))
    if case.framework not in _words(other.software):
        differences.append(Change("framework", other.software, case.framework))
    for name in ("precision", "batch_size", "nodes", "devices", "data"):
        theirs, ours = getattr(other, name), getattr(case, name)
        if theirs is not None and theirs != ours:
            differences.append(Change(name, str(theirs), ours and str(ours)))
    if case.spec and case.spec.data.max_side and other.data is None:  # no source says that it resized
        differences.append(Change("data", "folder", RESIZED))
    return differences
