"""NVIDIA DALI, which decodes, resizes and flips. The images and their crops are those of every loader."""

from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray
from nvidia import dali
from nvidia.dali import fn, types

from trainmark.data.loaders.encoded import EncodedFeed, RowReader
from trainmark.data.loaders.feed import FeedSettings
from trainmark.data.loaders.sampling import Sampler
from trainmark.spec.lifeline import serve_parent_to_the_end

# A GPU reads a batch some steps after the host has moved on, and DALI reuses one that nobody holds.
_HELD_GPU_BATCHES = 8
_THREADS_PER_READER = 4


class _Reader(RowReader):
    """It runs in one of DALI's Python processes."""

    def __call__(self, step: int) -> list[list[Any]]:
        serve_parent_to_the_end()
        rows = self.rows(step)
        return [
            [np.frombuffer(row.content, np.uint8) for row in rows],
            [np.array([row.crop.left, row.crop.top], np.int32) for row in rows],
            [np.array([row.crop.width, row.crop.height], np.int32) for row in rows],
            [np.array(row.crop.flip, np.int32) for row in rows],
            [np.array(row.notes, np.int32) for row in rows],
        ]


class DaliLoader(EncodedFeed):
    def __init__(self, settings: FeedSettings, sampler: Sampler, on_gpu: bool) -> None:
        super().__init__(settings, sampler)
        self._on_gpu = on_gpu
        self._held: deque[Any] = deque(maxlen=_HELD_GPU_BATCHES if on_gpu else 1)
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

    def _decoded(self) -> tuple[Any, NDArray[np.int32]]:
        pixels, notes = self._pipeline.run()
        self._held.append(pixels.as_tensor())
        return self._held[-1] if self._on_gpu else np.asarray(self._held[-1]), notes.as_array()

    def close(self) -> None:
        self._held.clear()
        del self._pipeline  # its finaliser stops the threads and the readers
