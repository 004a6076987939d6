"""A GPU server made of files: the stand-in NVML's, sysfs's and the kernel's log."""

import contextlib
import itertools
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

XID_48 = "NVRM: Xid (PCI:0000:18:00): 48, pid=4242, name=python, An uncorrectable double bit error (DBE)"
PORT = "sys/class/infiniband/mlx5_0/ports/1"
_PORT_COUNTERS = (
    "symbol_error",
    "link_downed",
    "link_error_recovery",
    "port_rcv_errors",
    "port_xmit_discards",
)
_H100 = {
    "name": "NVIDIA H100 80GB HBM3",
    "vbios": "96.00.74.00.0D",
    "part": "692-2G520-0200-000",
    "memory": 85_520_809_984,
    "temperature": 61,
    "utilisation": 100,
    "reasons": 0x04,  # the power cap
    **dict.fromkeys(("power_limit", "default_power_limit"), 700_000),
    **dict.fromkeys(("width", "max_width"), 16),
    **dict.fromkeys(("generation", "max_generation", "rated_generation"), 5),
    **dict.fromkeys(("ecc", "default_ecc", "has_events", *(f"link{link}" for link in range(18))), 1),
    **dict.fromkeys(("mig", "ecc_corrected", "ecc_uncorrected", "remapped_corrected", "pcie_replays"), 0),
    **dict.fromkeys(("sram_exceeded", "violation1", "field269_0", "field270_0", "field271_0"), 0),
    **{f"link17_errors{kind}": 0 for kind in range(4)},
}


def build_nvml(folder):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    source, library = Path(__file__).parents[1] / "fixtures/nvml_files.c", folder / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    return library


class Server:
    """Healthy, with H100s and one InfiniBand adapter behind a PCIe switch. `root` stands for `/`."""

    def __init__(self, root, gpus=2):
        self.root, self._records = root, itertools.count(1)
        self.write({"nvml/count": gpus, "nvml/driver": "580.82.07"})
        for index in range(gpus):
            self.gpu(index, **_H100, uuid=f"GPU-{root.name}-{index}", serial=f"165{root.name}{index}")
        self.write(
            {
                "dev/kmsg": "5,0,0,-;Linux version 6.8.0",
                "proc/uptime": "5000.00 9000.00",
                "proc/meminfo": "MemTotal:  2113380000 kB",
                "proc/sys/kernel/random/boot_id": "first",
                "sys/devices/system/edac/mc/mc0/ce_count": 0,
                "sys/devices/system/edac/mc/mc0/ue_count": 0,
                "sys/class/infiniband/mlx5_0/hca_type": "MT4129",
                "sys/class/infiniband/mlx5_0/fw_ver": "28.39.1002",
                f"{PORT}/state": "4: ACTIVE",
                f"{PORT}/rate": "400 Gb/sec (4X NDR)",
                f"{PORT}/link_layer": "InfiniBand",
                **{f"{PORT}/counters/{name}": 0 for name in _PORT_COUNTERS},
            }
        )
        above = "sys/devices/pci0000:00"
        (root / "sys/bus/pci/devices").mkdir(parents=True)
        for bus_id in ("0000:00:01.0", "0000:01:00.0", "0000:02:00.0", "0000:03:00.0"):
            above += f"/{bus_id}"
            (root / above).mkdir(parents=True)
            (root / "sys/bus/pci/devices" / bus_id).symlink_to(root / above)
            speeds = dict.fromkeys(("current_link_speed", "max_link_speed"), "32.0 GT/s PCIe")
            self.pci(bus_id, current_link_width=16, max_link_width=16, **speeds)
            self.pci(
                bus_id, aer_dev_correctable="RxErr 0\nTOTAL_ERR_COR 0", aer_dev_fatal="TOTAL_ERR_FATAL 0"
            )
        (root / "sys/class/infiniband/mlx5_0/device").symlink_to(root / above)

    def write(self, files):
        """Whole, since an agent may be reading. None removes a file."""
        for name, content in files.items():
            (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                path.unlink(missing_ok=True)
            else:
                (new := path.with_name(".new")).write_text(f"{content}\n")
                new.replace(path)

    def gpu(self, index, **values):
        self.write({f"nvml/gpu{index}/{name}": value for name, value in values.items()})

    def pci(self, bus_id, **values):
        self.write({f"sys/bus/pci/devices/{bus_id}/{name}": value for name, value in values.items()})

    def port_errors(self, **counts):
        self.write({f"{PORT}/counters/{name}": count for name, count in counts.items()})

    def log(self, line, at_s=5000.0):
        with (self.root / "dev/kmsg").open("a") as log:
            log.write(f"4,{next(self._records)},{int(at_s * 1e6)},-;{line}\n")


@contextlib.contextmanager
def servers_on(cluster):
    """Gives every node such hardware. Yields trainmark's flags for it, and the servers by name."""
    folder, servers = cluster.root / "hardware", {}
    (own := folder / "own").mkdir(parents=True)
    build_nvml(folder)
    try:
        for name, node in cluster.nodes.items():
            server = Server(folder / name)
            for index in range(2):  # the load is on the CPUs
                server.gpu(index, utilisation=0)
            node.run(
                f"cp -a /sys/class/net {server.root}/sys/class/net; "
                f"mount --bind {server.root}/nvml {own}; mount --bind {server.root}/sys/class /sys/class; "
                f"mount --bind {server.root}/dev/kmsg /dev/kmsg"
            )
            servers[name] = server
        prefix = f"env LD_LIBRARY_PATH={folder} STAND_IN_NVML={own}"
        yield ["--container", prefix, "--host-python", sys.executable], servers
    finally:
        for name in servers:
            cluster.nodes[name].run(f"umount --lazy {own} /sys/class /dev/kmsg")
        shutil.rmtree(folder)


@contextlib.contextmanager
def rising_errors(server):
    """GPU 1's corrected ECC errors and the port's symbol errors keep rising, and GPU 0 logs Xid 48."""
    stopped = threading.Event()

    def rise():
        for count in range(1, 60_000):
            server.gpu(1, ecc_corrected=count)
            server.port_errors(symbol_error=count)
            if count % 100 == 1:
                server.log(XID_48, at_s=1e9)  # which no host's uptime makes old
            if stopped.wait(0.02):
                return

    (thread := threading.Thread(target=rise)).start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
