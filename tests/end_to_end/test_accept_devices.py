"""accept's checks of each device, on real ranks."""

import json

import faulty_models
import pytest
from commands import trainmark


def rows_of(*flags, status):
    finished = trainmark("accept", "--checks", "device,sdc", "--json", "--out", "out", *flags, status=status)
    document = json.loads(finished.stdout)
    return document, {(row["name"], row["device"]): row for row in document["checks"]}


def test_the_device_that_flips_a_bit_is_named():
    flags = ("--device-type", "cpu", "--devices", 2, "--image-size", 32, "--batch-size", 2, "--duration", 1)
    document, rows = rows_of("--model", f"{faulty_models.__file__}:counted_flips", *flags, status=1)
    assert [rows["sdc", device]["status"] for device in (0, 1)] == ["pass", "fail"]
    assert document["drain"] == [rows["sdc", 1]["host"]] and rows["sdc", 1]["basis"] == "exact"
    measured = {key: row["unit"] for key, row in rows.items() if row["measured"] and row["basis"] == "fleet"}
    units = {"gemm": "TFLOP/s", "memory_bandwidth": "GB/s"}
    assert measured == {(name, device): unit for name, unit in units.items() for device in (0, 1)}


@pytest.mark.gpu
@pytest.mark.usefixtures("gpu_count")
def test_healthy_gpus_pass():
    _, rows = rows_of("--duration", 60, status=0)
    assert rows["sdc", 0]["status"] == "pass"
    assert all(
        rows[name, 0]["measured"] > 1 for name in ("gemm", "host_to_device", "device_to_host", "host_link")
    )
