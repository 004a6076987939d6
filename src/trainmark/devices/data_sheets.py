"""The peak GEMM rates and memory bandwidths of the makers' data sheets. MFU is measured against the former.

GEMM rates are dense, and accumulate in fp32. All are second-hand, from these repositories on GitHub:
stas00/ml-engineering, winston-zhang-orz/gpu-specs, Lightning-AI/pytorch-lightning, karpathy/llm.c,
frank622/nvidiaGPU and VladislavDuma/gpu_specs.
"""

_PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
_A100 = (19.5, 156, 312, 312)
_H100_SXM = (67, 494.5, 989, 989)
_MI250X_DIE = (47.9 / 2, None, 383 / 2, 383 / 2)  # software sees each of a module's two dies as a device
_MI300X = (163.4, 653.7, 1307.4, 1307.4)

# TFLOP/s in `_PRECISIONS`, by the driver's name. None is unknown, or a precision that the device lacks.
_TFLOPS: dict[str, tuple[float | None, ...]] = {
    "Tesla V100-SXM2-16GB": (15.7, None, 125, None),
    "Tesla T4": (8.1, None, 65, None),
    "NVIDIA A10": (31.2, 62.5, 125, 125),
    "NVIDIA L4": (30.3, 60, 121, 121),
    "NVIDIA L40S": (91.6, 183, 362, 362),
    "NVIDIA A100-SXM4-40GB": _A100,
    "NVIDIA A100-SXM4-80GB": _A100,
    "NVIDIA A100-PCIE-40GB": _A100,
    "NVIDIA A100 80GB PCIe": _A100,
    "NVIDIA H100 80GB HBM3": _H100_SXM,
    "NVIDIA H100 PCIe": (51.2, 378, 756, 756),
    "NVIDIA H100 NVL": (60, 417.5, 835.5, 835.5),
    "NVIDIA H200": _H100_SXM,
    "NVIDIA B200": (80, 1125, 2250, 2250),
    "NVIDIA GeForce RTX 3090": (35.6, 35.6, 71.2, 71.2),
    "NVIDIA GeForce RTX 4090": (82.6, 82.6, 165.2, 165.2),
    "NVIDIA GeForce RTX 5090": (104.8, None, 209.5, 209.5),
    "AMD Instinct MI250X": _MI250X_DIE,
    "AMD Instinct MI250X/MI250": _MI250X_DIE,
    "AMD Instinct MI300X": _MI300X,
    "AMD Instinct MI325X": _MI300X,
}
MEMORY_GB_PER_S: dict[str, float] = {
    "Tesla V100-SXM2-16GB": 900,
    "Tesla T4": 300,
    "NVIDIA A10": 600,
    "NVIDIA L4": 300,
    "NVIDIA L40S": 864,
    "NVIDIA A100-SXM4-40GB": 1555,
    "NVIDIA A100-SXM4-80GB": 2039,
    "NVIDIA A100-PCIE-40GB": 1555,
    "NVIDIA A100 80GB PCIe": 1935,
    "NVIDIA H100 80GB HBM3": 3350,
    "NVIDIA H100 PCIe": 2000,
    "NVIDIA H100 NVL": 3900,
    "NVIDIA H200": 4800,
    "NVIDIA B200": 8000,
    "NVIDIA GeForce RTX 3090": 936,
    "NVIDIA GeForce RTX 4090": 1008,
    "NVIDIA GeForce RTX 5090": 1792,
    "AMD Instinct MI250X": 3280 / 2,
    "AMD Instinct MI250X/MI250": 3280 / 2,
    "AMD Instinct MI300X": 5300,
    "AMD Instinct MI325X": 6000,
}


def data_sheet_flops(device_name: str | None, precision: str | None) -> float | None:
    """Per second. Only a whole name matches: an L4 is no L40S, and a MIG slice is not its GPU."""
    tflops = dict(zip(_PRECISIONS, _TFLOPS.get(device_name or "", ()), strict=False)).get(precision or "")
    return tflops and tflops * 1e12
