"""Kubernetes' settings, manifests and pod states. Nothing here reaches a cluster."""

import json
import shlex
import socket
import subprocess
import sys
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path

import pytest
import yaml
from commands import trainmark, wait_for
from hypothesis import given
from hypothesis import strategies as st

from trainmark.agent.facts import may_lock_any
from trainmark.config.matrix import expand
from trainmark.config.settings import SETTINGS
from trainmark.launch.cluster.kubernetes import manifests, nodes, states
from trainmark.launch.cluster.kubernetes.kubectl import last_words
from trainmark.plan.cluster_options import resolve_cluster
from trainmark.util.errors import UsageError


def settled(**texts):
    texts = {"launcher": "kubernetes", "image": "a:1"} | texts
    axes = {name: SETTINGS[name].parse([text], name) for name, text in texts.items() if text}
    return resolve_cluster(expand([], axes))[1]


def job(gpus=0, **texts):
    options = settled(**texts)
    return manifests.job_manifest(options, options.pod, "i", "n", options.hosts, gpus)


@pytest.mark.parametrize(
    ("texts", "words"),
    [
        ({"image": None}, "Add --image"),
        ({"launcher": "ssh", "hosts": "a"}, "--image needs --launcher kubernetes"),
        ({"detach": "on"}, "--detach needs --launcher slurm"),
        ({"image": "--all"}, "Give an image"),
        ({"namespace": "My Space"}, "small letters"),
        ({"node_selector": "pool"}, "KEY=VALUE"),
        ({"node_selector": "a=1,a=2"}, "two values"),
        ({"tolerations": "a:Never"}, "Give a taint"),
        ({"pod_gpus": "all"}, "amd.com/gpu=8"),
        ({"pod_resources": "memory=5GB"}, "512Gi"),
        ({"pod_resources": "nvidia.com/gpu=8"}, "--pod-gpus"),
        ({"volumes": "imagenet"}, "CLAIM:/PATH"),
        ({"volumes": "a:/x,b:/x/"}, "a path of its own"),
        ({"job_patch": "absent"}, "Cannot read the patch file"),
    ],
)
def test_what_cannot_work_is_refused(texts, words):
    with pytest.raises(UsageError, match=words):
        settled(**texts)


@pytest.mark.parametrize(
    "text",
    ["", "[", "- a", "spec: 3", "containers: []", "a: &x [1]\nspec: *x", "[" * 10**5, "\0", "? [a]\n: 1"],
    ids=len,
)
def test_a_patch_that_is_no_part_of_a_job_is_refused(text):
    Path("p.yaml").write_text(text)
    with pytest.raises(UsageError, match=r"p\.yaml"):
        settled(job_patch="p.yaml")


def test_a_patch_merges_by_name_and_cannot_rename_what_will_be_deleted():
    text = (
        "metadata: {name: theirs, labels: {app.kubernetes.io/instance: theirs, day: 2026-01-02}}\r\n"
        "spec: {template: {spec: {subdomain: null,\r\n"
        "  containers: [{name: agent, workingDir: /w}, {name: b}]}}}\r\n"
    )
    Path("p.yaml").write_bytes(text.encode("utf-16"))
    made = job(job_patch="p.yaml")
    labels, pod = made["metadata"]["labels"], made["spec"]["template"]["spec"]
    assert (made["metadata"]["name"], labels[manifests.INSTANCE_LABEL], labels["day"]) == (
        "n",
        "i",
        "2026-01-02",
    )
    assert [(each["name"], each.get("image"), each.get("workingDir")) for each in pod["containers"]] == [
        ("agent", "a:1", "/w"),
        ("b", None, None),
    ]
    assert "subdomain" not in pod


def test_a_patchs_times_stay_as_they_were_written():
    Path("p.yaml").write_text("metadata: {annotations: {a: 2026-01-02T10:00:00Z, b: 12:30, c: 2026-13-45}}")
    written = {"a": "2026-01-02T10:00:00Z", "b": "12:30", "c": "2026-13-45"}
    assert job(job_patch="p.yaml")["metadata"]["annotations"] == written


