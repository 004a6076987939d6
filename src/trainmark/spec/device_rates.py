"""What a rank measures in the check of each device."""

from dataclasses import dataclass

GEMM, MEMORY_BANDWIDTH = "gemm", "memory_bandwidth"
HOST_TO_DEVICE, DEVICE_TO_HOST, HOST_LINK = "host_to_device", "device_to_host", "host_link"


@dataclass(frozen=True)
class DeviceArguments:
    seconds: float


@dataclass(frozen=True)
class PcieLink:
    generation: int
    lanes: int


@dataclass(frozen=True)
class DeviceRate:
    metric: str
    per_second: float  # FLOPs or bytes
    device_name: str
    size: int  # a matrix's side, or a copy's bytes
    rated_link: PcieLink | None = None  # the best that the GPU and its slot allow
    link: PcieLink | None = None  # under load
