"""What the preflight needs to know of this host, besides what a framework's probe reports."""

import ctypes
import ipaddress
import os
import re
import resource
import shutil
import socket
import statistics
from collections.abc import Callable
from pathlib import Path

import psutil

from trainmark.agent.hardware import network
from trainmark.spec.cluster import Facts, Interface, Rdma, RdmaPort
from trainmark.worker import nvml
from trainmark.worker.host import read_text

_CPU_SAMPLE_S = 0.3
_CAP_IPC_LOCK = 14
_INFINIBAND_CLASSES = ("0x0207", "0x0c06")  # a network controller, and an older serial bus controller


def find_facts() -> Facts:
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    busy = dict(enumerate(psutil.cpu_percent(_CPU_SAMPLE_S, percpu=True)))
    boot = read_text(Path("/proc/sys/kernel/random/boot_id"))
    return Facts(
        network_identity=f"{boot} {Path('/proc/self/ns/net').readlink()}",
        interfaces=find_interfaces(),
        cpu_busy_share=statistics.fmean(busy.get(cpu, 0.0) for cpu in os.sched_getaffinity(0)) / 100,
        gpu_loads=nvml.gpu_loads(),
        shared_memory_bytes=shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else 0,
        locked_memory_bytes=None if locked == resource.RLIM_INFINITY or may_lock_any() else locked,
        rdma=find_rdma(),
    )


def may_lock_any(process: Path = Path("/proc/self")) -> bool:
    """IPC_LOCK lifts the limit, which a pod cannot set. The kernel ignores one from a user namespace."""
    held = re.search(r"^CapEff:\s*([0-9a-f]+)$", read_text(process / "status"), re.M)
    is_mapped = read_text(process / "uid_map").split() not in ([], ["0", "0", str(2**32 - 1)])
    return bool(held and int(held[1], 16) >> _CAP_IPC_LOCK & 1) and not is_mapped


def find_interfaces() -> list[Interface]:
    """Those that are up, each with its first IPv4 address."""
    states, interfaces = psutil.net_if_stats(), []
    default_routes = re.findall(r"^(\S+)\t00000000\t", read_text(Path("/proc/net/route")), re.M)
    for name, addresses in psutil.net_if_addrs().items():
        first = next((each for each in addresses if each.family == socket.AF_INET), None)
        if first and name in states and states[name].isup:
            network = ipaddress.ip_network(f"{first.address}/{first.netmask or 32}", strict=False)
            speed = read_text(Path("/sys/class/net", name, "speed"))  # psutil's ends at 65,535
            megabits = int(speed) if speed.isdigit() else states[name].speed or None
            interfaces.append(Interface(name, first.address, str(network), megabits, name in default_routes))
    return interfaces


def _usable_by_libibverbs() -> int | None:
    """It lists only devices that have a user-space driver, as NCCL will find."""
    try:
        verbs = ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return None
    count = ctypes.c_int()
    verbs.ibv_get_device_list.restype = ctypes.c_void_p
    if devices := verbs.ibv_get_device_list(ctypes.byref(count)):
        verbs.ibv_free_device_list(ctypes.c_void_p(devices))
    return count.value


def find_rdma(root: Path = Path("/"), count_usable: Callable[[], int | None] = _usable_by_libibverbs) -> Rdma:
    devices = network.find_devices(root)
    functions = (each for each in root.glob("sys/bus/pci/devices/*") if each.name not in devices.left_out)
    classes = [read_text(each / "class") for each in functions]
    ports = [
        RdmaPort(port.name, port.link_layer, port.is_active, port.gigabits)
        for port in network.rdma_ports(devices).values()
    ]
    return Rdma(
        adapters=sum(each.startswith(_INFINIBAND_CLASSES) for each in classes),
        ports=ports,
        has_device_files=any(root.glob("dev/infiniband/uverbs*")),
        usable_devices=count_usable() if ports else 0,
    )
