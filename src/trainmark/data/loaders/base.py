"""What all loaders have in common: their settings, their batches, and how they treat a bad image."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from trainmark.data.index import Index
from trainmark.data.limits import BadImage
from trainmark.util.errors import RunFailure
from trainmark.util.messages import msg
from trainmark.workloads.imagenet import CROP_AREA

T = TypeVar("T")

RECORDED_SKIPS = 20
_MAX_SUBSTITUTES = 100


class Batch(NamedTuple):
    # uint8, as batch x height x width x 3. A NumPy array, or a DLPack tensor on the GPU.
    # A GPU reads it some steps later, so its loader must not reuse that memory while anyone holds it.
    pixels: Any
    labels: NDArray[np.int64]
    images: NDArray[np.int32]  # positions in the index


@dataclass(frozen=True)
class LoaderSettings:
    index_path: str
    fingerprint: str
    image_size: int
    decoder: str
    workers: int
    prefetch: int
    skip_bad_images: bool = False
    gpu: int = 0
    smallest_crop: float = CROP_AREA[0]
    is_central: bool = False  # validation's crop, which only our own loader makes

    def open_index(self) -> Index:
        try:
            index = Index.load(Path(self.index_path))
        except (OSError, ValueError) as error:
            cause = msg("The index {} is gone or damaged", self.index_path)
            raise RunFailure("data_changed", cause) from error
        if index.header.fingerprint != self.fingerprint:
            raise RunFailure("data_changed", msg("{} has changed since it was checked", index.header.root))
        return index


@dataclass
class LoaderStats:
    """Counts over the batches that were consumed, not those still queued."""

    fallbacks: int = 0
    skipped: int = 0
    skipped_files: list[str] = field(default_factory=list)

    def count(self, fallbacks: int, skipped: list[str]) -> None:
        self.fallbacks += fallbacks
        self.skipped += len(skipped)
        if skipped:
            self.skipped_files = list(dict.fromkeys(self.skipped_files + skipped))[:RECORDED_SKIPS]


class DataLoader(Protocol):
    """An endless stream of batches. A batch's pixels are valid until the next one is taken."""

    stats: LoaderStats

    def __next__(self) -> Batch: ...

    def close(self) -> None: ...


def use_image(
    index: Index, image: int, seed: int, may_skip: bool, use: Callable[[bytes], T]
) -> tuple[int, T]:
    """Hands `use` the image's bytes, and returns the image that was used and the result.

    A skipped image is replaced by a seeded random one, so that batches stay whole and ranks in step.
    """
    rng = None
    for _ in range(_MAX_SUBSTITUTES):
        try:
            return image, use(index.read(image))
        except BadImage as error:
            cause = msg("Cannot use {}: {}", index.describe(image), error.args[0])
            if not may_skip:
                raise RunFailure("bad_image", cause) from error
        rng = rng or random.Random(f"stand-in {seed}")
        image = rng.randrange(len(index))
    raise RunFailure(
        "bad_image", msg("{}. It is the last of {} bad images in a row", cause, _MAX_SUBSTITUTES)
    )
