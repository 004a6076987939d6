"""Seeded verdicts of `trainmark accept`, of any number of hosts, with nothing run."""

import itertools
import random
from dataclasses import replace

from trainmark.analysis.accept.figures import judge_figures
from trainmark.results.acceptance import ACCEPTANCE_FILE, VERDICT_FILE, Acceptance, EarlierFailure
from trainmark.results.acceptance_store import AcceptInvocation, Subject
from trainmark.results.reading import INVOCATION_FILE, INVOCATIONS
from trainmark.runners.accept.verdict import draining_rows
from trainmark.spec.acceptance import (
    FAIL,
    NOT_TESTED,
    PASS,
    Criteria,
    Curve,
    Figure,
    Limit,
    Link,
    Measurement,
    Row,
)
from trainmark.spec.inventory import Adapter, GpuInventory, HostInventory, PcieLink, Port
from trainmark.util.files import write_record
from trainmark.util.messages import Diagnostic, msg

GPU = "NVIDIA H100 80GB HBM3"
STARTED, ENDED = "2026-03-02T09:00:00+00:00", "2026-03-02T09:31:10+00:00"
TITLES = {
    "preflight": "Preflight",
    "inventory": "Inventory",
    "health": "Health",
    "device": "Each device",
    "sdc": "Silent data corruption",
    "training": "Training on each host",
    "collectives": "Collectives",
    "scaling": "Scaling",
    "storage": "Storage",
}
ROW_TITLES = {"gemm": "GEMM", "pair": "All-reduce between two hosts", "efficiency": "Scaling efficiency"}
CRITERIA = Criteria({"throughput": Limit(15_000, msg("{} in {}", "min_throughput", "contract.toml"))})
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
SIZES = [2**power for power in range(12, 31, 3)]


def verdict(count=4, *, faults=True, gemm=660.0, devices=8, seed=0, names=None, **changes):
    """With `faults`, the second host has a slow device, the third a slow link, and the last wrong results."""
    noise = random.Random(seed)
    hosts = names or [f"node{number:0{len(str(count)) + 1}}" for number in range(1, count + 1)]
    slow, cut, wrong = (hosts[1 % count], hosts[2 % count], hosts[-1]) if faults else (None,) * 3

    def judged(figures):
        again = [
            replace(each, value=each.value * 1.01)
            for each in figures
            if each.host == slow and each.device == 1
        ]
        return judge_figures([Measurement(figures), Measurement(again, is_retry=True)], CRITERIA)

    def figure(name, host, device, value, unit, conditions, reference=None, peer=None):
        return Figure(
            name, host, device, value * noise.gauss(1, 0.012), unit, conditions, 0.1, reference, peer
        )

    sheet = Limit(495.0, "50% of the data sheet's 989 TFLOP/s")
    gemms = [
        figure(
            "gemm",
            host,
            index,
            gemm * (0.7 if (host, index) == (slow, 1) else 1),
            "TFLOP/s",
            f"{GPU}, bf16",
            sheet,
        )
        for host, index in itertools.product(hosts, range(devices))
    ]
    pairs = [(hosts[index], hosts[index + gap]) for gap in (1, 2) for index in range(count - gap)]
    rated = Limit(240.0, "60% of the links' rated 400 GB/s")
    busses = [
        figure("pair", a, None, 95 if cut in (a, b) else 365, "GB/s", "1 GiB", rated, b) for a, b in pairs
    ]
    links = [Link("pair", each.host, each.peer, each.value, each.unit, each.value < 240) for each in busses]
    busses = [replace(each, drains=each.host == cut) for each in busses]
    efficiency = Figure(
        "efficiency", None, None, 0.93, "", "ResNet-50", None, Limit(0.8, "a published result")
    )
    by_check = {
        "preflight": [Row("preflight", host, None, PASS, "It answers.") for host in hosts],
        "inventory": [Row("inventory", host, None, PASS, "It is like the others.") for host in hosts],
        "health": [Row("health", host, None, PASS, "No error counter rose.") for host in hosts],
        "device": [replace(row, drains=True) for row in judged(gemms)],  # a low `gemm` then drains all hosts
        "sdc": [
            Row("sdc", host, index, FAIL, "Its gradients differ from those of the other devices in step 3.")
            if (host, index) == (wrong, 0)
            else Row("sdc", host, index, PASS, "Its results agree with the other devices'.")
            for host, index in itertools.product(hosts, range(devices))
        ],
        "training": judged(
            [figure("throughput", host, None, 19_000, "images/s", "ResNet-50") for host in hosts]
        ),
        "collectives": judged(busses),
        "scaling": judged([efficiency]),
        "storage": [Row("storage", host, None, NOT_TESTED, msg("--checks left it out.")) for host in hosts],
    }
    by_check["health"] += [Row("dcgm", host, None, NOT_TESTED, "dcgmi is not installed.") for host in hosts]
    rows = [replace(row, check=name) for name, own in by_check.items() for row in own]
    drained = draining_rows(rows, hosts)
    titles = TITLES | ROW_TITLES | {"dcgm": "DCGM's diagnosis", "throughput": "Training throughput"}
    made = Acceptance(
        passed=not any(row.status == FAIL for row in rows),
        complete=True,
        drain=list(drained),
        drain_reasons={
            host: msg("{}: {}", titles[own[0].name], own[0].reason) for host, own in drained.items()
        },
        drain_commands=[
            f"scontrol update NodeName={host} State=DRAIN Reason='trainmark accept: {own[0].name}'"
            for host, own in drained.items()
        ],
        checks=rows,
        started=STARTED,
        ended=ENDED,
        level="standard",
        hosts=hosts,
        launcher="slurm",
        command=["trainmark", "accept", "contract.toml", "--level", "standard", "--launcher", "slurm"],
        version="1.0",
        criteria=CRITERIA,
        titles=TITLES,
        row_titles=titles,
        units={"throughput": "samples/s"},
        versions={"torch": "2.6.0", "driver": "570.86"},
        tags={"order": "4711"},
        warnings=[Diagnostic("few_cores", "A host has 2 cores for each device.", "Add cores.")],
        inventories=[_inventory(host, devices, host == slow, noise) for host in hosts],
        curves=[
            _curve(
                name,
                scope,
                group,
                peak * (0.26 if scope == "pair" and cut in group else 1) * (1 - 0.12 * index),
            )
            for index, name in enumerate(COLLECTIVES)
            for scope, peak, groups in (
                ("host", 470, zip(hosts)),
                ("pair", 370, pairs),
                ("cluster", 340, [hosts]),
            )
            for group in groups
        ],
        links=links,
    )
    return replace(made, **changes)


