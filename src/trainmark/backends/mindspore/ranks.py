"""Joining the other ranks. MindSpore's ranks meet at a scheduler, which `python -m` of this module runs."""

import os
import subprocess
import sys

import mindspore as ms
from mindspore import communication

from trainmark.spec.job import Case
from trainmark.spec.lifeline import serve_parent_to_the_end
from trainmark.worker.rendezvous import exchange_addresses

# The supervisor finds hangs.
_NO_TIMEOUT_S = "86400"


def join_ranks(case: Case, rank: int) -> None:
    addresses = exchange_addresses(rank, case.devices)
    host, _, port = addresses[0].rpartition(":")
    os.environ |= {
        "MS_WORKER_NUM": str(case.devices),
        "MS_SCHED_HOST": host,
        "MS_SCHED_PORT": port,
        "MS_WORKER_IP": addresses[rank].rpartition(":")[0],
    }
    os.environ |= dict.fromkeys(
        ("MS_TOPO_TIMEOUT", "MS_NODE_TIMEOUT", "MS_RECEIVE_MSG_TIMEOUT"), _NO_TIMEOUT_S
    )
    if rank == 0:
        subprocess.Popen(
            [sys.executable, "-m", __name__, ms.get_context("device_target")],
            env=os.environ | {"MS_ROLE": "MS_SCHED"},
            preexec_fn=serve_parent_to_the_end,
        )
    os.environ |= {"MS_ROLE": "MS_WORKER", "MS_NODE_ID": str(rank)}
    communication.init()


if __name__ == "__main__":
    ms.set_device(sys.argv[1])
    communication.init()
