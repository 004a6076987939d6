"""Judging each host's inventory against its devices' own ratings, and against like hosts.

What costs speed or correctness fails. What may be meant, such as another firmware, only warns.
"""

import re
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from trainmark.analysis.accept.traits import traits
from trainmark.analysis.hosts import grouped
from trainmark.spec.acceptance import FAIL, FLEET, NOT_TESTED, PASS, REFERENCE, Row
from trainmark.spec.cluster import name_some
from trainmark.spec.inventory import INFINIBAND, GpuInventory, HostInventory, PcieLink, Port
from trainmark.util.messages import Diagnostic, join, msg

T = TypeVar("T")

NAME, PARTS, PCIE, NVLINK, GPU_SETTINGS, PORTS = (
    "inventory",
    "parts",
    "pcie_link",
    "nvlink",
    "gpu_settings",
    "network_ports",
)
TITLES = {
    NAME: msg("Inventory"),
    PARTS: msg("Missing parts"),
    PCIE: msg("PCIe links"),
    NVLINK: msg("NVLinks up"),
    GPU_SETTINGS: msg("Power limit and ECC mode"),
    PORTS: msg("Network ports"),
}
# One module of 32 is 3 %, and like hosts' firmware keeps far less than this for itself.
_MEMORY_TOLERANCE = 0.02
# The modules of a baseboard have all their links wired. A card has some, if it is bridged at all.
_RATED_NVLINKS = {r"A100-SXM": 12, r"H100 80GB HBM3|H100 SXM|\bH200(?! NVL)|\bB200": 18}
# These may also narrow their link while idle, so it is judged under load.
_DESKTOP_GPU = re.compile(r"GeForce|RTX|Quadro|TITAN")


class _Peers:
    """What the hosts of one kind have. Of two that differ, the better one counts."""

    def __init__(self, hosts: Sequence[HostInventory]) -> None:
        self.count = len(hosts)
        self.gpus = _usual([len(each.gpus) for each in hosts if not each.gpu_error])
        self.adapters = _usual([_rdma_adapters(each) for each in hosts])
        self.memory_bytes = _usual([each.memory_bytes for each in hosts if each.memory_bytes])
        self.active_ports = _usual([sum(port.is_active for port in _rdma_ports(each)) for each in hosts])
        self.gigabits = _usual([_total_gigabits(each) for each in hosts])
        self.port_gigabits = _usual_by_key(
            (port.name, port.gigabits or 0.0) if port.is_active else (port.name, 0.0)
            for each in hosts
            for adapter in each.adapters
            for port in adapter.ports
        )
        self.ethernet = _usual([_fastest_ethernet(each) for each in hosts])
        self.nvlinks = _usual_by_key(
            (_place(each, gpu), len(gpu.nvlinks_up)) for each in hosts for gpu in each.gpus if not gpu.error
        )


def judge_inventories(hosts: Sequence[HostInventory]) -> list[Row]:
    """A row for each fault. A host without any has one row that says what was checked."""
    kinds: dict[Hashable, list[HostInventory]] = {}
    for host in hosts:
        kinds.setdefault((host.product, host.cpu), []).append(host)
    peers, rows = {kind: _Peers(each) for kind, each in kinds.items()}, []
    for host in hosts:
        like = peers[host.product, host.cpu]
        own = [
            *_parts(host, like),
            *_pcie(host),
            *_nvlinks(host, like),
            *_settings(host),
            *_ports(host, like),
        ]
        rows += own if any(row.status == FAIL for row in own) else [*own, _passed(host, like)]
    return rows


def inventory_warnings(hosts: Sequence[HostInventory]) -> list[Diagnostic]:
    def warn(cause_of: Callable[[HostInventory], str | None]) -> dict[str, str | None]:
        return {host.host: cause_of(host) for host in hosts}

    found = [
        *grouped(
            "slow_pcie_slot", warn(_slow_slots), "Copies to and from the host are slower for it.", False
        ),
        *grouped("unused_ports", warn(_down_ports), "Check that they are meant to be unused.", False),
        *grouped("mig_enabled", warn(_mig), "Turn it off to test and use the whole GPU.", False),
    ]
    return [*_differences(hosts), *(Diagnostic(each.code, each.cause, each.remedy) for each in found)]


def gpu_name(index: int | None, bus_id: str | None) -> str:
    """By its address, which also holds outside a container."""
    return msg("GPU {}", bus_id or ("?" if index is None else index))