def repaired(count=4):
    """A pass, after a round that failed."""
    before = verdict(count)
    earlier = [EarlierFailure("2026-03-01T17:00:00+00:00", row) for row in before.failures]
    return verdict(count, faults=False, earlier_failures=earlier, retested=before.drain)


def stored(folder, made):
    (place := folder / INVOCATIONS / "001").mkdir(parents=True)
    write_record(folder / ACCEPTANCE_FILE, Subject({}))
    write_record(place / INVOCATION_FILE, AcceptInvocation(STARTED, made.command, 1, made.hosts, []))
    write_record(place / VERDICT_FILE, made)
    return folder


def _curve(collective, scope, hosts, peak_gb):
    seconds = [3e-5 + size / (peak_gb * 1e9) for size in SIZES]
    rates = [size / each for size, each in zip(SIZES, seconds, strict=True)]
    return Curve(collective, scope, list(hosts), 8 * len(hosts), SIZES, seconds, rates)


def _inventory(host, devices, is_odd, noise):
    def gpu(index):
        uuid = "GPU-" + "-".join(f"{noise.getrandbits(4 * digits):0{digits}x}" for digits in (8, 4, 4, 4, 12))
        link, serial = PcieLink(f"0000:{24 + 16 * index:x}:00.0", 16, 5), str(noise.randrange(10**12, 10**13))
        watts = 500.0 if is_odd and index == 1 else 700.0
        own = GpuInventory(
            index, GPU, uuid, serial, "692-2G520-0200-000", "96.00.74.00.01", 80 * 2**30, watts
        )
        return replace(own, pcie=link, nvlinks_up=list(range(18)))

    port = Port("mlx5_0:1", "InfiniBand", "ACTIVE", True, 400.0, "4X NDR")
    adapter = Adapter(
        "mlx5_0", True, "MT4129", firmware="28.39.1002", address="a088:c203:0011:2233", ports=[port]
    )
    gpus = list(map(gpu, range(devices)))
    return HostInventory(
        host, cpu="Xeon 8480C", logical_cpus=224, kernel="6.8.0", gpus=gpus, adapters=[adapter]
    )
