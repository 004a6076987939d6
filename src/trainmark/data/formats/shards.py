"""Indexing a split's shards, so that they can be read in any order."""

import errno
import functools
import gzip
import hashlib
import itertools
import os
import re
import shutil
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trainmark.data.cache import SPARE_BYTES, cache_folder, stamp, writing_to_cache
from trainmark.data.formats.base import ShardContents, shard_format
from trainmark.data.formats.manifest import MANIFEST_FILE, Manifest, find_manifest, shard_ends
from trainmark.data.formats.tars import DAMAGE
from trainmark.data.index import Entries, Header, Index
from trainmark.data.layout import LAYOUTS, Location
from trainmark.data.parallel import map_cpu_bound
from trainmark.data.progress import Progress, silent, track
from trainmark.util.errors import UsageError, is_disk_full
from trainmark.util.files import whole_file
from trainmark.util.messages import msg

_GZIP = b"\x1f\x8b"
_CHUNK_BYTES = 2**22
_LFS_POINTER = b"version https://git-lfs"
_NOT_FETCHED = msg("it is only a Git LFS pointer (fetch its content with git lfs pull)")
_COUNTED = re.compile(r"(.*)-([0-9]{1,9})-of-([0-9]{1,9})", re.S)
_NUMBERED = re.compile(r"(.*[^0-9]|)([0-9]{2,9})\.[^0-9]*", re.S)
_UNPACK = "Unpack it into class folders. For ImageNet, run: trainmark data prepare SOURCE DEST"


def scan_shards(location: Location, train: Header | None, progress: Progress) -> Index:
    root, shards, fmt = location.root, list(location.shards), shard_format(location.format)
    header = Header(location.format, str(root), [], shards=shards)
    header.stamps = {str(root / name): stamp(root / name) for name in [*shards, *sidecars(location)]}
    if manifest := find_manifest(root):
        header.stamps[str(root / MANIFEST_FILE)] = stamp(root / MANIFEST_FILE)
        header.max_side = manifest.max_side

    listed = manifest.shards if manifest else {}
    entries, counts_from_0 = Entries(), fmt.first_label == 0
    names: dict[int, str] = {}
    guessed: set[tuple[int, str]] = set()
    refusals: set[str] = set()
    scan = functools.partial(_scan, location.format, progress if len(shards) == 1 else silent)
    scans = (map if len(shards) == 1 else map_cpu_bound)(scan, [root / name for name in shards])
    for shard, (file, contents) in zip(
        shards, track(scans, len(shards), f"Indexing {root}", progress), strict=True
    ):
        for entry, pieces in contents.pieces.items():
            header.pieces[str(len(entries) + entry)] = list(map(list, pieces))
        entries.extend(contents.entries)
        guessed |= contents.guessed_names
        names |= contents.class_names
        counts_from_0 |= contents.counts_from_0
        header.shard_files.append(str(file))
        header.shard_ends.append(len(entries))
        header.stamps.setdefault(str(file), stamp(file))
        if contents.unpacked_checksum is not None:
            header.unpacked_checksums[str(file)] = contents.unpacked_checksum
        if contents.packed_checksum is not None and contents.entries:
            header.packed_checksums[str(file)] = contents.packed_checksum
        damage = contents.damage(fmt.record_contents)
        if written := listed.get(shard.removesuffix(".gz")):
            mismatch = written.mismatch(len(contents.entries), file.stat().st_size)
            damage = (damage or mismatch) if mismatch or written.images else None  # all were skipped as bad
            if not fmt.corrupt_records:
                header.shard_checksums[str(file)] = written.crc32
        if damage:
            header.damage[str(root / shard)] = damage
        if contents.refusal and contents.refusal != _NOT_FETCHED:
            refusals.add(contents.refusal)
    if not entries:
        for copy in header.unpacked_checksums:
            Path(copy).unlink(missing_ok=True)
        file_name, reason = next(iter(header.damage.items()), (root / shards[0], "it holds no images"))
        remedy = fmt.remedy or (_UNPACK if reason in refusals else LAYOUTS)
        raise UsageError(f"Cannot use {file_name}: {reason}. {remedy}")
    header.short_shard = _short_shard(header, manifest)

    labels = np.frombuffer(entries.labels, np.int64)
    if not counts_from_0 and labels.min() > 0:
        # Unless a label shows otherwise. Validation shards may lack the class that showed it.
        header.first_label = train.first_label if train and train.format == header.format else fmt.first_label
    if len(guessed) == len(dict(guessed)) == len({name for _, name in guessed}):
        names = names or dict(guessed)
    known = manifest.classes if manifest else train.classes if train else []
    header.classes = [
        names.get(label + header.first_label) or (known[label] if label < len(known) else str(label))
        for label in range(max(len(known), labels.max() + 1 - header.first_label))
    ]
    return Index.of(header, entries)


