"""ResNet v1.5, as data that every backend builds its model from.

Names and shapes are torchvision's, so that weights move without a mapping.
"""

import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass

from trainmark.util.errors import RunFailure
from trainmark.util.files import select_keys
from trainmark.util.messages import msg
from trainmark.workloads import imagenet
from trainmark.workloads.base import Convolution, Family, LayerCost, Parameter, PortableModel, Role, Workload

EXPANSION = 4
BATCH_NORM_EPSILON = 1e-5
BATCH_NORM_DECAY = 0.9
POOL_KERNEL, POOL_STRIDE, POOL_PADDING = 3, 2, 1
CLASSIFIER_STD = 0.01


@dataclass(frozen=True)
class ConvNorm:
    """A convolution without bias, and the BatchNorm after it."""

    conv_name: str
    norm_name: str
    inputs: int
    outputs: int
    kernel: int
    stride: int = 1

    @property
    def padding(self) -> int:
        return self.kernel // 2

    @property
    def tensor_names(self) -> tuple[str, ...]:
        """The convolution's weight, and then BatchNorm's weight, bias, running mean and running variance."""
        of_norm = (f"{self.norm_name}.{each}" for each in ("weight", "bias", "running_mean", "running_var"))
        return f"{self.conv_name}.weight", *of_norm

    def output_side(self, side: int) -> int:
        return (side + 2 * self.padding - self.kernel) // self.stride + 1


@dataclass(frozen=True)
class Block:
    reduce: ConvNorm
    spatial: ConvNorm
    expand: ConvNorm
    shortcut: ConvNorm | None


@dataclass(frozen=True, kw_only=True)
class ResNetSpec(PortableModel):
    stem: ConvNorm
    stages: tuple[tuple[Block, ...], ...]

    @property
    def family(self) -> Family:
        return Family.RESNET

    @property
    def blocks(self) -> list[Block]:
        return [block for stage in self.stages for block in stage]

    @property
    def features(self) -> int:
        return self.stages[-1][-1].expand.outputs

    def layers(self, image_size: int = imagenet.IMAGE_SIZE) -> Iterator[tuple[ConvNorm, int]]:
        """Every convolution, with the side of its output."""
        side = self.stem.output_side(image_size)
        yield self.stem, side
        side = (side + 2 * POOL_PADDING - POOL_KERNEL) // POOL_STRIDE + 1
        for block in self.blocks:
            yield block.reduce, side
            side = block.spatial.output_side(side)
            yield from ((layer, side) for layer in (block.spatial, block.expand, block.shortcut) if layer)

    def parameters(self) -> Iterator[Parameter]:
        for layer, _ in self.layers():
            kernel, weight, bias = layer.tensor_names[:3]
            yield Parameter(
                kernel, (layer.outputs, layer.inputs, layer.kernel, layer.kernel), Role.CONVOLUTION
            )
            yield Parameter(weight, (layer.outputs,), Role.NORM_SCALE, weight.endswith(".bn3.weight"))
            yield Parameter(bias, (layer.outputs,), Role.NORM_SHIFT)
        yield Parameter("fc.weight", (self.classes, self.features), Role.CLASSIFIER_WEIGHT)
        yield Parameter("fc.bias", (self.classes,), Role.CLASSIFIER_BIAS)

    def buffers(self) -> Iterator[tuple[str, int]]:
        return ((name, layer.outputs) for layer, _ in self.layers() for name in layer.tensor_names[3:])

    def initial_distribution(
        self, parameter: Parameter, initialisation: str = "fan-in", last_norm_scale: float = 1.0
    ) -> tuple[float, float]:
        if parameter.role is Role.CONVOLUTION:
            outputs, inputs, *kernel = parameter.shape
            return 0.0, math.sqrt(2 / math.prod([inputs if initialisation == "fan-in" else outputs, *kernel]))
        if parameter.ends_residual_branch:
            return last_norm_scale, 0.0
        if parameter.role is Role.CLASSIFIER_WEIGHT:
            return 0.0, CLASSIFIER_STD
        return float(parameter.role is Role.NORM_SCALE), 0.0

    def convolutions(self, size: int) -> Iterator[Convolution]:
        for layer, side in self.layers(size):
            needs_input_gradient = layer is not self.stem  # the image needs none
            yield Convolution(
                layer.inputs, layer.outputs, layer.kernel, layer.stride, side, needs_input_gradient
            )

    def training_flops(self, size: int) -> int:
        """Of the convolutions and the classifier."""
        passes = sum((2 + each.needs_input_gradient) * each.flops for each in self.convolutions(size))
        return passes + 3 * 2 * self.classes * self.features

    def backward_costs(self, size: int) -> list[LayerCost]:
        """The classifier takes next to no time, so its gradients count with the last convolution's."""
        last, *earlier = (
            LayerCost((1 + each.needs_input_gradient) * each.flops, each.weight_count + 2 * each.out_channels)
            for each in reversed(list(self.convolutions(size)))
        )
        classifier = (self.features + 1) * self.classes
        return [LayerCost(last.backward_flops, last.parameter_count + classifier), *earlier]

    def activations(self, size: int) -> int:
        return 2 * sum(layer.outputs * side**2 for layer, side in self.layers(size))

    def fingerprint(self) -> str:
        """The stored keys of `ConvNorm` and `Block` are part of it."""
        constants = [
            (self.classes, BATCH_NORM_EPSILON, BATCH_NORM_DECAY, POOL_KERNEL, POOL_STRIDE, POOL_PADDING),
            (imagenet.PIXEL_MEAN, imagenet.PIXEL_STD, imagenet.CROP_AREA, imagenet.CROP_ASPECT),
            [self.initial_distribution(parameter) for parameter in self.parameters()],
        ]
        layers = select_keys(self, "name stem stages")
        return hashlib.sha256(json.dumps([layers, constants]).encode()).hexdigest()[:16]


