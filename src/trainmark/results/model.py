"""The result model: a `Result` holds cases, and each case holds runs.

Our own result folders and other tools' logs are both read into it, and every report, export and comparison is
made from it. None, or an empty collection, stands for what is unknown.
"""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from trainmark.results.peak import Peak, peak_of
from trainmark.results.record import Goal, ResultRecord, RunRecord
from trainmark.results.statistics import Statistics, describe
from trainmark.results.training import CUT_SHORT, TrainingRun
from trainmark.results.units import Unit, unit_of
from trainmark.spec.cluster import HostRecord
from trainmark.spec.frameworks import FRAMEWORKS
from trainmark.spec.job import Case
from trainmark.spec.machine import Environment, Missing
from trainmark.spec.outcome import FAILED, OK, OUT_OF_MEMORY
from trainmark.util.files import to_json
from trainmark.util.messages import Diagnostic
from trainmark.workloads.imagenet import IMAGE_SIZE
from trainmark.workloads.registry import REFERENCE_MODEL

OUR_TOOL = "trainmark"
INCOMPLETE = "incomplete"  # the status of a case that lacks runs, although its last one did not fail

# `CaseResult` has these as attributes, or they follow from other settings.
_NOT_SETTINGS = frozenset(
    {"framework", "model", "image_size", "device_type", "nodes", "devices", "batch_size", "precision"}
    | {"requested_precision", "switches", "kind", "check", "overrides", "target", "kernels", "tuning"}
    | {"external"}
)
_SHORTER_NAMES = {"switch_overrides": "", "options": "", "training": "", "recipe_name": "recipe"}


@dataclass(frozen=True)
class Trace:
    """A run's progress, in columns of one length. A point is a step, or the steps since the point before."""

    step: Sequence[float] = ()  # as the source numbers them, counting on over epochs
    clock_s: Sequence[float] = ()  # when the point ended, on the run's clock
    step_s: Sequence[float] = ()  # the mean time of its steps
    loss: Sequence[float] = ()  # may be empty, or hold NaN where a point lacks it


@dataclass(frozen=True)
class Rank:
    rank: int
    step_s: Sequence[float]  # over the window
    own_step_s: float | None = None  # its mean time per step before it waits for the others


@dataclass(frozen=True)
class Evaluation:
    epoch: int  # from 1
    clock_s: float | None  # when it ended, since the start of training
    top1: float | None  # per cent
    top5: float | None = None
    loss: float | None = None  # of the epoch's training
    images_per_second: float | None = None


@dataclass(frozen=True)
class OwnFigure:
    """The throughput that a log states itself."""

    images_per_second: float  # over all devices
    gaps: list[Diagnostic] = field(default_factory=list)  # why the recomputed throughput differs, if it does


@dataclass(frozen=True)
class RunResult:
    """One repeat of a case: a benchmark's launch, or one seed's whole training.

    Attributes:
        source: Its folder, or its log.
        status: "ok", "failed", "out_of_memory" or "interrupted".
        code, message: Why it did not succeed.
        images_per_second: The window's samples over the window's time, on all devices together.
        warmup, steps, window_s: The timed window starts after step `warmup`, and lasts `steps` steps.
        evaluations: Each epoch's top-1, top-5 and loss, for a training run.
        time_to_target_s, total_s: The time until the target accuracy, and that of the whole training.
        compute_images_per_second: The throughput without the time spent waiting for data.
        data_wait_share: That time, as a fraction of the window.
        power_w: The mean draw of all its devices together.
    """

    source: str
    status: str = OK
    code: str | None = None
    message: str | None = None
    images_per_second: float | None = None
    own_figure: OwnFigure | None = None
    warmup: int | None = None
    steps: int | None = None
    window_s: float | None = None
    started_at: float | None = None  # Unix time at which the run's clock read 0
    trace: Trace = field(default=Trace(), repr=False)  # of the first rank, with the warm-up
    ranks: list[Rank] = field(default_factory=list, repr=False)
    evaluations: list[Evaluation] = field(default_factory=list, repr=False)
    time_to_target_s: float | None = None
    total_s: float | None = None
    compute_images_per_second: float | None = None
    data_wait_share: float | None = None
    power_w: float | None = None
    # Only our own runs have these. The record of a training run is that of its last launch.
    record: RunRecord | None = field(default=None, repr=False)
    training: TrainingRun | None = field(default=None, repr=False)

    @property
    def succeeded(self) -> bool:
        return self.status == OK

    @property
    def has_failed(self) -> bool:
        """An interruption is no failure."""
        return self.status in (FAILED, OUT_OF_MEMORY)

    @property
    def has_diverged(self) -> bool:
        return self.code == "non_finite_loss"

    @property
    def best_evaluation(self) -> Evaluation | None:
        """The first with the highest top-1."""
        scored = (each for each in self.evaluations if each.top1 is not None)
        return max(scored, key=lambda each: each.top1 or 0.0, default=None)

    @property
    def best_top1(self) -> float | None:
        return best.top1 if (best := self.best_evaluation) else None


