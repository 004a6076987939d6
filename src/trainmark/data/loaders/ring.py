"""The shared memory in which decoding workers build batches, and the messages about it."""

import mmap
from typing import NamedTuple

import numpy as np

from trainmark.data.decode import Pixels
from trainmark.data.loaders.feed import FeedSettings


class Setup(NamedTuple):
    settings: FeedSettings
    ring_descriptor: int
    ring_shape: tuple[int, ...]  # slots, batch, height, width, 3


class Task(NamedTuple):
    slot: int
    first_row: int
    images: list[int]
    first_seed: int


def map_ring(descriptor: int, shape: tuple[int, ...]) -> Pixels:
    return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8).reshape(shape)
