"""Faults to plant on hosts made of namespaces."""

import contextlib
import json
import os
from pathlib import Path

import psutil
import pytest
from commands import wait_for

# One bit of one output in fifty, while a file exists.
FLIPPING_MODEL = """
import os, pathlib, random, torch
from torch import nn

def build():
    def flip(module, inputs, outputs):
        is_faulty = os.environ.get("RANK") == "{rank}" and pathlib.Path("{switch}").exists()
        if is_faulty and random.random() < 0.02:
            outputs.data.view(torch.uint8)[0, 0] ^= 1

    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 1000)
    (model := nn.Sequential(*layers)).register_forward_hook(flip)
    return model
"""


@contextlib.contextmanager
def flipping_bits(cluster, rank):
    """Yields a --model whose device of that rank computes wrongly for as long as this lasts."""
    (switch := cluster.root / "flips").touch()
    Path("model.py").write_text(FLIPPING_MODEL.format(rank=rank, switch=switch))
    try:
        yield "model.py:build"
    finally:
        switch.unlink()


def kill_host(cluster, name, out, during, for_good=False):
    """Ends all that trainmark runs there, once its rank has started in a run of that name.

    For good, its sshd ends too, and the test starts it again.
    """

    def has_started():
        for job in Path(out).glob(f"invocations/*/runs/*-{during}/job.json"):
            hosts = [each["name"] for each in json.loads(job.read_text())["hosts"]]
            if name in hosts and any(job.parent.glob("rank-*.events.jsonl")):
                return True
        return False

    wait_for(has_started, patience_s=400)
    node = cluster.nodes[name]
    for process in [each for each in node.processes() if for_good and each.name() == "sshd"] + node.strays():
        with contextlib.suppress(psutil.Error):
            process.kill()


@contextlib.contextmanager
def given_cpu(host, share=None):
    """That share of a core, or else first call on the processor, so that other tests cannot slow it."""
    is_version_1 = Path("/sys/fs/cgroup/cpu/cpu.shares").exists()
    group = Path("/sys/fs/cgroup", "cpu" * is_version_1, f"trainmark-test-{os.getpid()}-{host.name}")
    quota, weight = ("cpu.cfs_quota_us", "cpu.shares") if is_version_1 else ("cpu.max", "cpu.weight")
    try:
        group.mkdir()
        (group / weight).write_text("10000")
        if share:
            (group / quota).write_text(str(round(share * 100_000)))
    except OSError as error:
        pytest.skip(f"a CPU quota cannot be set: {error}")
    try:
        for process in host.processes():
            (group / "cgroup.procs").write_text(str(process.pid))
        yield
    finally:
        for pid in (group / "cgroup.procs").read_text().split():
            with contextlib.suppress(ProcessLookupError):
                (group.parent / "cgroup.procs").write_text(pid)
        group.rmdir()
