"""What the cluster's nodes settle: which of them to use, and how many GPUs a pod asks for."""

import re
from collections import Counter
from collections.abc import Mapping

from trainmark.launch.cluster.kubernetes.kubectl import Kubectl, Object
from trainmark.launch.cluster.options import ClusterOptions, PodOptions


def find_nodes(kubectl: Kubectl, labels: Mapping[str, str]) -> dict[str, Object]:
    selector = ",".join(f"{key}={value}" for key, value in labels.items())
    return {node["metadata"]["name"]: node for node in kubectl.find("nodes", f"--selector={selector}")}


def is_broken(node: Object, wanted: Mapping[str, str]) -> bool:
    """Whether it would take no pod even if it were idle: it is not ready, or lacks devices."""
    conditions, devices = (
        node.get("status", {}).get("conditions", []),
        [each for each in wanted if "/" in each],
    )
    return any(each["type"] == "Ready" and each["status"] != "True" for each in conditions) or any(
        wanted[name].isdigit() and _offered(node, name) < int(wanted[name]) for name in devices
    )


def _offered(node: Object, resource: str) -> int:
    """A count is written as 8, or as 1k by plugins that share a device."""
    found = re.fullmatch(r"([0-9]+)(k?)", node.get("status", {}).get("allocatable", {}).get(resource, ""))
    return int(found[1]) * (1000 if found[2] else 1) if found else 0


def settled_gpus(options: ClusterOptions, pod: PodOptions) -> int | None:
    """None where it depends on the nodes."""
    if pod.gpus is not None:
        return pod.gpus
    is_open = options.gpus_per_host and (options.takes_all_gpus or not options.needs_gpus)
    return None if is_open else options.gpus_per_host or 0


def gpus_for(options: ClusterOptions, pod: PodOptions, nodes: list[Object]) -> int:
    """All means what most nodes have. With the fewest, a node that has lost a GPU would pass unnoticed."""
    counts = Counter(filter(None, (_offered(node, pod.gpu_resource) for node in nodes)))
    usual = max(counts, key=lambda count: (counts[count], count), default=0)
    if not usual and not options.needs_gpus:
        return 0
    return max(options.gpus_per_host or 1, usual * options.takes_all_gpus)
