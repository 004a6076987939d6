"""PCIe links and their errors, from sysfs."""

import re
from collections.abc import Iterable
from pathlib import Path

from trainmark.spec.inventory import PcieLink
from trainmark.worker.host import read_text

_BUS_ID = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_GENERATIONS = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}  # by GT/s
# A virtual function, or a link that is down, gives 0, 63 or 255.
_WIDTHS = ("1", "2", "4", "8", "12", "16", "32")


def read_counters(folder: Path, names: Iterable[str]) -> dict[str, int]:
    """Those that the kernel has."""
    return {name: int(text) for name in names if (text := read_text(folder / name)).isdecimal()}


def bus_id_of(folder: Path) -> str | None:
    """Of a device of a class, such as an interface."""
    name = (folder / "device").resolve().name
    return name if _BUS_ID.fullmatch(name) else None


def has_nvidia_gpu(root: Path) -> bool:
    return any(
        read_text(each / "vendor") == "0x10de" and read_text(each / "class").startswith("0x03")
        for each in root.glob("sys/bus/pci/devices/*")
    )


def nvswitch_bridges(root: Path) -> set[str]:
    """The functions by which an HGX B200 or B300 manages its NVSwitches, which look like InfiniBand adapters.

    Only some functions of such a card carry the mark, and only root may read it.
    """
    cards = {
        (bus_id_of(each.parents[1]) or "")[:-1]
        for each in root.glob("sys/class/infiniband/*/device/vpd")
        if "SMDL=SW_MNG" in read_text(each)
    }
    return {each.name for each in root.glob("sys/bus/pci/devices/*") if each.name[:-1] in cards}


def link_of(bus_id: str, root: Path) -> PcieLink:
    device, above = _folder(bus_id, root), _bridges(bus_id, root)
    return PcieLink(
        bus_id,
        _width(device / "current_link_width"),
        _generation(device / "current_link_speed"),
        _width(device / "max_link_width"),
        _generation(device / "max_link_speed"),
        _width(above[0] / "max_link_width") if above else None,
        _generation(above[0] / "max_link_speed") if above else None,
    )


def switches_above(bus_ids: list[str], root: Path) -> list[PcieLink]:
    """Bridges alternate between a port that faces down and a switch's own port, which faces up."""
    names = {each.name for bus_id in bus_ids for each in _bridges(bus_id, root)[1:-1:2]}
    return [link_of(name, root) for name in sorted(names)]


def error_counters(bus_ids: list[str], root: Path) -> dict[str, dict[str, int]]:
    """Of Advanced Error Reporting, for these devices and the bridges above them."""
    folders = {each for bus_id in bus_ids for each in (_folder(bus_id, root), *_bridges(bus_id, root))}
    found: dict[str, dict[str, int]] = {}
    for folder in sorted(folders):
        for name in ("aer_dev_correctable", "aer_dev_nonfatal", "aer_dev_fatal"):
            if total := re.search(r"^TOTAL_ERR_\w+ (\d+)", read_text(folder / name), re.M):
                found.setdefault(folder.name, {})[name] = int(total[1])
    return found


def _folder(bus_id: str, root: Path) -> Path:
    return (root / "sys/bus/pci/devices" / bus_id).resolve()


def _bridges(bus_id: str, root: Path) -> list[Path]:
    """From the nearest up. A virtual machine's are emulated, and their links mean nothing."""
    bridges = [each for each in _folder(bus_id, root).parents if _BUS_ID.fullmatch(each.name)]
    return [] if bridges and _is_virtual(root / "proc/cpuinfo") else bridges


def _is_virtual(cpuinfo: Path) -> bool:
    """From the first processor's flags, since reading all of them is slow on a large host."""
    try:
        with cpuinfo.open(errors="replace") as lines:
            return "hypervisor" in next((line for line in lines if line.startswith("flags")), "").split()
    except OSError:
        return False


def _width(path: Path) -> int | None:
    return int(text) if (text := read_text(path)) in _WIDTHS else None


def _generation(path: Path) -> int | None:
    speed = re.match(r"\d+(\.\d+)?(?= GT/s)", read_text(path))
    return _GENERATIONS.get(float(speed[0])) if speed else None
