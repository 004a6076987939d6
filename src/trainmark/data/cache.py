"""The cache of generated files, and the stamps and checksums that show a stale or damaged one."""

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from trainmark.util.errors import UsageError
from trainmark.util.files import expand_home

# Unpacking stops short of filling the cache's disk.
SPARE_BYTES = 2**28
_REMEDY = "TRAINMARK_CACHE to a writable folder with 200 MB free."
_CHUNK_BYTES = 2**18


def cache_folder() -> Path:
    usual = f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/trainmark"
    return expand_home(os.environ.get("TRAINMARK_CACHE") or usual, f"Set HOME, or set {_REMEDY}")


@contextlib.contextmanager
def writing_to_cache(entry: Path) -> Iterator[None]:
    """Makes the entry's folder, and gives an OSError its remedy."""
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        cause = f"Cannot write to the cache in {cache_folder()}: {error.strerror}"
        raise UsageError(f"{cause}. Set {_REMEDY}") from error


def stamp(path: str | Path) -> list[int]:
    """Adding, removing or renaming a file alters its folder's stamp."""
    status = os.stat(path)  # noqa: PTH116
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def checksum_of_rest(file: BinaryIO, checksum: int = 0) -> int:
    """CRC-32, which is fast enough to run whenever an entry is opened."""
    while chunk := file.read(_CHUNK_BYTES):
        checksum = zlib.crc32(chunk, checksum)
    return checksum


def file_checksum(path: str | Path, checksum: int = 0) -> int:
    with Path(path).open("rb") as file:
        return checksum_of_rest(file, checksum)
