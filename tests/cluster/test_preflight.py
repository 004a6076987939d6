"""`trainmark doctor` and the quick preflight, on hosts made of namespaces."""

import sys
from pathlib import Path

import pytest
from commands import QUICK
from faults import given_cpu
from frameworks import require

from trainmark.launch.cluster.agents import Cluster, ask_all
from trainmark.launch.cluster.options import ClusterOptions
from trainmark.launch.cluster.remote_host import HostLost

TINY = ("--device-type", "cpu", "--model", "tiny", "--image-size", 32, "--batch-size", 8, "--duration", 1)


def errors(document):
    return [(each["code"], each["hosts"]) for each in document["findings"] if each["is_error"]]


def test_the_slow_link_is_named_beside_hosts_that_cannot_be_reached(cluster):
    with cluster.slowed("node2", "300mbit"):
        found = cluster.run("doctor", "--hosts", "node[1-3],stranger,nowhere", status=1)
    assert errors(found) == [("no_login", ["stranger"]), ("no_login", ["nowhere"]), ("slow_link", ["node2"])]
    assert "Host key verification failed" in found["findings"][0]["message"]
    # The link's limit is a bound that holds under any load.
    assert found["all_reduce"]["ranks"] == 3 and found["all_reduce"]["bus_bytes_per_second"] < 300e6 / 8


@pytest.mark.parametrize(("flags", "words"), [((), "A core of node2"), (("--deep", *TINY), "node2 trains")])
def test_the_host_that_is_short_of_cpu_is_named_and_not_its_link(cluster, flags, words):
    framework = require("paddle")  # it loads fastest, which counts at this pace
    with given_cpu(cluster.nodes["node1"]), given_cpu(cluster.nodes["node2"], 0.25):
        found = cluster.run("doctor", "--hosts", "node1,node2", "--framework", framework, *flags, status=1)
    assert errors(found) == [("slow_host", ["node2"])] and found["findings"][-1]["cause"].startswith(words)
    assert found["all_reduce"]["ranks"] == 2


def test_a_run_is_refused_with_the_host_that_has_other_data_and_the_link_that_is_cut(cluster, class_folders):
    data = cluster.give(class_folders, "damaged copy")
    cluster.nodes["node3"].run(f"rm '{data}/class 1/3.JPEG'")
    with cluster.cut("node2", "eth1"):
        flags = ("--hosts", "node[1-3]", "--data", data, "--interface", "eth1", "--require-rdma")
        lines = cluster.run("bench", *QUICK, *flags, status=1)["error"].splitlines()
    assert lines[1].startswith("  [different_data] node3: ") and "47 images" in lines[1]
    assert lines[2].startswith("  [link_down] The link of node2 is down on eth1")
    assert lines[3].startswith("  [no_rdma] node1, node2, node3: there is no InfiniBand or RoCE adapter")
    assert not Path("out").exists()


def test_a_host_whose_driver_is_stuck_is_given_up(tmp_path):
    (tmp_path / "pynvml.py").write_text(
        "import time\nNVMLError = OSError\nnvmlInit = lambda: time.sleep(600)\n"
    )
    options = ClusterOptions("local", 1, sys.executable, container=["env", f"PYTHONPATH={tmp_path}"])
    here = Cluster(options, print)
    try:
        here.connect()
        [answer] = ask_all(here.hosts, "facts", timeout_s=3)
    finally:
        here.close(0)
    assert isinstance(answer, HostLost) and "no answer in 3 s" in str(answer)


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (("--hosts", "node1,nowhere"), 1, "nowhere: ssh: Could not resolve hostname"),
        (("--hosts", "node1", "--host-python", "/no/python"), 1, "/no/python: not found"),
        (
            ("--hosts", "node1", "--container", 'sh -c \'"$0" -S "$@"\'', "--host-python", sys.executable),
            1,
            "lacks a package",
        ),
        (
            ("--hosts", "node1,node2", "--data", "/no/data"),
            2,
            "On every host: The data folder /no/data does not exist",
        ),
        (
            ("--hosts", "node1,node2", "--python", "/no/python"),
            2,
            "node1: '/no/python' is no Python interpreter",
        ),
    ],
)
def test_what_is_wrong_on_a_host_is_told_with_its_name(cluster, flags, status, words):
    assert words in cluster.run("bench", *QUICK, *flags, status=status)["error"]
