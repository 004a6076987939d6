"""Judging a host's health from all its snapshots. What could not be read, or was read once, never passes."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from trainmark.analysis.accept import counters as c
from trainmark.analysis.accept.counters import RULES, Reading, Rule, change_of
from trainmark.analysis.accept.inventory import gpu_name, link_faults, unlisted_gpus, unreachable_gpu
from trainmark.analysis.accept.xids import XID, judge_xids
from trainmark.spec.acceptance import FAIL, NOT_TESTED, PASS, Row
from trainmark.spec.cluster import name_some
from trainmark.spec.health import (
    HARDWARE_SLOWDOWN,
    HARDWARE_THERMAL,
    POWER_BRAKE,
    SOFTWARE_THERMAL,
    GpuHealth,
    HealthSnapshot,
)
from trainmark.util.messages import join, msg

NAME, PRESENCE, THROTTLING, PCIE_UNDER_LOAD = "health", "gpu_presence", "throttling", "pcie_under_load"
TITLES = {
    NAME: msg("Health"),
    PRESENCE: msg("GPUs stay reachable"),
    XID: msg("Xid errors"),
    c.ECC: msg("GPU ECC errors"),
    c.REMAPPING: msg("Row remapping"),
    THROTTLING: msg("Throttling"),
    PCIE_UNDER_LOAD: msg("PCIe link under load"),
    c.PCIE_ERRORS: msg("PCIe errors"),
    c.NVLINK_ERRORS: msg("NVLink errors"),
    c.NETWORK_ERRORS: msg("Network errors"),
    c.MEMORY_ERRORS: msg("Host memory errors"),
}
_REMEDIES = {
    c.ECC: msg("Reset the GPU, and replace it if errors recur."),
    c.REMAPPING: msg("Reset the GPU. Replace it if a remapping has failed, or if more rows follow."),
    c.PCIE_ERRORS: msg("Reseat the device, and check its riser and cables."),
    c.NVLINK_ERRORS: msg("Reset the GPUs, and have the baseboard or the bridge checked if errors recur."),
    c.NETWORK_ERRORS: msg("Check its cable and the switch's port."),
    c.MEMORY_ERRORS: msg("Replace the memory module."),
}
_SLOWDOWNS = {
    HARDWARE_THERMAL: msg("hardware thermal slowdown"),
    POWER_BRAKE: msg("the power brake"),
    HARDWARE_SLOWDOWN: msg("hardware slowdown"),
    SOFTWARE_THERMAL: msg("software thermal slowdown"),
}
# NVML may show a slowdown for a moment while clocks change, and a healthy GPU may touch its thermal target.
_MIN_SLOWDOWN_S, _MAX_THERMAL_SHARE = 1.0, 0.01


@dataclass(frozen=True)
class _Part:
    name: str
    device: int | None
    readings: list[Reading]  # one for each snapshot
    is_gpu: bool = False

    @functools.cached_property
    def counted(self) -> set[str]:
        return set().union(*(each.counters for each in self.readings))


def judge_health(snapshots: Iterable[HealthSnapshot]) -> list[Row]:
    """Each fault has a row, and a test without any has one for the host."""
    hosts: dict[str, list[HealthSnapshot]] = {}
    for snapshot in snapshots:
        hosts.setdefault(snapshot.host, []).append(snapshot)
    rows, lacking = [], {}
    for host, own in hosts.items():
        found = _host_rows(own)
        rows += found or [Row(NAME, host, None, NOT_TESTED, msg("It has no error counter that can be read."))]
        lacking[host] = {c.NETWORK_ERRORS, c.MEMORY_ERRORS, XID} - {row.name for row in found}
    # One row for all the hosts that have no such thing.
    reasons = {
        XID: msg("There is no NVIDIA GPU, so no Xid, ECC, throttling or NVLink check ran."),
        c.NETWORK_ERRORS: msg("No network adapter shows error counters, as in a container's own network."),
        c.MEMORY_ERRORS: msg("The kernel has no EDAC counters, as in a virtual machine."),
    }
    for test, reason in reasons.items():
        if names := [host for host, tests in lacking.items() if test in tests]:
            name = NAME if test == XID else test
            rows.append(Row(name, None, None, NOT_TESTED, msg("On {}: {}", name_some(names), reason)))
    return rows


def _host_rows(snapshots: Sequence[HealthSnapshot]) -> list[Row]:
    host, gpus = snapshots[0].host, _gpu_histories(snapshots)
    parts = [
        _Part(name, device, _readings(snapshots, [each.counters if each else {} for each in history]), True)
        for (name, device), history in gpus.items()
    ]
    for name in dict.fromkeys(name for each in snapshots for name in each.counters):
        parts.append(
            _Part(name, None, _readings(snapshots, [each.counters.get(name, {}) for each in snapshots]))
        )
    rows = []
    if any(each.gpus or each.gpu_error for each in snapshots):
        rows += [*_presence(snapshots), *judge_xids(snapshots)]
    for test in _REMEDIES:
        rows += _counter_rows(host, test, parts)
    if gpus:
        rows += [*_throttling(snapshots, gpus), *_links_under_load(host, gpus)]
    if len(snapshots) < 2:
        reason = msg("It was read only once, and not both before and after the load.")
    elif not any(each.takes_load for each in snapshots):
        reason = msg("The host ran no load: it failed the preflight, or --checks left the load out.")
    else:
        return rows
    return [replace(row, status=NOT_TESTED, reason=reason) if row.status == PASS else row for row in rows]


_Histories = dict[tuple[str, int | None], list[GpuHealth | None]]


def _gpu_histories(snapshots: Sequence[HealthSnapshot]) -> _Histories:
    """By name and index, each GPU in every snapshot. They are followed by UUID, since one may be swapped."""
    by_uuid = [{gpu.uuid: gpu for gpu in each.gpus if not gpu.error} for each in snapshots]
    known = {uuid: gpu for each in by_uuid for uuid, gpu in each.items()}
    places = [(gpu.bus_id, gpu.device) for gpu in known.values()]
    return {
        (
            gpu_name(None, uuid if places.count((gpu.bus_id, gpu.device)) > 1 else gpu.bus_id or uuid),
            gpu.device,
        ): [each.get(uuid) for each in by_uuid]
        for uuid, gpu in known.items()
    }


def _readings(snapshots: Sequence[HealthSnapshot], counters: list[dict[str, int]]) -> list[Reading]:
    return [Reading(each.boot_id, each.uptime_s, own) for each, own in zip(snapshots, counters, strict=True)]


def _presence(snapshots: Sequence[HealthSnapshot]) -> list[Row]:
    host, faults = snapshots[0].host, {}
    for gpu in (gpu for each in snapshots for gpu in each.gpus):
        name = gpu_name(gpu.device, gpu.bus_id)
        if gpu.error:
            faults[name] = gpu.device, unreachable_gpu(name, gpu.error)
        elif gpu.counters.get("recovery_action"):
            faults[name] = gpu.device, msg("The driver asks for a reset or a reboot to recover {}.", name)
    for before, after in pairwise(snapshots):
        left = {gpu.uuid for gpu in after.gpus}
        for gpu in before.gpus if len(after.gpus) < len(before.gpus) else ():
            if gpu.uuid not in left:
                name = gpu_name(gpu.device, gpu.bus_id)
                faults[name] = gpu.device, unreachable_gpu(name, msg("it vanished during the test"))
    if faults:
        return [
            Row(PRESENCE, host, device, FAIL, why, conditions=name) for name, (device, why) in faults.items()
        ]
    if error := next((each.gpu_error for each in snapshots if each.gpu_error), None):
        return [Row(PRESENCE, host, None, NOT_TESTED, unlisted_gpus(error))]
    return [
        Row(
            PRESENCE,
            host,
            None,
            PASS,
            msg("The driver reached every GPU, {:,} in all.", len(snapshots[-1].gpus)),
        )
    ]


def _counter_rows(host: str, test: str, parts: Sequence[_Part]) -> list[Row]:
    rules = {name: rule for name, rule in RULES.items() if rule.test == test}
    faults, doubts, notes, count, silent = [], [], list[str](), 0, []
    for part in parts:
        found = [*_lost_links(host, test, part)] if test in (c.NVLINK_ERRORS, c.NETWORK_ERRORS) else []
        if part.counted.isdisjoint(rules) and _should_count(test, part):
            silent.append(part.name)
        for name in (name for name in rules if name in part.counted):
            change, count = change_of(name, rules[name], part.readings), count + 1
            if fault := _fault(host, part, name, rules[name], change):
                found.append(fault)
            elif change.is_saturated:
                doubts.append(
                    msg("{} of {} is at its maximum. Reset it with `perfquery -R`.", name, part.name)
                )
            elif change.has_gap:
                doubts.append(msg("{} of {} was reset, or could not be read every time.", name, part.name))
            elif change.rise:
                notes.append(msg("{} of {} by {:,}", name, part.name, change.rise))
        faults += found
    if faults:
        return faults
    if silent:
        doubts.append(msg("There is no such counter on {}.", name_some(silent)))
    if doubts:
        return [Row(test, host, None, NOT_TESTED, join(" ", doubts[:3]))]
    if notes:
        return [Row(test, host, None, PASS, msg("Counters rose within their limits: {}.", name_some(notes)))]
    if not count:
        return []
    seconds = parts[0].readings[-1].uptime_s - parts[0].readings[0].uptime_s
    return [Row(test, host, None, PASS, msg("None of {:,} counter(s) rose in {:,.0f} s.", count, seconds))]


def _fault(host: str, part: _Part, name: str, rule: Rule, change: c.Change) -> Row | None:
    measured, limit = change.rise, 0.0
    if rule.blames == "note":
        return None
    if change.too_fast and rule.per_minute:
        measured, seconds = change.too_fast
        limit = rule.per_minute * max(1.0, seconds / 60)
        cause = msg(
            "{} of {} rose by {:,} in {:,.0f} s, and {:,g} a minute are allowed.",
            *(name, part.name, measured, seconds, rule.per_minute),
        )
    elif change.too_fast:
        cause = msg("{} of {} rose by {:,} during the test.", name, part.name, measured)
    elif rule.must_be_zero and change.highest:
        measured, cause = (
            change.highest,
            msg("{} of {} is {:,}, and must be 0.", name, part.name, change.highest),
        )
    else:
        return None
    remedy = _REMEDIES[rule.test] if rule.blames == "host" else msg("Check the fabric for congestion.")
    row = Row(rule.test, host, part.device, FAIL, join(" ", [cause, remedy]), measured=measured, limit=limit)
    return replace(row, unit="errors", conditions=f"{part.name} {name}", drains=rule.blames == "host")


def _should_count(test: str, part: _Part) -> bool:
    if test == c.NVLINK_ERRORS:
        return any(each.counters.get("nvlinks_up") for each in part.readings)
    if test == c.NETWORK_ERRORS:
        return any(each.counters.get("inactive") == 0 for each in part.readings)
    return part.is_gpu and test != c.MEMORY_ERRORS


def _lost_links(host: str, test: str, part: _Part) -> Iterator[Row]:
    """A GPU that is gone has its own row. An interface that is gone may have moved to a container."""
    is_rdma = ":" in part.name
    for before, after in pairwise(each.counters for each in part.readings):
        if test == c.NVLINK_ERRORS and after and after.get("nvlinks_up", 0) < before.get("nvlinks_up", 0):
            cause = msg("An NVLink of {} went down during the test.", part.name)
        elif test == c.NETWORK_ERRORS and before.get("inactive") == 0 and after.get("inactive", is_rdma):
            cause = msg("Port {} went down during the test.", part.name)
        else:
            continue
        yield Row(test, host, part.device, FAIL, join(" ", [cause, _REMEDIES[test]]), conditions=part.name)
        return


def _throttling(snapshots: Sequence[HealthSnapshot], gpus: _Histories) -> list[Row]:
    host, faults, unknown, hottest = snapshots[0].host, [], [], 0
    for (name, device), history in gpus.items():
        watches = [each.watch for each in history if each]
        readings = _readings(snapshots, [each.counters if each else {} for each in history])
        busy_s = sum(each.busy_s for each in watches)
        hottest = max(hottest, *(each.hottest_c or 0 for each in watches))
        if not busy_s or not any(each.slowed_s for each in watches):
            unknown.append(name)
        for cause, title in _SLOWDOWNS.items():
            # The driver's counter is in nanoseconds, and also has what happened between two samples.
            counted_s = change_of(cause, Rule(THROTTLING), readings).rise / 1e9
            slowed_s = max(counted_s, sum(each.slowed_s.get(cause, 0.0) for each in watches))
            limit_s = max(_MIN_SLOWDOWN_S, _MAX_THERMAL_SHARE * busy_s if cause == SOFTWARE_THERMAL else 0.0)
            if slowed_s > limit_s:
                reason = msg(
                    "{} was held back by {} for {:,.1f} s. Check its cooling and its power supplies.",
                    *(name, title, slowed_s),
                )
                row = Row(THROTTLING, host, device, FAIL, reason, measured=slowed_s, unit="s", limit=limit_s)
                faults.append(replace(row, conditions=name))
                break
    if faults:
        return faults
    if unknown:
        reason = msg("{} had no load, or does not say what limits its clocks.", name_some(unknown))
        return [Row(THROTTLING, host, None, NOT_TESTED, reason)]
    peak = msg("The hottest GPU reached {} °C.", hottest) if hottest else None
    reason = join(" ", [msg("Neither heat nor a hardware slowdown held a GPU back under load."), peak])
    return [Row(THROTTLING, host, None, PASS, reason)]


def _links_under_load(host: str, gpus: _Histories) -> list[Row]:
    faults, unknown, count = {}, [], 0
    for (name, device), history in gpus.items():
        seen = [each for each in history if each]
        if any(each.counters.get("c2c_links") for each in seen):
            continue
        links, count = [each.watch.pcie for each in seen if each.watch.pcie], count + 1
        if not any(each.rated_width and each.rated_generation and each.slot_generation for each in links):
            unknown.append(name)
        for link in links:
            for row in link_faults(host, device, name, link):
                faults[name, row.unit] = replace(row, name=PCIE_UNDER_LOAD)
    if faults or not count:
        return list(faults.values())
    if unknown:
        reason = msg("{} had no load, or does not show its link.", name_some(unknown))
        return [Row(PCIE_UNDER_LOAD, host, None, NOT_TESTED, reason)]
    reason = msg("Every GPU's link reached its width, and the generation that its slot allows.")
    return [Row(PCIE_UNDER_LOAD, host, None, PASS, reason)]
