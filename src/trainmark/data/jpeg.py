"""Reading a JPEG's frame header, and shortening it so that a decoder stops early."""

import re
import struct
from typing import NamedTuple

_START, END = b"\xff\xd8", b"\xff\xd9"
_HUFFMAN_FRAMES = (b"\xff\xc0", b"\xff\xc1", b"\xff\xc2")  # baseline, extended and progressive
# Tables, the restart interval, application data and comments.
_BEFORE_THE_FRAME = frozenset([0xC4, 0xDB, 0xDD, *range(0xE0, 0xF0), 0xFE])
_FRAME = struct.Struct(">BHHB")  # bits, height, width, components
_RESIZE_COMMENT = re.compile(rb"\xff\xfe..trainmark max-side ([0-9]{1,5})", re.S)
_COMMENT_WITHIN_BYTES = 256


class Frame(NamedTuple):
    width: int
    height: int
    height_offset: int


def plain_frame(content: bytes) -> Frame | None:
    """None unless this is an ordinary grey or colour JPEG that ends where it should."""
    if not (content.startswith(_START) and content.endswith(END)):
        return None
    position = _frame_offset(content)
    if position + 4 + _FRAME.size >= len(content) or not content.startswith(_HUFFMAN_FRAMES, position):
        return None
    bits, height, width, components = _FRAME.unpack_from(content, position + 4)
    is_plain = bits == 8 and components in (1, 3) and width and height
    return Frame(width, height, position + 5) if is_plain else None


def has_zeroed_end(content: bytes) -> bool:
    """A decoder may take such zeros for pixels. Zeros after the end marker are only padding."""
    # A thumbnail in a segment before the frame has an end marker of its own.
    ends_in_zero = content.endswith(b"\0") and content.startswith(_START)
    return ends_in_zero and content.find(END, _frame_offset(content)) < 0


def resize_comment(max_side: int) -> bytes:
    """It marks a resized image in any format, with or without a manifest."""
    return b"trainmark max-side %d" % max_side


def marked_side(content: bytes) -> int | None:
    found = _RESIZE_COMMENT.search(content, 0, _COMMENT_WITHIN_BYTES)
    return int(found[1]) if found else None


def top_rows(content: bytes, frame: Frame, rows: int) -> bytearray:
    """A JPEG of the first rows. Its decoder skips the data of the others."""
    shortened = bytearray(content)
    struct.pack_into(">H", shortened, frame.height_offset, rows)
    return shortened


def _frame_offset(content: bytes) -> int:
    """Where the segments that may come before a frame end."""
    at = len(_START)
    while at + 4 < len(content) and content[at] == 0xFF and content[at + 1] in _BEFORE_THE_FRAME:
        at += 2 + (content[at + 2] << 8 | content[at + 3])
    return at
