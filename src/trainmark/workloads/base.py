"""What the harness needs to know of any workload, without a framework."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple, Self

from trainmark.workloads.imagenet import CLASSES, IMAGE_SIZE


class Family(StrEnum):
    """It decides a model's data, its optimizer and its switches."""

    RESNET = "resnet"
    LLAMA = "llama"
    # These come from a library or from the user.
    IMAGE_MODEL = "image_model"
    LANGUAGE_MODEL = "language_model"
    TASK = "task"  # it makes its own batches

    @property
    def takes_images(self) -> bool:
        return self in (Family.RESNET, Family.IMAGE_MODEL)

    @property
    def takes_tokens(self) -> bool:
        return self in (Family.LLAMA, Family.LANGUAGE_MODEL)


class Role(StrEnum):
    """Recipes choose by role which parameters have weight decay."""

    CONVOLUTION = "convolution"
    NORM_SCALE = "norm_scale"
    NORM_SHIFT = "norm_shift"
    CLASSIFIER_WEIGHT = "classifier_weight"
    CLASSIFIER_BIAS = "classifier_bias"


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: tuple[int, ...]
    role: Role
    ends_residual_branch: bool = False


class Convolution(NamedTuple):
    in_channels: int
    out_channels: int
    kernel_size: int
    stride: int
    output_side: int
    needs_input_gradient: bool

    @property
    def weight_count(self) -> int:
        return self.in_channels * self.out_channels * self.kernel_size**2

    @property
    def flops(self) -> int:
        """Of one pass over one sample."""
        return 2 * self.weight_count * self.output_side**2


class LayerCost(NamedTuple):
    backward_flops: int  # for each sample
    parameter_count: int


@dataclass(frozen=True)
class Workload(ABC):
    """A sample's `size` is an image's side in pixels, or a sequence's length in tokens."""

    name: str  # as `--model` takes it, and as it is stored
    title: str  # for people
    classes: int = CLASSES  # an image model's outputs
    default_size: int = field(default=IMAGE_SIZE, kw_only=True)
    is_reference: bool = field(default=False, kw_only=True)  # the default model

    @property
    @abstractmethod
    def family(self) -> Family: ...

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes with anything that changes the mathematics. Results store it."""

    @abstractmethod
    def parameter_count(self) -> int: ...

    def shallower(self) -> dict[int, "Workload"]:
        """The same model with ever fewer layers, by their count, where a backend can build it so."""
        return {}

    @abstractmethod
    def training_flops(self, size: int) -> int:
        """For each sample, forward and backward."""

    @abstractmethod
    def activations(self, size: int) -> int:
        """About how many numbers one sample holds in memory until the backward pass."""

    def convolutions(self, size: int) -> Iterator[Convolution]:
        """Those that our own kernels may run, in forward order, each with a BatchNorm after it."""
        return iter(())

    def backward_costs(self, size: int) -> list[LayerCost]:
        """In the order in which the gradients become ready for the all-reduce."""
        return [LayerCost(2 * self.training_flops(size) // 3, self.parameter_count())]

    def with_classes(self, classes: int) -> Self:
        return replace(self, classes=classes)


class PortableModel(Workload):
    """It is described down to its tensors, so that every framework can build it with the same weights."""

    @abstractmethod
    def parameters(self) -> Iterator[Parameter]:
        """With PyTorch's names and shapes, which are also the checkpoints'."""

    @abstractmethod
    def buffers(self) -> Iterator[tuple[str, int]]:
        """The names and lengths of the vectors that are saved but not learnt: BatchNorm's statistics."""

    @abstractmethod
    def initial_distribution(
        self, parameter: Parameter, initialisation: str = "fan-in", last_norm_scale: float = 1.0
    ) -> tuple[float, float]:
        """The mean and standard deviation of the normal distribution that a parameter starts from."""

    def parameter_count(self) -> int:
        return sum(math.prod(parameter.shape) for parameter in self.parameters())
