"""A host's hardware and software, as `trainmark accept` lists them. Whatever a host cannot say is None."""

from dataclasses import dataclass, field

INFINIBAND = "InfiniBand"


@dataclass(frozen=True)
class PcieLink:
    """Between a device and the port above it."""

    bus_id: str  # of the device, as sysfs writes it
    width: int | None = None
    generation: int | None = None  # an idle GPU lowers it
    rated_width: int | None = None  # by the device
    rated_generation: int | None = None
    slot_width: int | None = None  # the most that the port allows
    slot_generation: int | None = None


@dataclass(frozen=True)
class GpuInventory:
    index: int  # in NVML's order, which is that of nvidia-smi
    name: str | None = None
    uuid: str | None = None
    serial: str | None = None
    part_number: str | None = None
    vbios: str | None = None
    memory_bytes: int | None = None
    power_limit_w: float | None = None  # the one that is enforced
    default_power_limit_w: float | None = None
    has_ecc: bool | None = None
    has_ecc_by_default: bool | None = None
    has_mig: bool | None = None
    pcie: PcieLink | None = None
    has_c2c: bool = False  # NVLink-C2C joins it to its processor, and PCIe carries no data
    nvlinks_up: list[int] = field(default_factory=list)
    nvlinks_down: list[int] = field(default_factory=list)
    error: str | None = None  # why the driver cannot reach it
    device: int | None = None  # its index among those that the ranks see


@dataclass(frozen=True)
class Port:
    name: str  # such as mlx5_0:1 or eth0
    link_layer: str
    state: str  # in the kernel's words
    is_active: bool
    gigabits: float | None = None
    lanes: str | None = None  # of InfiniBand, such as 4X NDR
    mtu: int | None = None


@dataclass(frozen=True)
class Adapter:
    name: str
    is_rdma: bool
    model: str | None = None
    board: str | None = None
    firmware: str | None = None
    driver: str | None = None
    address: str | None = None  # its GUID or its MAC address
    pcie: PcieLink | None = None
    ports: list[Port] = field(default_factory=list)


@dataclass(frozen=True)
class HostInventory:
    host: str
    product: str | None = None
    serial: str | None = None  # only root may read it
    bios: str | None = None
    cpu: str | None = None
    logical_cpus: int | None = None
    memory_bytes: int | None = None  # of the machine, whatever a container's limit
    os: str | None = None
    kernel: str | None = None
    gpu_driver: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    gpus: list[GpuInventory] = field(default_factory=list)
    gpu_error: str | None = None  # why the GPUs that it has cannot be listed
    adapters: list[Adapter] = field(default_factory=list)
    switches: list[PcieLink] = field(default_factory=list)  # PCIe switches above GPUs and RDMA adapters
