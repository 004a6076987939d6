"""A host's error counters and states at one moment."""

from dataclasses import dataclass, field

from trainmark.spec.inventory import PcieLink

# Why a GPU's clocks were held back. A power cap is normal under load, and is not among them.
SOFTWARE_THERMAL, HARDWARE_THERMAL, POWER_BRAKE, HARDWARE_SLOWDOWN = SLOWDOWNS = (
    "software_thermal",
    "hardware_thermal",
    "power_brake",
    "hardware_slowdown",
)


@dataclass(frozen=True)
class Xid:
    """All errors of one code on one device."""

    bus_id: str
    code: int
    count: int
    age_s: float  # of the last
    text: str = ""
    is_switch: bool = False  # a fatal SXid of an NVSwitch


@dataclass(frozen=True)
class KernelLog:
    first_s: float  # the times of its first and last records, since the boot
    last_s: float
    xids: list[Xid] = field(default_factory=list)


@dataclass(frozen=True)
class GpuWatch:
    """What sampling a GPU has shown since the snapshot before."""

    busy_s: float = 0.0
    slowed_s: dict[str, float] = field(default_factory=dict)  # by slowdown, while it was busy
    hottest_c: int | None = None
    pcie: PcieLink | None = None  # at its best, while it was busy
    xids: list[Xid] | None = None  # None if NVML gives no events


@dataclass(frozen=True)
class GpuHealth:
    device: int | None  # its index among those that the ranks see
    bus_id: str = ""
    uuid: str = ""
    error: str | None = None  # why the driver cannot reach it
    counters: dict[str, int] = field(default_factory=dict)  # those that it has. A state is 0 or 1
    watch: GpuWatch = field(default_factory=GpuWatch)


@dataclass(frozen=True)
class HealthSnapshot:
    host: str
    boot_id: str = ""
    uptime_s: float = 0.0
    gpus: list[GpuHealth] = field(default_factory=list)
    gpu_error: str | None = None  # why the GPUs that it has cannot be listed
    log: KernelLog | None = None  # None if it cannot be read, or there is no GPU
    # By the name of a port, a PCIe device or a memory controller.
    counters: dict[str, dict[str, int]] = field(default_factory=dict)
    takes_load: bool = True  # false if it failed the preflight, or no check loads it


@dataclass(frozen=True)
class DcgmOutput:
    """Of `dcgmi diag`."""

    text: str = ""
    exit_status: int | None = None  # None if it is not installed
    timed_out: bool = False
