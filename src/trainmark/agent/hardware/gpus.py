"""Every GPU that NVML shows, whichever devices the load runs on."""

import ctypes
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainmark.agent.hardware.pci import link_of
from trainmark.spec.health import HARDWARE_THERMAL, POWER_BRAKE, SOFTWARE_THERMAL
from trainmark.spec.inventory import GpuInventory, PcieLink

try:
    import pynvml
except ImportError:
    pynvml = None

_MAX_NVLINKS = 36
# NVML's fields go by number, since older bindings lack their names.
_C2C_LINKS, _RECOVERY_ACTION = 170, 230
_RETIRED_PAGES = {"retired_corrected": 29, "retired_uncorrected": 30, "retirement_pending": 31}
# In nanoseconds. Before driver 580.82, these numbers meant other fields.
_SLOWDOWN_FIELDS = {SOFTWARE_THERMAL: 269, HARDWARE_THERMAL: 270, POWER_BRAKE: 271}
_SLOWDOWN_DRIVER = (580, 82)
# Of one link: the kinds of nvmlDeviceGetNvLinkErrorCounter, or else a field.
_NVLINK_COUNTERS = {
    "nvlink_replays": ((0,), 161),
    "nvlink_recoveries": ((1,), 162),
    "nvlink_crc_errors": ((2, 3), 163),
    # From Blackwell on.
    "nvlink_receive_errors": ((), 208),
    "nvlink_integrity_errors": ((), 211),
    "nvlink_recovery_events": ((), 215),
}
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # by nvmlValueType_t


@dataclass(frozen=True)
class Gpu:
    index: int
    handle: Any = None
    bus_id: str = ""
    uuid: str = ""
    error: str | None = None

    def ask(self, name: str, *arguments: Any) -> Any:
        return call(f"nvmlDevice{name}", self.handle, *arguments)

    def field(self, number: int, link: int = 0) -> int | None:
        [found] = self.ask("GetFieldValues", [(number, link)]) or [None]
        if found is None or found.nvmlReturn or found.valueType >= len(_VALUE_MEMBERS):
            return None
        value = getattr(found.value, _VALUE_MEMBERS[found.valueType], None)
        return None if value is None else int(value)

    def register_events(self, kinds: int, events: Any) -> bool:
        try:
            pynvml.nvmlDeviceRegisterEvents(self.handle, kinds, events)
        except pynvml.NVMLError:
            return False
        return True


def call(name: str, *arguments: Any) -> Any:
    """None where the bindings, the driver or the GPU lack it."""
    try:
        return getattr(pynvml, name)(*arguments) if hasattr(pynvml, name) else None
    except pynvml.NVMLError:
        return None


def find_gpus() -> tuple[list[Gpu], str | None]:
    """With NVML's error, if it does not work."""
    if pynvml is None:
        return [], "nvidia-ml-py is not installed"
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return [], str(error)
    return list(filter(None, map(_open, range(count)))), None


def _open(index: int) -> Gpu | None:
    """None for one that belongs to another job."""
    gpu = Gpu(index)
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        pci, uuid = call("nvmlDeviceGetPciInfo", handle), call("nvmlDeviceGetUUID", handle)
        bus_id = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" if pci else ""
        gpu = Gpu(index, handle, bus_id, uuid or f"GPU {index}")
        pynvml.nvmlDeviceGetMemoryInfo(handle)  # the others may come from the driver's cache
    except pynvml.NVMLError as error:
        if gpu.handle is None and error.value == pynvml.NVML_ERROR_NO_PERMISSION:
            return None
        if gpu.handle is None or error.value in (
            pynvml.NVML_ERROR_GPU_IS_LOST,
            pynvml.NVML_ERROR_RESET_REQUIRED,
        ):
            return replace(gpu, error=str(error))
    return gpu


def driver_version() -> str | None:
    return call("nvmlSystemGetDriverVersion") or None