@dataclass(frozen=True)
class ScalingBase:
    """The smallest topology of a study that has no case on one device."""

    nodes: int | None
    devices: int
    images_per_second: float


@dataclass(frozen=True)
class CaseResult:
    """One combination of settings, with its runs. Its figures are medians over the successful runs.

    Attributes:
        runs: Its repeats, with those that failed.
        tool: What made the runs: "trainmark", or for a log a name such as "NGC PyTorch".
        origin: The path that it was read from.
        status: "ok", "incomplete", or the status of the run that ended it.
        framework, model, precision: As their flags spell them.
        data: "synthetic", "sample", "tokens", "folder" for real images, or "resized" for those of
            `data convert --max-side`.
        device_type, device_name: Such as "gpu" and "NVIDIA H100 80GB HBM3".
        nodes, devices: The number of hosts, and that of the devices on all of them.
        batch_size: Per device.
        target: The top-1 accuracy in per cent that it trained for.
        settings, environment: Its other settings, and its hardware and versions, as text by name.
        command: The command that reproduces it.
        tags: What `--tag` stored with it.
        warnings: Reasons to distrust its figures, each with a `code` and a `message`.
        speedup, time_to_target_speedup: Over the same case on one device.
    """

    runs: list[RunResult] = field(repr=False)
    tool: str = OUR_TOOL
    origin: str = ""
    status: str = OK
    framework: str | None = None
    model: str | None = None
    image_size: int | None = None
    data: str | None = None
    device_type: str | None = None
    device_name: str | None = None
    nodes: int | None = None
    devices: int | None = None
    batch_size: int | None = None
    global_batch: int | None = None  # where a log gives it without the devices or the batch per device
    precision: str | None = None
    target: float | None = None
    # Cases that scale with each other have the same settings, so none may follow from the devices.
    settings: dict[str, str] = field(default_factory=dict, repr=False)
    environment: dict[str, str] = field(default_factory=dict, repr=False)
    hosts: list[str] = field(default_factory=list)
    command: list[str] | None = None
    tags: dict[str, str] = field(default_factory=dict)
    warnings: list[Diagnostic] = field(default_factory=list, repr=False)
    mlperf_score_s: float | None = None
    # Set by `analysis.scaling`.
    speedup: float | None = None
    time_to_target_speedup: float | None = None
    base: ScalingBase | None = None  # only where it has no `speedup`
    base_folder: tuple[str, ...] | None = None  # of a base outside its own result
    has_implausible_speedup: bool = False  # too fast to be the same system as its one-device case
    # Only our own cases have these.
    spec: Case | None = field(default=None, repr=False)
    goal: Goal | None = field(default=None, repr=False)
    invoked_at: float | None = field(default=None, repr=False)  # Unix time of its result's first command
    machine: Environment | None = field(default=None, repr=False)
    host_records: dict[str, HostRecord] = field(default_factory=dict, repr=False)  # of a cluster, by name
    preflight_warnings: list[Diagnostic] = field(default_factory=list, repr=False)  # also in `warnings`

    @classmethod
    def planned(cls, spec: Case) -> Self:
        """One of our cases before its first run."""
        return cls(
            [],
            framework=spec.framework,
            model=spec.model,
            image_size=spec.image_size or None,
            data=spec.data.compared_kind,
            device_type=spec.device_type,
            nodes=spec.nodes,
            devices=spec.devices,
            batch_size=spec.batch_size,
            precision=spec.precision,
            target=spec.training.target if spec.training else None,
            settings=_flat_settings(to_json(spec)),
            spec=spec,
        )

    @property
    def is_reference_workload(self) -> bool:
        """Whether it is the workload of the published results, as far as is known."""
        return self.model in (None, REFERENCE_MODEL) and self.image_size in (None, IMAGE_SIZE)

    @property
    def started(self) -> datetime | None:
        """When its result was begun, or its first log, in UTC."""
        times = [self.invoked_at] if self.invoked_at else [run.started_at for run in self.runs]
        try:
            return datetime.fromtimestamp(math.floor(min(filter(None, times))), UTC)
        except (ValueError, OverflowError, OSError):  # no time, or none in the calendar
            return None

    @property
    def framework_version(self) -> str | None:
        known = FRAMEWORKS.get(self.framework or "")
        return self.environment.get(known.package if known else self.framework or "")

    @property
    def driver_version(self) -> str | None:
        """Of the GPUs."""
        return self.environment.get("gpu_driver")

    @property
    def unit(self) -> Unit:
        """What reports show its throughput in: images, tokens or samples."""
        return unit_of(self.spec)

    @property
    def successful_runs(self) -> list[RunResult]:
        return [run for run in self.runs if run.succeeded]

    @property
    def successful_records(self) -> list[RunRecord]:
        return [run.record for run in self.successful_runs if run.record]

    @property
    def successful_trainings(self) -> list[TrainingRun]:
        return [run.training for run in self.successful_runs if run.training]

    def over_runs(self, figure: Callable[[RunResult], float | None]) -> list[float]:
        """A figure of each successful run that has it."""
        return [value for run in self.runs if run.succeeded and (value := figure(run)) is not None]

    def median(self, figure: Callable[[RunResult], float | None]) -> float | None:
        return statistics.median(values) if (values := self.over_runs(figure)) else None

    @property
    def throughputs(self) -> list[float]:
        """The total samples/s of each successful run."""
        return self.over_runs(lambda run: run.images_per_second)

    @functools.cached_property
    def statistics(self) -> Statistics | None:
        """The median, mean, range and confidence interval of `throughputs`."""
        return describe(self.throughputs) if self.throughputs else None

    @functools.cached_property
    def images_per_second(self) -> float | None:
        """The throughput of all its devices together. Without images, it is `samples_per_second`."""
        return self.median(lambda run: run.images_per_second)

    @property
    def samples_per_second(self) -> float | None:
        """The throughput of all its devices together, in images, sequences or a task's samples."""
        return self.images_per_second

    @property
    def sequence_length(self) -> int | None:
        return self.spec.sequence_length if self.spec else None

    @property
    def tokens_per_second(self) -> float | None:
        """Of all its devices together. None for a model that takes no tokens."""
        samples, length = self.samples_per_second, self.sequence_length
        return samples * length if samples and length else None

    @property
    def parameters(self) -> int | None:
        """How many its model trains."""
        return self.spec.workload.parameter_count() if self.spec else None

    @property
    def images_per_second_per_device(self) -> float | None:
        return self.images_per_second / self.devices if self.images_per_second and self.devices else None

    @property
    def own_images_per_second(self) -> float | None:
        """The throughput that its logs state themselves."""
        return self.median(lambda run: run.own_figure.images_per_second if run.own_figure else None)

    @property
    def compute_images_per_second(self) -> float | None:
        """A training's throughput without the time spent waiting for data."""
        return self.median(lambda run: run.compute_images_per_second)

    @property
    def data_wait_share(self) -> float | None:
        """The fraction of the time spent waiting for data."""
        return self.median(lambda run: run.data_wait_share)

    @property
    def peak_memory_bytes(self) -> int | None:
        """The highest of any rank in any successful run."""
        return max(
            (rank.peak_memory_bytes for run in self.successful_records for rank in run.ranks), default=None
        )

    @property
    def flops_per_second(self) -> float | None:
        """The model's FLOPs for the forward and backward passes, at its throughput."""
        if not (self.spec and self.images_per_second):
            return None
        return self.images_per_second * self.spec.workload.training_flops(self.spec.size)

    @functools.cached_property
    def _peak(self) -> Peak | None:
        return peak_of(self.successful_records, self.device_name)

    @property
    def peak_flops_per_second(self) -> float | None:
        """The GEMM rate of all its devices in its precision, from the source that `mfu_basis` names."""
        return self._peak.flops_per_second if self._peak else None

    @property
    def mfu(self) -> float | None:
        """Model FLOPs utilisation: `flops_per_second` as a fraction of `peak_flops_per_second`."""
        flops, peak = self.flops_per_second, self.peak_flops_per_second
        return flops / peak if flops and peak else None

    @property
    def mfu_basis(self) -> str | None:
        """What `mfu` is of: "data_sheet", or "measured_gemm" for a device that has none."""
        return self._peak.basis if self._peak and self.mfu else None

    @property
    def images_per_step(self) -> int | None:
        """The global batch size, with the batches that a benchmark's step accumulates."""
        batches = self.devices and self.devices * (self.spec.batches_per_step if self.spec else 1)
        return self.global_batch or (batches and self.batch_size and batches * self.batch_size)

    @property
    def base_devices(self) -> int | None:
        """The devices of the case that its scaling starts from: 1, or else those of the smallest topology."""
        return self.base.devices if self.base else 1 if self.speedup else None

    @property
    def relative_speedup(self) -> float | None:
        """The speed-up over the same case on `base_devices`."""
        if self.base and self.images_per_second:
            return self.images_per_second / self.base.images_per_second
        return self.speedup

    @property
    def efficiency(self) -> float | None:
        """Scaling efficiency: its throughput per device, as a fraction of that on `base_devices`."""
        speedup, base = self.relative_speedup, self.base_devices
        return speedup * base / self.devices if speedup and base and self.devices else None

    @property
    def scored_runs(self) -> list[RunResult]:
        """Those that finished. Until one has, those that were cut short give the scores so far."""
        scored = [run for run in self.runs if run.best_top1 is not None]
        return [run for run in scored if run.succeeded] or [run for run in scored if run.code in CUT_SHORT]

    @property
    def top1s(self) -> list[float]:
        """The best top-1 of each scored run."""
        return [run.best_top1 or 0.0 for run in self.scored_runs]

    @property
    def best_top1(self) -> float | None:
        """The median of `top1s`, in per cent."""
        return statistics.median(top1s) if (top1s := self.top1s) else None

    @property
    def best_top1_range(self) -> tuple[float, float] | None:
        """The lowest and the highest of several runs."""
        return (min(top1s), max(top1s)) if (top1s := self.top1s)[1:] else None

    @property
    def times_to_target_s(self) -> list[float]:
        """A run that missed the target or diverged counts as infinite, or the case would look faster."""
        times = [run.time_to_target_s or math.inf for run in self.scored_runs]
        return times and times + [math.inf for run in self.runs if run.has_diverged]

    @functools.cached_property
    def time_to_target_s(self) -> float | None:
        """The time to train. None where half of the runs or more never reached the target."""
        times = self.times_to_target_s
        return median if times and math.isfinite(median := statistics.median(times)) else None

    @property
    def time_to_target_range_s(self) -> tuple[float, float | None] | None:
        """The shortest and the longest of several runs. The longest is None if a run missed the target."""
        times = self.times_to_target_s
        if not (times[1:] and math.isfinite(min(times))):
            return None
        return min(times), max(times) if math.isfinite(max(times)) else None

    @property
    def has_missed_target(self) -> bool:
        """In half of its runs, or more. One that diverged has missed it, unlike one that was cut short."""
        scores = self.over_runs(lambda run: run.best_top1)
        diverged = [0.0 for run in self.runs if run.has_diverged]
        return bool(scores and self.target and statistics.median_low(scores + diverged) < self.target)

    @property
    def is_broken(self) -> bool:
        """Whether it is damaged or a run failed. A batch that never fits in memory is a result."""
        statuses = {run.status for run in self.runs}
        is_damaged = any(warning.code == "damaged_result" for warning in self.warnings)
        return is_damaged or FAILED in statuses or {OK, OUT_OF_MEMORY} <= statuses


