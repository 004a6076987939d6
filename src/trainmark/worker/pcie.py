"""A GPU's PCIe link, as NVML reports it."""

from trainmark.spec.device_rates import PcieLink
from trainmark.worker import nvml


def pcie_links(uuid: str | None) -> tuple[PcieLink | None, PcieLink | None]:
    """The best that the GPU and its slot allow, and the present one."""
    gpu = nvml._handle(uuid)

    def link(state: str) -> PcieLink | None:
        generation, lanes = (
            nvml._query(getattr(nvml.pynvml, f"nvmlDeviceGet{state}PcieLink{part}"), gpu)
            for part in ("Generation", "Width")
        )
        return PcieLink(generation, lanes) if generation and lanes else None

    return (link("Max"), link("Curr")) if gpu else (None, None)
