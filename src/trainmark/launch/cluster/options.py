"""The resolved options for reaching a cluster."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

HOST_TIMEOUT_S = 20.0
# torchrun's, which clusters tend to leave open.
USUAL_PORT = 29500


class Volume(NamedTuple):
    source: str  # a claim's name, or a node's path
    path: str
    is_writable: bool


@dataclass(frozen=True)
class PodOptions:
    """For Kubernetes."""

    image: str
    kubectl_options: list[str]
    namespace: str | None
    pull_secrets: list[str]
    node_labels: dict[str, str]
    tolerations: list[str]  # of taints, as kubectl writes those
    gpu_resource: str
    gpus: int | None  # None leaves it to the sweep and the nodes
    resources: dict[str, str]
    capabilities: list[str]
    shm_bytes: int
    volumes: list[Volume]
    has_host_network: bool
    job_patch: dict[str, Any]
    pending_timeout_s: float


@dataclass(frozen=True)
class ClusterOptions:
    launcher: str
    count: int  # of hosts
    python: str  # on the hosts, or in their containers
    hosts: list[str] = field(default_factory=list)  # empty where a scheduler chooses them
    launcher_options: list[str] = field(default_factory=list)
    step_options: list[str] = field(default_factory=list)  # srun's, where the others are sbatch's
    container: list[str] = field(default_factory=list)
    is_contained: bool = False  # by that prefix, or by srun
    needs_allocation: bool = False  # Slurm's
    gpus_per_host: int | None = None  # to ask a scheduler for, unless all cases are on CPUs
    needs_gpus: bool = False  # else it takes them if there are any
    takes_all_gpus: bool = False  # of each host, however many those are
    names_gpus: bool = False  # whether the launcher's options settle how many a step gets
    detaches: bool = False
    node_rank: int = 0
    master_address: str | None = None
    interface: str | None = None
    port: int | None = None
    host_timeout_s: float = HOST_TIMEOUT_S
    is_strict: bool = True  # whether the preflight's errors stop the command
    require_rdma: bool = False
    pod: PodOptions | None = None
