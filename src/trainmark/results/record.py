"""What a result holds, once read."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from trainmark.spec.cluster import ClusterRecord, Transport
from trainmark.spec.events import GemmTiming, GpuSample, ShardingWaits
from trainmark.spec.history import History
from trainmark.spec.job import LOAD, Case, Job
from trainmark.spec.machine import CpuUse, Environment, Missing
from trainmark.spec.outcome import OK, Outcome
from trainmark.spec.variables import hide_assignments


@dataclass(frozen=True)
class Goal:
    """What an invocation asks of a case. Unlike the case, it may change when a sweep is resumed."""

    repeats: int
    hang_timeout_s: float | None = None
    min_rate: float | None = None
    min_efficiency: float | None = None
    checkpoint_interval_s: float | None = None
    logs: list[str] = field(default_factory=list)
    require_rdma: bool = False


@dataclass(frozen=True)
class Invocation:
    started: str
    command: list[str]
    environment: Environment  # of the first case
    goals: list[Goal]  # one for each case
    environments: dict[str, Environment] = field(default_factory=dict)  # by `Case.runtime`
    missing: list[Missing] = field(default_factory=list)
    cluster: ClusterRecord | None = None
    link_bytes_per_second: float | None = None  # what a diagnosis should project from
    tags: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Here, so that it also holds for what an earlier release stored.
        object.__setattr__(self, "command", list(map(hide_assignments, self.command)))

    def environment_of(self, case: Case) -> Environment:
        return self.environments.get(case.runtime, self.environment)


@dataclass(frozen=True)
class Sweep:
    cases: list[Case]


def _numbers() -> "array[float]":
    return array("d")


@dataclass
class RankRecord:
    """A rank that finished. Its steps are the window's, or in training this launch's log intervals."""

    rank: int
    device: str = ""
    decoder: str | None = None
    resizer: str | None = None
    decoder_fallbacks: int = 0
    skipped_images: int = 0
    skipped_files: list[str] = field(default_factory=list)
    startup_s: float = 0.0
    warmup_step_s: "array[float]" = field(default_factory=_numbers)
    window_s: float = 0.0
    step_s: "array[float]" = field(default_factory=_numbers)
    wait_s: "array[float]" = field(default_factory=_numbers)
    compute_s: "array[float]" = field(default_factory=_numbers)
    first_loss: float | None = None
    last_loss: float | None = None
    skipped_steps: int = 0
    recompiles: int = 0
    peak_memory_bytes: int = 0
    gpu_samples: list[GpuSample] = field(default_factory=list)
    gpu_window_samples: list[GpuSample] = field(default_factory=list)
    memory_node: int | None = None
    transport: Transport | None = None
    gemms: list[GemmTiming] = field(default_factory=list)
    sharding_waits: ShardingWaits | None = None
    cpu_use: CpuUse | None = None
    suspended_s: float = 0.0
    weights_digest: str | None = None


@dataclass(frozen=True)
class RunRecord:
    folder: Path
    job: Job
    outcome: Outcome
    ranks: list[RankRecord]  # empty unless the run succeeded, so that a failed one yields no number
    history: History = field(default_factory=History)  # of training, however it ended

    @property
    def succeeded(self) -> bool:
        return self.outcome.status == OK

    @property
    def has_diverged(self) -> bool:
        return bool(self.job.case.training) and self.outcome.code == "non_finite_loss"

    @property
    def steps(self) -> int:
        return len(self.ranks[0].step_s) if self.ranks else 0

    @property
    def skipped_images(self) -> int:
        return sum(rank.skipped_images for rank in self.ranks)

    @property
    def images_read(self) -> int:
        batches = self.job.window.warmup + self.steps
        if self.job.purpose == LOAD:  # whose steps are queues, with two before them and one left over
            batches = (self.steps + 3) * self.job.case.prefetch
        return batches * self.job.global_batch if self.succeeded else 0


@dataclass(frozen=True)
class ResultRecord:
    folder: Path
    cases: list[Case]
    invocations: list[Invocation]
    runs: list[RunRecord]
    damage: list[str] = field(default_factory=list)  # to its invocations, whose thresholds are then unknown

    @property
    def tags(self) -> dict[str, str]:
        """A tag that changed when the sweep was resumed lists its values."""
        return joined_tags(each.tags for each in self.invocations)

    def runs_of(self, case_index: int, purpose: str | None = None) -> list[RunRecord]:
        purpose = purpose or self.cases[case_index].purpose
        return [run for run in self.runs if (run.job.case_index, run.job.purpose) == (case_index, purpose)]


def joined_tags(several: Iterable[dict[str, str]]) -> dict[str, str]:
    values: dict[str, list[str]] = {}
    for key, value in dict.fromkeys(tag for tags in several for tag in tags.items()):
        values.setdefault(key, []).append(value)
    return {key: ", ".join(each) for key, each in values.items()}


def training_folder(result_folder: Path, job: Job) -> Path:
    """It holds what a seed's launches share: checkpoints, weights and logs."""
    return result_folder / "training" / f"case{job.case_index + 1}-seed{job.seed}"
