"""What the cluster's nodes settle: which of them to use, and how many GPUs a pod asks for."""

from collections import Counter
from collections.abc import Mapping

from trainmark.launch.cluster.kubernetes.kubectl import Kubectl, Object
from trainmark.launch.cluster.options import ClusterOptions, PodOptions


def find_nodes(kubectl: Kubectl, labels: Mapping[str, str]) -> dict[str, Object]:
    selector = ",".join(f"{key}={value}" for key, value in labels.items())
    return {node["metadata"]["name"]: node for node in kubectl.find("nodes", f"--selector={selector}")}


def settled_gpus(options: ClusterOptions, pod: PodOptions) -> int | None:
    """None where it depends on the nodes."""
    if pod.gpus is not None:
        return pod.gpus
    is_open = options.gpus_per_host and (options.takes_all_gpus or not options.needs_gpus)
    return None if is_open else options.gpus_per_host or 0


def gpus_for(options: ClusterOptions, pod: PodOptions, nodes: list[Object]) -> int:
    """All means what most nodes have. With the fewest, a node that has lost a GPU would pass unnoticed."""
    offered = (node.get("status", {}).get("allocatable", {}).get(pod.gpu_resource, "0") for node in nodes)
    counts = Counter(int(each) for each in offered if each.isdigit() and int(each))
    usual = max(counts, key=lambda count: (counts[count], count), default=0)
    if not usual and not options.needs_gpus:
        return 0
    return max(options.gpus_per_host or 1, usual * options.takes_all_gpus)
