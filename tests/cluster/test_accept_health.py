from clusters import NODES
from hardware import rising_errors, servers_on


def test_rising_counters_drain_their_host_and_no_other(cluster):
    flags = "--device-type cpu --model tiny --image-size 32 --batch-size 4 --duration 1 --out out"
    with servers_on(cluster) as (hardware, servers), rising_errors(servers["node2"]):
        hosts = ("--hosts", ",".join(NODES[:2]), "--host-python", __import__("sys").executable)
        checks = ("--checks", "inventory,health,dcgm")
        verdict = cluster.run("accept", *flags.split(), *hosts, *hardware, *checks, status=1)
    import json; json.dump(verdict, open("/tmp/health/v.json", "w"), indent=1)
    assert verdict["drain"] == ["node2"]
