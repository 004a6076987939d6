"""What the links of GPUs carry, in GB/s in one direction.

The links' speeds are second-hand, from stas00/ml-engineering on GitHub. The all-reduces are those of
Azure/AI-benchmarking-guide, with nccl-tests. The H100's and H200's used NVLink SHARP.
"""

from typing import NamedTuple

# The figures hold for a whole board, and for this message.
BOARD_GPUS, PUBLISHED_BYTES = 8, 2**30


class Interconnect(NamedTuple):
    link: float  # of one GPU to the rest of its board, over NVLink or xGMI
    pcie: float | None  # its 16 lanes, where their generation is known
    all_reduce: float | None = None  # a healthy board's bus bandwidth


# By the driver's whole name. Cards that are joined only by PCIe, or in twos, have no such figure.
INTERCONNECTS = {
    "Tesla V100-SXM2-16GB": Interconnect(150, None),
    "NVIDIA A100-SXM4-40GB": Interconnect(300, 32),
    "NVIDIA A100-SXM4-80GB": Interconnect(300, 32, 228.1),
    "NVIDIA H100 80GB HBM3": Interconnect(450, 64, 466.35),
    "NVIDIA H200": Interconnect(450, 64, 467.58),
    "NVIDIA B200": Interconnect(900, None),
    "AMD Instinct MI300X": Interconnect(448, None),
    "AMD Instinct MI325X": Interconnect(448, None),
}
