"""Parquet and RecordIO files as sources of class folders."""

import os
from collections.abc import Iterator
from pathlib import Path

from trainmark.data.check import CheckedData, Split, check_data
from trainmark.data.layout import find_layout
from trainmark.data.names import TEST, is_ignored, is_image, splits_in
from trainmark.data.progress import Progress
from trainmark.spec import imagenet
from trainmark.spec.data_formats import READ_ONLY_FORMATS
from trainmark.util.errors import UsageError
from trainmark.workloads.imagenet import CLASSES

_MAX_NAME_BYTES = 255


def holds_shards(source: Path) -> bool:
    try:
        return any(location.format in READ_ONLY_FORMATS for location in find_layout(source)[0].values())
    except UsageError:
        return False


def open_shards(source: Path, progress: Progress) -> CheckedData | None:
    """None for a file of the test split, which a shell's pattern names along with the rest."""
    if source.is_file() and splits_in(source.name) == [TEST]:
        return None
    return check_data(source, progress, writes_cache=False, unpacks=False)


def image_paths(split: Split, is_imagenet: bool) -> Iterator[Path]:
    """Below DEST, in the index's order. An image keeps its name if that is safe, and unique in its class."""
    index, folders, taken = split.index, _class_folders(split, is_imagenet), set[tuple[int, str]]()
    first = 0
    for shard, end in zip(index.header.shards, index.header.shard_ends, strict=True):
        for image in range(first, end):
            label, name = int(index.labels[image]), index.name(image).rpartition("/")[2]
            if not (_is_safe(name) and is_image(name)) or (label, name) in taken:
                name = f"{Path(shard).stem[:60]}-{image - first:08}.jpg"
            taken.add((label, name))
            yield Path(split.name, folders[label], name)
        first = end


def _class_folders(split: Split, is_imagenet: bool) -> list[str]:
    """Numbers are padded, so that they sort as the labels do."""
    classes = split.index.header.classes
    if is_imagenet and len(classes) <= CLASSES and all(map(str.isdigit, classes)):
        return sorted(imagenet.devkit_synsets())
    digits = 3 if len(classes) <= CLASSES else 6
    return [
        name if _is_safe(name) and name != str(label) else f"{label:0{digits}}"
        for label, name in enumerate(each.replace("/", "_") for each in classes)
    ]


def _is_safe(name: str) -> bool:
    return name.isprintable() and not is_ignored(name) and 0 < len(os.fsencode(name)) <= _MAX_NAME_BYTES
