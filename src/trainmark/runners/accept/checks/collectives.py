"""Collectives within each host and over all hosts. `pairs.py` has those between two."""

from trainmark.analysis.accept.bandwidth_limits import CLUSTER_SHARE, MOST_RATED_HOSTS, within_host
from trainmark.runners.accept.check import Check
from trainmark.runners.accept.checks.pairs import NETWORK, ONE_HOST, PAIRS
from trainmark.runners.accept.checks.sweeps import (
    MOST_ALL_TO_ALL_RANKS,
    TITLES,
    UNIT,
    Sweeper,
    format_size,
    right_results,
)
from trainmark.runners.accept.fleet import Fleet, failed_runs, not_tested
from trainmark.spec.acceptance import Figure, Measurement, Metric
from trainmark.spec.collectives import ALL_TO_ALL, SWEPT
from trainmark.spec.job import ALL_REDUCE
from trainmark.util.messages import msg

_HOST, _HOST_RESULTS = "host_collectives", "host_collective_results"
_ALL, _ALL_RESULTS = "collectives", "collective_results"
_HOST_SHARE, _ALL_SHARE = 0.06, 0.08


def _measure_each_host(fleet: Fleet, hosts: list[str]) -> Measurement:
    if fleet.case.devices == 1:
        return Measurement(rows=not_tested(_HOST, hosts, msg("It takes two or more devices in a host.")))
    sweeper = Sweeper(fleet, hosts, 1, fleet.seconds(_HOST_SHARE))
    sweeps = sweeper.run([[host] for host in hosts])
    found = Measurement(rows=failed_runs(_HOST, [each.run for each in sweeps]))
    for swept in sweeps:
        [host], gpus, size = swept.run.hosts, sweeper.case.devices, swept.sweep.judged_bytes
        found.curves.extend(swept.curves("host"))
        found.rows.extend(swept.wrong_results(_HOST_RESULTS) + swept.early_stop(_HOST))
        found.rows.extend([right_results(_HOST_RESULTS, host)] if swept.figures else [])
        for name, value in swept.figures.items():
            reference, conditions = (
                within_host(name, sweeper.model(host), gpus, size),
                sweeper.conditions(host),
            )
            found.figures.append(
                Figure(f"host_{name}", host, None, value, UNIT, conditions, sweeper.tolerance, reference)
            )
    return found


def _measure_all(fleet: Fleet, hosts: list[str]) -> Measurement:
    if not hosts[1:]:
        return Measurement(rows=not_tested(_ALL, [None], ONE_HOST))
    sweeper, found = Sweeper(fleet, hosts, len(hosts), fleet.seconds(_ALL_SHARE)), Measurement()
    limits = sweeper.network_limits(CLUSTER_SHARE)
    is_rated = len(limits) == len(hosts) <= MOST_RATED_HOSTS
    references = {ALL_REDUCE: min(limits.values(), key=lambda each: each.minimum)} if is_rated else {}
    size = format_size(sweeper.sweep.judged_bytes)
    conditions = msg("{:,} devices on {:,} hosts, {}", sweeper.case.devices, len(hosts), size)
    for swept in sweeper.run([hosts]):
        found.curves.extend(swept.curves("cluster"))
        found.rows.extend(swept.wrong_results(_ALL_RESULTS) + swept.early_stop(_ALL))
        found.rows.extend(failed_runs(_ALL, [swept.run]))
        found.rows.extend([right_results(_ALL_RESULTS, None)] if swept.figures else [])
        found.figures.extend(
            Figure(name, None, None, value, UNIT, conditions, None, references.get(name))
            for name, value in swept.figures.items()
        )
    if ALL_TO_ALL not in sweeper.sweep.collectives:
        reason = msg("It is not run over more than {:,} devices.", MOST_ALL_TO_ALL_RANKS)
        found.rows.extend(not_tested(ALL_TO_ALL, [None], reason))
    return found


CHECKS: tuple[Check, ...] = (
    Check(
        _HOST,
        msg("Collectives within a host"),
        _measure_each_host,
        "host",
        tuple(Metric(f"host_{name}", msg("{} within a host", TITLES[name]), UNIT, "host") for name in SWEPT),
        {_HOST_RESULTS: msg("Results of collectives within a host")},
    ),
    NETWORK,
    PAIRS,
    Check(
        _ALL,
        msg("Collectives over all hosts"),
        _measure_all,
        "healthy",
        tuple(Metric(name, msg("{} over all hosts", TITLES[name]), UNIT, "cluster") for name in SWEPT),
        {_ALL_RESULTS: msg("Results of collectives over all hosts")},
        is_in_soak=True,
    ),
)
