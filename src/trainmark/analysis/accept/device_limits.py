"""The least that a healthy device does. docs/accept-device.md explains the room that each limit leaves."""

from trainmark.devices import healthy
from trainmark.devices.data_sheets import MEMORY_GB_PER_S, data_sheet_flops
from trainmark.spec.acceptance import Limit
from trainmark.spec.device_rates import DeviceRate, PcieLink
from trainmark.util.messages import join, msg

_OF_BEST_GEMM, _OF_PEAK_GEMM, _OF_POWER_LIMITED_GEMM = 0.65, 0.35, 0.25
_OF_MEASURED_COPY, _OF_PEAK_MEMORY = 0.75, 0.55
# A healthy link delivers some 80 % of its rate, so one with half the lanes or a generation less stays below.
_OF_RATED_LINK = 0.55
# In GB/s after the encoding, from the first generation on. A later one is held to the last.
_LANE_RATES = (0.25, 0.5, 8 / 8.125, 16 / 8.125, 32 / 8.125)


def gemm_limit(device_name: str, precision: str) -> Limit | None:
    """In TFLOP/s."""
    if precision in ("bf16", "fp16") and (best := healthy.GEMM_TFLOPS.get(device_name)):
        return _of_published(_OF_BEST_GEMM, best, "TFLOP/s")
    peak = data_sheet_flops(device_name, precision)
    if not peak or (precision == "tf32" and device_name.startswith("AMD")):  # which PyTorch may run as fp32
        return None
    share = _OF_POWER_LIMITED_GEMM if device_name in healthy.POWER_LIMITED else _OF_PEAK_GEMM
    return _of_data_sheet(share, peak / 1e12, "TFLOP/s")


def memory_limit(device_name: str) -> Limit | None:
    """In GB/s, as are those below."""
    if measured := healthy.MEMORY_COPY_GB_PER_S.get(device_name):
        return _of_published(_OF_MEASURED_COPY, measured, "GB/s")
    peak = MEMORY_GB_PER_S.get(device_name)
    return _of_data_sheet(_OF_PEAK_MEMORY, peak, "GB/s") if peak else None


def link_limit(alone: DeviceRate) -> Limit | None:
    if not (rated := alone.rated_link):
        published = healthy.HOST_COPY_GB_PER_S.get(alone.device_name)
        return published and _of_published(_OF_MEASURED_COPY, published, "GB/s")
    rate = _LANE_RATES[min(rated.generation, len(_LANE_RATES)) - 1] * rated.lanes
    source = msg("{:.0%} of the {:.1f} GB/s of {}", _OF_RATED_LINK, rate, _name(rated))
    if alone.link and alone.link != rated:
        source = join(", ", [source, msg("which ran as {} under load", _name(alone.link))])
    return Limit(_OF_RATED_LINK * rate, source)


def shared_link_limit(alone: DeviceRate, devices: int) -> Limit | None:
    """While all of a host's GPUs copy. At worst they are all behind one switch."""
    if not (limit := link_limit(alone)) or devices == 1:
        return limit
    return Limit(limit.minimum / devices, msg("{}, shared among {:,} GPUs", limit.source, devices))


def _name(link: PcieLink) -> str:
    return f"PCIe {link.generation}.0 x{link.lanes}"


def _of_published(share: float, figure: healthy.Published, unit: str) -> Limit:
    source = msg("{:.0%} of the {:,g} {} that {} reports", share, figure.value, unit, figure.source)
    return Limit(share * figure.value, source)


def _of_data_sheet(share: float, peak: float, unit: str) -> Limit:
    return Limit(share * peak, msg("{:.0%} of the data sheet's {:,g} {}", share, peak, unit))