def test_a_pod_gets_its_devices_its_memory_and_its_data():
    pod = job(8, pod_resources="rdma/hca=1", shm_size="1GiB", volumes="set:/data,/scratch:rw")["spec"][
        "template"
    ]["spec"]
    [container] = pod["containers"]
    assert container["resources"] == {"limits": {"nvidia.com/gpu": "8", "rdma/hca": "1"}}
    assert container["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
    assert pod["tolerations"] == [{"key": "nvidia.com/gpu", "operator": "Exists"}]
    assert [(each["mountPath"], each.get("readOnly")) for each in container["volumeMounts"]] == [
        ("/dev/shm", None),
        ("/data", True),
        ("/scratch", False),
    ]
    assert pod["volumes"][0]["emptyDir"]["sizeLimit"] == str(2**30)
    assert pod["volumes"][1]["persistentVolumeClaim"] == {"claimName": "set", "readOnly": True}
    [plain] = job(require_rdma="on", pod_capabilities="none")["spec"]["template"]["spec"]["containers"]
    assert "securityContext" not in plain and plain["env"][-1]["value"] == "void"


@pytest.mark.parametrize(
    ("texts", "offered", "expected"),
    [
        ({}, ["8", "7", "8", "0"], 8),
        ({}, ["7", "8"], 8),
        ({}, ["0"], 0),
        ({"device_type": "gpu"}, ["0"], 1),
        ({"topology": "1n1g,2n4g"}, ["8"], 4),
        ({"device_type": "cpu"}, ["8"], 0),
        ({"pod_gpus": "8", "devices": "2"}, [], 8),
    ],
)
def test_the_gpus_follow_from_the_sweep_and_the_nodes(texts, offered, expected):
    options = settled(**texts)
    listed = [{"status": {"allocatable": {"nvidia.com/gpu": count}}} for count in offered]
    gpus = nodes.settled_gpus(options, options.pod)
    assert (nodes.gpus_for(options, options.pod, listed) if gpus is None else gpus) == expected


def test_a_node_is_broken_if_it_is_not_ready_or_lacks_a_device():
    def node(ready="True", hca="1k"):
        conditions = [{"type": "Ready", "status": ready}]
        return {"status": {"conditions": conditions, "allocatable": {"rdma/hca": hca, "cpu": "1"}}}

    found = [
        nodes.is_broken(each, {"rdma/hca": "2", "cpu": "9"})
        for each in (node(), node("Unknown"), node(hca="1"))
    ]
    assert found == [False, True, True]


@given(st.text())
def test_any_text_survives_the_yaml(text):
    assert list(yaml.safe_load_all(manifests.as_yaml([{"a": text}]))) == [{"a": text}]


def pod_with(state=None, **status):
    containers = [{"name": "agent", "state": state}] if state else []
    status["containerStatuses"] = containers
    return {"metadata": {"name": "p"}, "spec": {"nodeName": "a"}, "status": status}


def waiting(reason, message=""):
    return pod_with({"waiting": {"reason": reason, "message": message}})


@pytest.mark.parametrize(
    ("pod", "event", "words", "is_final", "is_of_node"),
    [
        (pod_with(), None, "no kubelet", False, True),
        (pod_with() | {"spec": {}}, None, "no scheduler", False, False),
        (pod_with() | {"spec": {}}, ("FailedScheduling", "the gang waits"), "the gang", False, False),
        (pod_with(phase="Failed", reason="OutOfnvidia.com/gpu"), None, "OutOf", True, False),
        (
            waiting("ContainerCreating"),
            ("FailedCreatePodSandBox", "cannot find a network-attachment-definition (rdma-net)"),
            "rdma-net",
            False,
            False,
        ),
        (pod_with(), ("FailedScheduling", "long ago"), "no kubelet", False, True),
        (waiting("ContainerCreating"), ("FailedMount", "no such claim"), "no such claim", False, False),
        (waiting("ContainerCreating"), ("FailedCreatePodSandBox", "no address"), "no address", False, True),
        (waiting("CreateContainerConfigError", 'secret "s" not found'), None, "secret", False, False),
        (waiting("ErrImagePull", "dial tcp: i/o timeout"), None, "cannot pull", False, False),
        (
            waiting("ImagePullBackOff", "Back-off"),
            ("Failed", "Failed to pull: 403 Forbidden"),
            "403",
            True,
            False,
        ),
        (waiting("InvalidImageName"), None, "cannot pull", True, False),
        (pod_with({"terminated": {"exitCode": 137, "reason": "OOMKilled"}}), None, "OOMKilled", True, False),
        (pod_with(phase="Failed", reason="UnexpectedAdmissionError"), None, "Admission", True, True),
    ],
)
def test_what_holds_a_pod_up_is_named(pod, event, words, is_final, is_of_node):
    events = [{"involvedObject": {"name": "p"}, "reason": event[0], "message": event[1]}] if event else []
    found = states.obstacle(pod, [*events, {"involvedObject": {"name": "other"}, "reason": "Other"}])
    assert words in found.text and found[1:] == (is_final, is_of_node)


def test_kubectls_log_is_not_its_error():
    assert last_words('I0101 00:00:00.0 1 request.go:1] "Request Body" body="x"\nerror: no.\n') == "error: no"


@pytest.mark.parametrize(
    ("held", "users", "expected"),
    [
        ("a80465fb", "0 0 4294967295", True),
        ("a80425fb", "0 0 4294967295", False),
        ("1ffffffffff", "0 1000 1", False),
    ],
)
def test_ipc_lock_lifts_the_limit_on_locked_memory(held, users, expected):
    Path("status").write_text(f"CapPrm:\t0\nCapEff:\t{held:0>16}\n")
    Path("uid_map").write_text(users)
    assert may_lock_any(Path()) == expected


def test_a_pod_serves_only_the_caller_with_its_token():
    """On loopback alone, and so with its address replaced."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    *_, source = manifests.script_command(settled(), "listener.py")
    assert '(("", port))' in source
    command = [sys.executable, "-c", source.replace('(("", ', '(("127.0.0.1", '), str(port), "60"]

    def call():
        link = socket.socket()
        return link.close() if link.connect_ex(("127.0.0.1", port)) else link

    def prove(token):
        link = wait_for(call)
        link.recv(len(b"\0trainmark agent\0"), socket.MSG_WAITALL)
        connection = Connection(link.fileno())
        try:
            answer_challenge(connection, token)
            deliver_challenge(connection, token)
            link.sendall(b"import os; os._exit(7 + ('TRAINMARK_TOKEN' in os.environ))\n")
        finally:
            link.detach()

    with (
        subprocess.Popen(command, env={"TRAINMARK_TOKEN": "right"}) as pod,
        wait_for(call),
    ):  # a silent caller
        with pytest.raises(AuthenticationError):
            prove(b"wrong")
        prove(b"right")
        assert pod.wait() == 7


def test_a_dry_run_needs_no_kubectl_and_has_no_token():
    flags = shlex.split("--launcher kubernetes --image a --namespace lab --topology 2n8g --dry-run --json")
    document = json.loads(trainmark("bench", *flags, PATH="").stdout)
    made, secret, service = document["manifests"]
    assert (made["spec"]["completionMode"], made["spec"]["completions"]) == ("Indexed", 2)
    assert (secret["stringData"], service["spec"]["clusterIP"]) == ({"token": ""}, "None")
    assert document["commands"] == ["kubectl --namespace=lab create --filename=-"]


@pytest.mark.parametrize("launcher", ["--launcher kubernetes --image a", "--launcher ssh"])
def test_a_dry_run_of_accept_lists_its_checks_and_no_cases(launcher):
    text = trainmark("accept", *launcher.split(), "--hosts", "a,b", "--dry-run", PATH="").stdout
    assert "# Level " in text and "case 1" not in text and ("kind: Job" in text) == ("ssh" not in launcher)
