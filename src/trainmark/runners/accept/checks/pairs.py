"""The network between pairs of hosts: TCP streams between the agents, and collectives between the ranks."""

from collections.abc import Iterator, Mapping

from trainmark.analysis.accept.bandwidth_limits import PAIR_SHARE, attainable, tcp_stream
from trainmark.analysis.accept.link_verdicts import LinkMetric, link_measurement
from trainmark.analysis.links import LINK_TOLERANCE, Edge, far_pairs, pair_rounds
from trainmark.launch.cluster.connectivity import both_ways, ring_rounds
from trainmark.runners.accept.check import Check
from trainmark.runners.accept.checks.sweeps import TITLES, UNIT, Sweeper, Swept, right_results
from trainmark.runners.accept.fleet import Fleet, failed_runs, not_tested
from trainmark.runners.preflight.streams import time_streams
from trainmark.spec.acceptance import FAIL, NOT_TESTED, PASS, REFERENCE, Measurement, Metric, Row
from trainmark.spec.cluster import Transport
from trainmark.spec.collectives import SWEPT
from trainmark.spec.job import ALL_REDUCE
from trainmark.spec.levels import QUICK
from trainmark.util.messages import Diagnostic, join, msg

ONE_HOST = msg("It takes two or more hosts.")
_NETWORK, _SEND, _RECEIVE = "network", "tcp_send", "tcp_receive"
_PAIRS, _RESULTS, _RDMA = "pairs", "pair_results", "rdma"
_PAIR_ALL_REDUCE = f"pair_{ALL_REDUCE}"
_NETWORK_SHARE, _PAIRS_SHARE = 0.02, 0.12
_STREAM_S = (0.3, 3.0)


def _first_rounds(hosts: list[str], is_thorough: bool) -> list[list[Edge]]:
    return ring_rounds(hosts) + ([far_pairs(hosts)] if is_thorough and hosts[3:] else [])


def _measure_streams(fleet: Fleet, hosts: list[str]) -> Measurement:
    if not hosts[1:]:
        return Measurement(rows=not_tested(_NETWORK, [None], ONE_HOST))
    first = both_ways(_first_rounds(hosts, is_thorough=True))
    seconds = min(max(fleet.seconds(_NETWORK_SHARE) / len(first), _STREAM_S[0]), _STREAM_S[1])
    references = attainable({host: tcp_stream(fleet.records[host]) for host in hosts})
    conditions = dict.fromkeys(hosts, "1 x TCP")
    metric = LinkMetric((_SEND, _RECEIVE), "Gb/s", conditions, LINK_TOLERANCE, references, fleet.criteria)
    for edges in pair_rounds(first, [metric.links]):
        speeds = time_streams(fleet.cluster, fleet.records, edges, seconds)
        if fleet.alive(hosts) != hosts:  # the runner starts it again
            return Measurement()
        metric.links.add({edge: 8 * speed / 1e9 for edge, speed in speeds.items()})
    found = link_measurement(_NETWORK, [metric], fleet.drained)
    if not fleet.criteria.minimums.keys() >= {_SEND, _RECEIVE}:
        reason = msg(
            "Its interface reports no rated speed. Give min_tcp_send and min_tcp_receive as criteria."
        )
        found.rows.extend(_unrated(_NETWORK, host, reason) for host in hosts if host not in references)
    return found


