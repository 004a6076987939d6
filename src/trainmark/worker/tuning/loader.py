"""Verifying the pixels that reach the device."""

import contextlib
import itertools

import numpy as np
from numpy.typing import NDArray

from trainmark.data.loaders.base import Batch, DataLoader
from trainmark.spec.tuning import PINNED_BUFFERS, Choice, Tuning
from trainmark.util.errors import RunFailure
from trainmark.util.messages import msg
from trainmark.worker.contention import Contention
from trainmark.worker.loop import Loop
from trainmark.worker.tuning.step import announce, synthetic_steps
from trainmark.worker.window import benchmark

# An image's mean absolute difference from Pillow's, in levels of 255.
PIXEL_TOLERANCE = 2.0
# A decoder that repeats subsampled colour passes that in one small photo of 70, and reaches 4.
OUTLIER_SHARE, OUTLIER_TOLERANCE = 0.05, 8.0


def check_loader(loop: Loop, loader: DataLoader, reference: DataLoader) -> None:
    """Over more batches than its queue holds, so that every buffer is reused. Then it times a window."""
    case = loop.job.case
    with contextlib.closing(reference):
        # Captures any graph now. DALI frees a batch by synchronising the device, which would break a capture.
        synthetic_steps(loop, loop.backend)(case.compile_steps)
        first = next(reference)
        if case.switches.get(PINNED_BUFFERS):  # validation uses them, whichever loader trains
            announce(loop, PINNED_BUFFERS, case)
            if not np.array_equal(loop.backend.fetch_pixels(first), first.pixels):
                raise RunFailure("wrong_result", msg("A batch changed on its way to the device"))
        announce(loop, str(case.loader), case)
        expected = itertools.chain([first], (next(reference) for _ in range(case.prefetch + 1)))
        errors = [_pixel_errors(loop, loop.next_batch(loader), each) for each in expected]
        _require_near(np.concatenate(errors))
    contention = Contention(loop)
    benchmark(loop, loader)
    loop.events.write(Choice(case.switches, Tuning(), was_busy=loop.on_any_rank(contention.is_busy())))


def _pixel_errors(loop: Loop, batch: Batch, expected: Batch) -> NDArray[np.float64]:
    """Each image's mean absolute error, in levels of 255."""
    pixels = loop.backend.fetch_pixels(batch)
    if pixels.shape != expected.pixels.shape or not np.array_equal(batch.images, expected.images):
        raise RunFailure("wrong_result", msg("It gave other images than the reference loader"))
    return np.asarray(np.abs(pixels.astype(np.int16) - expected.pixels).mean((1, 2, 3)))


def _require_near(errors: NDArray[np.float64]) -> None:
    outliers = int((errors > PIXEL_TOLERANCE).sum())
    if outliers > OUTLIER_SHARE * len(errors) or errors.max() > OUTLIER_TOLERANCE:
        figures = outliers, len(errors), PIXEL_TOLERANCE, errors.max()
        cause = msg("{} of {} images are over {:g} levels from Pillow's, the worst by {:.1f}", *figures)
        raise RunFailure("wrong_result", cause)
