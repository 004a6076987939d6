"""Where each image of a split is, in any format. It is one file, which all of a host's workers map."""

import bisect
import contextlib
import functools
import hashlib
import json
import os
import zlib
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainmark.data import parquet_rows
from trainmark.data.cache import checksum_of_rest, stamp
from trainmark.data.limits import MAX_FILE_BYTES, MAX_IMAGES, TOO_LARGE, BadImage
from trainmark.util.errors import UsageError
from trainmark.util.files import from_json, to_json, whole_file
from trainmark.util.messages import msg, with_messages, with_templates

NO_FILE = -1  # the size of a dangling link, a pipe or the like

_CHECKSUM_BYTES = 8  # more than it needs, to keep the columns aligned

Column = NDArray[np.int64]
Piece = tuple[int, int]  # an offset and a size


@dataclass
class Header:
    format: str
    root: str
    classes: list[str]  # by label
    first_label: int = 0  # how the files themselves number the first class
    shards: list[str] = field(default_factory=list)
    shard_files: list[str] = field(default_factory=list)  # a compressed shard is read from the cache
    shard_ends: list[int] = field(default_factory=list)
    # By shard file, the checksum in the manifest, for a format that has none of its own.
    shard_checksums: dict[str, int] = field(default_factory=dict)
    unpacked_checksums: dict[str, int] = field(default_factory=dict)  # by file in the cache
    # The files whose offsets are Parquet's rows, which are slow to read out of order. Of all their images.
    packed_checksums: dict[str, int] = field(default_factory=dict)
    pieces: dict[str, list[list[int]]] = field(default_factory=dict)  # by image, of the few that are split
    max_side: int | None = None  # by the manifest
    short_shard: str | None = None  # one that seems to have lost images, where nothing says for certain
    # By a file's path, why part of it could not be indexed.
    damage: dict[str, str] = field(default_factory=dict)
    # By path, what a change to a folder or a shard would alter.
    stamps: dict[str, list[int]] = field(default_factory=dict)
    empty_classes: list[str] = field(default_factory=list)
    nested_classes: list[str] = field(default_factory=list)  # whose images are all in several subfolders
    loose_images: int = 0
    fingerprint: str = ""


class Entries:
    """Images as they are found. Packed columns take a tenth of the memory of lists."""

    def __init__(self) -> None:
        self.names = bytearray()
        self.name_lengths, self.labels, self.sizes, self.offsets = (array("q") for _ in range(4))

    def __len__(self) -> int:
        return len(self.sizes)

    def add(self, name: bytes, size: int) -> None:
        self.names += name
        self.name_lengths.append(len(name))
        self.sizes.append(size)

    def add_record(self, name: bytes, label: int, offset: int, size: int) -> None:
        self.add(name, size)
        self.labels.append(label)
        self.offsets.append(offset)

    def extend(self, other: "Entries") -> None:
        self.names += other.names
        self.name_lengths += other.name_lengths
        self.labels += other.labels
        self.sizes += other.sizes
        self.offsets += other.offsets
        if len(self) > MAX_IMAGES:
            raise UsageError(f"The data set is over the limit of {MAX_IMAGES:,} images. Use a part of it.")


