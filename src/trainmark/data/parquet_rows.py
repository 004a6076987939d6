"""Reading a Parquet file's rows with pyarrow. Compressed rows can only be read in order, by row group."""

import bisect
import contextlib
import itertools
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
def reading() -> Iterator[None]:
    """Goes around any use of a file from `open_file`."""
    try:
        import pyarrow.parquet
    except ImportError as error:
        cause = f"Parquet files need pyarrow ({error})"
        raise UsageError(f"{cause}. Install it with: pip install pyarrow") from None
    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):  # no fault of the content
            raise
        raise Unreadable(str(error).strip().partition("\n")[0][:200].rstrip(".")) from error


def open_file(path: str | Path) -> Any:
    """A `ParquetFile` that reads a page at a time. It closes when it is dropped."""
    import pyarrow.parquet

    file = pyarrow.OSFile(os.fsencode(path))
    return pyarrow.parquet.ParquetFile(
        file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
    )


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
    with reading():
        if not (cursor and cursor.source == (path, stamp(path)) and cursor.row <= row < cursor.end):
            cursor = _Cursor(path, row)
        content = cursor.take(row)
    _cursors.last = cursor
    return content


class _Cursor:
    """Goes through the row group that holds a row."""

    def __init__(self, path: str, row: int) -> None:
        self.source, file = (path, stamp(path)), open_file(path)
        metadata, place = file.metadata, image_column(file)
        starts = [
            0,
            *itertools.accumulate(metadata.row_group(at).num_rows for at in range(file.num_row_groups)),
        ]
        if place is None or row >= starts[-1]:
            raise Unreadable(f"there is no image in row {row:,}")
        group, self._column = bisect.bisect(starts, row) - 1, file.schema.column(place).path
        self.row, self.end = starts[group : group + 2]
        self._rows = group_rows(file, group, [self._column])

    def take(self, row: int) -> bytes:
        values = next(itertools.islice(self._rows, row - self.row, None), {})
        self.row = row + 1
        return values.get(self._column) or b""
