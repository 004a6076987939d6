"""What like hosts have in common, in words. Serial numbers and a link's passing state are left out."""

from collections import Counter
from collections.abc import Iterable

from trainmark.spec.inventory import Adapter, GpuInventory, HostInventory, PcieLink, Port
from trainmark.util.messages import join, msg


def traits(host: HostInventory) -> dict[str, str]:
    """By title, those that are known."""
    gpus, adapters = host.gpus, host.adapters
    found = {
        msg("Server"): host.product,
        msg("BIOS"): host.bios,
        msg("Processor"): host.cpu,
        msg("Logical CPUs"): host.logical_cpus and str(host.logical_cpus),
        msg("Host memory"): host.memory_bytes and gibibytes(host.memory_bytes),
        msg("Operating system"): host.os,
        msg("Linux kernel"): host.kernel,
        msg("GPU models"): _tally(each.name or msg("unreadable") for each in gpus),
        msg("GPU memory size"): _alike(each.memory_bytes and gibibytes(each.memory_bytes) for each in gpus),
        msg("GPU driver version"): host.gpu_driver,
        msg("VBIOS"): _alike(each.vbios for each in gpus),
        msg("Power limit"): _alike(each.power_limit_w and f"{each.power_limit_w:g} W" for each in gpus),
        msg("ECC mode"): _alike(_mode(each.has_ecc) for each in gpus),
        msg("MIG mode"): _alike(_mode(each.has_mig) for each in gpus),
        msg("GPU PCIe link"): _alike(_best_link(each.pcie) for each in gpus),
        msg("NVLinks up"): _alike(map(nvlinks, gpus)),
        msg("Adapters"): _tally(map(_model, adapters)),
        msg("Adapter firmware"): _alike(each.firmware for each in adapters),
        msg("Adapter driver"): _alike(each.driver for each in adapters),
        msg("Network ports"): _tally(port_state(port) for each in adapters for port in each.ports),
        msg("MTU"): _alike(str(port.mtu) for each in adapters for port in each.ports if port.mtu),
    }
    return {title: value for title, value in found.items() if value} | host.versions


def gibibytes(count: int) -> str:
    """Rounded, since like hosts' firmware keeps slightly different amounts."""
    return f"{float(f'{count / 2**30:.2g}'):,g} GiB"


def link_text(generation: int | None, width: int | None) -> str:
    return " ".join([*([f"Gen{generation}"] if generation else []), *([f"x{width}"] if width else [])])


def nvlinks(gpu: GpuInventory) -> str | None:
    count = len(gpu.nvlinks_up) + len(gpu.nvlinks_down)
    return f"{len(gpu.nvlinks_up)}/{count}" if count else None


def port_state(port: Port) -> str:
    speed = f"{port.gigabits:g} Gb/s" if port.is_active and port.gigabits else port.state
    return f"{port.link_layer} {speed}"


def _best_link(link: PcieLink | None) -> str | None:
    known = [each for each in (link.rated_generation, link.slot_generation) if each] if link else []
    return link_text(min(known, default=None), link.width) if link else None


def _model(adapter: Adapter) -> str:
    return " ".join(filter(None, [adapter.model, adapter.board])) or adapter.driver or msg("unreadable")


def _mode(is_on: bool | None) -> str | None:
    return None if is_on is None else msg("enabled") if is_on else msg("disabled")


def _tally(values: Iterable[str]) -> str:
    return join(", ", [msg("{} x {}", count, value) for value, count in sorted(Counter(values).items())])


def _alike(values: Iterable[object]) -> str:
    """The one value, or else how many there are of each."""
    known = [each for each in values if isinstance(each, str) and each]
    return known[0] if len(set(known)) == 1 else _tally(known)
