"""Settling a loader's settings, or refusing one that cannot run here."""

import importlib.util

from trainmark.data.decode import available_decoders
from trainmark.spec import loaders
from trainmark.spec.errors import UsageError

# As the DataLoader comes.
_BATCHES_PER_FRAMEWORK_WORKER = 2


def require_loader(loader: str, has_gpu: bool) -> None:
    if loader == loaders.DALI_GPU and not has_gpu:
        raise UsageError("The loader dali-gpu decodes on a GPU, and none is in use. Use --loader dali-cpu.")
    if loader in (loaders.DALI_CPU, loaders.DALI_GPU) and not _has_dali():
        raise UsageError(
            "DALI is not installed. Install it with: pip install nvidia-dali-cuda130 "
            "(nvidia-dali-cuda120 for CUDA 12)"
        )


def decoder_for(loader: str, requested: str | None) -> str:
    if loader != loaders.SHARED:
        return "pillow" if loader == loaders.FRAMEWORK else "dali"
    installed = available_decoders()
    if requested and requested not in installed:
        raise UsageError(
            f"The decoder {requested} is not installed. Install it with: pip install {requested}"
        )
    return requested or installed[0]


def prefetch_for(loader: str, workers: int, requested: int | None, default: int) -> int:
    """The queue's true length, which the warm-up must outlast. A DataLoader has a queue for each worker."""
    if loader != loaders.FRAMEWORK:
        return requested or default
    return workers * (-(-requested // workers) if requested else _BATCHES_PER_FRAMEWORK_WORKER)


def _has_dali() -> bool:
    return bool(importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"))
