"""NVIDIA's Xid errors in the kernel's log."""

import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path

from trainmark.spec.health import KernelLog, Xid

_FALLEN_OFF, _RECOVERY_ACTION = 79, 154
_MAX_TEXT = 200
_JOURNAL_TIMEOUT_S = 20
_KMSG = re.compile(r"^\d+,\d+,(\d+),[^;\n]*;(.*)", re.M)  # with microseconds
_JOURNAL = re.compile(r"^\[ *(\d+\.\d+)\] (.*)", re.M)
_BUS = r"(?P<bus>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})"
_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?{_BUS}[^)]{{0,40}}\): (?P<code>\d{{1,9}}),? ?(?P<text>.*)")
_FATAL_SXID = re.compile(rf"SXid \(PCI:{_BUS}[^)]{{0,40}}\): (?P<code>\d{{1,9}}), (?P<text>Fatal.*)")
_OFF_THE_BUS = re.compile(rf"NVRM: GPU (?:at )?{_BUS}\.\d:? (?P<text>(?:GPU )?has fallen off the bus.*)")


def read_kernel_log(root: Path, uptime_s: float) -> KernelLog | None:
    """A running kernel has always logged something, so an empty log is one that may not be read."""
    records = [(int(at) / 1e6, text) for at, text in _KMSG.findall(_read_kmsg(root / "dev/kmsg"))]
    if not records and root == Path("/"):
        records = [(float(at), text) for at, text in _JOURNAL.findall(_read_journal())]
    return KernelLog(records[0][0], records[-1][0], find_xids(records, uptime_s)) if records else None


def find_xids(records: list[tuple[float, str]], uptime_s: float) -> list[Xid]:
    found: dict[tuple[str, int], Xid] = {}
    for at_s, line in records:
        if not (match := _XID.search(line) or _FATAL_SXID.search(line) or _OFF_THE_BUS.search(line)):
            continue
        domain, _, rest = match["bus"].lower().partition(":")
        key = f"{int(domain, 16):04x}:{rest}.0", int(match.groupdict().get("code", _FALLEN_OFF))
        if key[1] == _RECOVERY_ACTION and "to 0x0 " in line:  # it has recovered
            continue
        count, text = (found[key].count, found[key].text) if key in found else (0, match["text"][:_MAX_TEXT])
        found[key] = Xid(*key, count + 1, max(0.0, uptime_s - at_s), text, match.re is _FATAL_SXID)
    return list(found.values())


def _read_kmsg(path: Path) -> str:
    """Each read gives one record, and takes it from no other reader."""
    records: list[bytes] = []
    with contextlib.suppress(OSError):  # also at its end
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            while not records or records[-1]:
                with contextlib.suppress(BrokenPipeError):  # the kernel has overwritten that one
                    records.append(os.read(descriptor, 8192))
        finally:
            os.close(descriptor)
    return b"".join(records).decode(errors="replace")


def _read_journal() -> str:
    """Where only root may read the kernel's buffer, the groups adm and systemd-journal may read this."""
    if journalctl := shutil.which("journalctl"):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            return subprocess.check_output(
                [
                    journalctl,
                    "--dmesg",
                    "--quiet",
                    "--no-pager",
                    "--output=short-monotonic",
                    "--lines=200000",
                ],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=_JOURNAL_TIMEOUT_S,
            ).decode(errors="replace")
    return ""
