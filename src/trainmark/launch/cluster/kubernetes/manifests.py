"""The Job, and the Service and the Secret that it owns."""

import math
import re
from pathlib import Path
from typing import Any

from trainmark.launch.cluster.kubernetes.kubectl import Object
from trainmark.launch.cluster.options import ClusterOptions, PodOptions

CONTAINER = "agent"
# Its value is new for each command, and selects all that the command may delete.
INSTANCE_LABEL = "app.kubernetes.io/instance"
JOB_LABEL = "batch.kubernetes.io/job-name"
_LABELS = {"app.kubernetes.io/name": "trainmark", "app.kubernetes.io/component": "agent"}
_PORT = 29400
_CALL_TIMEOUT_S = 300
_DEADLINE_MARGIN_S = 120
_KEPT_S = 60
# The harness gives the ranks 25 s for a checkpoint, which then has to reach it.
_GRACE_S = 60


def port_of(options: ClusterOptions) -> int:
    return options.port or _PORT


def script_command(options: ClusterOptions, script: str, *arguments: int) -> list[str]:
    """Runs a file of this folder in a pod, whose image needs no copy of trainmark."""
    source = Path(__file__).with_name(script).read_text()
    return [*options.container, options.python, "-c", source, *map(str, arguments)]


def job_manifest(
    options: ClusterOptions, pod: PodOptions, instance: str, name: str, nodes: list[str], gpus: int
) -> Object:
    """With no `nodes`, the scheduler chooses them."""
    count = len(nodes) or options.count
    template = {
        "metadata": {
            # A mesh's proxy would carry the gradients, and keep the pod from ending.
            "labels": _labels(instance) | {"sidecar.istio.io/inject": "false"},
            "annotations": {
                "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
                "karpenter.sh/do-not-disrupt": "true",
            },
        },
        "spec": _pod_spec(options, pod, name, nodes, gpus),
    }
    spec = {
        "completionMode": "Indexed",
        "completions": count,
        "parallelism": count,
        # A failed pod ends no other, and is not replaced: a replacement might land on another node.
        "backoffLimitPerIndex": 0,
        # In case the harness dies while pods are pending. It lifts this once they have started.
        "activeDeadlineSeconds": math.ceil(pod.pending_timeout_s) + _DEADLINE_MARGIN_S,
        "ttlSecondsAfterFinished": _KEPT_S,
        "template": template,
    }
    ours = _object("batch/v1", "Job", pod, instance, name)
    return dict(merge(merge(ours | {"spec": spec}, pod.job_patch), ours))


def owned_manifests(options: ClusterOptions, pod: PodOptions, job: Object, token: str) -> list[Object]:
    """Kubernetes deletes them with the Job, whose uid is known once that is created."""
    name, instance = job["metadata"]["name"], job["metadata"]["labels"][INSTANCE_LABEL]
    secret: Object = _object("v1", "Secret", pod, instance, name) | {
        "immutable": True,
        "stringData": {"token": token},
    }
    service = _object("v1", "Service", pod, instance, name)
    service["spec"] = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {JOB_LABEL: name},
        "ports": [{"name": CONTAINER, "port": port_of(options)}],
    }
    if uid := job["metadata"].get("uid"):
        for each in (secret, service):
            owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}
            each["metadata"]["ownerReferences"] = [owner]
    return [secret, service]


