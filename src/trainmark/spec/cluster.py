"""What a result records about the hosts of a cluster."""

from dataclasses import dataclass, field

from trainmark.spec.machine import Environment
from trainmark.util.messages import Diagnostic, join, msg

LAUNCHERS = ("local", "ssh", "mpi", "slurm", "external", "kubernetes")
LOCAL, SSH, MPI, SLURM, EXTERNAL, KUBERNETES = LAUNCHERS


@dataclass(frozen=True)
class Interface:
    name: str
    address: str  # IPv4
    network: str  # such as 10.0.0.0/24
    megabits: int | None
    has_default_route: bool


@dataclass(frozen=True)
class RdmaPort:
    name: str  # as NCCL writes it, such as mlx5_0:1
    link_layer: str
    is_active: bool
    gigabits: float | None


@dataclass(frozen=True)
class Rdma:
    """Each layer that RDMA needs, from the hardware up."""

    adapters: int  # InfiniBand controllers on the PCI bus
    ports: list[RdmaPort]  # which the kernel's driver lists
    has_device_files: bool
    usable_devices: int | None  # by libibverbs; None if that is not installed

    @property
    def active_ports(self) -> list[RdmaPort]:
        return [port for port in self.ports if port.is_active]


@dataclass(frozen=True)
class GpuLoad:
    bus_id: str
    processes: int | None
    used_bytes: int | None
    utilisation: int | None  # per cent


@dataclass(frozen=True)
class Facts:
    """About a host, as a rank would find it."""

    network_identity: str  # equal for two names of one host
    interfaces: list[Interface]
    cpu_busy_share: float
    gpu_loads: list[GpuLoad]
    shared_memory_bytes: int  # free in /dev/shm
    locked_memory_bytes: int | None  # None is unlimited
    rdma: Rdma


@dataclass(frozen=True)
class HostRecord:
    name: str
    facts: Facts
    environments: dict[str, Environment]  # by `Case.runtime`
    interface: Interface | None = None  # that its ranks talk over


@dataclass(frozen=True)
class HostDiagnostic(Diagnostic):
    hosts: list[str] = field(default_factory=list)
    is_error: bool = False


@dataclass(frozen=True)
class ClusterRecord:
    launcher: str
    hosts: list[HostRecord]  # a case of n hosts runs on the first n
    findings: list[HostDiagnostic]


@dataclass(frozen=True)
class Transport:
    """How a rank's gradients travelled."""

    library: str
    network: str | None  # in NCCL's words, such as IB or Socket
    is_rdma: bool | None
    gpu_direct: bool = False
    adapters: list[str] = field(default_factory=list)
    complaint: str | None = None  # what the libraries said against RDMA


def name_some(names: list[str], most: int = 8) -> str:
    listed = join(", ", names[:most])
    return msg("{} and {:,} more", listed, len(names) - most) if len(names) > most else listed
