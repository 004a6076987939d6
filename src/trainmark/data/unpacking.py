"""Plain copies of compressed Parquet files' images, which loaders can read in shuffled order."""

import hashlib
import itertools
import os
import shutil
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainmark.data import parquet_rows
from trainmark.data.cache import SPARE_BYTES, cache_folder, file_checksum, stamp, writing_to_cache
from trainmark.data.index import Column, Index
from trainmark.data.parallel import map_cpu_bound, map_io_bound
from trainmark.data.progress import Progress, track
from trainmark.util.errors import UsageError, is_disk_full
from trainmark.util.files import whole_file
from trainmark.util.locks import waiting_for
from trainmark.util.units import format_bytes

_REMEDY = (
    "Free some, set TRAINMARK_CACHE to a folder on a larger disk, "
    "or write the images elsewhere with: trainmark data prepare SOURCE DEST"
)


class _Copy(NamedTuple):
    source: str
    path: Path
    images: slice  # in the index
    rows: Column
    size_bytes: int
    checksum: int


def unpack(index: Index, progress: Progress) -> Index:
    """The same index, but of the copies. Those that an earlier attempt or another process made are kept."""
    header, copies, folder = index.header, list(_copies(index)), _folder(index)
    waiting = f"Waiting for another trainmark that is unpacking {header.root}"
    with (
        writing_to_cache(folder / "lock"),
        waiting_for(folder / "lock", lambda: progress(waiting, 0, 0)) as is_locked,
    ):
        for leftover in folder.glob(".*.partial") if is_locked else []:
            leftover.unlink(missing_ok=True)
        missing = _discard_damaged(copies, progress)
        needed, free = sum(copy.size_bytes for copy in missing), shutil.disk_usage(folder).free
        cause = f"{header.root} is compressed, and must be unpacked once to be read in shuffled order"
        if missing and needed + SPARE_BYTES > free:
            sizes = f"{format_bytes(needed + SPARE_BYTES)}, and {cache_folder()} has {format_bytes(free)}"
            raise UsageError(f"{cause}. That needs {sizes} of free space. {_REMEDY}")
        activity = f"Unpacking {format_bytes(needed)} of {header.root}, once, into {folder}"
        try:
            list(track(map_cpu_bound(_write, missing), len(missing), activity, progress))
        except KeyboardInterrupt:
            raise KeyboardInterrupt("Repeat the command to carry on.") from None
        except OSError as error:
            if not is_disk_full(error):
                raise
            raise UsageError(f"{cause}, and {cache_folder()} has run out of space. {_REMEDY}") from error
        stamps = {str(copy.path): stamp(copy.path) for copy in copies}

    offsets, paths = index.offsets.copy(), {copy.source: str(copy.path) for copy in copies}
    for copy in copies:
        offsets[copy.images] = np.cumsum(index.sizes[copy.images]) - index.sizes[copy.images]
    header = replace(
        header,
        shard_files=[paths.get(file, file) for file in header.shard_files],
        unpacked_checksums=header.unpacked_checksums | {str(copy.path): copy.checksum for copy in copies},
        stamps=header.stamps | stamps,
        packed_checksums={},
    )
    return replace(index, header=header, offsets=offsets, path=None)


def discard_damaged_copies(index: Index, progress: Progress) -> None:
    with writing_to_cache(_folder(index)):
        _discard_damaged(list(_copies(index)), progress)


def _folder(index: Index) -> Path:
    name = hashlib.sha256(os.fsencode(os.path.realpath(index.header.root))).hexdigest()[:24]
    return cache_folder() / "parquet-1" / name


def _copies(index: Index) -> Iterator[_Copy]:
    header, folder = index.header, _folder(index)
    spans = itertools.starmap(slice, itertools.pairwise([0, *header.shard_ends]))
    for name, file, images in zip(header.shards, header.shard_files, spans, strict=True):
        if file in header.packed_checksums:
            path, size_bytes = folder / f"{name[:200]}.images", int(index.sizes[images].sum())
            yield _Copy(file, path, images, index.offsets[images], size_bytes, header.packed_checksums[file])


def _discard_damaged(copies: list[_Copy], progress: Progress) -> list[_Copy]:
    """Returns all that are absent then."""

    def is_intact(copy: _Copy) -> bool:
        has_its_size = copy.path.is_file() and copy.path.stat().st_size == copy.size_bytes
        if has_its_size and file_checksum(copy.path) == copy.checksum:
            return True
        copy.path.unlink(missing_ok=True)
        return False

    verdicts = track(map_io_bound(is_intact, copies), len(copies), "Verifying the unpacked images", progress)
    return [copy for copy, is_kept in zip(copies, verdicts, strict=True) if not is_kept]


def _write(copy: _Copy) -> None:
    checksum, remedy = 0, "Run trainmark data check --rescan on it."
    with whole_file(copy.path) as file:
        for row in copy.rows.tolist():
            try:
                content = parquet_rows.read_image(copy.source, row)
            except (parquet_rows.Unreadable, OSError) as error:
                raise UsageError(f"Cannot read {copy.source}: {error}. {remedy}") from error
            file.write(content)
            checksum = zlib.crc32(content, checksum)
        if checksum != copy.checksum:
            raise UsageError(f"{copy.source} has changed since it was indexed. {remedy}")
