"""This host's inventory and health, for `trainmark accept`. It only reads, and needs no root."""

import os
import platform
import re
from pathlib import Path

from trainmark.agent.hardware import gpus, network, pci
from trainmark.agent.hardware.gpu_watch import GpuWatcher
from trainmark.agent.hardware.kernel_log import read_kernel_log
from trainmark.spec.health import GpuHealth, HealthSnapshot
from trainmark.spec.inventory import HostInventory
from trainmark.worker.host import cpu_name, read_text


class Hardware:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self.watcher = GpuWatcher(root)

    def inventory(self) -> HostInventory:
        root, (found, error) = self._root, self._find_gpus()
        described, adapters = [gpus.describe(each, root) for each in found], network.find_adapters(root)
        links = [*(each.pcie for each in described), *(each.pcie for each in adapters if each.is_rdma)]
        memory = re.search(r"MemTotal: +(\d+) kB", read_text(root / "proc/meminfo"))
        system = re.search(r'^PRETTY_NAME="?([^"\n]+)', read_text(root / "etc/os-release"), re.M)
        return HostInventory(
            host=platform.node(),
            product=self._dmi("sys_vendor", "product_name"),
            serial=self._dmi("product_serial"),
            bios=self._dmi("bios_version"),
            cpu=cpu_name(),
            logical_cpus=os.cpu_count(),
            memory_bytes=1024 * int(memory[1]) if memory else None,
            os=system[1] if system else None,
            kernel=platform.release(),
            gpu_driver=gpus.driver_version() if found else None,
            gpus=described,
            gpu_error=error,
            adapters=adapters,
            switches=pci.switches_above([each.bus_id for each in links if each], root),
        )

    def health(self) -> HealthSnapshot:
        """The first call begins to watch the GPUs."""
        root, (found, error) = self._root, self._find_gpus()
        uptime_s = float(read_text(root / "proc/uptime").partition(" ")[0] or 0)
        watched = self.watcher.take([each for each in found if not each.error])
        devices = network.find_devices(root)
        bus_ids = [*(each.bus_id for each in found if each.bus_id), *network.bus_ids(devices)]
        return HealthSnapshot(
            host=platform.node(),
            boot_id=read_text(root / "proc/sys/kernel/random/boot_id"),
            uptime_s=uptime_s,
            gpus=[
                GpuHealth(each.index, each.bus_id, each.uuid, each.error)
                if each.error
                else GpuHealth(
                    each.index, each.bus_id, each.uuid, None, gpus.counters(each), watched[each.uuid]
                )
                for each in found
            ],
            gpu_error=error,
            log=read_kernel_log(root, uptime_s) if found or error or watched else None,
            counters=network.counters(devices) | pci.error_counters(bus_ids, root) | self._memory_errors(),
        )

    def _find_gpus(self) -> tuple[list[gpus.Gpu], str | None]:
        """With the reason why not, if the PCI bus has GPUs that NVML cannot list."""
        found, error = gpus.find_gpus()
        return found, error if error and pci.has_nvidia_gpu(self._root) else None

    def _dmi(self, *names: str) -> str | None:
        return " ".join(read_text(self._root / "sys/class/dmi/id" / name) for name in names).strip() or None

    def _memory_errors(self) -> dict[str, dict[str, int]]:
        controllers = sorted(self._root.glob("sys/devices/system/edac/mc/mc[0-9]*"))
        return {each.name: pci.read_counters(each, ("ce_count", "ue_count")) for each in controllers}
