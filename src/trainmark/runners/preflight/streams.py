"""One round of TCP streams between the hosts' agents."""

from collections.abc import Mapping

from trainmark.launch.cluster.agents import Cluster
from trainmark.launch.cluster.connectivity import Edge, measure_streams
from trainmark.spec.cluster import HostRecord


def time_streams(
    cluster: Cluster, records: Mapping[str, HostRecord], edges: list[Edge], seconds: float
) -> dict[Edge, float]:
    """In bytes/s, over the network that the ranks use. A stream that fails has 0."""
    names = [name for edge in edges for name in edge]
    addresses = [interface.address for name in names if (interface := records[name].interface)]
    found = measure_streams(cluster.named(names), addresses, [edges], seconds)
    return {edge: speed or 0.0 for edge, speed in found.items()}