def _passed(host: HostInventory, like: _Peers) -> Row:
    listed = msg("GPUs: {:,}. Network adapters: {:,}.", len(host.gpus), len(host.adapters))
    compared = msg("It lacks nothing that like hosts have.") if like.count > 1 else None
    reason = join(" ", [listed, msg("No link or setting that it shows is below its rating."), compared])
    return Row(NAME, host.host, None, PASS, reason)


def _parts(host: HostInventory, like: _Peers) -> Iterator[Row]:
    def lacks(what: str, reason: str, has: float, usual: float, unit: str) -> Row:
        source = msg("the median of {:,} like hosts", like.count)
        return Row(PARTS, host.host, None, FAIL, reason, FLEET, has, unit, usual, source, conditions=what)

    if host.gpu_error:
        yield Row(NAME, host.host, None, NOT_TESTED, unlisted_gpus(host.gpu_error))
    elif len(host.gpus) < like.gpus:
        reason = msg("It has {:,} of the {:,} GPUs that like hosts have.", len(host.gpus), like.gpus)
        yield lacks("GPU", reason, len(host.gpus), like.gpus, "GPUs")
    for gpu in host.gpus:
        if gpu.error:
            yield Row(PARTS, host.host, gpu.device, FAIL, unreachable_gpu(_name(gpu), gpu.error))
    if (adapters := _rdma_adapters(host)) < like.adapters:
        reason = msg("It has {:,} RDMA adapter(s), and like hosts have {:,}.", adapters, like.adapters)
        yield lacks("RDMA", reason, adapters, like.adapters, "adapters")
    if host.memory_bytes and host.memory_bytes < (1 - _MEMORY_TOLERANCE) * like.memory_bytes:
        has, usual = host.memory_bytes / 2**30, like.memory_bytes / 2**30
        reason = msg(
            "It has {:,.1f} GiB of memory, and like hosts have {:,.1f}. Check its modules.", has, usual
        )
        yield lacks("RAM", reason, has, usual, "GiB")


def unlisted_gpus(error: str) -> str:
    return msg(
        "It has NVIDIA GPUs that NVML cannot list ({}). Check the driver and nvidia-ml-py there.", error
    )


def unreachable_gpu(name: str, error: str) -> str:
    return msg(
        "The driver cannot reach {} ({}). Reboot the host, and replace the GPU if it recurs.", name, error
    )


def _pcie(host: HostInventory) -> Iterator[Row]:
    for gpu in host.gpus:
        if gpu.error or gpu.has_c2c or _DESKTOP_GPU.search(gpu.name or ""):
            continue
        if gpu.pcie and gpu.pcie.width and gpu.pcie.rated_width:
            # An idle GPU lowers its generation, so the health check reads that under load.
            yield from link_faults(host.host, gpu.device, _name(gpu), replace(gpu.pcie, generation=None))
        else:
            reason = msg("The PCIe link of {} cannot be read.", _name(gpu))
            yield Row(PCIE, host.host, gpu.device, NOT_TESTED, reason)
    for adapter in host.adapters:
        # What is narrow by design fails only where training's traffic passes.
        if (link := adapter.pcie) and adapter.is_rdma and any(port.is_active for port in adapter.ports):
            yield from link_faults(host.host, None, adapter.name, link, _is_slot_enough(link, adapter.ports))
    for link in host.switches:
        if link.slot_width:  # with an idle GPU behind it, a card's own switch slows down too
            name = msg("the PCIe switch {}", link.bus_id)
            yield from link_faults(host.host, None, name, replace(link, generation=None), True)


def link_faults(
    host: str, device: int | None, name: str, link: PcieLink, is_slot_enough: bool = False
) -> Iterator[Row]:
    """Below what both ends allow, or narrower than the device unless its slot is enough."""
    row = Row(PCIE, host, device, FAIL, "", REFERENCE, conditions=link.bus_id, source=msg("its own rating"))
    width, generation = link.width, link.generation
    if width and link.rated_width and width < link.rated_width:
        row = replace(row, measured=width, unit="lanes", limit=link.rated_width)
        if not link.slot_width or width < link.slot_width:
            reason = msg(
                "The PCIe link of {} is x{} wide, and is rated for x{}. Reseat it, and check its riser.",
                *(name, width, link.rated_width),
            )
            yield replace(row, reason=reason)
            return
        if not is_slot_enough:
            reason = msg(
                "The slot of {} is x{} wide, and the device is rated for x{}. Check the BIOS settings.",
                *(name, width, link.rated_width),
            )
            yield replace(row, reason=reason, drains=False)
    # Without the slot's generation, a lower one may be the server's design.
    best = min(link.rated_generation or 0, link.slot_generation or 0)
    if generation and generation < best:
        reason = msg(
            "The PCIe link of {} runs at Gen{}, and both ends allow Gen{}. Reseat it, and check its riser.",
            *(name, generation, best),
        )
        yield replace(row, reason=reason, measured=generation, unit="Gen", limit=best)


