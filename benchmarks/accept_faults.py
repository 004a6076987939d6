"""`trainmark accept` with all its checks, on four hosts made of namespaces: healthy, and with planted faults.

It needs root. Exits 1 unless each fault is named, and no healthy host with it.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from clusters import NODES, Cluster
from faults import flipping_bits, given_cpu, kill_host
from hardware import rising_errors, servers_on

FLAGS = (
    "accept",
    "--hosts=node[1-4]",
    "--device-type=cpu",
    "--image-size=32",
    "--batch-size=4",
    "--duration=20",
)


def healthy(cluster: Cluster, stack: contextlib.ExitStack) -> tuple[list[str], set[str]]:
    """Like the others, it plants its faults, and returns its flags and the hosts to be named."""
    return ["--model=tiny"], set()


def slow(cluster: Cluster, stack: contextlib.ExitStack) -> tuple[list[str], set[str]]:
    stack.enter_context(given_cpu(cluster.nodes["node2"], 0.25))
    stack.enter_context(cluster.slowed("node3", "300mbit"))
    return ["--model=tiny"], {"node2", "node3"}


def limited(cluster: Cluster, stack: contextlib.ExitStack) -> tuple[list[str], set[str]]:
    for name in NODES:
        stack.enter_context(cluster.slowed(name, "500mbit"))
    return ["--model=tiny"], set(NODES)


def broken(cluster: Cluster, stack: contextlib.ExitStack) -> tuple[list[str], set[str]]:
    """Rising counters on node2 and flipped bits on node3. node4 is killed while it trains."""
    flags, servers = stack.enter_context(servers_on(cluster))
    stack.enter_context(rising_errors(servers["node2"]))
    return [*flags, "--model", stack.enter_context(flipping_bits(cluster, rank=2))], {
        "node2",
        "node3",
        "node4",
    }


def main() -> int:
    cases = {each.__name__: each for each in (healthy, slow, limited, broken)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=cases, help="only this (default: all)")
    parser.add_argument("--out", type=Path, required=True, help="a new folder, for each case's results")
    options, is_right = parser.parse_args(), True
    options.out.mkdir(parents=True, exist_ok=True)
    os.chdir(options.out)
    with (
        tempfile.TemporaryDirectory(prefix="hosts-") as root,
        contextlib.closing(Cluster(Path(root))) as cluster,
    ):
        for name in options.case or cases:
            began = time.monotonic()
            with contextlib.ExitStack() as stack:
                flags, faulty = cases[name](cluster, stack)
                running = cluster.start(*FLAGS, *flags, "--out", name)
                if name == "broken":
                    kill_host(cluster, "node4", name, during="measure")
                output, errors = running.communicate()
            if "checks" not in (verdict := json.loads(output or "{}")):
                sys.exit(errors)
            failed: dict[str | None, set[str]] = {}
            for row in verdict["checks"]:
                if row["status"] == "fail":
                    failed.setdefault(row["host"], set()).add(f"{row['name']} ({row['basis']})")
            is_named = failed.keys() - {None} == faulty and verdict["passed"] == (not faulty)
            is_right &= is_named
            seconds, word = time.monotonic() - began, "right" if is_named else "WRONG"
            print(f"{name}: {word}, {seconds:.0f} s, drain {verdict['drain']}")
            for host, names in failed.items():
                print(f"  {host or 'the cluster'}: {', '.join(sorted(names))}", flush=True)
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