def spec_of(workload: Workload) -> ResNetSpec:
    """For a backend's model builder."""
    if not isinstance(workload, ResNetSpec):
        raise RunFailure("error", msg("This backend builds only ResNets, and {} is none", workload.name))
    return workload


def _block(name: str, inputs: int, width: int, stride: int) -> Block:
    outputs = width * EXPANSION
    shortcut = ConvNorm(f"{name}.downsample.0", f"{name}.downsample.1", inputs, outputs, 1, stride)
    return Block(
        reduce=ConvNorm(f"{name}.conv1", f"{name}.bn1", inputs, width, 1),
        # The stride on the 3x3 convolution is what makes this v1.5.
        spatial=ConvNorm(f"{name}.conv2", f"{name}.bn2", width, width, 3, stride),
        expand=ConvNorm(f"{name}.conv3", f"{name}.bn3", width, outputs, 1),
        shortcut=shortcut if stride != 1 or inputs != outputs else None,
    )


def _resnet(
    name: str, title: str, depths: tuple[int, ...], stem_width: int, is_reference: bool = False
) -> ResNetSpec:
    stages = []
    inputs = stem_width
    for stage, depth in enumerate(depths):
        width = stem_width * 2**stage
        blocks = []
        for position in range(depth):
            stride = 2 if stage > 0 and position == 0 else 1
            blocks.append(_block(f"layer{stage + 1}.{position}", inputs, width, stride))
            inputs = width * EXPANSION
        stages.append(tuple(blocks))
    stem = ConvNorm("conv1", "bn1", 3, stem_width, 7, 2)
    return ResNetSpec(name, title, stem=stem, stages=tuple(stages), is_reference=is_reference)


RESNET50 = _resnet("resnet50", "ResNet-50 v1.5", (3, 4, 6, 3), 64, is_reference=True)
# Has every kind of layer, and trains in seconds.
TINY = _resnet("tiny", "tiny", (2, 1, 1, 1), 8)
