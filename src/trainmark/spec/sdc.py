"""What a device computed in the check for silent data corruption."""

from dataclasses import dataclass, field

SDC = "sdc"
GEMM, MODEL = "gemm", "model"
# These tests are the model again, with Python's and NumPy's generators left unseeded, or PyTorch's.
UNSEEDED_PYTHON, UNSEEDED_TORCH = UNSEEDED = ("unseeded_python", "unseeded_torch")
# Whether a test is deterministic: it is our own code, another's, or has a known source of randomness.
CERTAIN, LIKELY, DOUBTFUL = "certain", "likely", "doubtful"


@dataclass(frozen=True)
class SdcArguments:
    seconds: float
    layers: int | None = None  # of a Llama that is cut to fit one device


@dataclass(frozen=True)
class Repeats:
    """One test's steps, which take a few inputs in a random order. Its size does not grow with them."""

    test: str
    determinism: str
    inputs: str  # a digest of the seed and the shapes, and of another's weights and batches
    hashes: list[str]  # for each input, its most common result
    steps: int  # 0 if the device withdrew the test
    differing: int  # the steps with another result than that
    non_finite: int  # the steps with such a loss


@dataclass(frozen=True)
class DeviceHashes:
    host: str
    device: int = 0
    uuid: str | None = None
    kind: str = ""  # a digest of all in the device and its software that decides a result's bits
    model: str = ""  # as a row names it
    tests: list[Repeats] = field(default_factory=list)
    is_complete: bool = False