def _measure_pairs(fleet: Fleet, hosts: list[str]) -> Measurement:
    if not hosts[1:]:
        return Measurement(rows=not_tested(_PAIRS, [None], ONE_HOST))
    first = _first_rounds(hosts, is_thorough=fleet.level != QUICK)  # each round is a launch
    sweeper = Sweeper(fleet, hosts, 2, fleet.seconds(_PAIRS_SHARE) / len(first))
    references, conditions = sweeper.network_limits(PAIR_SHARE), {h: sweeper.conditions(h) for h in hosts}
    # Two hosts share one figure, which cannot be compared with itself.
    tolerance = sweeper.tolerance if hosts[2:] else None
    judged = {
        name: LinkMetric(
            (f"pair_{name}",),
            UNIT,
            conditions,
            tolerance,
            references if name == ALL_REDUCE else {},
            fleet.criteria,
        )
        for name in SWEPT
    }
    sweeps: list[Swept] = []
    for edges in pair_rounds(first, [each.links for each in judged.values()]):
        # On two hosts, NCCL's other algorithms send less than the bus bandwidth counts.
        new = sweeper.run(list(map(list, edges)), forces_ring=True)
        sweeps += new
        if fleet.alive(hosts) != hosts:  # the runner starts it again, and keeps what was wrong
            return Measurement(rows=[row for each in sweeps for row in each.wrong_results(_RESULTS)])
        for name, metric in judged.items():
            metric.links.add({(s.run.hosts[0], s.run.hosts[1]): s.figures.get(name, 0.0) for s in new})
    found = link_measurement(_PAIRS, list(judged.values()), fleet.drained)
    found.rows.extend(failed_runs(_PAIRS, [each.run for each in sweeps]))
    for swept in sweeps:
        found.rows.extend(swept.wrong_results(_RESULTS) + swept.early_stop(_PAIRS))
        found.curves.extend(swept.curves("pair"))
    checked = {host for each in sweeps if each.figures for host in each.run.hosts}
    checked -= {host for each in sweeps if not each.is_right for host in each.run.hosts}
    found.rows.extend(right_results(_RESULTS, host) for host in hosts if host in checked)
    has_criterion = _PAIR_ALL_REDUCE in fleet.criteria.minimums
    if not has_criterion:
        found.rows.extend(_unrated_pairs(sweeper, [host for host in hosts if host not in references]))
    if sweeper.on_gpus:
        transports = [
            pair for each in sweeps for pair in each.transports() if sweeper.has_rdma_ports(pair[0])
        ]
        _add_transports(found, dict(sorted(transports, key=lambda each: not each[1].is_rdma)), has_criterion)
    return found


def _unrated(name: str, host: str | None, reason: str) -> Row:
    return Row(name, host, None, NOT_TESTED, reason, REFERENCE)


def _unrated_pairs(sweeper: Sweeper, hosts: list[str]) -> Iterator[Row]:
    if not sweeper.on_gpus:
        reason = msg(
            "The processors limit collectives on CPUs, so only TCP is held to the links' rated speed."
        )
        yield _unrated(_PAIRS, None, reason)
        return
    reason = msg(
        "The rated speed of its links is unknown, or how much of it these GPUs can use. "
        "Give min_pair_all_reduce as a criterion."
    )
    yield from (_unrated(_PAIRS, host, reason) for host in hosts)


def _add_transports(found: Measurement, transports: Mapping[str, Transport], has_criterion: bool) -> None:
    """Of hosts with active RDMA ports. Not every Ethernet is set up for RoCE, so a criterion may decide."""
    for host, transport in transports.items():
        if transport.is_rdma:
            found.rows.append(Row(_RDMA, host, None, PASS, msg("NCCL used {}.", transport.network)))
            continue
        if transport.is_rdma is None:
            found.rows.extend(not_tested(_RDMA, [host], msg("NCCL's log does not say whether it used RDMA.")))
            continue
        complaint = f" ({transport.complaint})" if transport.complaint else ""
        cause = msg("NCCL used sockets, although RDMA ports are active{}.", complaint)
        finding = Diagnostic("no_rdma", cause, "docs/containers.md sets RDMA up.")
        if has_criterion:
            found.warnings.append(finding)
        else:
            way_out = msg("If sockets are meant, give min_pair_all_reduce as a criterion.")
            reason = join(" ", [cause, msg(finding.remedy), way_out])
            found.rows.append(Row(_RDMA, host, None, FAIL, reason, drains=False))


NETWORK = Check(
    _NETWORK,
    msg("TCP between hosts"),
    _measure_streams,
    "fleet",
    (
        Metric(_SEND, msg("TCP, sending"), "Gb/s", "host"),
        Metric(_RECEIVE, msg("TCP, receiving"), "Gb/s", "host"),
    ),
)
PAIRS = Check(
    _PAIRS,
    msg("Collectives between pairs"),
    _measure_pairs,
    "fleet",
    tuple(Metric(f"pair_{name}", msg("{} between two hosts", TITLES[name]), UNIT, "host") for name in SWEPT),
    {_RESULTS: msg("Results of collectives between pairs"), _RDMA: msg("Use of RDMA")},
)
