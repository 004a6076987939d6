"""Runs the sweep of collectives on forked ranks over Gloo, with a fault or a stand-in in each scenario.

Usage: collective_ranks.py FOLDER. Each scenario's events go to a folder of its name there.
"""

import functools
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import records
import torch
from fake_cuda import FakeCuda
from torch import distributed

from trainmark.backends.pytorch.base import PyTorchRank
from trainmark.backends.pytorch.hardware_tests import collectives
from trainmark.spec.collectives import SWEPT, Sweep
from trainmark.spec.events import EventWriter, events_path
from trainmark.spec.job import RENDEZVOUS_VARIABLE
from trainmark.util.files import to_json
from trainmark.worker.loop import CommonLoop

RANKS = 3
SWEEP = Sweep(list(SWEPT), 2**16, 0.0, 1000.0)
FUNCTIONS = ("all_reduce", "all_gather_single", "reduce_scatter_single", "all_to_all_single")


def spoil(patch, change):
    def spoilt(real, result, *arguments):
        real(result, *arguments)
        if result.dtype == torch.float32 and len(result) > 1:
            change(result)

    for name in FUNCTIONS:
        patch.setattr(distributed, name, functools.partial(spoilt, getattr(distributed, name)))


def flip_lowest_bit(result):
    result.view(torch.int32)[-1] ^= 1


def pretend_gpu(patch):
    FakeCuda(patch)
    zeros, tensor = torch.zeros, torch.tensor
    patch.setattr(torch, "tensor", lambda values, device: tensor(values))
    patch.setattr(torch, "zeros", lambda *size, device: zeros(*size))


def run_rank(root, rank):
    job = records.job(devices=RANKS, model="tiny")
    job = replace(job, cores=[[sorted(os.sched_getaffinity(0))]] * RANKS)
    backend = PyTorchRank(job, rank)
    for name in ("healthy", "flipped", "misplaced", "slow", "gpu"):
        sweep, own = SWEEP, job
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(collectives, "_BLOCK", 1000)
            if name == "flipped" and rank == 1:
                spoil(patch, flip_lowest_bit)
            elif name == "misplaced" and rank == 2:
                spoil(patch, lambda result: result.copy_(result.roll(4)))
            elif name == "slow":
                sweep = replace(sweep, longest_s=0.0)
            elif name == "gpu":
                pretend_gpu(patch)
                own = replace(job, case=replace(job.case, device_type="gpu"))
                sweep = replace(sweep, judged_bytes=2**12, forces_ring=True)
            (root / name).mkdir(exist_ok=True)
            loop = CommonLoop(own, rank, backend, EventWriter(events_path(root / name, rank)))
            collectives.run(loop, to_json(sweep))
            assert os.environ.get("NCCL_ALGO") == ("Ring" if sweep.forces_ring else None)
    backend.close()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    os.environ |= {RENDEZVOUS_VARIABLE: str(folder / "store"), "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.pop("NCCL_ALGO", None)
    torch.set_num_threads(1)
    torch.multiprocessing.start_processes(
        lambda rank: run_rank(folder, rank), nprocs=RANKS, start_method="fork"
    )
