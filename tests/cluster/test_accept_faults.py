"""`trainmark accept` on four hosts made of namespaces, with faults planted."""

from pathlib import Path

from clusters import require
from faults import flipping_bits, kill_host
from hardware import rising_errors, servers_on

SMALL = ("--device-type", "cpu", "--image-size", 32, "--batch-size", 4, "--duration", 2)


def failures(verdict):
    return {(row["host"], row["name"], row["device"]) for row in verdict["checks"] if row["status"] == "fail"}


def test_rising_counters_a_flipped_bit_and_a_killed_host_are_named_and_then_repaired(cluster):
    command = ("accept", "--hosts", "node[1-4]", *SMALL, "--checks", "inventory,health,sdc", "--out", "out")
    with servers_on(cluster) as (flags, servers):
        with flipping_bits(cluster, rank=2) as model, rising_errors(servers["node2"]):
            running = cluster.start(*command, *flags, "--model", model)
            kill_host(cluster, "node4", "out", during="sdc")
            verdict = cluster.finish(running, status=1)
        assert verdict["drain"] == ["node2", "node3", "node4"] and verdict["complete"]
        assert failures(verdict) == {
            ("node2", "ecc", 1),
            ("node2", "xid", 0),
            ("node2", "network_errors", None),
            ("node3", "sdc", 0),
            ("node4", "preflight", None),
        }
        assert "NodeName=node3 State=DRAIN" in Path("out/report.html").read_text()

        verdict = cluster.finish(cluster.start(*command, *flags, "--model", model, "--hosts", "node1,node3"))
    assert verdict["passed"] and verdict["retested"] == ["node3"]
    assert len(list(Path("out/invocations/002/runs").iterdir())) == 1
    assert ("node3", "sdc") in {
        (each["row"]["host"], each["row"]["name"]) for each in verdict["earlier_failures"]
    }


def test_a_slow_link_is_named_and_an_unreachable_host_stops_nobody(cluster):
    command = ("accept", "--hosts", "node[1-3],nowhere", *SMALL, "--model", "tiny", "--checks", "network")
    with cluster.slowed("node3", "100mbit"):
        verdict = cluster.run(*command, status=1)
    assert verdict["drain"] == ["node3", "nowhere"]
    assert {host for host, *_ in failures(verdict)} == {"node3", "nowhere"}


def test_the_others_go_on_although_mpirun_ends_them_with_a_dead_host(cluster):
    require("mpirun")
    command = ("accept", "--hosts", "node1,nowhere,node2,node3", "--launcher", "mpi", *SMALL)
    running = cluster.start(*command, "--model", "tiny", "--checks", "sdc", "--out", "out")
    kill_host(cluster, "node2", "out", during="sdc", for_good=True)
    try:
        verdict = cluster.finish(running, status=1)
    finally:
        cluster.start_sshd(cluster.nodes["node2"])
    assert failures(verdict) == {(host, "preflight", None) for host in ("nowhere", "node2")}
    assert verdict["drain"] == ["nowhere", "node2"]
    passed = [row["host"] for row in verdict["checks"] if (row["name"], row["status"]) == ("sdc", "pass")]
    assert sorted(passed) == ["node1", "node3"]
