"""Copying the next batch to the device while a step runs."""

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from trainmark.data.loaders.feed import Batch, Feed, Tally


class Staged(Batch):
    """Its pixels and labels are the framework's tensors, on the device."""


class Prefetcher:
    def __init__(self, feed: Feed, stage: Callable[[Batch], Staged]) -> None:
        self._feed, self._stage = feed, stage
        self.tally = Tally()
        self._thread = ThreadPoolExecutor(1, "prefetch")
        self._next = self._thread.submit(self._fetch)

    def __next__(self) -> Batch:
        batch, self.tally = self._next.result()
        self._next = self._thread.submit(self._fetch)
        return batch

    def close(self) -> None:
        self._thread.shutdown()
        self._feed.close()

    def _fetch(self) -> tuple[Staged, Tally]:
        return self._stage(next(self._feed)), copy.copy(self._feed.tally)
