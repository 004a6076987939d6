"""What a framework can do, as far as the hardware decides it."""

import time

import numpy as np

from trainmark.backends.common import cuda
from trainmark.spec.machine import Capabilities
from trainmark.worker.host import cpu_features

_AMPERE = 8
_HALF_FEATURES = {"bf16": {"avx512_bf16", "amx_bf16", "bf16"}, "fp16": {"avx512_fp16", "amx_fp16", "asimdhp"}}


def capabilities(
    versions: dict[str, str],
    gpu_count: int,
    cpu_halves: tuple[str, ...],
    gpu_halves: tuple[str, ...] = ("bf16", "fp16"),
    uses_half_instructions: bool = True,
) -> Capabilities:
    """The halves are the 16-bit precisions that the framework has kernels for."""
    gpus, features = [cuda.describe(index) for index in range(gpu_count)], cpu_features()
    native = [name for name in cpu_halves if uses_half_instructions and _HALF_FEATURES[name] & features]
    is_modern = all(float(gpu.compute_capability) >= _AMPERE for gpu in gpus)
    on_gpu = ["fp32", "tf32", *gpu_halves] if is_modern else ["fp32", "fp16"]
    return Capabilities(
        gpus=gpus,
        native_precisions={"cpu": ["fp32", *native], "gpu": on_gpu if gpus else []},
        emulated_precisions={"cpu": [name for name in cpu_halves if name not in native], "gpu": []},
        core_flops=_core_flops(),
        versions=versions,
    )


def _core_flops() -> float:
    matrix, fastest_s = np.ones((384, 384), np.float32), float("inf")
    for _ in range(4):
        began = time.perf_counter()
        np.matmul(matrix, matrix)
        fastest_s = min(fastest_s, time.perf_counter() - began)
    return 2 * len(matrix) ** 3 / fastest_s
