"""A training run's course, as its first rank's events tell it."""

from dataclasses import dataclass, field

from trainmark.spec.events import Event
from trainmark.spec.files import from_json


@dataclass(frozen=True)
class Score:
    images: int
    top1: float  # per cent
    top5: float
    loss: float | None  # None if it is not finite
    skipped_images: int


@dataclass
class Effort:
    """Of training alone, over all ranks. Times are the slowest rank's."""

    images: int = 0
    seconds: float = 0.0
    wait_s: float = 0.0
    loss_sum: float = 0.0  # over the images
    skipped_steps: int = 0
    skipped_images: int = 0

    @property
    def loss(self) -> float:
        return self.loss_sum / self.images


@dataclass(frozen=True)
class Epoch:
    epoch: int  # from 1
    learning_rate: float  # of its last step
    effort: Effort
    score: Score
    evaluation_s: float
    clock_s: float  # when its evaluation ended


@dataclass
class Position:
    """All that a checkpoint holds besides tensors."""

    started_at: float  # Unix time
    step: int = 0  # the optimiser's finished steps
    clock_s: float = 0.0
    epochs: list[Epoch] = field(default_factory=list)
    effort: Effort = field(default_factory=Effort)  # of the epoch under way


@dataclass(frozen=True)
class Stretch:
    """About a second of one rank's batches."""

    batch: int  # how many it has finished since the run began
    batches: int
    loss: float
    learning_rate: float
    step_s: float
    wait_s: float
    compute_s: float
    clock_s: float


@dataclass
class History:
    """The epochs are the whole run's, and the stretches this launch's."""

    start: Position | None = None
    epochs: list[Epoch] = field(default_factory=list)
    stretches: list[Stretch] = field(default_factory=list)

    def take(self, event: Event) -> None:
        if event["event"] == "training":
            self.start = start = from_json(Position, event)
            self.epochs = list(start.epochs)
        elif event["event"] == "epoch":
            self.epochs.append(from_json(Epoch, event))
        elif event["event"] == "stretch":
            self.stretches.append(from_json(Stretch, event))


def first_at_target(epochs: list[Epoch], target: float) -> Epoch | None:
    return next((epoch for epoch in epochs if epoch.score.top1 >= target), None)


def best_epoch(epochs: list[Epoch]) -> Epoch:
    """The first, among equals."""
    return max(epochs, key=lambda epoch: epoch.score.top1)
