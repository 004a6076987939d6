"""A GPU's PCIe link, as NVML reports it."""

from trainmark.spec.device_rates import PcieLink
from trainmark.worker import nvml


def pcie_links(uuid: str | None) -> tuple[PcieLink | None, PcieLink | None]:
    """The best that the GPU and its slot allow, and the present one."""
    if not (gpu := nvml._handle(uuid)):
        return None, None
    import pynvml  # it is there, since it gave the handle

    def link(state: str) -> PcieLink | None:
        generation, lanes = (
            nvml._query(getattr(pynvml, f"nvmlDeviceGet{state}PcieLink{part}"), gpu)
            for part in ("Generation", "Width")
        )
        return PcieLink(generation, lanes) if generation and lanes else None

    return link("Max"), link("Curr")