def _flat_settings(values: dict[str, Any], prefix: str = "") -> dict[str, str]:
    settings: dict[str, str] = {}
    for key, value in values.items():
        if key in _NOT_SETTINGS or value is None:
            continue
        name = prefix + _SHORTER_NAMES.get(key, key)
        if isinstance(value, dict):
            settings |= _flat_settings(value, name and f"{name}.")
        elif isinstance(value, bool):
            settings[name] = "on" if value else "off"
        else:
            settings[name] = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return settings


@dataclass(frozen=True)
class Verdict:
    """A case's figure against a minimum that the user set."""

    case_number: int  # from 1, as in the table
    quantity: str  # images_per_second or efficiency
    minimum: float
    measured: float | None

    @property
    def passed(self) -> bool:
        return self.measured is not None and self.measured >= self.minimum


@dataclass(frozen=True)
class Unread:
    """A file with nothing usable, or a framework that did not load."""

    source: str
    reason: str
    has_runs: bool = False  # a result or a log, unlike a stray file among them


@dataclass(frozen=True)
class Result:
    """The cases of one or more result folders and logs. `report.public.Result` documents it for users."""

    cases: list[CaseResult]
    unread: list[Unread] = field(default_factory=list)
    acceptance: list[Verdict] = field(default_factory=list)
    records: list[ResultRecord] = field(default_factory=list, repr=False)  # of our result folders in it

    @property
    def missing(self) -> list[Missing]:
        """The frameworks that were asked for and did not load."""
        return [each for record in self.records for last in record.invocations[-1:] for each in last.missing]

    @property
    def record(self) -> ResultRecord | None:
        """The record of its folder, if it is one result folder of ours and nothing else."""
        sizes = [(len(record.cases), len(self.missing)) for record in self.records]
        return self.records[0] if sizes == [(len(self.cases), len(self.unread))] else None

    @property
    def folder(self) -> Path | None:
        return self.record.folder if self.record else None

    @property
    def environments(self) -> dict[str, Environment]:
        """The machine and the software of our own cases, by `Case.runtime`."""
        return {case.spec.runtime: case.machine for case in self.cases if case.spec and case.machine}

    @property
    def has_gaps(self) -> bool:
        """Whether a case is unfinished or damaged, or runs were not read. Out of memory is a result."""
        return (
            any(case.status not in (OK, OUT_OF_MEMORY) for case in self.cases)
            or bool(self.missing)
            or any(record.damage for record in self.records)
            or any(each.has_runs for each in self.unread)
        )

    @property
    def succeeded(self) -> bool:
        """Whether something was measured, nothing is missing, and every minimum was met."""
        is_measured = any(
            case.throughputs or case.over_runs(lambda run: run.best_top1) for case in self.cases
        )
        return is_measured and not self.has_gaps and all(verdict.passed for verdict in self.acceptance)
