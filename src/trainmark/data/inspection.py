"""Reading a split's images, to find those that would stop a run."""

import functools
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import numpy as np

from trainmark.data.cache import file_checksum
from trainmark.data.decode import decode_warning, image_size
from trainmark.data.formats.base import shard_format
from trainmark.data.formats.manifest import MANIFEST_FILE
from trainmark.data.index import Index, opened_index
from trainmark.data.jpeg import marked_side
from trainmark.data.limits import MAX_FILE_BYTES, BadImage
from trainmark.data.parallel import map_cpu_bound, map_io_bound
from trainmark.data.progress import Progress, track

# The quick check reads all of a set up to this size, and an even sample of a larger one.
ALL_INSPECTED = 5000
SAMPLED = 256
_BATCH = 128


@dataclass
class Inspection:
    images: int = 0
    # By place in the index, the reason.
    bad: dict[int, str] = field(default_factory=dict)
    suspect: dict[int, str] = field(default_factory=dict)
    bad_shards: dict[str, str] = field(default_factory=dict)  # by path, where no image can be named
    # Over the images' labels and bytes. A sum ignores their order, and so the format.
    hash_sum: int = 0
    marked_sides: set[int | None] = field(default_factory=set)  # by `data convert --max-side`

    def add(self, other: "Inspection") -> None:
        self.images += other.images
        self.bad |= other.bad
        self.suspect |= other.suspect
        self.hash_sum += other.hash_sum
        self.marked_sides |= other.marked_sides

    @property
    def content_digest(self) -> str:
        return f"{self.hash_sum % 2**128:032x}"


def inspect_sample(index: Index, progress: Progress) -> Inspection:
    count = len(index) if len(index) <= ALL_INSPECTED else SAMPLED
    odd_sizes = np.flatnonzero((index.sizes <= 0) | (index.sizes > MAX_FILE_BYTES))
    # A compressed row costs its whole group, and the scan has decompressed every one.
    last = count - 1 if index.header.packed_checksums else len(index) - 1
    images = np.union1d(np.linspace(0, last, count).round().astype(int), odd_sizes).tolist()
    found = Inspection(len(images))

    def problem(image: int) -> str | None:
        try:
            image_size(content := index.read(image))
        except BadImage as error:
            return cast(str, error.args[0])  # str() would lose its template
        found.marked_sides.add(marked_side(content))
        return None

    reasons = track(map_io_bound(problem, images), len(images), f"Checking {index.header.root}", progress)
    found.bad = {image: why for image, why in zip(images, reasons, strict=True) if why}
    return found


def inspect_all(index: Index, progress: Progress) -> Inspection:
    """Decodes every image, and verifies the checksums of records or of a manifest's shards."""
    assert index.path is not None
    header, found = index.header, Inspection()
    batches = (range(start, min(start + _BATCH, len(index))) for start in range(0, len(index), _BATCH))
    for part in map_cpu_bound(functools.partial(_decode_all, index.path), batches):
        found.add(part)
        progress(f"Decoding {header.root}", found.images, len(index))

    verifying = f"Verifying {header.root}"
    if header.shards and (verify := shard_format(header.format).corrupt_records):
        corrupt = track(map_cpu_bound(verify, header.shard_files), len(header.shards), verifying, progress)
        for spans, (first, end) in zip(corrupt, itertools.pairwise([0, *header.shard_ends]), strict=True):
            for span in spans:
                for image in range(*(first + np.searchsorted(index.offsets[first:end], span))):
                    found.bad[image] = "its record has the wrong checksum"

    listed = header.shard_checksums
    shards = dict(zip(header.shard_files, header.shards, strict=True))
    checksums = track(map_io_bound(file_checksum, listed), len(listed), verifying, progress)
    for file, checksum in zip(listed, checksums, strict=True):
        if checksum != listed[file]:
            found.bad_shards[f"{header.root}/{shards[file]}"] = f"its checksum is not that in {MANIFEST_FILE}"
    return found


def _decode_all(path: Path, images: Sequence[int]) -> Inspection:
    index, found = opened_index(path), Inspection(len(images))
    for image in images:
        try:
            content = index.read(image)
            if complaint := decode_warning(content):
                found.suspect[image] = complaint
        except BadImage as error:
            found.bad[image] = str(error)
        else:
            found.marked_sides.add(marked_side(content))
            found.hash_sum += int.from_bytes(hashlib.sha256(b"%d\0" % index.labels[image] + content).digest())
    return found