def sidecars(location: Location) -> list[str]:
    suffixes = shard_format(location.format).sidecars if location.shards else ()
    names = (Path(shard).stem + suffix for shard in location.shards for suffix in suffixes)
    return [name for name in names if (location.root / name).is_file()]


def _scan(format_name: str, progress: Progress, shard: Path) -> tuple[Path, ShardContents]:
    """The file to read the shard from, and what it holds."""
    if not shard.is_file():
        return shard, ShardContents(cut_off="it is not a regular file")
    fmt = shard_format(format_name)
    if refusal := fmt.refusal(shard):
        return shard, ShardContents(refusal=refusal)
    with shard.open("rb") as file:
        head = file.read(len(_LFS_POINTER))
    if head == _LFS_POINTER:
        return shard, ShardContents(refusal=_NOT_FETCHED)
    cut_off = checksum = None
    if head.startswith(_GZIP) and not fmt.is_uncompressed(head):
        shard, checksum, cut_off = _unpack(shard)
    contents = fmt.scan_with_progress(shard, progress) if fmt.scan_with_progress else fmt.scan(shard)
    contents.cut_off, contents.unpacked_checksum = cut_off or contents.cut_off, checksum
    return shard, contents


def _unpack(shard: Path) -> tuple[Path, int, str | None]:
    """A compressed shard cannot be read in shuffled order, so the cache keeps a plain copy."""
    copy = cache_folder() / "unpacked-1" / hashlib.sha256(os.fsencode(shard)).hexdigest()[:24]
    checksum = 0
    with writing_to_cache(copy):
        try:
            with gzip.open(shard) as source, whole_file(copy) as target:
                try:
                    while chunk := source.read1(_CHUNK_BYTES):
                        if shutil.disk_usage(copy.parent).free < SPARE_BYTES:
                            raise OSError(errno.ENOSPC, "too little space is left")
                        target.write(chunk)
                        checksum = zlib.crc32(chunk, checksum)
                except DAMAGE as error:
                    return copy, checksum, str(error)
        except OSError as error:
            if not is_disk_full(error):
                raise
            raise UsageError(
                f"{shard} is compressed, and {cache_folder()} has no room to unpack it. "
                "Unpack the shards with gunzip, or set TRAINMARK_CACHE to a folder on a larger disk."
            ) from error
    return copy, checksum, None


def missing_shards(shards: list[str]) -> int:
    """By the total in names like train-00000-of-01024, or the gaps among names like train-0000.tar."""
    series: dict[tuple[str, int], set[int]] = defaultdict(set)
    numbered: dict[tuple[str, int], set[int]] = defaultdict(set)
    for name in shards:
        if found := _COUNTED.match(name):
            series[found[1], int(found[3])].add(int(found[2]))
        elif found := _NUMBERED.fullmatch(name):
            numbered[found[1], len(found[2])].add(int(found[2]))
    return sum(max(0, total - len(numbers)) for (_, total), numbers in series.items()) + sum(
        max(numbers) - min(numbers) + 1 - len(numbers)
        for (_, digits), numbers in numbered.items()
        if min(numbers) < 10 ** (digits - 1)  # padded with zeros, which a year or a date is not
    )


def absent_names(shards: list[str]) -> Iterator[str]:
    """Those that names like train-00000-of-01024 count. What follows may be a hash, and is left off."""
    series: dict[tuple[str, int, str], set[int]] = defaultdict(set)
    for found in filter(None, map(_COUNTED.match, shards)):
        series[found[1], len(found[2]), found[3]].add(int(found[2]))
    for (prefix, digits, total), numbers in series.items():
        first = int(int(total) in numbers)
        for number in itertools.filterfalse(numbers.__contains__, range(first, first + int(total))):
            yield f"{prefix}-{number:0{digits}}-of-{total}"


def _short_shard(header: Header, manifest: Manifest | None) -> str | None:
    """A TFRecord that is cut between records is well formed, so only the other shards can show it."""
    if header.damage or (manifest and manifest.shards):
        return None
    lengths = np.diff([0, *header.shard_ends])
    if manifest and manifest.images_per_shard > 0 and not missing_shards(header.shards):
        is_even = header.shard_ends == shard_ends(header.shard_ends[-1], manifest.images_per_shard)
        return None if is_even else header.shards[lengths.argmin()]
    # Other writers fill shards evenly but for the last, or else hardly two are alike.
    short = np.flatnonzero(lengths[:-1] < lengths.max() - 1)
    is_suspect = not shard_format(header.format).has_end_marker and 0 < 2 * len(short) < len(lengths)
    return header.shards[short[0]] if is_suspect else None
