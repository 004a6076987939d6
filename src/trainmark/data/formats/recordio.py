"""MXNet's RecordIO files of images, as its im2rec writes them."""

import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trainmark.data.formats.base import ShardContents, ShardFormat
from trainmark.data.index import Piece, read_pieces
from trainmark.data.progress import Progress, silent
from trainmark.util.messages import msg
from trainmark.util.text import decode_text

_MAGIC = 0xCED7230A
_PART = struct.Struct("<II")  # the magic number, then 3 bits of flag and 29 of length
_LENGTH_BITS = 29
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_HEAD = struct.Struct("<IfQQ")  # the length of an array of labels, a lone label, and two ids
_MAX_LABELS = 2**16
_MIN_BOX_LABELS = 7  # a detection record has a header of two, and five for each box
_INDEX, _LIST = ".idx", ".lst"
_MAX_SIDECAR_BYTES = 2**30
_INDEX_LINE = re.compile(r"^\S+[ \t]+([0-9]{1,18})[ \t\r]*$", re.M)
_LIST_LINE = re.compile(r"^([0-9]{1,19})\t([0-9]{1,9})(?:\.0*)?\t(?:[^\t\n]*\t)*([^\t\r\n]+)\r?$", re.M)
_READ_AHEAD_RECORDS = 256


def scan(path: Path, progress: Progress = silent) -> ShardContents:
    contents, activity = ShardContents(), f"Indexing {path}"
    starts = sorted(int(line[1]) for line in _INDEX_LINE.finditer(_sidecar(path, _INDEX)))
    listed = {int(line[1]): (int(line[2]), line[3]) for line in _LIST_LINE.finditer(_sidecar(path, _LIST))}
    with path.open("rb") as file:
        descriptor, size = file.fileno(), path.stat().st_size
        # Reading ahead would fetch the images as well, so only the headers are asked for.
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        try:
            for number, record in enumerate(_records(descriptor, size)):
                if number % _READ_AHEAD_RECORDS == 0:
                    for start in starts[number : number + _READ_AHEAD_RECORDS]:
                        os.posix_fadvise(descriptor, start, _PART.size + _HEAD.size, os.POSIX_FADV_WILLNEED)
                    progress(activity, record[0][0], size)
                _add_record(descriptor, record, number, listed, contents)
        except ValueError as error:
            contents.cut_off = str(error)
    if not size:
        contents.cut_off = "it is empty"
    elif starts and starts[-1] >= size and not contents.cut_off:
        contents.cut_off = f"{path.with_suffix(_INDEX).name} lists {len(starts):,} records"
    return contents


def _sidecar(path: Path, suffix: str) -> str:
    """The records can be read without either."""
    file = path.with_suffix(suffix)
    is_usable = file.is_file() and file.stat().st_size <= _MAX_SIDECAR_BYTES
    return decode_text(file.read_bytes()) if is_usable else ""


def _records(descriptor: int, size: int) -> Iterator[list[Piece]]:
    """A writer splits a record where it holds the magic number. That is about 8 of ImageNet's images."""
    position, pieces = 0, list[Piece]()
    while position < size:
        magic, word = _PART.unpack(os.pread(descriptor, _PART.size, position).ljust(_PART.size, b"\0"))
        flag, length = divmod(word, 2**_LENGTH_BITS)
        if magic != _MAGIC or flag not in ((_MIDDLE, _LAST) if pieces else (_WHOLE, _FIRST)):
            raise ValueError(f"no RecordIO record starts at byte {position:,}")
        start = position + _PART.size
        position = start + length + -length % 4
        if position > size:
            break
        # The next part's magic number stands for the one that was taken out.
        pieces.append((start, length + 4 * (flag in (_FIRST, _MIDDLE))))
        if flag in (_WHOLE, _LAST):
            yield pieces
            pieces = []
    if pieces or position > size:
        raise ValueError("the last record is incomplete")


def _add_record(
    descriptor: int,
    record: list[Piece],
    number: int,
    listed: dict[int, tuple[int, str]],
    contents: ShardContents,
) -> None:
    head, image = _split(record, _HEAD.size)
    count, value, key, _ = _HEAD.unpack(read_pieces(descriptor, head).ljust(_HEAD.size, b"\0"))
    if count:
        array, image = _split(image, 4 * count) if count <= _MAX_LABELS else ([], [])
        values = np.frombuffer(read_pieces(descriptor, array), "<f4").tolist() if image else []
        has_boxes = count >= _MIN_BOX_LABELS and not all(each.is_integer() for each in values)
        value = values[0] if values and not has_boxes else -1.0
    label = int(value) if value.is_integer() else None
    name = f"record {number + 1}"
    if label is not None and key in listed and listed[key][0] == label:
        name = listed[key][1]
        if folders := name.split("/")[:-1]:
            contents.guessed_names.add((label, folders[-1]))
    place = (image[0][0], sum(size for _, size in image)) if image else None
    if contents.add(name, label, place) and len(image) > 1:
        contents.pieces[len(contents.entries) - 1] = image


def _split(pieces: list[Piece], at: int) -> tuple[list[Piece], list[Piece]]:
    """The first `at` bytes, and the rest."""
    before, after = [], []
    for offset, size in pieces:
        taken = min(at, size)
        at -= taken
        before += [(offset, taken)] if taken else []
        after += [(offset + taken, size - taken)] if taken < size else []
    return before, after


FORMAT = ShardFormat(
    lambda name: name.lower().endswith(".rec"),
    scan,
    None,
    msg("an image and a class number"),
    has_end_marker=False,
    scan_with_progress=scan,
    sidecars=(_INDEX, _LIST),
    remedy="Give whole RecordIO files of images with class numbers, as im2rec writes them.",
)
