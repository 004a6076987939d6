"""A convolution whose weight gradient is a matrix product.

Without AVX-512, oneDNN's own takes up to three times as long as the forward pass, which costs the same.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# Patches are gathered for a few images at a time, so that they stay in the cache.
_PATCH_NUMBERS = 2**20


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.geometry = stride, padding
        return functional.conv2d(inputs, weight, None, stride, padding)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (inputs, weight), (stride, padding) = context.saved_tensors, context.geometry
        to_inputs, _, _ = torch.ops.aten.convolution_backward(
            upstream, inputs, weight, None, [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], 1,
            [True, False, False],
        )  # fmt: skip
        return to_inputs, _weight_gradient(upstream, inputs, weight, stride, padding), None, None


def _weight_gradient(upstream: Tensor, inputs: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
    gradient = torch.zeros_like(weight)
    matrix, kernel = gradient.permute(0, 2, 3, 1).view(len(weight), -1), weight.shape[-1]
    images = max(1, _PATCH_NUMBERS // (upstream[0, 0].numel() * matrix.shape[1]))
    for above, below in zip(
        *(part.permute(0, 2, 3, 1).split(images) for part in (upstream, inputs)), strict=True
    ):
        padded = functional.pad(below, (0, 0, *[padding] * 4)) if padding else below
        patches = padded.unfold(1, kernel, stride).unfold(2, kernel, stride).permute(0, 1, 2, 4, 5, 3)
        matrix.addmm_(above.reshape(-1, len(weight)).t(), patches.reshape(-1, matrix.shape[1]))
    return gradient


class MatmulConv2d(nn.Conv2d):
    """Its weight must be channels-last."""

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = _Convolution.apply(inputs, self.weight, self.stride[0], self.padding[0])
        return outputs
