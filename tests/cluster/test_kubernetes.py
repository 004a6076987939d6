"""The Kubernetes launcher, against a real control plane."""

import json
import re
import signal
from pathlib import Path

import pytest
from commands import QUICK, QUICK_TRAINING, events, trainmark, wait_for
from control_plane import ABSENT, NAMESPACE, Kubernetes, node_name

DOCS = (Path(__file__).parents[2] / "docs/kubernetes.md").read_text()
PATCH, ROLE = re.findall(r"```yaml\n(.*?)```", DOCS, re.S)
LAUNCH = ("--launcher", "kubernetes", "--image", "trainmark:1")
ONE, TWO, THREE, FOUR = map(node_name, ("node1", "node2", "node3", "node4"))
RUNS = Path("out/runs")
# Someone else's, with our own labels.
BYSTANDERS = {"jobs/trainmark", "secrets/trainmark"}


@pytest.fixture(scope="module")
def control_plane(namespaces):
    made = Kubernetes(namespaces)
    try:
        made.start(gpus={"node3": 8, "node4": 7})
        made.kubectl("create", "--filename=-", text=ROLE)
        made.kubectl("create", "rolebinding", "trainmark", "--role=trainmark", "--user=user")
        metadata = {"name": "trainmark", "labels": {"app.kubernetes.io/name": "trainmark"}}
        pod = {"restartPolicy": "Never", "containers": [{"name": "a", "image": "a"}]}
        job = {"metadata": metadata, "spec": {"suspend": True, "template": {"spec": pod}}}
        made.request("POST", f"/apis/batch/v1/namespaces/{NAMESPACE}/jobs", job)
        made.request("POST", f"/api/v1/namespaces/{NAMESPACE}/secrets", {"metadata": metadata})
        yield made
    finally:
        made.close()


@pytest.fixture
def kubernetes(control_plane, cluster, request):
    """Every test ends with only the bystanders left."""
    control_plane.commands.clear()
    yield control_plane
    if request.session.testsfailed:
        cluster.clear()
    wait_for(lambda: control_plane.names() <= BYSTANDERS and not control_plane.pods, patience_s=60)
    assert control_plane.names() == BYSTANDERS
    cluster.await_calm()


def start(kubernetes, command, *flags, user="user", **variables):
    own = kubernetes.variables(user) | {"HOME": str(kubernetes.folder)} | variables
    under = () if "KUBERNETES_SERVICE_HOST" in own else ("env", "--unset=KUBERNETES_SERVICE_HOST")
    return kubernetes.cluster.start(command, *LAUNCH, *flags, under=under, **own)


def refusal(kubernetes, *flags, status, **options):
    running = start(kubernetes, "bench", *QUICK[2:], *flags, **options)
    errors = running.communicate(timeout=300)[1]
    assert running.returncode == status and "Traceback" not in errors, errors
    return errors


def hosts_of(run):
    return [each["name"] for each in json.loads((RUNS / run / "job.json").read_text())["hosts"]]


def outcome(run):
    wait_for((RUNS / run / "outcome.json").exists, patience_s=300)
    return json.loads((RUNS / run / "outcome.json").read_text())


