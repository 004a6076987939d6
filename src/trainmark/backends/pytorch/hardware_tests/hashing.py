"""Hashing every bit of a step's tensors where they are, without waiting for the device."""

import functools
import hashlib
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

# A CPU's piece stays in its cache, and a GPU's is long enough to outlast its launch.
_CPU_WORDS, _GPU_WORDS = 2**16, 2**24


class Hasher:
    """A multilinear hash: each 32-bit word times a random odd key of 64 bits, summed modulo 2**64.

    One changed word always changes it, and any other change does but for a chance of 2**-32. Words of 64 bits
    would let two flips of the top bit cancel. Integer sums do not depend on their order.
    """

    def __init__(self, device: torch.device) -> None:
        length = _CPU_WORDS if device.type == "cpu" else _GPU_WORDS
        keys = np.random.default_rng(0).integers(-(2**63), 2**63, length, np.int64) | 1
        self._keys = torch.from_numpy(keys).to(device)

    def sums(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """One for each piece of each."""
        return [
            (piece.to(self._keys.device) * self._keys[: len(piece)]).sum()
            for tensor in tensors
            for piece in _words(tensor).split(len(self._keys))
        ]


def digest(sums: list[Tensor]) -> str:
    """It waits for the device."""
    return hashlib.blake2b(torch.stack(sums).cpu().numpy().tobytes(), digest_size=8).hexdigest()


def tensors_of(tree: object) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor) and not each.is_nested]


def _words(tensor: Tensor) -> Tensor:
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous()
    raw = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)  # one element may have any stride
    return raw if len(raw) % 4 or raw.storage_offset() % 4 else raw.view(torch.int32)


class LayerHashes:
    """Of each module's outputs and their gradients, since a ReLU or a rounding may hide a flip downstream."""

    def __init__(self, model: nn.Module, hasher: Hasher) -> None:
        self._hasher = hasher
        self._outputs: list[list[Tensor]] = []
        self._gradients: dict[int, list[Tensor]] = {}
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                module.register_forward_hook(self._on_outputs)

    def take(self) -> list[Tensor]:
        """The sums since the last call."""
        groups = [*self._outputs, *(sums for _, sums in sorted(self._gradients.items()))]
        self._outputs, self._gradients = [], {}
        return [each for sums in groups for each in sums]

    def _on_outputs(self, module: nn.Module, inputs: object, outputs: object) -> None:
        for tensor in tensors_of(outputs):
            if tensor.grad_fn:  # a hook on a parameter would outlast the step
                tensor.register_hook(functools.partial(self._on_gradient, len(self._outputs)))
            self._outputs.append(self._hasher.sums([tensor]))

    def _on_gradient(self, place: int, gradient: Tensor | None) -> None:
        self._gradients[place] = self._hasher.sums(tensors_of(gradient))
