"""Walking a tar file, without taking a cut-off one for a whole one."""

import gzip
import lzma
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

# What damaged archives and their compression raise. A full disk is none of these.
DAMAGE = (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError)


class _StrictHeader(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":  # the zeros that close a whole archive
                raise
            raise tarfile.ReadError(str(error)) from None  # tarfile itself would end quietly
        except (ValueError, OverflowError, MemoryError, RecursionError) as error:
            raise tarfile.ReadError("invalid header") from error


def open_tar(file: IO[bytes], may_be_compressed: bool = False) -> tarfile.TarFile:
    return tarfile.open(fileobj=file, mode="r:*" if may_be_compressed else "r:", tarinfo=_StrictHeader)


def members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Raises one of DAMAGE where the archive breaks off."""
    while member := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]  # a million would fill the memory
        if member.size < 0:
            raise tarfile.ReadError("invalid header")
        yield member


def is_plain_file(member: tarfile.TarInfo) -> bool:
    return member.isreg() and not member.issparse()
