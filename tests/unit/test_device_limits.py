"""Healthy devices reach their reference limits, and typical faults do not."""

import pytest
import records

from trainmark.analysis.accept.device_limits import gemm_limit, memory_limit
from trainmark.analysis.accept.figures import judge_figures
from trainmark.devices import data_sheets, healthy
from trainmark.runners.accept.checks.device import figures_of
from trainmark.spec.acceptance import Criteria, Measurement
from trainmark.spec.device_rates import DeviceRate, PcieLink

H100, GEN5 = "NVIDIA H100 80GB HBM3", PcieLink(5, 16)


def rows_of(name=H100, tflops=660, memory=2900, together=25, alone=51, rated=GEN5, link=GEN5):
    case = records.plan(records.environment(gpus=8), devices=8).cases[0]
    readings = [
        DeviceRate("gemm", tflops * 1e12, name, 8192),
        DeviceRate("memory_bandwidth", memory * 1e9, name, 2**30),
        DeviceRate("host_to_device", together * 1e9, name, 2**28),
        DeviceRate("device_to_host", together * 1e9, name, 2**28),
        DeviceRate("host_link", alone * 1e9, name, 2**28, rated, link),
    ]
    measured = Measurement(figures=list(figures_of(readings, case, "node", 0, 0.1)))
    return {row.name: row for row in judge_figures([measured], Criteria())}


@pytest.mark.parametrize(
    ("changes", "failures"),
    [
        ({}, []),
        ({"alone": 26.3, "together": 12, "rated": PcieLink(4, 16)}, []),
        ({"tflops": 400}, ["gemm"]),
        ({"memory": 1500}, ["memory_bandwidth"]),
        ({"alone": 27.7, "link": PcieLink(4, 16)}, ["host_link"]),
        ({"alone": 27.7, "link": PcieLink(5, 8)}, ["host_link"]),
        ({"together": 2}, ["host_to_device", "device_to_host"]),
    ],
)
def test_what_fails_on_an_h100(changes, failures):
    assert [name for name, row in rows_of(**changes).items() if row.status != "pass"] == failures


def test_a_lowered_link_is_named():
    reason = rows_of(alone=27, link=PcieLink(5, 8))["host_link"].reason
    assert "55% of the 63.0 GB/s of PCIe 5.0 x16, which ran as PCIe 5.0 x8 under load" in reason


def test_only_a_whole_name_has_a_reference():
    rows = rows_of(f"{H100} MIG 1g.10gb", rated=None, link=None)
    assert {row.status for row in rows.values()} == {"not_tested"}
    assert gemm_limit("NVIDIA A10G", "bf16") is gemm_limit("Tesla T4", "bf16") is None


def test_published_figures_lie_between_the_limit_and_the_data_sheet():
    for name, best in healthy.GEMM_TFLOPS.items():
        assert (
            gemm_limit(name, "bf16").minimum < best.value < data_sheets.data_sheet_flops(name, "bf16") / 1e12
        )
    for name, best in healthy.MEMORY_COPY_GB_PER_S.items():
        assert memory_limit(name).minimum < best.value < data_sheets.MEMORY_GB_PER_S[name]
    assert all(data_sheets.data_sheet_flops(name, "fp32") for name in data_sheets.MEMORY_GB_PER_S)
