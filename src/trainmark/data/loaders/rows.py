"""Decoding a batch's rows on the CPU."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainmark.data.augment import random_crop
from trainmark.data.decode import Decoder, Pixels, center_crop_into
from trainmark.data.loaders.base import Batch, LoaderSettings, LoaderStats, use_image
from trainmark.util.errors import RunFailure


class DecodedRows(NamedTuple):
    images: list[int]  # with substitutes in the place of skipped ones
    fallbacks: int
    skipped: list[str]
    error: str | None = None  # as text, since it crosses to another process

    def consume(self, stats: LoaderStats) -> NDArray[np.int32]:
        """Its images, once they are counted. Raises its error."""
        if self.error:
            raise RunFailure("bad_image", self.error)
        stats.count(self.fallbacks, self.skipped)
        return np.array(self.images, np.int32)


def batch_of(pixels: Pixels, decoded: DecodedRows, labels: NDArray[np.int64], stats: LoaderStats) -> Batch:
    """Of rows that one worker filled."""
    images = decoded.consume(stats)
    return Batch(pixels, labels[images], images)


class RowDecoder:
    def __init__(self, settings: LoaderSettings, reads_ahead: bool) -> None:
        self._index, self._decoder = settings.open_index(), Decoder(settings.decoder)
        self._settings, self._reads_ahead = settings, reads_ahead

    def fill(self, rows: Pixels, images: list[int], first_seed: int) -> DecodedRows:
        index, used_images = self._index, []
        self._decoder.fallbacks = 0
        if self._reads_ahead:
            index.read_ahead(images[1:])
        try:
            for seed, (row, image) in enumerate(zip(rows, images, strict=True), first_seed):
                decode = functools.partial(self._decode, row, seed)
                used_images.append(use_image(index, image, seed, self._settings.skip_bad_images, decode)[0])
        except RunFailure as failure:
            return DecodedRows([], 0, [], failure.args[0])
        skipped = [
            index.describe(image) for image, used in zip(images, used_images, strict=True) if image != used
        ]
        return DecodedRows(used_images, self._decoder.fallbacks, skipped)

    def _decode(self, row: Pixels, seed: int, content: bytes) -> None:
        if self._settings.is_central:
            center_crop_into(row, content)
        else:
            choose_crop = functools.partial(random_crop, seed=seed, smallest=self._settings.smallest_crop)
            self._decoder.crop_into(row, content, choose_crop)
