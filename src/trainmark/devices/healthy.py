"""What healthy GPUs were measured to do, by the driver's whole name. Each figure is a best case."""

from typing import NamedTuple


class Published(NamedTuple):
    value: float
    source: str  # a repository on GitHub


_BOOK, _AZURE = "stas00/ml-engineering", "Azure/AI-benchmarking-guide"

# In bf16, with the best shape of a search.
GEMM_TFLOPS = {
    "NVIDIA A100-SXM4-40GB": Published(271.2, _BOOK),
    "NVIDIA A100-SXM4-80GB": Published(271.2, _BOOK),
    "NVIDIA A100 80GB PCIe": Published(252.9, _BOOK),
    "NVIDIA H100 80GB HBM3": Published(794.5, _BOOK),
    "NVIDIA H200": Published(794.5, _BOOK),
    "NVIDIA B200": Published(1745, _BOOK),
    "AMD Instinct MI300X": Published(668.4, _BOOK),
    "AMD Instinct MI325X": Published(784.9, _BOOK),
}
# Of a copy within the device, counting what is read and what is written.
MEMORY_COPY_GB_PER_S = {
    "NVIDIA A100-SXM4-80GB": Published(1610, _AZURE),
    "NVIDIA H100 80GB HBM3": Published(2900, _AZURE),
    "NVIDIA H200": Published(4010, _AZURE),
}
# Of one GPU alone. These are a provider's own pass marks, for GPUs that NVML does not know.
HOST_COPY_GB_PER_S = {"AMD Instinct MI300X": Published(48, "Azure/azurehpc-health-checks")}
# They reach their power limit, of some 70 W, far below their data sheet's clock.
POWER_LIMITED = ("Tesla T4", "NVIDIA L4")
