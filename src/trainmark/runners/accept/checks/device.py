"""The check of each device: its GEMM, its memory, and its copies from and to the host."""

from collections.abc import Iterator

from trainmark.analysis.accept import device_limits
from trainmark.runners.accept.check import Check
from trainmark.runners.accept.fleet import Fleet, failed_runs
from trainmark.spec.acceptance import Figure, Limit, Measurement, Metric
from trainmark.spec.device_rates import (
    DEVICE_TO_HOST,
    GEMM,
    HOST_LINK,
    HOST_TO_DEVICE,
    MEMORY_BANDWIDTH,
    DeviceArguments,
    DeviceRate,
)
from trainmark.spec.job import Case
from trainmark.util.messages import join, msg

NAME = "device"
_SHARE = 0.10
# Host copies vary with the path to the host's memory, and a switch shares its link unevenly.
_COPY_TOLERANCE = 0.25
_METRICS = (
    Metric(GEMM, msg("GEMM"), "TFLOP/s", "device"),
    Metric(MEMORY_BANDWIDTH, msg("Memory bandwidth"), "GB/s", "device"),
    Metric(HOST_TO_DEVICE, msg("Host-to-device copy"), "GB/s", "device"),
    Metric(DEVICE_TO_HOST, msg("Device-to-host copy"), "GB/s", "device"),
    Metric(HOST_LINK, msg("Host copy of one GPU alone"), "GB/s", "device"),
)


def measure(fleet: Fleet, hosts: list[str]) -> Measurement:
    arguments, tolerance = DeviceArguments(fleet.seconds(_SHARE)), fleet.tolerance
    runs = fleet.run_test(NAME, arguments, fleet.model_free_plan(1), [[name] for name in hosts])
    figures = [
        figure
        for run in runs
        if run.succeeded  # or some of its devices had less beside them
        for rank in range(run.job.case.devices)
        for figure in figures_of(run.readings(DeviceRate, rank), run.job.case, *run.place_of(rank), tolerance)
    ]
    return Measurement(figures=figures, rows=failed_runs(NAME, runs))


def figures_of(
    readings: list[DeviceRate], case: Case, host: str, device: int, tolerance: float
) -> Iterator[Figure]:
    rates = {each.metric: each for each in readings}

    def figure(metric: str, detail: str | None, tolerance: float, reference: Limit | None) -> Figure:
        rate, (unit, scale) = rates[metric], ("TFLOP/s", 1e12) if metric == GEMM else ("GB/s", 1e9)
        cores = None if case.device_kind.is_accelerator else msg("{:,} core(s)", case.cores_per_device)
        conditions = join(", ", [rate.device_name, cores, detail])
        return Figure(metric, host, device, rate.per_second / scale, unit, conditions, tolerance, reference)

    name, size = rates[GEMM].device_name, rates[GEMM].size
    shape = msg("{} matrices of {:,} × {:,}", case.precision, size, size)
    yield figure(GEMM, shape, tolerance, device_limits.gemm_limit(name, case.precision))
    yield figure(MEMORY_BANDWIDTH, None, tolerance, device_limits.memory_limit(name))
    if alone := rates.get(HOST_LINK):
        # Slots share their switches differently, so each is compared with the same one of other hosts.
        slot = msg("device {} of {:,} that copy at once", device, case.devices_per_host)
        for metric in (HOST_TO_DEVICE, DEVICE_TO_HOST):
            shared = device_limits.shared_link_limit(alone, case.devices_per_host)
            yield figure(metric, slot, _COPY_TOLERANCE, shared)
        yield figure(HOST_LINK, None, _COPY_TOLERANCE, device_limits.link_limit(alone))


CHECKS = (Check(NAME, msg("Each device"), measure, "host", _METRICS, is_in_soak=True),)