def merge(base: Any, patch: Any) -> Any:
    """Mappings merge, and null removes a key. A list's items merge by `name`, or else are added."""
    if isinstance(base, dict) and isinstance(patch, dict):
        merged = base | {key: merge(base.get(key), value) for key, value in patch.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if isinstance(base, list) and isinstance(patch, list):
        items, places = list(base), {_name(item): place for place, item in enumerate(base) if _name(item)}
        for item in patch:
            if (place := places.get(_name(item))) is None:
                items.append(item)
            else:
                items[place] = merge(items[place], item)
        return items
    return patch


def as_yaml(manifests: list[Object]) -> str:
    import yaml  # which the hosts may lack

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

    def text(dumper: Dumper, value: str) -> yaml.Node:
        # PyYAML leaves y, n and 1e3 bare, which Kubernetes reads as a truth or a number.
        style = None if re.fullmatch(r"[A-Za-z/][\w./-]+", value, re.ASCII) else "|" if "\n" in value else '"'
        return dumper.represent_scalar("tag:yaml.org,2002:str", value, style)

    Dumper.add_representer(str, text)
    return yaml.dump_all(manifests, Dumper=Dumper, sort_keys=False, explicit_start=True, width=math.inf)


def _name(item: object) -> str | None:
    return str(item["name"]) if isinstance(item, dict) and "name" in item else None


def _labels(instance: str) -> dict[str, str]:
    return _LABELS | {INSTANCE_LABEL: instance}


def _object(version: str, kind: str, pod: PodOptions, instance: str, name: str) -> Object:
    metadata = _given({"name": name, "namespace": pod.namespace, "labels": _labels(instance)})
    return {"apiVersion": version, "kind": kind, "metadata": metadata}


def _given(fields: Object) -> Object:
    return {key: value for key, value in fields.items() if value}


def _pod_spec(options: ClusterOptions, pod: PodOptions, name: str, nodes: list[str], gpus: int) -> Object:
    volumes: list[Object] = [
        {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": str(pod.shm_bytes)}}
    ]
    mounts: list[Object] = [{"name": "shm", "mountPath": "/dev/shm"}]
    for source in dict.fromkeys(each.source for each in pod.volumes):  # a pod cannot name a claim twice
        uses, volume = [each for each in pod.volumes if each.source == source], f"volume-{len(volumes)}"
        if source.startswith("/"):
            volumes.append({"name": volume, "hostPath": {"path": source, "type": "Directory"}})
        else:
            claim = {"claimName": source, "readOnly": not any(each.is_writable for each in uses)}
            volumes.append({"name": volume, "persistentVolumeClaim": claim})
        mounts += [
            {"name": volume, "mountPath": each.path, "readOnly": not each.is_writable} for each in uses
        ]
    token = {"name": "TRAINMARK_TOKEN", "valueFrom": {"secretKeyRef": {"name": name, "key": "token"}}}
    # NVIDIA's images would show a pod that asks for none all of its node's GPUs.
    hidden = [] if gpus else [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
    command = script_command(options, "listener.py", port_of(options), _CALL_TIMEOUT_S)
    container = {
        "name": CONTAINER,
        "image": pod.image,
        "command": [word.replace("$", "$$") for word in command],  # the kubelet expands $(NAME)
        "env": [token, *hidden],
        "resources": _given({"limits": _given({pod.gpu_resource: gpus and str(gpus)}) | pod.resources}),
        "securityContext": pod.capabilities and {"capabilities": {"add": pod.capabilities}},
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    # A term may name only one node. The hostname label need not be the node's name.
    terms = [
        {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]} for node in nodes
    ]
    apart = {"labelSelector": {"matchLabels": _LABELS}, "topologyKey": "kubernetes.io/hostname"}
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    affinity = {
        "nodeAffinity": terms and {required: {"nodeSelectorTerms": terms}},
        "podAntiAffinity": {required: [apart]},
    }
    optional = {
        "hostNetwork": pod.has_host_network,
        "dnsPolicy": pod.has_host_network and "ClusterFirstWithHostNet",
        "imagePullSecrets": [{"name": each} for each in pod.pull_secrets],
        "nodeSelector": pod.node_labels,
        "affinity": _given(affinity),
        "tolerations": list(map(_toleration, [pod.gpu_resource] * bool(gpus) + pod.tolerations)),
    }
    return {
        "restartPolicy": "Never",
        "subdomain": name,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "shareProcessNamespace": True,  # so that the pause process reaps orphans
        "terminationGracePeriodSeconds": _GRACE_S,
        **_given(optional),
        "containers": [_given(container)],
        "volumes": volumes,
    }


def _toleration(taint: str) -> Object:
    pair, _, effect = taint.partition(":")
    key, equals, value = pair.partition("=")
    return _given({"key": key, "operator": "Equal" if equals else "Exists", "value": value, "effect": effect})