def _is_slot_enough(link: PcieLink, ports: list[Port]) -> bool:
    """A lane carries 8 Gb/s in the third generation, and twice that in each later one."""
    gigabits = (link.width or 0) << (link.generation or link.rated_generation or 0)
    return gigabits >= max(port.gigabits or 0 for port in ports if port.is_active)


def _nvlinks(host: HostInventory, like: _Peers) -> Iterator[Row]:
    # A virtual machine with part of a baseboard may have its links turned off.
    is_wired = len(host.gpus) >= 8 or any(gpu.nvlinks_up for gpu in host.gpus)
    is_readable = any(gpu.nvlinks_up or gpu.nvlinks_down for gpu in host.gpus)
    for gpu in host.gpus:
        if gpu.error or gpu.has_mig:  # MIG turns the links off
            continue
        rated = next((count for name, count in _RATED_NVLINKS.items() if re.search(name, gpu.name or "")), 0)
        up, usual = len(gpu.nvlinks_up), like.nvlinks[_place(host, gpu)]
        row = Row(NVLINK, host.host, gpu.device, FAIL, "", measured=up, unit="links")
        remedy = msg("Check `nvidia-smi nvlink -s` and the fabric manager, then the baseboard or the bridge.")
        if is_wired and rated and not (is_readable or usual):
            reason = msg("The NVLinks of {} cannot be read.", _name(gpu))
            yield Row(NVLINK, host.host, gpu.device, NOT_TESTED, reason)
        elif is_wired and up < rated:
            reason = msg("{} has {} NVLink(s) up, and is rated for {}. {}", _name(gpu), up, rated, remedy)
            yield replace(row, reason=reason, basis=REFERENCE, limit=rated, source=msg("its own rating"))
        elif up < usual:
            reason = msg("{} has {} NVLink(s) up, and like GPUs have {}. {}", _name(gpu), up, usual, remedy)
            source = msg("the median of {:,} like hosts", like.count)
            yield replace(row, reason=reason, basis=FLEET, limit=usual, source=source)


def _settings(host: HostInventory) -> Iterator[Row]:
    for gpu in host.gpus:
        row = Row(GPU_SETTINGS, host.host, gpu.device, FAIL, "", REFERENCE, source=msg("its own default"))
        limit, default = gpu.power_limit_w, gpu.default_power_limit_w
        if limit and default and limit < default:
            reason = msg(
                "{} is limited to {:g} W, and its default is {:g} W. Check `nvidia-smi -pl` and the BMC.",
                *(_name(gpu), limit, default),
            )
            yield replace(row, reason=reason, measured=limit, unit="W", limit=default)
        if gpu.has_ecc is False and gpu.has_ecc_by_default:
            reason = msg("{} has ECC turned off. Run `nvidia-smi -e 1`, and reboot.", _name(gpu))
            yield replace(row, reason=reason)


