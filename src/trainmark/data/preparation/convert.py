"""From a data set in any format to shards, with the images' bytes unchanged."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trainmark.data.check import Checked
from trainmark.data.decode import measure
from trainmark.data.formats import tfrecord, webdataset
from trainmark.data.formats.manifest import MANIFEST_FILE, Manifest, find_manifest
from trainmark.data.formats.records import Example
from trainmark.data.index import TFRECORD, Index
from trainmark.data.limits import BadImage
from trainmark.data.names import TRAIN, VAL, is_litter
from trainmark.data.preparation.destination import require_room, writing
from trainmark.data.progress import Progress
from trainmark.spec.errors import CheckFailure, UsageError
from trainmark.spec.files import whole_file, write_record
from trainmark.spec.outcome import REMEDIES

MAX_SHARDS = 99_999
# The names that TensorFlow's ImageNet scripts look for.
_PREFIXES = {TRAIN: "train", VAL: "validation"}
_OVERHEAD_BYTES = 2048  # for an image, in a tar


def convert(
    source: Checked,
    dest: Path,
    to: str,
    images_per_shard: int,
    seed: int,
    skip_bad_images: bool,
    progress: Progress,
) -> None:
    for split in source.splits.values():
        split.require_sound(skip_bad_images)
    if source.unreadable:
        raise CheckFailure(source.unreadable[0].message)
    indexes = {name: split.index for name, split in source.splits.items()}
    manifest = Manifest(
        format=to,
        classes=max((index.header.classes for index in indexes.values()), key=len),
        source_fingerprints={name: index.header.fingerprint for name, index in indexes.items()},
        images_per_shard=images_per_shard,
        seed=seed,
    )
    _require_usable(dest, source, manifest)

    suffix, write = (
        (tfrecord.SUFFIX, tfrecord.write) if to == TFRECORD else (webdataset.SUFFIX, webdataset.write)
    )
    missing = [
        (dest / f"{name}{suffix}", index, first, images)
        for split, index in indexes.items()
        for name, first, images in _shards(split, len(index), images_per_shard, seed)
        if not (dest / f"{name}{suffix}").exists()
    ]
    total = sum(len(images) for *_, images in missing)
    size_bytes = sum(int(index.sizes[images].sum()) for _, index, _, images in missing)
    require_room(dest, size_bytes + total * _OVERHEAD_BYTES, len(missing))

    done = 0
    with writing(dest, indexes):
        write_record(dest / MANIFEST_FILE, manifest)
        for path, index, first, images in missing:
            with whole_file(path) as file:
                write(file, _examples(index, first, images.tolist(), skip_bad_images))
            done += len(images)
            progress(f"Writing {dest}", done, total)


def _shards(
    split: str, images: int, images_per_shard: int, seed: int
) -> Iterator[tuple[str, int, np.ndarray]]:
    """Each shard's name, first serial number and images. Training's are mixed, for readers that stream."""
    count = -(-images // images_per_shard)
    if count > MAX_SHARDS:
        raise UsageError(f"{count:,} shards are over the limit of {MAX_SHARDS:,}. Raise --images-per-shard.")
    order = np.random.default_rng(seed).permutation(images) if split == TRAIN else np.arange(images)
    for shard in range(count):
        first, end = images * shard // count, images * (shard + 1) // count
        yield f"{_PREFIXES[split]}-{shard:05}-of-{count:05}", first, order[first:end]


def _examples(index: Index, first_serial: int, images: list[int], skip_bad_images: bool) -> Iterator[Example]:
    for image in images:
        index.advise(image, os.POSIX_FADV_WILLNEED)
    for serial, image in enumerate(images, first_serial):
        try:
            content = index.read(image)
            width, height = measure(content)
        except BadImage as error:
            if skip_bad_images:
                continue
            raise CheckFailure(
                f"Cannot use {index.describe(image)}: {error}. {REMEDIES['bad_image']}"
            ) from error
        label, filename = int(index.labels[image]), index.name(image).rpartition("/")[2]
        yield Example(serial, filename, content, label, index.header.classes[label], width, height)


def _require_usable(dest: Path, source: Checked, manifest: Manifest) -> None:
    """It must be empty, or hold an earlier attempt at the same conversion."""
    real_dest = Path(os.path.realpath(dest))
    for split in source.splits.values():
        if real_dest.is_relative_to(os.path.realpath(split.index.header.root)):
            raise UsageError(f"Writing to {dest} would change the source. Choose a DEST outside it.")
    if not dest.is_dir() or all(is_litter(path.name) for path in dest.iterdir()):
        return
    earlier = find_manifest(dest)
    if earlier != manifest:
        holding = "a conversion of other data, or with other options" if earlier else "other files"
        raise UsageError(f"{dest} holds {holding}. Choose a new or empty DEST.")
