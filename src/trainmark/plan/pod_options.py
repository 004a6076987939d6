"""From the settings for Kubernetes to what its pods get."""

import json
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainmark.config.settings import Settings
from trainmark.config.suitefile import read_text_file
from trainmark.launch.cluster.kubernetes.kubectl import Kubectl, KubectlError
from trainmark.launch.cluster.kubernetes.launcher import refusal
from trainmark.launch.cluster.kubernetes.nodes import find_nodes
from trainmark.launch.cluster.options import PodOptions, Volume
from trainmark.spec.cluster import name_some
from trainmark.util.errors import UsageError

_GPU_RESOURCE = "nvidia.com/gpu"
_SHM_BYTES = 16 * 2**30
_PENDING_TIMEOUT_S = 900.0


def pod_options(shared: Settings, launcher_options: list[str]) -> PodOptions:
    if not shared.image:
        raise UsageError("--launcher kubernetes needs the pods' image. Add --image; see docs/kubernetes.md.")
    resources = _pairs(shared.pod_resources, "--pod-resources")
    gpu_resource, _, count = (shared.pod_gpus or "").partition("=")
    if gpu_resource.isdigit():
        gpu_resource, count = "", gpu_resource
    gpu_resource = gpu_resource or _GPU_RESOURCE
    if gpu_resource in resources:
        raise UsageError(f"--pod-resources names {gpu_resource}. Give the GPUs with --pod-gpus.")
    # Each site names its RDMA devices in its own way, and little else comes from a device plugin.
    has_rdma = shared.require_rdma or any("/" in name for name in resources)
    capabilities = shared.pod_capabilities or (("IPC_LOCK",) if has_rdma else ())
    volumes = list(map(_volume, shared.volumes or ()))
    paths = ["/dev/shm", *(os.path.normpath(each.path) for each in volumes)]
    if len(set(paths)) < len(paths):
        raise UsageError("--volumes mounts twice at one path, or at /dev/shm. Give each a path of its own.")
    places = {"context": shared.kube_context, "namespace": shared.namespace}
    return PodOptions(
        image=shared.image,
        kubectl_options=[*launcher_options, *(f"--{flag}={name}" for flag, name in places.items() if name)],
        namespace=shared.namespace,
        pull_secrets=list(shared.image_pull_secrets or ()),
        node_labels=_pairs(shared.node_selector, "--node-selector"),
        tolerations=list(shared.tolerations or ()),
        gpu_resource=gpu_resource,
        gpus=int(count) if count else None,
        resources=resources,
        capabilities=[each for each in capabilities if each != "NONE"],
        shm_bytes=shared.shm_size or _SHM_BYTES,
        volumes=volumes,
        has_host_network=bool(shared.host_network),
        job_patch=_read_patch(shared.job_patch) if shared.job_patch else {},
        pending_timeout_s=shared.pending_timeout or _PENDING_TIMEOUT_S,
    )


def selects_all_nodes(requests: list[Settings]) -> bool:
    """Whether only a selector says how many hosts there are."""
    first = requests[0]
    is_counted = first.hosts or first.hostfile or first.nodes or all(each.topology for each in requests)
    return bool(first.node_selector) and not is_counted


def with_selected_nodes(
    requests: list[Settings], pod: PodOptions, announce: Callable[[str], None]
) -> list[Settings]:
    """Names the selector's nodes as the hosts, so that one which takes no pod is named too."""
    try:
        nodes = find_nodes(Kubectl(pod.kubectl_options), pod.node_labels)
    except KubectlError as error:
        if error.is_forbidden:
            raise UsageError("You may not list the nodes. Say how many to use, with --nodes.") from None
        raise refusal(error) from None
    if cordoned := [name for name, node in nodes.items() if node["spec"].get("unschedulable")]:
        announce(f"Leaving out the cordoned {name_some(cordoned)}")
    if not (names := sorted(nodes.keys() - set(cordoned))):
        raise UsageError(
            "No usable node has the labels of --node-selector. See kubectl get nodes --show-labels."
        )
    return [replace(request, hosts=",".join(names)) for request in requests]


def _pairs(texts: tuple[str, ...] | None, flag: str) -> dict[str, str]:
    pairs = dict(text.split("=") for text in texts or ())
    if len(pairs) < len(texts or ()):
        raise UsageError(f"{flag} gives two values for one name. Keep one.")
    return pairs


def _volume(text: str) -> Volume:
    parts = text.split(":")
    mode = parts.pop() if parts[-1] in ("ro", "rw") else "ro"
    return Volume(parts[0], parts[-1], mode == "rw")


def _read_patch(name: str) -> dict[str, Any]:
    import yaml

    class Loader(yaml.SafeLoader):
        """PyYAML would rewrite a date, and read 12:30 as 750. To kubectl both are text."""

        def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
            tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
            return self.DEFAULT_SCALAR_TAG if tag.endswith("timestamp") or ":" in (value or "") else tag

    text = read_text_file(Path(os.path.expanduser(name)), "patch")  # noqa: PTH111 (pathlib raises for odd names)
    try:
        depth = 0
        for event in yaml.parse(text):  # aliases can blow a small file up, and depth slows the parser
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if isinstance(event, yaml.AliasEvent) or depth > 50:
                raise UsageError(f"{name} has a YAML alias, or is over 50 levels deep. Write it out plainly.")
        patch = json.loads(json.dumps(yaml.load(text, Loader), default=str))
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise UsageError(
            f"Cannot read {name} as YAML: {' '.join(str(error).split())[:300]}. Mend it."
        ) from None
    parts = (
        {key: value for key, value in patch.items() if key not in ("apiVersion", "kind")}
        if isinstance(patch, dict)
        else {}
    )
    if (
        not parts
        or parts.keys() - {"metadata", "spec"}
        or not all(isinstance(each, dict) for each in parts.values())
    ):
        raise UsageError(
            f"{name} is not part of a Job. Begin it with metadata: or spec:, as in docs/kubernetes.md."
        )
    return parts
