"""Network adapters, their ports and their error counters, from sysfs."""

import contextlib
import ctypes
import fcntl
import re
import socket
import struct
from pathlib import Path
from typing import NamedTuple

from trainmark.agent.hardware.pci import bus_id_of, link_of, nvswitch_bridges, read_counters
from trainmark.spec.inventory import INFINIBAND, Adapter, Port
from trainmark.worker.host import read_text

_PORT_COUNTERS = (
    "symbol_error",
    "link_downed",
    "link_error_recovery",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
    "port_rcv_errors",
    "port_xmit_discards",
)
_DRIVER_COUNTERS = ("rx_icrc_encapsulated", "roce_adp_retrans", "packet_seq_err", "local_ack_timeout_err")
_SIOCETHTOOL, _ETHTOOL_GDRVINFO, _DRVINFO_BYTES = 0x8946, 3, 196
_ARPHRD_INFINIBAND = "32"


class Devices(NamedTuple):
    """Their folders in sysfs."""

    rdma: list[Path]
    interfaces: list[Path]
    left_out: set[str]  # the bus ids of those that manage NVSwitches


def find_devices(root: Path) -> Devices:
    """Those of hardware. An interface on USB leads to the management controller."""
    left_out = nvswitch_bridges(root)
    rdma, interfaces = (
        [each for each in sorted(root.glob(f"sys/class/{kind}/*")) if bus_id_of(each) not in left_out]
        for kind in ("infiniband", "net")
    )
    wired = (each for each in interfaces if (each / "device").exists())
    return Devices(rdma, [each for each in wired if _link_name(each / "device/subsystem") != "usb"], left_out)


def find_adapters(root: Path) -> list[Adapter]:
    """An RDMA adapter's interfaces are not listed again."""
    rdma, interfaces, _ = find_devices(root)
    taken = {(each / "device").resolve() for each in rdma}
    plain = [each for each in interfaces if (each / "device").resolve() not in taken]
    return [*(_rdma_adapter(each, root) for each in rdma), *(_plain_adapter(each, root) for each in plain)]


def bus_ids(devices: Devices) -> list[str]:
    return list(filter(None, map(bus_id_of, (*devices.rdma, *devices.interfaces))))


def rdma_ports(devices: Devices) -> dict[Path, Port]:
    return {port: _rdma_port(port) for each in devices.rdma for port in sorted(each.glob("ports/*"))}


def counters(devices: Devices) -> dict[str, dict[str, int]]:
    """By port. `inactive` is 1 while a port has no link."""
    found = {}
    for folder, port in rdma_ports(devices).items():
        own = read_counters(folder / "counters", _PORT_COUNTERS)
        own |= read_counters(folder / "hw_counters", _DRIVER_COUNTERS)
        found[port.name] = own | {"inactive": int(not port.is_active)}
    for folder in devices.interfaces:
        if read_text(folder / "type") != _ARPHRD_INFINIBAND:  # which its RDMA port has counted
            own = read_counters(folder / "statistics", ["rx_crc_errors"])
            own |= read_counters(folder, ["carrier_down_count"])
            found[folder.name] = own | {"inactive": int(not _is_up(folder))}
    return found


def _rdma_adapter(folder: Path, root: Path) -> Adapter:
    bus_id = bus_id_of(folder)
    return Adapter(
        folder.name,
        is_rdma=True,
        model=read_text(folder / "hca_type") or _pci_model(folder),
        board=read_text(folder / "board_id") or None,
        firmware=read_text(folder / "fw_ver") or None,
        driver=_driver(folder),
        address=read_text(folder / "node_guid") or None,
        pcie=link_of(bus_id, root) if bus_id else None,
        ports=[_rdma_port(each) for each in sorted(folder.glob("ports/*"))],
    )


def _rdma_port(folder: Path) -> Port:
    rate = re.match(r"(\d+(?:\.\d+)?) Gb/sec(?: \((.+)\))?", read_text(folder / "rate"))
    state, layer = read_text(folder / "state"), read_text(folder / "link_layer")
    interface = next(iter(sorted(folder.parents[1].glob("device/net/*"))), None)
    return Port(
        f"{folder.parents[1].name}:{folder.name}",
        layer,
        state.rpartition(" ")[2],
        is_active=state.startswith("4:"),
        gigabits=float(rate[1]) if rate else None,
        lanes=rate[2] if rate and layer == INFINIBAND else None,
        mtu=read_counters(interface, ["mtu"]).get("mtu") if interface else None,
    )


def _plain_adapter(folder: Path, root: Path) -> Adapter:
    bus_id, numbers = bus_id_of(folder), read_counters(folder, ("speed", "mtu"))
    gigabits = numbers["speed"] / 1000 if 0 < numbers.get("speed", 0) < 2**31 else None
    state = read_text(folder / "operstate").upper()
    return Adapter(
        folder.name,
        is_rdma=False,
        model=_pci_model(folder),
        firmware=_firmware(folder.name) if root == Path("/") else None,
        driver=_driver(folder),
        address=read_text(folder / "address") or None,
        pcie=link_of(bus_id, root) if bus_id else None,
        ports=[Port(folder.name, "Ethernet", state, _is_up(folder), gigabits, mtu=numbers.get("mtu"))],
    )


def _is_up(interface: Path) -> bool:
    return read_text(interface / "carrier") == "1"


def _pci_model(folder: Path) -> str | None:
    """As `lspci -n` writes it."""
    ids = [read_text(folder / "device" / name).removeprefix("0x") for name in ("vendor", "device")]
    return ":".join(ids) if all(ids) and bus_id_of(folder) else None


def _driver(folder: Path) -> str | None:
    driver = folder / "device/driver"
    return f"{_link_name(driver)} {read_text(driver / 'module/version')}".strip() or None


def _link_name(link: Path) -> str:
    return link.resolve().name if link.is_symlink() else ""


def _firmware(interface: str) -> str | None:
    """As `ethtool -i` gets it: the third text of 32 bytes, after the command's number."""
    answer = ctypes.create_string_buffer(struct.pack("I", _ETHTOOL_GDRVINFO), _DRVINFO_BYTES)
    request = struct.pack("16sP16x", interface.encode(), ctypes.addressof(answer))
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SIOCETHTOOL, request)
    return answer.raw[68:100].partition(b"\0")[0].decode(errors="replace").strip() or None
