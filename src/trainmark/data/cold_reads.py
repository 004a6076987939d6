"""Timing a host's reads of a data set past the page cache, as a loader's workers read it."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainmark.data.index import Index
from trainmark.data.limits import MAX_FILE_BYTES, BadImage
from trainmark.data.loaders.sampling import Sampler
from trainmark.data.loaders.workers import WorkerPool, run_worker
from trainmark.util.errors import CheckFailure
from trainmark.util.units import format_duration

# How long the workers may take to start, and to end a read that is under way.
PATIENCE_S = 60.0
# Records that share a page are fetched once.
_LEAST_FETCHED_SHARE = 0.9


@dataclass(frozen=True)
class ReadTrial:
    """The images are shuffled by `seed`, and dealt into parts. Different parts share no image."""

    index_path: str
    seed: int
    part: int
    parts: int
    workers: int
    read_ahead: int  # the images that a worker asks for at once: its share of a batch
    seconds: float  # or until its part has been read
    skips_bad_images: bool = False


@dataclass(frozen=True)
class ColdReads:
    files: int
    size_bytes: int
    seconds: float
    fetched_bytes: int  # what the kernel counted as read from storage
    is_unpacked_copy: bool = False  # of the shards, in this host's cache, which training reads too

    @property
    def is_cold(self) -> bool:
        return self.fetched_bytes >= _LEAST_FETCHED_SHARE * self.size_bytes

    @property
    def megabytes_per_second(self) -> float:
        return self.size_bytes / self.seconds / 1e6

    @property
    def files_per_second(self) -> float:
        return self.files / self.seconds


def together(reads: list[ColdReads]) -> ColdReads:
    """Of readers that began at the same time."""
    return ColdReads(
        sum(each.files for each in reads),
        sum(each.size_bytes for each in reads),
        max(each.seconds for each in reads),
        sum(each.fetched_bytes for each in reads),
        any(each.is_unpacked_copy for each in reads),
    )


def images_of(index: Index, trial: ReadTrial) -> NDArray[np.int32]:
    images = np.flatnonzero((index.sizes > 0) & (index.sizes <= MAX_FILE_BYTES)).astype(np.int32)
    np.random.default_rng(trial.seed).shuffle(images)
    return images[trial.part :: trial.parts]


class ColdReader:
    """It gets ready first, so that many hosts can then begin at once."""

    def __init__(self, trial: ReadTrial) -> None:
        self._trial, index = trial, Index.load(Path(trial.index_path))
        if not len(images := images_of(index, trial)):
            raise CheckFailure("The data set has too few images for every host to read its own")
        count = min(trial.workers, len(images))
        # The workers die with the thread that started them, and an agent's requests each have their own.
        self._starter = ThreadPoolExecutor(1)
        sampler = Sampler(len(images), count, rank=0, ranks=1, seed=0)
        self._workers = self._starter.submit(WorkerPool, __name__, count, sampler, trial).result()
        self._exchange([(images[n::count], range(n, len(index.header.shards), count)) for n in range(count)])

    def read(self) -> ColdReads:
        answers = self._exchange([None] * len(self._workers.connections), self._trial.seconds)
        self.close()
        return together(answers)

    def close(self) -> None:
        self._workers.close()
        self._starter.shutdown()

    def _exchange(self, messages: list[Any], seconds: float = 0.0) -> list[Any]:
        deadline, answers = time.monotonic() + seconds + PATIENCE_S, []
        try:
            for connection, message in zip(self._workers.connections, messages, strict=True):
                connection.send(message)
            for connection in self._workers.connections:
                if not connection.poll(max(0.0, deadline - time.monotonic())):
                    raise CheckFailure(f"The storage gave no answer in {format_duration(PATIENCE_S)}")
                if isinstance(answer := connection.recv(), str):
                    raise CheckFailure(answer)
                answers.append(answer)
        except BaseException as error:
            self.close()
            if isinstance(error, EOFError | ConnectionError):
                raise CheckFailure("A worker that reads the files died") from error
            raise
        return answers


def _serve(reader: Connection) -> None:
    trial: ReadTrial = reader.recv()
    images, shards = reader.recv()
    index = Index.load(Path(trial.index_path))
    for shard in shards:
        _advise(index.header.shard_files[shard], os.POSIX_FADV_DONTNEED)
    reader.send(None)
    reader.recv()
    reader.send(_read(index, images.tolist(), trial))


def _read(index: Index, images: list[int], trial: ReadTrial) -> ColdReads | str:
    """Or what went wrong."""
    fetched, files, size_bytes, began = _fetched_bytes(), 0, 0, time.perf_counter()
    for first in range(0, len(images), trial.read_ahead):
        batch = images[first : first + trial.read_ahead]
        if index.header.shards:
            index.read_ahead(batch)
        else:  # only now, since opening a file earlier would bring its metadata into the cache
            for image in batch:
                _advise(index.file(image), os.POSIX_FADV_DONTNEED, os.POSIX_FADV_WILLNEED)
        for image in batch:
            try:
                files, size_bytes = files + 1, size_bytes + len(index.read(image))
            except BadImage as error:
                if not trial.skips_bad_images:
                    return f"{index.describe(image)}: {error}"
        if time.perf_counter() - began >= trial.seconds:
            break
    seconds, is_copy = time.perf_counter() - began, bool(index.header.unpacked_checksums)
    return ColdReads(files, size_bytes, seconds, _fetched_bytes() - fetched, is_copy)


def _advise(file: str, *advices: int) -> None:
    with contextlib.suppress(OSError):  # reading it will say what is wrong
        descriptor = os.open(file, os.O_RDONLY)
        try:
            for advice in advices:
                os.posix_fadvise(descriptor, 0, 0, advice)
        finally:
            os.close(descriptor)


def _fetched_bytes() -> int:
    """The kernel may ignore the advice, so this is the proof that a read was cold."""
    with contextlib.suppress(OSError, IndexError, ValueError):
        return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])
    return 0


if __name__ == "__main__":
    from trainmark.data import cold_reads  # so that its answers are pickled under the module's own name

    run_worker(cold_reads._serve)
