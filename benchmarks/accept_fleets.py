"""How often `accept` drains a healthy simulated fleet or misses a slow device, and how its cost grows.

A fleet has 1,024 devices with five figures each. Exits 1 if over 1 % of healthy fleets drain a host, or if
a device that is 15 % slow in one figure is found in under 99 % of fleets.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path

from trainmark.analysis.accept.figures import judge_figures
from trainmark.report.acceptance import outputs
from trainmark.spec.acceptance import FAIL, Criteria

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from simulated_fleet import Simulation

# The noise of each measurement, and the lasting spread between devices.
KINDS = {"2 % noise": (0.02, 0.0), "2 % between devices": (0.0, 0.02)}


def failures(fleet: Simulation) -> set[tuple[str, str, int]]:
    """After the second try, as the runner makes it."""

    def failed(*measurements) -> set:
        rows = judge_figures(measurements, Criteria())
        return {(row.name, row.host, row.device) for row in rows if row.status == FAIL}

    first = fleet.measure(list(fleet.hosts))
    if not (suspects := {host for _, host, _ in failed(first)}):
        return set()
    return failed(first, replace(fleet.measure(sorted(suspects)), is_retry=True))


def growth(hosts: int) -> tuple[float, int]:
    """The seconds and the peak bytes of storing, judging and reporting."""

    def work() -> None:
        with tempfile.TemporaryDirectory() as out, contextlib.redirect_stderr(io.StringIO()):
            verdict = Simulation(hosts, 8, noise=0.02, speeds={("node2", 0): 0.8}).accept(out)
            outputs.write_files(verdict, Path(out))

    began = time.process_time()
    work()
    seconds = time.process_time() - began
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fleets", type=int, default=500, help="of each kind (default: 500)")
    parser.add_argument("--hosts", default="32,128,512", help="to time (default: %(default)s)")
    options, is_met = parser.parse_args(), True
    for kind, (noise, spread) in KINDS.items():
        drained = found = 0
        for seed in range(options.fleets):
            failed = failures(Simulation(128, 8, noise, spread, seed, speeds={("node7", 3): 0.85}))
            drained += any(place != ["node7", 3] for _, *place in failed)
            found += ("gemm", "node7", 3) in failed
        print(f"{kind}: of {options.fleets} fleets, {drained} drain a healthy host, {found} find the device")
        is_met &= drained <= 0.01 * options.fleets and found >= 0.99 * options.fleets
    growth(2)  # it imports the libraries
    for hosts in map(int, options.hosts.split(",")):
        seconds, peak = growth(hosts)
        print(f"{hosts:5} hosts of 8 devices: {seconds:5.1f} s, {peak / 1e6:4.0f} MB")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
