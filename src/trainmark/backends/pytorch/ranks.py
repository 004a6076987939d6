"""Joining the other ranks, with DistributedDataParallel."""

import inspect
import os
from datetime import timedelta
from typing import Any

from torch import distributed, nn
from torch.distributed import FileStore  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel

from trainmark.spec.job import RENDEZVOUS_VARIABLE, Job

# The supervisor finds hangs. PyTorch's own limit would only cut a long compilation short.
_NO_TIMEOUT = timedelta(days=1)


def join_ranks(module: nn.Module, job: Job, rank: int, collectives: str) -> DistributedDataParallel:
    # OpenMP may have bound this thread to one core, and the collectives' threads would inherit that.
    bound = os.sched_getaffinity(0)
    os.sched_setaffinity(0, job.cpus(rank))
    store = FileStore(os.environ[RENDEZVOUS_VARIABLE], job.case.devices)
    store.set_timeout(_NO_TIMEOUT)
    distributed.init_process_group(
        collectives, store=store, rank=rank, world_size=job.case.devices, timeout=_NO_TIMEOUT
    )
    os.sched_setaffinity(0, bound)

    # BatchNorm's statistics stay on their device. PyTorch 2.14 renamed the option.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(
        module, gradient_as_bucket_view=job.case.switches["bucket_views"], **options
    )
