"""Reading a Parquet file's rows with pyarrow. Compressed rows can only be read in order, by row group."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainmark.data.cache import stamp
from trainmark.util.errors import UsageError

_BATCH_ROWS = 32
_BUFFER_BYTES = 2**20
_cursors = threading.local()


class Unreadable(Exception):
    """pyarrow refuses the file's content."""


@contextlib.contextmanager
def opened(path: str | Path) -> Iterator[Any]:
    """Yields a `ParquetFile` that reads a page at a time."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise UsageError(
            f"Parquet files need pyarrow ({error}). Install it with: pip install pyarrow"
        ) from None
    try:
        with pyarrow.OSFile(os.fsencode(path)) as file:
            yield pyarrow.parquet.ParquetFile(
                file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):  # no fault of the content
            raise
        raise Unreadable(str(error).strip().partition("\n")[0][:200].rstrip(".")) from error


def image_column(file: Any) -> int | None:
    """Among the leaf columns, the place of the images' bytes."""
    for place in range(len(file.schema)):
        column = file.schema.column(place)
        is_binary = (column.physical_type, column.logical_type.type) == ("BYTE_ARRAY", "NONE")
        if is_binary and column.path in ("image.bytes", "img.bytes", "image"):
            return place
    return None


def group_rows(file: Any, group: int, columns: list[str]) -> Iterator[dict[str, Any]]:
    """The values by the columns' paths, such as `image.bytes`."""
    for batch in file.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False):
        for row in batch.to_pylist():
            paths = (column.partition(".") for column in columns)
            yield {
                top + dot + leaf: (row[top] or {}).get(leaf) if dot else row[top] for top, dot, leaf in paths
            }


def read_image(path: str, row: int) -> bytes:
    """It is quick for a row that comes soon after the thread's last one."""
    cursor: _Cursor | None = getattr(_cursors, "last", None)
    _cursors.last = None  # in case it fails
    if not (cursor and cursor.source == (path, stamp(path)) and cursor.row <= row < cursor.group_end):
        cursor = _Cursor(path, row)
    content = cursor.take(row)
    _cursors.last = cursor
    return content


class _Cursor:
    """Goes through the row group that holds a row."""

    def __init__(self, path: str, row: int) -> None:
        self.source, self.row, self.group_end = (path, stamp(path)), 0, 0
        self._images = _group_images(path, row)
        self.row, self.group_end = next(self._images)

    def take(self, row: int) -> bytes:
        for content in self._images:
            self.row += 1
            if self.row > row:
                return content or b""
        return b""


def _group_images(path: str, row: int) -> Iterator[Any]:
    """First the group's range of rows, then its images."""
    with opened(path) as file:
        first, place = 0, image_column(file)
        for group in range(file.num_row_groups if place is not None else 0):
            end = first + file.metadata.row_group(group).num_rows
            if row < end:
                yield first, end
                column = file.schema.column(place).path
                yield from (values[column] for values in group_rows(file, group, [column]))
                return
            first = end
    raise Unreadable(f"there is no image in row {row:,}")
