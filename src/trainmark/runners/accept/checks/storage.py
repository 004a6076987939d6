"""Cold reads of --data from all hosts at once, against what training needs. See docs/accept-storage.md."""

import math
import random
import statistics
from dataclasses import replace

from trainmark.config.settings import Settings
from trainmark.data.cold_reads import ColdReads, ReadTrial, together
from trainmark.launch.cluster.remote_host import HostLost
from trainmark.runners.accept.check import Check
from trainmark.runners.accept.checks.training import host_throughputs
from trainmark.runners.accept.fleet import Fleet, not_tested
from trainmark.runners.data.storage import STEADY_S, read_on_hosts, read_warnings
from trainmark.spec.acceptance import FAIL, NOT_TESTED, Criteria, Figure, Limit, Measurement, Metric, Row
from trainmark.spec.dataset import DataSet
from trainmark.util.messages import msg
from trainmark.util.units import format_throughput

NAME, _SHARE, _TRIES = "storage", 0.08, 2
_BANDWIDTH = Metric("storage_bandwidth", msg("Cold reads of all hosts"), "MB/s", "cluster")
_FILES = Metric("storage_files", msg("Files that all hosts read"), "files/s", "cluster")
_HOST = Metric("host_storage_bandwidth", msg("Cold reads of a host"), "MB/s", "host")
# A busy server shares itself out unevenly, and reads that end within a second vary far more.
_TOLERANCE, _ROUGH_TOLERANCE = 0.5, 0.9
# Each command reads other files than the last, which the server may still hold.
_SEED = random.getrandbits(32)


def _measure(fleet: Fleet, hosts: list[str], attempt: int = 0) -> Measurement:
    if not fleet.data:
        reason = msg("It needs a data set. Add --data with the images that will be trained on.")
        return Measurement(rows=not_tested(NAME, hosts, reason))
    if not fleet.data.index_path:
        reason = msg("Only a set of images is tested, and --data is a file of tokens.")
        return Measurement(rows=not_tested(NAME, hosts, reason))
    case = fleet.model_plan(1, Settings(), fleet.data).cases[0]
    workers, read_ahead = (
        case.devices_per_host * case.workers,
        math.ceil((case.batch_size or 1) / case.workers),
    )
    trial = ReadTrial(
        fleet.data.index_path,
        _SEED,
        attempt,
        _TRIES,
        workers,
        read_ahead,
        fleet.seconds(_SHARE),
        case.skip_bad_images,
    )
    if (case.data.images or 0) < _TRIES * len(hosts):
        reason = msg("The data set has too few images for every host to read its own.")
        return Measurement(rows=not_tested(NAME, hosts, reason))
    reads, errors = read_on_hosts(fleet.cluster.named(hosts), trial)
    # One bad file fails only the host that drew it, which is not to blame.
    rows = [
        Row(NAME, name, None, FAIL, msg("The data could not be read: {}.", str(error)), drains=False)
        for name, error in errors.items()
        if not isinstance(error, HostLost)
    ]
    if not reads:
        return Measurement(rows=rows)
    rates = host_throughputs(fleet, hosts)
    needed = len(hosts) * statistics.median(rates) if rates else None
    conditions = msg("{}, {:,} process(es) on each host", case.data.path or case.data.kind, workers)
    found = judge_reads(reads, case.data, needed, conditions, fleet.criteria)
    return replace(found, rows=rows + found.rows)


def judge_reads(
    reads: dict[str, ColdReads], data: DataSet, needed: float | None, conditions: str, criteria: Criteria
) -> Measurement:
    """`needed` is the images/s that these hosts train, if that is known."""
    total, image_mb = together(list(reads.values())), (data.size_bytes or 0) / (data.images or 1) / 1e6
    source = msg("what training takes, at {} images/s", format_throughput(needed or 0))
    is_cold = all(each.is_cold for each in reads.values())
    figures, rows = [], []

    def add(figure: Figure, is_cold: bool) -> None:
        """A cache only makes reads faster, so a figure that may be a cache's can fail, and cannot pass."""
        limit = criteria.minimums.get(figure.name) or figure.reference
        if is_cold or (limit and figure.value < limit.minimum):
            figures.append(figure if is_cold else replace(figure, tolerance=None, drains=False))
        else:
            reason = msg("It was measured, but a cache may have served the reads.")
            row = Row(figure.name, figure.host, None, NOT_TESTED, reason, conditions=conditions)
            rows.append(replace(row, measured=figure.value, unit=figure.unit))

    for metric, value, per_image in (
        (_BANDWIDTH, total.megabytes_per_second, image_mb),
        (_FILES, total.files_per_second, 1.0),
    ):
        reference = Limit(needed * per_image, source) if needed else None
        add(Figure(metric.name, None, None, value, metric.unit, conditions, None, reference), is_cold)
    usual = statistics.median_high(
        [each.megabytes_per_second for each in reads.values() if each.is_cold] or [0]
    )
    for name, each in reads.items() if len(reads) > 1 or _HOST.name in criteria.minimums else ():
        value, tolerance = (
            each.megabytes_per_second,
            _TOLERANCE if each.seconds >= STEADY_S else _ROUGH_TOLERANCE,
        )
        # A minimum that all hosts miss alike is the storage's fault.
        drains = value < (1 - criteria.tolerance_for(tolerance)) * usual
        add(
            Figure(_HOST.name, name, None, value, _HOST.unit, conditions, tolerance, drains=drains),
            each.is_cold,
        )
    return Measurement(figures, rows, read_warnings(reads))


def _measure_again(fleet: Fleet, _: list[Row]) -> Measurement:
    return _measure(fleet, fleet.alive(fleet.fit), attempt=1)


CHECKS = (
    Check(NAME, msg("Storage"), _measure, "fleet", (_BANDWIDTH, _FILES, _HOST), measure_again=_measure_again),
)
