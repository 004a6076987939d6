"""The loader that every framework shares."""

import math
import multiprocessing
import os
import subprocess
import sys
from collections import deque
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainmark.data.decode import Pixels
from trainmark.data.index import Index
from trainmark.data.ring import Reply, Setup, Task, map_ring
from trainmark.data.sampling import Sampler
from trainmark.spec.errors import RunFailure


class Batch(NamedTuple):
    pixels: Pixels  # batch x height x width x 3
    labels: NDArray[np.int64]
    images: NDArray[np.int32]  # places in the index


class Loader:
    """An endless stream of batches. A batch's pixels are valid until the next one is taken.

    Every worker decodes a part of every batch, and each image's crop is seeded by its place in the
    stream. So neither the pixels nor the queue's length depend on the number of workers.
    """

    def __init__(
        self, index: Index, sampler: Sampler, image_size: int, decoder: str, workers: int, prefetch: int
    ) -> None:
        self._index, self._sampler = index, sampler
        self._ordered = 0
        self._pending: deque[tuple[int, NDArray[np.int32]]] = deque()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self.fallbacks = 0

        shape = (prefetch + 1, sampler.batch_size, image_size, image_size, 3)
        # Unlike /dev/shm, a memfd is not capped in containers and cannot be left behind.
        ring = os.memfd_create("trainmark-batches")
        try:
            os.ftruncate(ring, math.prod(shape))
            self._ring = map_ring(ring, shape)
            for _ in range(min(workers, sampler.batch_size)):
                self._start_worker(Setup(str(index.path), str(index.root), decoder, ring, shape))
        finally:
            os.close(ring)
        for _ in range(prefetch):
            self._order_batch()

    def __iter__(self) -> "Loader":
        return self

    def __next__(self) -> Batch:
        try:
            self._order_batch()
            replies: list[Reply] = [connection.recv() for connection in self._connections]
        except (EOFError, ConnectionError) as error:
            raise RunFailure("loader_died", "A decoding worker died") from error
        for reply in replies:
            if reply.error:
                raise RunFailure("bad_image", reply.error)
        self.fallbacks = sum(reply.fallbacks for reply in replies)
        slot, images = self._pending.popleft()
        return Batch(self._ring[slot], self._index.labels[images], images)

    def close(self) -> None:
        for process, connection in zip(self._processes, self._connections, strict=True):
            process.kill()
            process.wait()
            connection.close()

    def _start_worker(self, setup: Setup) -> None:
        ours, theirs = multiprocessing.Pipe()
        # A fresh interpreter, because forking a process that holds a framework's threads is unsafe.
        command = [sys.executable, "-P", "-m", "trainmark.data.loader_worker", str(theirs.fileno())]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        with theirs:
            descriptors = (theirs.fileno(), setup.ring_descriptor)
            self._processes.append(subprocess.Popen(command, pass_fds=descriptors, env=environment))
        self._connections.append(ours)
        ours.send(setup)

    def _order_batch(self) -> None:
        sampler, workers = self._sampler, len(self._connections)
        slot = self._ordered % len(self._ring)
        images = sampler.images(self._ordered)
        first_seed = (sampler.seed << 64) + sampler.offset + sampler.first_position(self._ordered)
        for worker, connection in enumerate(self._connections):
            start, stop = len(images) * worker // workers, len(images) * (worker + 1) // workers
            connection.send(Task(slot, start, images[start:stop].tolist(), first_seed))
        self._pending.append((slot, images))
        self._ordered += 1
