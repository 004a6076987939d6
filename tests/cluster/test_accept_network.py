"""The network checks of `trainmark accept`, on hosts made of namespaces."""

from trainmark.spec.collectives import SWEPT

TINY = ("--device-type", "cpu", "--model", "tiny", "--image-size", 32, "--batch-size", 4, "--duration", 2)


def test_a_gigabit_limit_on_every_host_fails_against_the_rated_speed(cluster):
    with cluster.slowed("node1", "1gbit"), cluster.slowed("node2", "1gbit"):
        found = cluster.run("accept", "--hosts", "node1,node2", "--checks", "network,pairs", *TINY, status=1)
    failed = [row for row in found["checks"] if row["status"] == "fail"]
    assert {(row["name"], row["host"], row["basis"]) for row in failed} == {
        (name, host, "reference")
        for name in ("network", "tcp_send", "tcp_receive")
        for host in ("node1", "node2")
    }
    assert found["drain"] == [] and "rated at 10.0 Gb/s" in failed[0]["reason"]
    assert [row["status"] for row in found["checks"] if row["name"] == "pair_results"] == ["pass"] * 2
    assert [each["collective"] for each in found["curves"]] == list(SWEPT)
    # The link's limit, with its burst, is a bound that holds under any load.
    assert all(0 < each["bus_bytes_per_second"][-1] < 1.2e9 / 8 for each in found["curves"])
