"""`trainmark accept` really trains, scales and reads on this machine."""

import json
import shlex

import pytest
from commands import trainmark

FLAGS = shlex.split(
    "--checks training,scaling,storage --device-type cpu --devices 2 --model tiny --image-size 32 "
    "--batch-size 4 --steps 3 --warmup 1 --duration 2 --tolerance 99% --profile stock --min-rate 0.01 --json"
)


def test_the_figures_follow_from_each_other(class_folders):
    verdict = json.loads(trainmark("accept", *FLAGS, "--data", class_folders, "--out", "out").stdout)
    rows = {(row["name"], row["device"]): row for row in verdict["checks"]}
    host, total = rows["host_throughput", None]["measured"], rows["throughput", None]
    # A device's own time leaves the all-reduce out.
    assert all(rows["device_throughput", index]["measured"] >= host / 2 > 0 for index in (0, 1))
    assert (total["status"], total["basis"], total["host"]) == ("pass", "criteria", None)
    assert str(class_folders) in total["conditions"]
    efficiency = rows["efficiency", None]
    assert efficiency["status"] == "not_tested" and efficiency["conditions"].endswith("scaled from 1n1g")
    files, bandwidth = rows["storage_files", None], rows["storage_bandwidth", None]
    assert files["measured"] > 0 and bandwidth["unit"] == "MB/s"
    if files["status"] == "pass":  # unless the files are too new, or in memory
        mean_mb = sum(each.stat().st_size for each in class_folders.glob("*/*")) / 48e6
        assert (files["limit"], bandwidth["limit"]) == pytest.approx((host, host * mean_mb))
