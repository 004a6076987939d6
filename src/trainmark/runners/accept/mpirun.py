"""Going on without a dead host under mpirun, which ends or never starts all its agents if it lacks one."""

from collections import deque
from collections.abc import Iterator

from trainmark.launch.cluster.agents import Cluster
from trainmark.launch.cluster.remote_host import RemoteHost

# Enough to find a few dead hosts among a thousand. A fault in the command would fail every one.
_MOST_LAUNCHES = 48


def launches() -> Iterator[int]:
    """What `restart_in_parts` may spend."""
    return iter(range(1, _MOST_LAUNCHES + 1))


def restart_in_parts(cluster: Cluster, hosts: list[RemoteHost], allowed: Iterator[int]) -> None:
    """Halves each group that cannot be started. Only a host that fails alone is at fault."""
    groups = deque([hosts] if hosts else [])
    while groups and next(allowed, 0) > 0:
        group = groups.popleft()
        for host in group:
            host.disconnect()
        cluster.restart_lost([host.name for host in group])
        if group[1:] and any(host.failure() for host in group):
            groups += [group[: len(group) // 2], group[len(group) // 2 :]]
    for host in (host for group in groups for host in group):
        host.disconnect()
        host.is_at_fault = False
