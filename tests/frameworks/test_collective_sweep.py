"""The ranks' sweep of collectives, on three real ranks."""

import json
import subprocess
import sys
from dataclasses import replace

import collective_ranks
import pytest
import records
from collective_ranks import RANKS, SWEEP
from commands import trainmark

from trainmark.runners.accept.checks.sweeps import Swept
from trainmark.runners.preflight.host_jobs import GroupRun
from trainmark.spec.collectives import SWEPT, SweepPoint
from trainmark.spec.outcome import OK, Outcome


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweeps")
    subprocess.run([sys.executable, collective_ranks.__file__, root], check=True, timeout=300)
    job = records.job(devices=RANKS, model="tiny")
    return lambda name, sweep=SWEEP: Swept(GroupRun(["here"], root / name, job, Outcome(OK)), sweep)


def test_each_collective_is_right_at_sizes_that_three_ranks_can_share(swept):
    found = swept("healthy")
    assert found.is_right and list(found.figures) == list(SWEPT)
    assert not found.wrong_results("results") and not found.early_stop("check")
    for curve, factor in zip(found.curves("host"), (4 / 3, 2 / 3, 2 / 3, 2 / 3), strict=True):
        assert curve.message_bytes == [1008, 4080, 16368, 65520]
        assert curve.bus_bytes_per_second[-1] == pytest.approx(factor * 65520 / curve.seconds[-1])
        assert found.figures[curve.collective] == pytest.approx(curve.bus_bytes_per_second[-1] / 1e9)
    assert [(host, each.library) for host, each in found.transports()] == [("here", "gloo")]


@pytest.mark.parametrize(("fault", "rank"), [("flipped", 1), ("misplaced", 2)])
def test_one_wrong_bit_or_place_on_one_rank_shows_in_every_collective(swept, fault, rank):
    found = swept(fault)
    assert len(found.points) == 16 and not any(each.is_right for each in found.points) and not found.figures
    [row] = found.wrong_results("results")
    assert (row.host, row.status, row.basis) == ("here", "fail", "exact") and f"rank {rank}." in row.reason


def test_a_sweep_that_stops_early_gives_no_figure_of_another_size(swept):
    found = swept("slow")
    [row] = found.early_stop("check")
    assert not found.figures and "All-reduce of 1 KiB" in row.reason and "64 KiB" in row.reason


@pytest.mark.gpu_offline
def test_a_gpu_times_many_calls_between_its_events(swept):
    found = swept("gpu", replace(SWEEP, judged_bytes=2**12))
    # The stand-in puts 1 ms between two events, and all rounds but the first have 20 calls.
    assert found.is_right and [each.seconds for each in found.run.readings(SweepPoint, 1)] == [50e-6] * 8


@pytest.mark.gpu
def test_nccl_gives_right_results_within_this_host(gpu_count):
    if gpu_count < 2:
        pytest.skip("it takes two GPUs")
    flags = ("--checks", "host_collectives", "--level", "quick", "--duration", 30, "--json")
    rows = {row["name"]: row for row in json.loads(trainmark("accept", *flags).stdout)["checks"]}
    assert rows["host_collective_results"]["status"] == "pass"
    assert all(rows[f"host_{name}"]["measured"] > 0 for name in SWEPT)
