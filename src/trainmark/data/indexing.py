"""Getting a split's index: from the cache while it is current, else by a scan."""

import hashlib
import json
import os
import random
from pathlib import Path

import numpy as np

from trainmark.data.cache import cache_folder, file_checksum, stamp, writing_to_cache
from trainmark.data.formats.folders import scan_folders
from trainmark.data.formats.manifest import MANIFEST_FILE
from trainmark.data.formats.shards import scan_shards, sidecars
from trainmark.data.index import Header, Index
from trainmark.data.layout import Location
from trainmark.data.progress import Progress
from trainmark.data.unpacking import discard_damaged_copies, unpack

# A file that is overwritten in place leaves its folder's stamp alone. Up to this many are all looked at.
ALWAYS_SCANNED = 100_000
_SAMPLED_SIZES = 256
# Reading all of a large set would take minutes, and leave it in the page cache for the benchmark.
_VERIFIED_BYTES = 2**30


def load_index(
    location: Location, train: Header | None, progress: Progress, rescan: bool, writes_cache: bool
) -> Index:
    """A validation split is given its training split, whose labels it takes."""
    key = [
        location.format,
        str(location.root),
        location.shards,
        train and [train.classes, train.first_label],
        os.path.lexists(location.root / MANIFEST_FILE),  # an absent one has no stamp
        *sidecars(location),
    ]
    path = cache_folder() / "indexes-2" / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]
    cached = None if rescan else _cached(path)
    if cached and _is_current(cached):
        return cached

    index = (scan_shards if location.shards else scan_folders)(location, train, progress)
    if cached and cached.header == index.header:
        return cached
    if rescan and index.header.packed_checksums:
        discard_damaged_copies(index, progress)
    return _saved(index, path) if writes_cache else index


def with_random_access(index: Index, progress: Progress) -> Index:
    """Takes a saved index. Compressed Parquet files are unpacked into the cache, once."""
    if not index.header.packed_checksums:
        return index
    assert index.path is not None
    cached = _cached(path := index.path.with_suffix(".unpacked"))
    is_current = cached and cached.header.fingerprint == index.header.fingerprint and _is_current(cached)
    return cached if cached and is_current else _saved(unpack(index, progress), path)


def _cached(path: Path) -> Index | None:
    try:
        return Index.load(path)
    except (OSError, ValueError):
        return None


def _saved(index: Index, path: Path) -> Index:
    with writing_to_cache(path):
        index.save(path)
    return Index.load(path)


def _is_current(index: Index) -> bool:
    header = index.header
    try:
        if any(stamp(path) != known for path, known in header.stamps.items()):
            return False
        if header.shards:
            return _are_intact(header.unpacked_checksums)
        sampled = np.random.default_rng().integers(len(index), size=_SAMPLED_SIZES).tolist()
        return (
            len(index) > ALWAYS_SCANNED
            and bool(index.sizes.min() > 0)  # a bad file may have been mended in place
            and all(Path(index.file(image)).stat().st_size == index.sizes[image] for image in sampled)
        )
    except OSError:
        return False


def _are_intact(checksums: dict[str, int]) -> bool:
    """A stamp shows any write to an unpacked shard, but not a fault of the disk."""
    left_bytes = _VERIFIED_BYTES
    for file in random.sample(list(checksums), len(checksums)):
        if (size := Path(file).stat().st_size) <= left_bytes:
            left_bytes -= size
            if file_checksum(file) != checksums[file]:
                return False
    return True