def describe(gpu: Gpu, root: Path) -> GpuInventory:
    if gpu.error:
        return GpuInventory(gpu.index, uuid=gpu.uuid or None, error=gpu.error)
    memory, links = gpu.ask("GetMemoryInfo"), _nvlink_states(gpu)
    limit, default = gpu.ask("GetEnforcedPowerLimit"), gpu.ask("GetPowerManagementDefaultLimit")
    return GpuInventory(
        gpu.index,
        name=gpu.ask("GetName"),
        uuid=gpu.uuid,
        serial=gpu.ask("GetSerial"),
        part_number=gpu.ask("GetBoardPartNumber"),
        vbios=gpu.ask("GetVbiosVersion"),
        memory_bytes=memory.total if memory else None,
        power_limit_w=limit / 1000 if limit else None,
        default_power_limit_w=default / 1000 if default else None,
        has_ecc=_mode(gpu.ask("GetEccMode")),
        has_ecc_by_default=_mode(gpu.ask("GetDefaultEccMode")),
        has_mig=_mode(gpu.ask("GetMigMode")),
        pcie=pcie_link(gpu, root),
        has_c2c=bool(gpu.field(_C2C_LINKS)),
        nvlinks_up=[link for link, is_up in links.items() if is_up],
        nvlinks_down=[link for link, is_up in links.items() if not is_up],
    )


def pcie_link(gpu: Gpu, root: Path) -> PcieLink:
    """NVML sees through a hypervisor. Its maxima are those of the GPU in this system."""
    known = link_of(gpu.bus_id, root) if gpu.bus_id else PcieLink("")
    return PcieLink(
        gpu.bus_id,
        gpu.ask("GetCurrPcieLinkWidth") or known.width,
        gpu.ask("GetCurrPcieLinkGeneration") or known.generation,
        (known.rated_width if known.slot_width else None) or gpu.ask("GetMaxPcieLinkWidth"),
        gpu.ask("GetGpuMaxPcieLinkGeneration") or known.rated_generation,
        known.slot_width,
        known.slot_generation or gpu.ask("GetMaxPcieLinkGeneration"),
    )


def counters(gpu: Gpu) -> dict[str, int]:
    found = {
        "ecc_corrected": gpu.ask("GetTotalEccErrors", 0, pynvml.NVML_VOLATILE_ECC),
        "ecc_uncorrected": gpu.ask("GetTotalEccErrors", 1, pynvml.NVML_VOLATILE_ECC),
        "sram_threshold_exceeded": _sram_threshold_exceeded(gpu),
        "recovery_action": gpu.field(_RECOVERY_ACTION),
        "c2c_links": gpu.field(_C2C_LINKS),
        "pcie_replays": gpu.ask("GetPcieReplayCounter"),
    }
    if rows := gpu.ask("GetRemappedRows"):
        names = ("remapped_corrected", "remapped_uncorrected", "remapping_pending", "remapping_failed")
        found |= zip(names, rows, strict=True)
    else:  # before Ampere
        found |= {name: gpu.field(number) for name, number in _RETIRED_PAGES.items()}
    if tuple(map(int, re.findall(r"[0-9]+", driver_version() or ""))) >= _SLOWDOWN_DRIVER:
        found |= {name: gpu.field(number) for name, number in _SLOWDOWN_FIELDS.items()}
    if found.get(SOFTWARE_THERMAL) is None:
        violation = gpu.ask("GetViolationStatus", pynvml.NVML_PERF_POLICY_THERMAL)
        found[SOFTWARE_THERMAL] = violation.violationTime if violation else None
    return {name: value for name, value in found.items() if value is not None} | _nvlink_counters(gpu)


def _nvlink_counters(gpu: Gpu) -> dict[str, int]:
    """Added up over its links."""
    links = _nvlink_states(gpu)
    if not links:
        return {}
    found = {"nvlinks_up": sum(links.values())}
    for name, (kinds, number) in _NVLINK_COUNTERS.items():
        values = [gpu.ask("GetNvLinkErrorCounter", link, kind) for link in links for kind in kinds]
        if all(each is None for each in values):
            values = [gpu.field(number, link) for link in links]
        if known := [each for each in values if each is not None]:
            found[name] = sum(known)
    return found


def _nvlink_states(gpu: Gpu) -> dict[int, bool]:
    states = {link: gpu.ask("GetNvLinkState", link) for link in range(_MAX_NVLINKS)}
    return {link: bool(state) for link, state in states.items() if state is not None}


def _sram_threshold_exceeded(gpu: Gpu) -> int | None:
    if not hasattr(pynvml, "c_nvmlEccSramErrorStatus_v1_t"):
        return None
    status = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    is_known = gpu.ask("GetSramEccErrorStatus", ctypes.byref(status)) is not None
    return int(status.bThresholdExceeded) if is_known else None


def _mode(current_and_pending: list[int] | None) -> bool | None:
    return bool(current_and_pending[0]) if current_and_pending else None
