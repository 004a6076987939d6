"""Parquet files as Hugging Face's `datasets` writes them: `image.bytes`, `image.path` and `label`."""

import json
import mmap
import zlib
from array import array
from pathlib import Path
from typing import Any

from trainmark.data import parquet_rows
from trainmark.data.formats.base import ShardContents, ShardFormat
from trainmark.spec import imagenet
from trainmark.util.messages import msg
from trainmark.workloads.imagenet import CLASSES

_LABEL_COLUMNS = ("label", "labels")
_UNLABELLED = -1
_SOUGHT_BYTES = 64


def _is_shard(name: str) -> bool:
    # That one describes the image files beside it.
    return name.lower().endswith(".parquet") and name.lower() != "metadata.parquet"


def scan(path: Path) -> ShardContents:
    """An entry's offset is its row, unless all the images lie in the file as they are."""
    contents = ShardContents(packed_checksum=0)
    try:
        with parquet_rows.reading(), path.open("rb") as plain:
            file = parquet_rows.open_file(path)
            with mmap.mmap(plain.fileno(), 0, prot=mmap.PROT_READ) as buffer:
                _scan_rows(file, buffer, contents)
    except parquet_rows.Unreadable as error:
        contents.cut_off = str(error)
    return contents


def _scan_rows(file: Any, buffer: mmap.mmap, contents: ShardContents) -> None:
    leaves = [file.schema.column(place) for place in range(len(file.schema))]
    paths, place = [leaf.path for leaf in leaves], parquet_rows.image_column(file)
    numbers = (leaf.path for leaf in leaves if leaf.physical_type in ("INT32", "INT64"))
    label_column = next((path for path in numbers if path in _LABEL_COLUMNS), None)
    if place is None or label_column is None:
        columns = ", ".join(paths)[:200]
        contents.refusal = msg("it needs the columns image.bytes and label, a number, and has {}", columns)
        return
    image_column, name_column = paths[place], paths[place].partition(".")[0] + ".path"
    columns_read = [image_column, label_column, *{name_column} & set(paths)]
    contents.class_names = _class_names(file, label_column)

    offsets: array[int] | None = array("q")
    row = unlabelled = 0
    for group in range(file.num_row_groups):
        chunk = _Chunk(buffer, file.metadata.row_group(group).column(place))
        for values in parquet_rows.group_rows(file, group, columns_read):
            content, label, name = values[image_column], values[label_column], values.get(name_column)
            name = name if name and isinstance(name, str) else f"row {row}"
            label = label if type(label) is int else None
            if contents.add(name, label, None if content is None else (row, len(content))):
                contents.packed_checksum = zlib.crc32(content, contents.packed_checksum or 0)
                if found := imagenet.NAMED_SYNSET.fullmatch(name.rpartition("/")[2]):
                    contents.guessed_names.add((values[label_column], (found[1] or found[2]).lower()))
                if offsets is not None and (offset := chunk.find(content)) is not None:
                    offsets.append(offset)
                else:
                    offsets = None
            row, unlabelled = row + 1, unlabelled + (label == _UNLABELLED)
    if offsets is not None:
        contents.entries.offsets, contents.packed_checksum = offsets, None
    if row and unlabelled == row:
        contents.unusable, contents.refusal = 0, msg("its labels are all -1, as those of a test split are")


class _Chunk:
    """A row group's images. Uncompressed, each usually follows its length, or is a repeat in a dictionary."""

    def __init__(self, buffer: mmap.mmap, metadata: Any) -> None:
        self._buffer, self._at = buffer, metadata.dictionary_page_offset or metadata.data_page_offset
        is_plain = metadata.compression == "UNCOMPRESSED"
        self._end = self._at + metadata.total_compressed_size if is_plain else 0
        self._seen: dict[tuple[int, int], int] = {}

    def find(self, content: bytes) -> int | None:
        """An offset at which the file holds exactly these bytes."""
        key, length = (len(content), zlib.crc32(content)), len(content).to_bytes(4, "little")
        if key not in self._seen:
            found = self._buffer.find(length + content[:_SOUGHT_BYTES], self._at, self._end)
            if found < 0:
                return None
            self._seen[key], self._at = found + len(length), found + len(length) + len(content)
        start = self._seen[key]
        return start if self._buffer[start : start + len(content)] == content else None


def _class_names(file: Any, label_column: str) -> dict[int, str]:
    try:
        names = json.loads(file.metadata.metadata[b"huggingface"])["info"]["features"][label_column]["names"]
    except (KeyError, TypeError, ValueError, RecursionError):
        return {}
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        return {}
    # ImageNet's are described in words there, in the order of its sorted synsets.
    if len(names) == CLASSES and names[0].startswith("tench") and names[-1].startswith("toilet"):
        names = sorted(imagenet.devkit_synsets())
    return dict(enumerate(names)) if len(set(names)) == len(names) else {}


FORMAT = ShardFormat(
    _is_shard,
    scan,
    None,
    msg("image.bytes and a label from 0"),
    remedy="Give whole Parquet files of a labelled split, with image.bytes and label.",
)