def test_a_two_host_study_outlives_a_killed_pod_and_a_deleted_one(kubernetes, cluster, class_folders):
    source, data = cluster.give(class_folders, "photos"), cluster.private / "data"
    cases = ['duration = "1h"', 'duration = "1h"', "steps = 2"]
    Path("s.toml").write_text(
        "".join(f"[[case]]\nseed = {seed}\n{case}\n" for seed, case in enumerate(cases))
    )
    flags = ("--volumes", f"{source}:{data}", "--data", data, "--profile", "stock", "--loader", "trainmark")
    running = start(kubernetes, "bench", "s.toml", *QUICK, *flags, "--workers", 1, "--hosts", f"{TWO},{ONE}")

    def await_steps(run):
        wait_for(lambda: running.poll() is not None or events(RUNS / run, 1, "step"), patience_s=400)
        assert running.poll() is None, running.communicate()[1]

    await_steps("001-case1")
    [job] = (each for each in kubernetes.items("jobs") if each["metadata"]["name"] != "trainmark")
    assert "activeDeadlineSeconds" not in job["spec"]
    survivor, victim = kubernetes.pod_on("node2"), kubernetes.pod_on("node1")
    token = kubernetes.pods[victim].variables["TRAINMARK_TOKEN"]
    assert len(token) == 64 and not any(token in " ".join(each.cmdline()) for each in cluster.head.strays())
    kubernetes.pods[victim].kill()
    lost = outcome("001-case1")
    assert lost["code"] == "host_lost" and f"The host {ONE}, with rank 1, was lost" in lost["message"]
    assert f"the pod {victim} ended with status 137" in lost["message"]

    await_steps("002-case2")
    assert kubernetes.pod_on("node2") == survivor
    kubernetes.kubectl("delete", "pod", kubernetes.pod_on("node1"), "--wait=false")
    document = cluster.finish(running, status=1)
    assert ONE in outcome("002-case2")["message"]
    assert [case["status"] for case in document["cases"]] == ["failed", "failed", "ok"]
    assert hosts_of("003-case3") == [TWO, ONE] and document["cases"][2]["images_per_second"] > 0
    stored = b"".join(path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    assert b"kubectl" in stored and token not in f"{stored}{cluster.errors}{kubernetes.commands}{job}"


def test_training_from_inside_the_cluster_uses_the_service_and_saves_when_evicted(
    kubernetes, cluster, two_splits
):
    flags = (
        "--data",
        cluster.give(two_splits, "splits"),
        "--epochs",
        2000,
        "--profile",
        "stock",
        "--workers",
        1,
    )
    running = start(
        kubernetes, "train", *QUICK_TRAINING, *flags, "--nodes", 1, KUBERNETES_SERVICE_HOST="127.0.0.1"
    )
    wait_for(lambda: running.poll() is not None or list(Path("out").rglob("*.safetensors")))
    [(name, pod)], [run] = kubernetes.pods.items(), RUNS.iterdir()
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    kubernetes.request("POST", f"/api/v1/namespaces/{NAMESPACE}/pods/{name}/eviction", eviction)
    document = cluster.finish(running, status=1)
    assert "has saved a checkpoint" in outcome(run.name)["message"] and list(
        Path("out").rglob("*.safetensors")
    )
    assert hosts_of(run.name) == [pod.node] == [document["environment"]["host"]["name"]]
    assert len(kubernetes.commands) == 1  # the pod's own, and no exec
    assert f".{NAMESPACE}.svc:29400" in (run / "launcher.log").read_text()


def test_accept_drains_the_node_that_has_lost_a_gpu_by_its_name(kubernetes, cluster):
    flags = ("--node-selector", "pool=gpu", "--pod-resources", "rdma/hca=1", "--pending-timeout", 8)
    running = start(kubernetes, "accept", *flags, "--model", "tiny", "--checks", "preflight", user="admin")
    document = cluster.finish(running, status=1)
    assert "2 pods with 8 GPUs each" in cluster.errors and document["drain"] == [FOUR]
    rows = {row["host"]: row for row in document["checks"] if row["name"] == "preflight"}
    assert rows[THREE]["status"] == "pass"
    assert re.search(
        r"after 8 s, the pod trainmark-\S+ is pending .*Insufficient nvidia.com/gpu", rows[FOUR]["reason"]
    )


def test_an_image_that_cannot_be_pulled_and_a_node_that_is_not_there_are_named(kubernetes, cluster):
    running = start(kubernetes, "accept", "--image", ABSENT, "--hosts", f"{ONE},node9", user="admin")
    document = cluster.finish(running, status=1)
    reasons = {row["host"]: row["reason"] for row in document["checks"] if row["name"] == "preflight"}
    assert re.search(r"the pod trainmark-\S+ cannot pull its image .*code = NotFound", reasons[ONE])
    assert "there is no such node" in reasons["node9"] and document["drain"] == []


def test_a_pod_without_its_python_says_so(kubernetes):
    errors = refusal(kubernetes, "--pod-gpus", 0, "--host-python", "$(TRAINMARK_TOKEN)", status=1)
    assert re.search(r"ended with status 127 .*\$\(TRAINMARK_TOKEN\): No such file", errors)


def test_what_the_cluster_forbids_is_named(kubernetes):
    assert "Add --pod-gpus" in refusal(kubernetes, status=2)
    errors = refusal(kubernetes, "--pod-gpus", 0, "--namespace", "default", status=2)
    assert 'cannot create resource "jobs"' in errors and "not deleted" not in errors
    labels = {"pod-security.kubernetes.io/enforce": "baseline"}
    kubernetes.request("POST", "/api/v1/namespaces", {"metadata": {"name": "strict", "labels": labels}})
    errors = refusal(kubernetes, "--require-rdma", "--namespace", "strict", user="admin", status=1)
    assert re.search(r"was not created .*violates PodSecurity.*IPC_LOCK", errors)
    assert kubernetes.items("jobs", "strict") == []


def test_a_killed_harness_leaves_nothing_behind(kubernetes, cluster):
    Path("patch.yaml").write_text("spec: {ttlSecondsAfterFinished: 0}")
    running = start(kubernetes, "bench", *QUICK, "--job-patch", "patch.yaml")
    wait_for(
        lambda: list(Path(kubernetes.folder).glob(f"pods/{next(iter(kubernetes.pods), '-')}/tmp/trainmark-*"))
    )
    assert {name.partition("/")[0] for name in kubernetes.names() - BYSTANDERS} == {
        "jobs",
        "pods",
        "secrets",
        "services",
    }
    cluster.harness().kill()
    running.communicate()


def test_the_api_server_takes_a_dry_run_with_every_setting_and_text_stays_text(kubernetes):
    Path("patch.yaml").write_text(PATCH)
    odd = '/it\'s "a" $(HOME) #\n---\u2028\x07é'
    flags = (
        "--hosts y,1e3 --node-selector a=n,b=0o7,c=1.10 --tolerations a,b=c,d=e:NoExecute "
        "--pod-gpus amd.com/gpu=8 --pod-resources rdma/hca=1,memory=1.5Gi --host-network "
        "--image-pull-secrets no --job-patch patch.yaml"
    )
    volumes = ("--volumes", f"set:/a,set:/b:rw,{odd}", "--data", odd)
    text = trainmark("bench", *LAUNCH, *flags.split(), *volumes, "--dry-run").stdout
    taken = kubernetes.kubectl("create", "--dry-run=server", "--filename=-", "--output=json", text=text)
    pod = json.JSONDecoder().raw_decode(taken)[0]["spec"]["template"]["spec"]
    assert re.findall(r'^    "kind": "(\w+)"', taken, re.M) == ["Job", "Secret", "Service"]
    assert pod["nodeSelector"] == {"a": "n", "b": "0o7", "c": "1.10"}
    assert pod["volumes"][-1]["hostPath"]["path"] == odd and pod["imagePullSecrets"] == [{"name": "no"}]
    assert pod["containers"][0]["env"][-1] == {"name": "HF_HOME", "value": "/data/hub"}


def test_ctrl_c_while_a_pod_is_pending_deletes_the_job(kubernetes, cluster):
    running = start(kubernetes, "bench", *QUICK, "--pod-gpus", 99)
    wait_for(lambda: any(name.startswith("services/") for name in kubernetes.names()))
    cluster.harness().send_signal(signal.SIGINT)
    assert "Traceback" not in running.communicate()[1]
    assert [each["metadata"]["name"] for each in kubernetes.items("jobs")] == ["trainmark"]
