"""The command that runs a job on this host."""

import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from trainmark.spec.job import RENDEZVOUS_VARIABLE, Job

# A GPU's host only copies batches. More threads would spin on the cores that decode.
_GPU_HOST_THREADS = 2


@dataclass(frozen=True)
class Command:
    arguments: list[str]
    variables: dict[str, str]  # on top of the user's

    def __str__(self) -> str:
        assignments = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        return " ".join([*assignments, shlex.join(self.arguments)])


def local_command(job: Job, run_folder: Path, scratch: Path) -> Command:
    variables = process_variables(job)
    worker = ["-m", "trainmark.worker", str(run_folder.absolute())]
    if job.case.devices == 1:
        return Command([sys.executable, *worker], variables | {"RANK": "0", "LOCAL_RANK": "0"})

    # Ranks meet in files and talk over loopback, so nothing listens on the network or needs a free port.
    torchrun = {
        "--nnodes": 1,
        "--nproc-per-node": job.case.devices,
        "--rdzv-backend": "c10d",
        "--rdzv-conf": "store_type=file",
        "--rdzv-endpoint": scratch / "torchrun",
        "--local-addr": "127.0.0.1",
        "--log-dir": scratch,
        "--max-restarts": 0,
        "--monitor-interval": 2,  # the supervisor should be first to see which rank died
    }
    variables |= {
        RENDEZVOUS_VARIABLE: str(scratch / "ranks"),
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    options = [f"{name}={value}" for name, value in torchrun.items()]
    return Command([sys.executable, "-m", "torch.distributed.run", *options, *worker], variables)


def process_variables(job: Job) -> dict[str, str]:
    """Settings that libraries read only as a process starts."""
    case = job.case
    threads = case.cores_per_device
    variables = {"PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1"}
    if case.device_type == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    else:
        threads = min(threads, _GPU_HOST_THREADS)
    variables |= {
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        "OPENBLAS_NUM_THREADS": "1",
    }
    if case.switches.get("pin_threads"):
        variables |= {"OMP_PROC_BIND": "close", "OMP_PLACES": "cores"}
    if case.switches.get("keep_pages"):
        tunables = [
            "glibc.malloc.mmap_max=0",
            f"glibc.malloc.trim_threshold={2**46}",
            # Small cached chunks would split the large free ones, and the heap would grow with each step.
            "glibc.malloc.tcache_count=0",
            "glibc.malloc.mxfast=0",
        ]
        variables["GLIBC_TUNABLES"] = ":".join(filter(None, [os.environ.get("GLIBC_TUNABLES"), *tunables]))
    return variables