def _ports(host: HostInventory, like: _Peers) -> Iterator[Row]:
    """Like hosts may name or cable their ports differently, so one fails only where the total is short."""
    ports, remedy = _rdma_ports(host), msg("Check its cable and the switch's port.")
    is_short = (
        _total_gigabits(host) < like.gigabits or sum(each.is_active for each in ports) < like.active_ports
    )
    source, has_named_one = msg("the median of {:,} like hosts", like.count), False
    for port in ports:
        speed, usual = (port.gigabits or 0.0) if port.is_active else 0.0, like.port_gigabits[port.name]
        row = Row(PORTS, host.host, None, FAIL, "", FLEET, speed, "Gb/s", usual, source, conditions=port.name)
        if is_short and speed < usual:
            found = msg("{:g} Gb/s", speed) if port.is_active else port.state
            reason = msg("Port {} is {}, and {:g} Gb/s on like hosts. {}", port.name, found, usual, remedy)
            has_named_one = True
            yield replace(row, reason=reason)
        elif port.is_active and port.lanes and re.search(r"^1X(?! XDR)|SDR", port.lanes):
            reason = msg("Port {} has fallen back to {}. {}", port.name, port.lanes, remedy)
            has_named_one = True
            yield Row(PORTS, host.host, None, FAIL, reason, REFERENCE, speed, "Gb/s", conditions=port.name)
    if is_short and not has_named_one and _rdma_adapters(host) >= like.adapters:
        total = _total_gigabits(host)
        reason = msg(
            "Its RDMA ports have {:g} Gb/s in total, and like hosts have {:g}.", total, like.gigabits
        )
        yield Row(PORTS, host.host, None, FAIL, reason, FLEET, total, "Gb/s", like.gigabits, source)
    waiting = [
        each.name for each in ports if each.link_layer == INFINIBAND and each.state in ("INIT", "ARMED")
    ]
    if waiting and not any(each.is_active and each.link_layer == INFINIBAND for each in ports):
        reason = msg("No subnet manager has brought up {}. Start one, such as opensm.", name_some(waiting))
        yield Row(PORTS, host.host, None, FAIL, reason, conditions=INFINIBAND, drains=False)
    # Without RDMA, training's traffic takes the fastest interface.
    if not like.active_ports and 0 < (speed := _fastest_ethernet(host)) < like.ethernet:
        reason = msg(
            "Its fastest port has {:g} Gb/s, and like hosts have {:g}. {}", speed, like.ethernet, remedy
        )
        yield Row(PORTS, host.host, None, FAIL, reason, FLEET, speed, "Gb/s", like.ethernet, source)


def _differences(hosts: Sequence[HostInventory]) -> Iterator[Diagnostic]:
    """One for each trait. The preflight tells of the others, and of versions."""
    told = {"Processor", "Host memory", "Linux kernel", "GPU models", "GPU driver version"}
    found = {each.host: traits(replace(each, versions={})) for each in hosts}
    for title in dict.fromkeys(title for each in found.values() for title in each if title not in told):
        values = {name: own.get(title) or msg("none") for name, own in found.items()}
        [(usual, _)] = Counter(values.values()).most_common(1)
        if odd := [name for name, value in values.items() if value != usual]:
            cause = msg(
                "{} differs on {}: {} has {}, and most have {}.",
                *(title, name_some(odd), odd[0], values[odd[0]], usual),
            )
            yield Diagnostic("unlike_inventory", cause, "Make the hosts alike, unless that is meant.")


def _slow_slots(host: HostInventory) -> str | None:
    slow = {
        (link.slot_generation, link.rated_generation)
        for gpu in host.gpus
        if (link := gpu.pcie)
        and not gpu.has_c2c
        and (link.slot_generation or 9) < (link.rated_generation or 0)
    }
    return msg("a slot allows PCIe Gen{}, and its GPU is rated for Gen{}", *min(slow)) if slow else None


def _down_ports(host: HostInventory) -> str | None:
    down = [port.name for port in _rdma_ports(host) if not port.is_active]
    return msg("these RDMA ports are down: {}", name_some(down)) if down else None


def _mig(host: HostInventory) -> str | None:
    return msg("MIG is enabled") if any(gpu.has_mig for gpu in host.gpus) else None


def _name(gpu: GpuInventory) -> str:
    return gpu_name(gpu.index, gpu.pcie.bus_id if gpu.pcie else None)


def _place(host: HostInventory, gpu: GpuInventory) -> Hashable:
    """Some boards give their GPUs unequal numbers of links."""
    return gpu.name, len(host.gpus), gpu.index


def _rdma_adapters(host: HostInventory) -> int:
    return sum(each.is_rdma for each in host.adapters)


def _rdma_ports(host: HostInventory) -> list[Port]:
    return [port for each in host.adapters if each.is_rdma for port in each.ports]


def _total_gigabits(host: HostInventory) -> float:
    return sum(port.gigabits or 0.0 for port in _rdma_ports(host) if port.is_active)


def _fastest_ethernet(host: HostInventory) -> float:
    ports = (port for each in host.adapters if not each.is_rdma for port in each.ports)
    return max((port.gigabits or 0.0 for port in ports if port.is_active), default=0.0)


def _usual(values: Sequence[float]) -> float:
    return statistics.median_high(values) if values else 0


def _usual_by_key(pairs: Iterator[tuple[T, float]]) -> dict[T, float]:
    values: dict[T, list[float]] = {}
    for key, value in pairs:
        values.setdefault(key, []).append(value)
    return {key: _usual(each) for key, each in values.items()}