@dataclass(eq=False)
class Index:
    header: Header
    names: NDArray[np.uint8]
    name_ends: Column
    labels: Column
    sizes: Column
    offsets: Column  # in the shard; empty for folders
    path: Path | None = None  # once saved

    @staticmethod
    def of(header: Header, entries: Entries) -> "Index":
        """Takes over the entries' memory."""
        columns = (entries.name_lengths, entries.labels, entries.sizes, entries.offsets)
        name_ends, labels, sizes, offsets = (np.frombuffer(column, np.int64) for column in columns)
        np.cumsum(name_ends, out=name_ends)
        labels -= header.first_label
        digest = hashlib.sha256(entries.names)
        for column in (name_ends, labels, sizes):
            digest.update(column.data)
        header.fingerprint = digest.hexdigest()[:16]
        return Index(header, np.frombuffer(entries.names, np.uint8), name_ends, labels, sizes, offsets)

    @staticmethod
    def load(path: Path) -> "Index":
        """Raises OSError or ValueError if the file is absent or damaged."""
        with path.open("rb") as file:
            if int.from_bytes(file.read(_CHECKSUM_BYTES)) != checksum_of_rest(file):
                raise ValueError("its checksum is wrong")
            file.seek(_CHECKSUM_BYTES)
            line = file.readline()
            content = np.memmap(file, mode="r").view(np.ndarray)[_CHECKSUM_BYTES + len(line) :]
        fields = with_messages(json.loads(line))
        *columns, names = np.split(content, np.cumsum(fields.pop("lengths"))[:-1])
        name_ends, labels, sizes, offsets = (column.view(np.int64) for column in columns)
        return Index(from_json(Header, fields), names, name_ends, labels, sizes, offsets, path)

    def save(self, path: Path) -> None:
        """Writes a checksum and a line of JSON, padded so that the columns after it are aligned."""
        parts = (self.name_ends, self.labels, self.sizes, self.offsets, self.names)
        fields = with_templates(to_json(self.header)) | {"lengths": [part.nbytes for part in parts]}
        line = json.dumps(fields).encode()
        line += b" " * (7 - len(line) % 8) + b"\n"
        checksum = zlib.crc32(line)
        for part in parts:
            checksum = zlib.crc32(part.data, checksum)
        with whole_file(path) as file:
            file.write(checksum.to_bytes(_CHECKSUM_BYTES) + line)
            for part in parts:
                file.write(part.data)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def size_bytes(self) -> int:
        return int(self.sizes.sum(where=self.sizes > 0))

    def class_counts(self) -> dict[str, int]:
        """Of the classes that have images."""
        counts = np.bincount(self.labels).tolist()
        return {self.header.classes[label]: count for label, count in enumerate(counts) if count}

    def name(self, image: int) -> str:
        """A path below the root, or a record's name in its shard."""
        start = self.name_ends[image - 1] if image else 0
        return os.fsdecode(self.names[start : self.name_ends[image]].tobytes())

    def describe(self, image: int) -> str:
        if not self.header.shards:
            return self.file(image)
        return f"{self.name(image)} in {self.header.root}/{self.header.shards[self._shard(image)]}"

    def file(self, image: int) -> str:
        if self.header.shards:
            return self.header.shard_files[self._shard(image)]
        return f"{self.header.root}/{self.name(image)}"

    def read(self, image: int) -> bytes:
        size, in_shard = int(self.sizes[image]), bool(self.header.shards)
        try:
            if size == NO_FILE:
                Path(self.file(image)).stat()
                raise BadImage(msg("it is not a regular file"))
            if size > MAX_FILE_BYTES:
                raise BadImage(TOO_LARGE)
            # One byte more shows a file that has grown.
            content = self._read(image, size + (not in_shard))
        except parquet_rows.Unreadable as error:
            raise BadImage(msg("it cannot be read ({})", str(error))) from error
        except OSError as error:
            raise BadImage(msg("it cannot be read ({})", error.strerror)) from error
        if len(content) != size:
            raise BadImage(msg("it has changed since it was indexed (run trainmark data check --rescan)"))
        if not size:
            raise BadImage(msg("it is empty"))
        return content

    def _read(self, image: int, size: int) -> bytes:
        file, offset = self.file(image), self._offset(image)
        if file in self.header.packed_checksums:
            return parquet_rows.read_image(file, offset)
        descriptor = os.open(file, os.O_RDONLY)
        try:
            pieces = self.header.pieces and self.header.pieces.get(str(image))
            return read_pieces(descriptor, pieces) if pieces else os.pread(descriptor, size, offset)
        finally:
            os.close(descriptor)

    def read_ahead(self, images: list[int]) -> None:
        """Has storage fetch them side by side, while the caller works."""
        for image in images:
            self.advise(image, os.POSIX_FADV_WILLNEED)

    def advise(self, image: int, advice: int) -> None:
        """Asks the kernel to fetch an image into the page cache, or to drop it from there."""
        if self.sizes[image] <= 0 or self.header.packed_checksums:
            return
        with contextlib.suppress(OSError):  # reading it will say what is wrong
            descriptor = os.open(self.file(image), os.O_RDONLY)
            try:
                # The kernel drops only whole folios, which may span many records.
                whole = advice == os.POSIX_FADV_DONTNEED
                offset, size = (0, 0) if whole else (self._offset(image), int(self.sizes[image]))
                os.posix_fadvise(descriptor, offset, size, advice)
            finally:
                os.close(descriptor)

    def _shard(self, image: int) -> int:
        return bisect.bisect(self.header.shard_ends, image)

    def _offset(self, image: int) -> int:
        return int(self.offsets[image]) if self.header.shards else 0


def opened_index(path: Path) -> Index:
    """For a pool's worker, which is handed the path with each piece of work."""
    return _opened(path, *stamp(path))


@functools.lru_cache(maxsize=1)
def _opened(path: Path, *stamp: int) -> Index:
    return Index.load(path)


def read_pieces(descriptor: int, pieces: Iterable[Sequence[int]]) -> bytes:
    return b"".join(os.pread(descriptor, size, offset) for offset, size in pieces)
