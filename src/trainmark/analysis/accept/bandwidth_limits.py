"""The reference limits of collectives and of TCP. docs/accept-collectives.md explains each."""

import statistics
from collections import Counter
from collections.abc import Mapping

from trainmark.devices.interconnects import BOARD_GPUS, INTERCONNECTS, PUBLISHED_BYTES
from trainmark.spec.acceptance import Limit
from trainmark.spec.cluster import HostRecord
from trainmark.spec.collectives import ALL_TO_ALL
from trainmark.spec.job import ALL_REDUCE
from trainmark.util.messages import msg
from trainmark.util.units import format_bits

# Without NVLink SHARP, which a healthy virtual machine may lack, a ring is slower than what is published.
_OF_PUBLISHED, _OF_GPU_LINK = 0.7, 0.5
# NCCL's maintainers expect 92 % of the line rate with the largest messages, and Google's check asks 62 %.
PAIR_SHARE = 0.6
# Latency and shared uplinks cost more over many hosts, and beyond so many no share is safe.
CLUSTER_SHARE, MOST_RATED_HOSTS = 0.3, 64
# With fewer of a host's GPUs, they may all sit behind one adapter.
_FEWEST_FOR_ALL_PORTS = 4
# In Gb/s. A core limits one stream, so these only tell a fast link from one that works as a slower kind.
# The first is more than a gigabit link carries, and the second is half of EC2's limit on one flow.
_STREAM_UP_TO_10G, _STREAM_BEYOND = 1.25, 2.5


def within_host(collective: str, gpu: str, gpus: int, message_bytes: int) -> Limit | None:
    known = INTERCONNECTS.get(gpu)
    if not known or (gpus, message_bytes) != (BOARD_GPUS, PUBLISHED_BYTES) or collective == ALL_TO_ALL:
        return None
    if collective == ALL_REDUCE and known.all_reduce:
        source = msg(
            "{:.0%} of the {:.0f} GB/s in Azure's benchmarking guide", _OF_PUBLISHED, known.all_reduce
        )
        return Limit(_OF_PUBLISHED * known.all_reduce, source)
    source = msg("{:.0%} of the GPU's link speed, {:.0f} GB/s", _OF_GPU_LINK, known.link)
    return Limit(_OF_GPU_LINK * known.link, source)


def tcp_stream(host: HostRecord) -> Limit | None:
    """In Gb/s."""
    if not (host.interface and host.interface.megabits):
        return None
    rated = host.interface.megabits / 1000
    least = min(rated / 2, _STREAM_UP_TO_10G if rated <= 10 else _STREAM_BEYOND)
    source = msg("the least for TCP on {}, which is rated at {}", host.interface.name, _gigabits(rated))
    return Limit(least, source)


def between_hosts(host: HostRecord, gpu: str, gpus: int, installed_gpus: int, share: float) -> Limit | None:
    """Of an all-reduce on GPUs, in GB/s. Where a host has RDMA, that counts whether or not it was used."""
    if not host.facts.rdma.active_ports:
        stream = tcp_stream(host)
        return stream and Limit(stream.minimum / 8 / 2, msg("half of {}", stream.source))
    known, kinds = INTERCONNECTS.get(gpu), Counter[tuple[str, float]]()
    kinds.update((port.link_layer, port.gigabits) for port in host.facts.rdma.active_ports if port.gigabits)
    if not (known and kinds):
        return None
    # Each GPU uses its nearest port. Those of another kind or rate are likely the storage network's.
    most = gpus if gpus >= max(installed_gpus, _FEWEST_FOR_ALL_PORTS) else 1
    usable = [(min(count, most), rate) for (_, rate), count in kinds.items()]
    ports, rate = max(usable, key=lambda each: each[0] * each[1])
    rated = ports * rate / 8
    reachable = min(rated, ports * (known.pcie or rated), known.link)
    source = msg("{:.0%} of {} RDMA port(s) rated at {}", share, ports, _gigabits(rate))
    if reachable < rated:
        source = msg("{:.0%} of the {:.0f} GB/s at which the GPUs reach their RDMA ports", share, reachable)
    return Limit(share * reachable, source)


def attainable(limits: Mapping[str, Limit | None]) -> dict[str, Limit]:
    """By host. One with a faster link than its partners' cannot show it, and is held to theirs."""
    known = {host: limit for host, limit in limits.items() if limit}
    by_minimum = {limit.minimum: limit for limit in known.values()}
    if not known:
        return {}
    usual = by_minimum[statistics.median_low(limit.minimum for limit in known.values())]
    return {host: limit if limit.minimum <= usual.minimum else usual for host, limit in known.items()}


def _gigabits(rate: float) -> str:
    return format_bits(rate * 1e9 / 8)
