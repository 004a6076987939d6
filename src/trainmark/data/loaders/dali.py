"""NVIDIA DALI, which decodes, resizes and flips. The images and their crops are those of every loader."""

import functools
import io
from collections import deque
from typing import Any

import numpy as np
from nvidia import dali
from nvidia.dali import fn, types

from trainmark.data.augment import random_crop
from trainmark.data.decode import decode_with_pillow
from trainmark.data.index import Index
from trainmark.data.jpeg import plain_frame
from trainmark.data.limits import check_pixels
from trainmark.data.loaders.feed import Batch, FeedSettings, Tally, use_image
from trainmark.data.loaders.sampling import Sampler
from trainmark.spec.errors import RunFailure
from trainmark.spec.lifeline import serve_parent_to_the_end

# A GPU reads a batch some steps after the host has moved on, and DALI reuses one that nobody holds.
_HELD_GPU_BATCHES = 8
_THREADS_PER_READER = 4
_ASKED, _SERVED, _FELL_BACK = range(3)
_FAILED = -1


class _Reader:
    """Reads a step's files and chooses their crops, in one of DALI's Python processes."""

    def __init__(self, settings: FeedSettings, sampler: Sampler) -> None:
        self._settings, self._sampler = settings, sampler

    @functools.cached_property
    def _index(self) -> Index:
        serve_parent_to_the_end()
        return self._settings.open_index()

    def __call__(self, step: int) -> list[list[Any]]:
        images = self._sampler.images(step).tolist()
        rows = [self._row(image, seed) for seed, image in enumerate(images, self._sampler.first_seed(step))]
        return [list(column) for column in zip(*rows, strict=True)]

    def _row(self, image: int, seed: int) -> tuple[Any, ...]:
        try:
            served, (content, size, fell_back) = use_image(
                self._index, image, seed, self._settings.skip_bad_images, _for_dali
            )
        except RunFailure:  # raised now, it would fail batches that come before this one
            served, (content, size, fell_back) = _FAILED, _for_dali(b"P6 1 1 255 RGB")
        crop = random_crop(*size, seed, self._settings.smallest_crop)
        return (
            np.frombuffer(content, np.uint8),
            np.array([crop.left, crop.top], np.int32),
            np.array([crop.width, crop.height], np.int32),
            np.array(crop.flip, np.int32),
            np.array([image, served, fell_back], np.int32),
        )


def _for_dali(content: bytes) -> tuple[bytes, tuple[int, int], bool]:
    """DALI fills in a truncated JPEG and has its own idea of CMYK, so Pillow decodes all that is odd."""
    if frame := plain_frame(content):
        check_pixels(frame.width, frame.height)
        return content, (frame.width, frame.height), False
    image, bitmap = decode_with_pillow(content), io.BytesIO()
    image.save(bitmap, "BMP")
    return bitmap.getvalue(), image.size, True


class DaliLoader:
    def __init__(self, settings: FeedSettings, sampler: Sampler, on_gpu: bool) -> None:
        self._settings, self._sampler, self._index = settings, sampler, settings.open_index()
        self._on_gpu, self._step = on_gpu, 0
        self._held: deque[Any] = deque(maxlen=_HELD_GPU_BATCHES if on_gpu else 1)
        self.tally = Tally()
        self._pipeline = dali.Pipeline(
            batch_size=sampler.batch_size,
            num_threads=settings.workers,
            device_id=settings.gpu if on_gpu else None,
            prefetch_queue_depth=settings.prefetch,
            py_num_workers=-(-settings.workers // _THREADS_PER_READER),
            py_start_method="spawn",
        )
        with self._pipeline:
            files, corners, sizes, flips, notes = fn.external_source(
                _Reader(settings, sampler), num_outputs=5, batch=True, parallel=True, prefetch_queue_depth=2
            )
            crops = fn.decoders.image_slice(
                files,
                corners,
                sizes,
                device="mixed" if on_gpu else "cpu",
                axis_names="WH",
                normalized_anchor=False,
                normalized_shape=False,
                output_type=types.RGB,
                adjust_orientation=False,
            )
            side = settings.image_size
            resized = fn.resize(crops, size=[side, side], interp_type=types.INTERP_LINEAR, antialias=True)
            self._pipeline.set_outputs(fn.flip(resized, horizontal=flips), notes)
        self._pipeline.build()

    def __next__(self) -> Batch:
        try:
            pixels, rows = self._pipeline.run()
        except (RuntimeError, ValueError):
            self._name_bad_image(self._settings.prefetch + 1, may_skip=False)
            raise
        notes = rows.as_array()
        served = notes[:, _SERVED].copy()
        if _FAILED in served:
            self._name_bad_image(1, self._settings.skip_bad_images)
            raise RunFailure(
                "bad_image", f"Cannot read {self._index.describe(notes[served.argmin(), _ASKED])}"
            )
        skipped = [self._index.describe(image) for image in notes[notes[:, _ASKED] != served, _ASKED]]
        self.tally.count(int(notes[:, _FELL_BACK].sum()), skipped)
        self._step += 1
        self._held.append(pixels.as_tensor())
        return Batch(
            self._held[-1] if self._on_gpu else np.asarray(self._held[-1]), self._index.labels[served], served
        )

    def close(self) -> None:
        self._held.clear()
        del self._pipeline  # its finaliser stops the threads and the readers

    def _name_bad_image(self, batches: int, may_skip: bool) -> None:
        """DALI's errors do not say which file it was, so Pillow tries the batches in question."""
        for step in range(self._step, self._step + batches):
            for seed, image in enumerate(self._sampler.images(step).tolist(), self._sampler.first_seed(step)):
                use_image(self._index, image, seed, may_skip, decode_with_pillow)
