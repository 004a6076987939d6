"""Which of NVIDIA's Xid errors fail a host."""

from collections.abc import Sequence
from itertools import pairwise

from trainmark.analysis.accept.inventory import gpu_name
from trainmark.spec.acceptance import FAIL, NOT_TESTED, PASS, Row
from trainmark.spec.cluster import name_some
from trainmark.spec.health import HealthSnapshot, Xid
from trainmark.util.messages import join, msg

XID = "xid"
# Those that Azure's, Imbue's and NVIDIA's node checks agree on, and 94, 95 and 140 for uncorrected ECC.
HARDWARE = {48, 56, 57, 58, 62, 63, 64, 69, 73, 74, 79, 80, 81, 92, 94, 95, 119, 120, 140}
APPLICATIONS = {13, 31, 43, 45, 109}
# An older one may have been cured by a reset, which leaves it in the log.
MAX_AGE_S = 24 * 3600


def judge_xids(snapshots: Sequence[HealthSnapshot]) -> list[Row]:
    host = snapshots[0].host
    devices = {gpu.bus_id: gpu.device for each in snapshots for gpu in each.gpus}
    events = [xid for each in snapshots for gpu in each.gpus for xid in gpu.watch.xids or ()]
    logged = [xid for each in snapshots if each.log for xid in each.log.xids]
    # The log's has the text, and its last has the whole count.
    recent = {(xid.bus_id, xid.code): xid for xid in (*events, *logged) if xid.age_s <= MAX_AGE_S}
    old = {(xid.bus_id, xid.code): xid for xid in logged if (xid.bus_id, xid.code) not in recent}
    if faults := [xid for xid in recent.values() if _is_hardware(xid)]:
        return [
            Row(
                XID,
                host,
                devices.get(xid.bus_id),
                FAIL,
                _reason(xid),
                measured=xid.count,
                unit="errors",
                limit=0,
            )
            for xid in faults
        ]
    if unknown := [xid for xid in recent.values() if xid.code not in APPLICATIONS]:
        reason = msg("Hardware or software may have caused {}. See NVIDIA's Xid catalog.", _listed(unknown))
        return [Row(XID, host, None, NOT_TESTED, reason)]
    if doubt := _doubt(snapshots):
        return [Row(XID, host, None, NOT_TESTED, doubt)]
    earlier = [xid for xid in old.values() if xid.code not in APPLICATIONS]
    reasons = [
        msg("The kernel's log has no hardware Xid from the last 24 hours."),
        msg("Applications caused {}.", _listed(list(recent.values()))) if recent else None,
        msg("Before that, it has {}.", _listed(earlier)) if earlier else None,
    ]
    return [Row(XID, host, None, PASS, join(" ", reasons))]


def _is_hardware(xid: Xid) -> bool:
    return xid.is_switch or xid.code in HARDWARE


def _reason(xid: Xid) -> str:
    source = f"NVSwitch {xid.bus_id}" if xid.is_switch else gpu_name(None, xid.bus_id)
    return msg(
        "{} reported {}, {:,} time(s){}. Reboot the host, and have the hardware checked if it recurs.",
        *(source, _code(xid), xid.count, f" ({xid.text.rstrip('.')})" if xid.text else ""),
    )


def _code(xid: Xid) -> str:
    return f"{'SXid' if xid.is_switch else 'Xid'} {xid.code}"


def _listed(xids: list[Xid]) -> str:
    return name_some([f"{_code(xid)} ({xid.bus_id})" for xid in xids])


def _doubt(snapshots: Sequence[HealthSnapshot]) -> str | None:
    """Why an empty log proves nothing."""
    if not all(each.log for each in snapshots):
        later = [gpu for each in snapshots[1:] for gpu in each.gpus]
        is_quiet = later and all(gpu.watch.xids is not None for gpu in later)
        parts = [
            msg("The kernel's log cannot be read."),
            msg("NVML reported no hardware Xid during the test.") if is_quiet else None,
            msg("Run as root or in the group adm, or give the container /dev/kmsg and CAP_SYSLOG."),
        ]
        return join(" ", parts)
    for before, after in pairwise(snapshots):
        if before.boot_id != after.boot_id:
            return msg("The host rebooted during the test, and lost its log.")
        has_gap = before.log and after.log and after.log.first_s > max(before.log.last_s, before.uptime_s)
        if has_gap and not (after.gpus and all(gpu.watch.xids is not None for gpu in after.gpus)):
            return msg("The kernel's log overflowed during the test.")
    return None
