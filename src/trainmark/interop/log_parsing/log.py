"""What one run's log holds, once parsed, and the base class of every format's reader."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from trainmark.interop.log_parsing.steps import Steps
from trainmark.interop.log_parsing.text import Unreadable
from trainmark.interop.log_parsing.values import count, found
from trainmark.spec.dataset import RESIZED
from trainmark.util.messages import Diagnostic, msg
from trainmark.workloads.registry import REFERENCE_MODEL

MAX_EVALUATIONS = 100_000
PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
# Of `Log.settings`, those that a reader gives only for a run with scores.
RECIPE_SETTINGS = ("epochs", "num_epochs", "lr_schedule", "mixup", "label_smoothing")

_STANDARD_NAMES = {"resnet50", "rn50", "r50", "resnet50v15", "rn50v15"}


@dataclass
class Setup:
    """How a run was set up, as far as a log, its path or the flags say."""

    framework: str | None = None
    model: str | None = None
    image_size: int | None = None
    data: str | None = None
    device_type: str | None = None
    device_name: str | None = None
    nodes: int | None = None
    devices: int | None = None  # on all hosts
    devices_per_node: int | None = None
    batch_size: int | None = None  # per device
    global_batch: int | None = None
    precision: str | None = None

    def find_counts(self, text: str, **patterns: str) -> None:
        """Sets each named field that is still unknown to the number that its pattern captures."""
        for name, pattern in patterns.items():
            setattr(self, name, getattr(self, name) or count(found(pattern, text)))


@dataclass(frozen=True)
class Score:
    """An evaluation."""

    clock: float
    top1: float  # per cent
    top5: float | None = None
    loss: float | None = None  # of the epoch's training
    ips: float | None = None


@dataclass(frozen=True)
class Reported:
    """The images/s that a log reports for its whole run, and how its tool computes them."""

    ips: float
    is_per_device: bool = False
    is_mean_of_ips: bool = False
    is_running_average: bool = False
    counts_warmup: bool = False
    counts_evaluation: bool = False
    is_queued: bool = False  # it may time the queueing of work, not the work
    skips_data_wait: bool = False
    is_of_first_epoch: bool = False

    @property
    def may_be_far_higher(self) -> bool:
        return self.is_queued or self.skips_data_wait


@dataclass
class Log:
    tool: str
    steps: Steps = field(default_factory=Steps)
    setup: Setup = field(default_factory=Setup)
    settings: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    warnings: list[Diagnostic] = field(default_factory=list)
    scores: dict[int, Score] = field(default_factory=dict)  # by epoch, from 1
    reported: Reported | None = None
    compute_ips: float | None = None
    ranks_seen: int = 0  # how many printed; the others' lines may be in other files
    images_per_step: float | None = None  # where the lines say so themselves
    warmup: int | None = None  # where the tool declares it
    steps_per_epoch: int | None = None
    found_in: Path | None = None  # where it is of another file than the one that was named
    min_devices: int = 0  # that its lines name; other hosts may have logged elsewhere
    is_mixed_precision: bool | None = None  # where the log says that, though perhaps not which
    has_any_model: bool = False  # whether a log that names no model may well be of another than ResNet-50
    has_whole_steps: bool = True  # False if a "step" is the mean of an unknown number of them
    has_diverged: bool = False  # for a log without lines to show it
    has_exact_ips: bool = True  # whether a line's throughput is its images over its time
    has_timestamps: bool = True  # False if the clock is worked out from durations or throughputs
    is_dated: bool = True  # whether the clock is Unix time
    started: float | None = None  # on that clock, as are the next two
    ended: float | None = None
    reached_target: float | None = None  # by the tool's own word
    target: float | None = None
    is_cut_short: bool = False
    is_from_scratch: bool = True
    # Each of these is a message for the user.
    why_not_training: str | None = None
    why_no_throughput: str | None = None
    why_no_time_to_train: str | None = None

    @property
    def is_usable(self) -> bool:
        return bool(len(self.steps.lines) or self.scores or self.reported or self.why_not_training)

    def mark_resized(self) -> None:
        """For our own logs of runs on what `data convert --max-side` wrote."""
        self.setup.data = RESIZED
        cause = "Its images were resized, so they decode faster and have less detail."
        remedy = "Compare its throughput and accuracy only with runs on images of the same size."
        self.warnings.append(Diagnostic("resized_images", cause, remedy))

    def add_score(self, epoch: int, score: Score) -> None:
        if len(self.scores) >= MAX_EVALUATIONS:
            raise Unreadable(msg("It has over {:,} evaluations, which is the limit.", MAX_EVALUATIONS))
        self.scores.setdefault(epoch, score)


class Reader:
    """Parses one run of one format into `self.log`. List a subclass in `registry.READERS`."""

    TOOL: ClassVar[str]  # its name in reports
    MARKERS: ClassVar[tuple[str, ...]]  # text that identifies the format, in or before its first line
    RUN_START: ClassVar[re.Pattern[str] | None] = None  # after a run's figures, a match begins another run

    def __init__(self) -> None:
        self.log = Log(self.TOOL)

    @classmethod
    def recognises(cls, text: str) -> bool:
        return any(mark in text for mark in cls.MARKERS)

    @property
    def has_figures(self) -> bool:
        return self.log.is_usable

    def starts_run(self, line: str) -> bool:
        """Whether a line that matches `RUN_START` ends this reader's run."""
        return True

    def starts_over(self, line: str) -> bool:
        """Whether such a line, before any figure, shows that what came earlier was a failed attempt."""
        return False

    def parse(self, text: str, rank: int | None) -> None:
        """Called with each block of one rank's lines. Search within lines, as a launcher may prefix them."""
        raise NotImplementedError

    def finish(self) -> list[Log]:
        """Called after the last block."""
        return [self.log]

    @classmethod
    def with_neighbours(cls, logs: list[Log], path: Path, wanted_steps: Sequence[int]) -> list[Log]:
        """Adds what the files beside `path` say of its runs."""
        return logs


def model_name(name: str) -> str:
    """These tools' ResNet-50 is v1.5."""
    return REFERENCE_MODEL if re.sub(r"[\W_]", "", name.lower()) in _STANDARD_NAMES else name
