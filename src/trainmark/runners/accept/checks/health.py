"""The inventory, the error counters around the load, and DCGM's diagnosis. Agents do all of it."""

from dataclasses import replace

from trainmark.analysis.accept import dcgm, health, inventory
from trainmark.launch.cluster.remote_host import REPLY_TIMEOUT_S
from trainmark.runners.accept.check import Check, Evidence
from trainmark.runners.accept.fleet import Fleet, not_tested
from trainmark.spec.acceptance import NOT_TESTED, Measurement, Row
from trainmark.spec.cluster import HostRecord
from trainmark.spec.health import DcgmOutput, HealthSnapshot
from trainmark.spec.inventory import HostInventory
from trainmark.spec.levels import QUICK, SOAK, STANDARD
from trainmark.util.messages import msg

_DCGM_LEVELS = {QUICK: 1, STANDARD: 2, SOAK: 3}
_DCGM_LIMITS_S = {1: 300.0, 2: 1200.0, 3: 5400.0}


def _take_inventory(fleet: Fleet, hosts: list[str]) -> Measurement:
    answers, errors = fleet.ask(hosts, "inventory", HostInventory)
    found = []
    for name, own in answers.items():
        record = fleet.records[name]
        gpus = [
            replace(gpu, device=_device(record, gpu.pcie.bus_id if gpu.pcie else "", gpu.index))
            for gpu in own.gpus
        ]
        environments = record.environments.values()
        versions = next((each.host.versions | each.framework.versions for each in environments), {})
        found.append(replace(own, host=name, gpus=gpus, versions=versions))
    rows = [*inventory.judge_inventories(found), *_unanswered(inventory.NAME, errors)]
    return Measurement(rows=rows, warnings=inventory.inventory_warnings(found), inventories=found)


def _take_snapshots(fleet: Fleet, hosts: list[str]) -> Measurement:
    answers, errors = fleet.ask(hosts, "health", HealthSnapshot)
    snapshots, loaded = [], set(fleet.fit if fleet.has_load else ())
    for name, own in answers.items():
        gpus = [replace(gpu, device=_device(fleet.records[name], gpu.bus_id, gpu.device)) for gpu in own.gpus]
        snapshots.append(replace(own, host=name, gpus=gpus, takes_load=name in loaded))
    return Measurement(rows=_unanswered(health.NAME, errors), health=snapshots)


def _judge_snapshots(evidence: Evidence) -> list[Row]:
    return health.judge_health(one for each in evidence.measurements for one in each.health)


def _run_dcgm(fleet: Fleet, hosts: list[str]) -> Measurement:
    rows, levels, fit = [], dict[int, list[str]](), set(fleet.fit)
    for name in hosts:
        record = fleet.records[name]
        if record.facts.gpu_loads or any(each.host.installed_gpus for each in record.environments.values()):
            # Only the first level loads no GPU, and so leaves another's job alone.
            is_free = name in fit and not any(each.processes for each in record.facts.gpu_loads)
            levels.setdefault(_DCGM_LEVELS[fleet.level] if is_free else 1, []).append(name)
        else:
            rows += not_tested(dcgm.NAME, [name], msg("It shows no NVIDIA GPU for DCGM to test."))
    for level, names in levels.items():
        limit_s = _DCGM_LIMITS_S[level]
        answers, errors = fleet.ask(
            names, "dcgm", DcgmOutput, limit_s + REPLY_TIMEOUT_S, level=level, limit_s=limit_s
        )
        rows += [row for name, output in answers.items() for row in dcgm.judge_dcgm(name, level, output)]
        rows += _unanswered(dcgm.NAME, errors)
    return Measurement(rows=rows)


def _device(record: HostRecord, bus_id: str, index: int | None) -> int | None:
    """A GPU's index as the other checks count it. NVML's own ignores CUDA_VISIBLE_DEVICES."""
    seen = next(([gpu.bus_id for gpu in each.framework.gpus] for each in record.environments.values()), [])
    return index if not any(seen) else seen.index(bus_id) if bus_id in seen else None


def _unanswered(name: str, errors: dict[str, str]) -> list[Row]:
    return [
        Row(name, host, None, NOT_TESTED, msg("The host could not be read: {}", error))
        for host, error in errors.items()
    ]


CHECKS = (
    Check(inventory.NAME, msg("Inventory"), _take_inventory, "fleet", (), inventory.TITLES, runs_ranks=False),
    Check(
        health.NAME,
        msg("Health"),
        _take_snapshots,
        "fleet",
        row_titles=health.TITLES,
        judge=_judge_snapshots,
        runs_ranks=False,
        surrounds_load=True,
    ),
    # After the first snapshot, so that the errors which its load brings out are counted.
    Check(dcgm.NAME, msg("DCGM diagnosis"), _run_dcgm, "host", runs_ranks=False),
)
