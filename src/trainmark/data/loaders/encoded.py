"""The base of loaders whose library decodes. It is given encoded images, and the same crops as any loader."""

import copy
import functools
import io
from abc import ABC, abstractmethod
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from trainmark.data.augment import Crop, random_crop
from trainmark.data.decode import decode_with_pillow
from trainmark.data.index import Index
from trainmark.data.jpeg import plain_frame
from trainmark.data.limits import check_pixels
from trainmark.data.loaders.base import Batch, LoaderSettings, LoaderStats, use_image
from trainmark.data.loaders.sampling import Sampler
from trainmark.util.errors import RunFailure
from trainmark.util.messages import msg

Content = TypeVar("Content", bytes, memoryview)
Notes = tuple[int, int, int]  # the image requested, the image used, and whether Pillow decoded it
_REQUESTED, _USED, FELL_BACK = range(3)
_FAILED = -1


class Row(NamedTuple, Generic[Content]):
    content: Content  # a JPEG, or a BMP if the notes say that it fell back
    crop: Crop
    notes: Notes  # they pass through the pipeline beside the pixels


class RowReader:
    def __init__(self, settings: LoaderSettings, sampler: Sampler) -> None:
        self._settings, self._sampler = settings, sampler

    @functools.cached_property
    def _index(self) -> Index:
        return self._settings.open_index()

    def rows(self, step: int) -> list[Row[bytes]]:
        images = self._sampler.images(step).tolist()
        seeded = enumerate(images, self._sampler.first_seed(step))
        return [read_row(self._index, self._settings, image, seed) for seed, image in seeded]


def read_row(index: Index, settings: LoaderSettings, image: int, seed: int) -> Row[bytes]:
    try:
        used, (content, size, fell_back) = use_image(index, image, seed, settings.skip_bad_images, _decodable)
    except RunFailure:  # raised now, it would fail batches that come before this one
        used, (content, size, fell_back) = _FAILED, _decodable(b"P6 1 1 255 RGB")
    return Row(content, random_crop(*size, seed, settings.smallest_crop), (image, used, fell_back))


def _decodable(content: bytes) -> tuple[bytes, tuple[int, int], bool]:
    """Libraries fill in a truncated JPEG and have their own ideas of CMYK, so Pillow decodes what is odd."""
    if frame := plain_frame(content):
        check_pixels(frame.width, frame.height)
        return content, (frame.width, frame.height), False
    image, bitmap = decode_with_pillow(content), io.BytesIO()
    image.save(bitmap, "BMP")
    return bitmap.getvalue(), image.size, True


class EncodedLoader(ABC):
    def __init__(self, settings: LoaderSettings, sampler: Sampler) -> None:
        self._settings, self._index = settings, settings.open_index()
        self._sampler = copy.copy(sampler)  # the pipeline's threads use the original
        self._step = 0
        self.stats = LoaderStats()

    @abstractmethod
    def _decoded(self) -> tuple[Any, NDArray[np.int32]]:
        """The next batch's pixels, and its rows' notes."""

    def __next__(self) -> Batch:
        try:
            pixels, notes = self._decoded()
        except RunFailure:
            raise
        except Exception:  # each library raises its own
            self._name_bad_image(self._settings.prefetch + 1, may_skip=False)
            raise
        used = notes[:, _USED].copy()
        if _FAILED in used:
            self._name_bad_image(1, self._settings.skip_bad_images)
            failed = self._index.describe(notes[used.argmin(), _REQUESTED])
            raise RunFailure("bad_image", msg("Cannot read {}", failed))
        skipped = [self._index.describe(image) for image in notes[notes[:, _REQUESTED] != used, _REQUESTED]]
        self.stats.count(int(notes[:, FELL_BACK].sum()), skipped)
        self._step += 1
        return Batch(pixels, self._index.labels[used], used)

    def _name_bad_image(self, batches: int, may_skip: bool) -> None:
        """A library's errors do not say which file it was, so Pillow tries the batches in question."""
        sampler = self._sampler
        for step in range(self._step, self._step + batches):
            for seed, image in enumerate(sampler.images(step).tolist(), sampler.first_seed(step)):
                use_image(self._index, image, seed, may_skip, decode_with_pillow)
