"""From a data set in any format to shards, with the images' bytes unchanged unless they are resized."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from trainmark.data.cache import file_checksum
from trainmark.data.check import CheckedData
from trainmark.data.decode import image_size
from trainmark.data.diagnostics import left_out
from trainmark.data.formats.base import Example, shard_format
from trainmark.data.formats.manifest import MANIFEST_FILE, Manifest, WrittenShard, find_manifest, shard_ends
from trainmark.data.index import Index, opened_index
from trainmark.data.indexing import with_random_access
from trainmark.data.limits import BadImage
from trainmark.data.names import TRAIN, VAL, is_ignored
from trainmark.data.parallel import map_cpu_bound
from trainmark.data.preparation.destination import require_room, writing
from trainmark.data.preparation.resizing import likely_bytes, resized
from trainmark.data.progress import Progress, track
from trainmark.spec.outcome import REMEDIES
from trainmark.util.errors import CheckFailure, UsageError
from trainmark.util.files import whole_file, write_record
from trainmark.util.messages import Diagnostic

MAX_SHARDS = 99_999
# The names that TensorFlow's ImageNet scripts look for.
_PREFIXES = {TRAIN: "train", VAL: "validation"}
_OVERHEAD_BYTES = 2048  # for an image, in a tar
_MANIFEST_UPDATES = 100  # in a conversion. After a kill, the shards since the last are written again


class _Shard(NamedTuple):
    path: Path
    index_path: Path
    first_serial: int
    images: np.ndarray


def convert(
    source: CheckedData,
    dest: Path,
    to: str,
    images_per_shard: int,
    seed: int,
    skip_bad_images: bool,
    progress: Progress,
    max_side: int | None = None,
) -> None:
    for split in source.splits.values():
        split.require_usable(skip_bad_images)
    if source.unreadable:
        raise CheckFailure(source.unreadable[0].message)
    indexes = {name: split.index for name, split in source.splits.items()}
    sides = [split.max_side or 0 for split in source.splits.values()]
    manifest = Manifest(
        format=to,
        classes=max((index.header.classes for index in indexes.values()), key=len),
        source_fingerprints={name: index.header.fingerprint for name, index in indexes.items()},
        images_per_shard=images_per_shard,
        seed=seed,
        max_side=min(filter(None, [max_side, all(sides) and max(sides)]), default=None),
        is_shuffled=not (TRAIN in indexes and _keeps_order(indexes[TRAIN])),
    )
    earlier = _require_usable(dest, source, manifest)
    for name, written in track(earlier.items(), len(earlier), f"Verifying {dest}", progress):
        if (dest / name).is_file() and file_checksum(dest / name) == written.crc32:
            manifest.shards[name] = written  # it need not be written again

    suffix, train_seed = shard_format(to).suffix, seed if manifest.is_shuffled else None
    missing = [
        (dest / name, split, first, images)
        for split, index in indexes.items()
        for name, first, images in _shards(split, len(index), images_per_shard, train_seed, suffix)
        if name not in manifest.shards
    ]
    total, largest = sum(len(images) for *_, images in missing), max_side and likely_bytes(max_side)
    size_bytes = sum(
        int(indexes[split].sizes[images].clip(0, largest).sum()) for _, split, _, images in missing
    )
    replaced_bytes = sum(path.stat().st_size for path, *_ in missing if path.exists())
    needed_bytes = size_bytes + total * _OVERHEAD_BYTES - replaced_bytes
    require_room(dest, needed_bytes, len(missing))
    if manifest.is_shuffled and any(split == TRAIN for _, split, *_ in missing):
        indexes[TRAIN] = with_random_access(indexes[TRAIN], progress)
        require_room(dest, needed_bytes, len(missing))  # the cache may share its disk

    shards = [
        _Shard(path, cast(Path, indexes[split].path), first, images) for path, split, first, images in missing
    ]
    write, done = functools.partial(_write, to, skip_bad_images, max_side), 0
    with writing(dest, indexes), contextlib.closing(_each(write, shards, bool(max_side))) as results:
        write_record(dest / MANIFEST_FILE, manifest)
        for number, (shard, written) in enumerate(zip(shards, results, strict=True), 1):
            manifest.shards[shard.path.name] = written
            if (len(missing) - number) % (1 + len(missing) // _MANIFEST_UPDATES) == 0:
                in_order = dict(sorted(manifest.shards.items()))
                write_record(dest / MANIFEST_FILE, replace(manifest, shards=in_order))
            done += len(shard.images)
            progress(f"Writing {dest}", done, total)


def losses(source: CheckedData) -> list[Diagnostic]:
    """What the source lacks. The new shards are numbered without gaps, so they cannot show it."""
    # A lone file's name counts the others too.
    codes = ("missing_shards", "short_shard") if source.path.is_dir() else ()
    damage = {file: why for each in source.splits.values() for file, why in each.index.header.damage.items()}
    return [each for each in source.warnings if each.code in codes] + ([left_out(damage)] if damage else [])


def _each(
    write: Callable[[_Shard], WrittenShard], shards: list[_Shard], resizes: bool
) -> Generator[WrittenShard, None, None]:
    """Copying waits on the disk, and resizing needs all the cores."""
    yield from map_cpu_bound(write, shards) if resizes else map(write, shards)


def _keeps_order(index: Index) -> bool:
    """Shuffling compressed rows takes a copy of them all, and those of Hugging Face are mixed already."""
    is_mixed = 2 * np.count_nonzero(np.diff(index.labels)) > len(index)
    return bool(index.header.packed_checksums and is_mixed)


def _shards(
    split: str, images: int, images_per_shard: int, seed: int | None, suffix: str
) -> Iterator[tuple[str, int, np.ndarray]]:
    """Each shard's name, first serial number and images. Training's are mixed, for readers that stream."""
    count = -(-images // images_per_shard)
    if count > MAX_SHARDS:
        raise UsageError(f"{count:,} shards are over the limit of {MAX_SHARDS:,}. Raise --images-per-shard.")
    is_shuffled = split == TRAIN and seed is not None
    order = np.random.default_rng(seed).permutation(images) if is_shuffled else np.arange(images)
    for shard, (first, end) in enumerate(itertools.pairwise([0, *shard_ends(images, images_per_shard)])):
        yield f"{_PREFIXES[split]}-{shard:05}-of-{count:05}{suffix}", first, order[first:end]


def _write(to: str, skip_bad_images: bool, max_side: int | None, shard: _Shard) -> WrittenShard:
    write, path, skipped = shard_format(to).write, shard.path, list[int]()
    assert write is not None
    with whole_file(path) as file:
        write(file, _examples(shard, skip_bad_images, max_side, skipped))
    return WrittenShard(len(shard.images) - len(skipped), path.stat().st_size, file_checksum(path))


def _examples(
    shard: _Shard, skip_bad_images: bool, max_side: int | None, skipped: list[int]
) -> Iterator[Example]:
    index, images = opened_index(shard.index_path), shard.images.tolist()
    index.read_ahead(images)
    for serial, image in enumerate(images, shard.first_serial):
        label, filename = int(index.labels[image]), index.name(image).rpartition("/")[2]
        try:
            content = index.read(image)
            width, height = image_size(content)
            if max_side and max(width, height) > max_side:
                content, width, height = resized(content, max_side)
                filename += "" if filename.lower().endswith((".jpg", ".jpeg")) else ".jpg"
        except BadImage as error:
            if skip_bad_images:
                skipped.append(image)
                continue
            cause = f"Cannot use {index.describe(image)}: {error}"
            raise CheckFailure(f"{cause}. {REMEDIES['bad_image']}") from error
        yield Example(serial, filename, content, label, index.header.classes[label], width, height)


def _require_usable(dest: Path, source: CheckedData, manifest: Manifest) -> dict[str, WrittenShard]:
    """It must be empty, or hold an earlier attempt at the same conversion, whose shards are returned."""
    real_dest = Path(os.path.realpath(dest))
    for split in source.splits.values():
        if real_dest.is_relative_to(os.path.realpath(split.index.header.root)):
            raise UsageError(f"Writing to {dest} would change the source. Choose a DEST outside it.")
    if not dest.is_dir() or all(is_ignored(path.name) for path in dest.iterdir()):
        return {}
    earlier = find_manifest(dest)
    if not earlier or earlier != manifest:
        holding = "a conversion of other data, or with other options" if earlier else "other files"
        raise UsageError(f"{dest} holds {holding}. Choose a new or empty DEST.")
    return earlier.shards
