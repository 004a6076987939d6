"""What a shard format provides."""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

from trainmark.data.index import Entries, Piece
from trainmark.data.limits import MAX_CLASSES
from trainmark.data.progress import Progress
from trainmark.util.messages import join, msg


class Example(NamedTuple):
    """An image to write."""

    serial: int  # its place in the split
    filename: str
    content: bytes
    label: int  # from 0
    class_name: str
    width: int
    height: int


@dataclass
class ShardContents:
    entries: Entries = field(default_factory=Entries)  # with labels as the shard numbers them
    class_names: dict[int, str] = field(default_factory=dict)
    # Labels and the classes that their images' paths suggest. They count only if they match one to one.
    guessed_names: set[tuple[int, str]] = field(default_factory=set)
    pieces: dict[int, list[Piece]] = field(default_factory=dict)  # by entry, of an image that is split
    counts_from_0: bool = False  # for certain
    unusable: int = 0
    first_unusable: str = ""
    cut_off: str | None = None
    refusal: str | None = None  # why it was not scanned
    unpacked_checksum: int | None = None  # of a compressed shard's plain copy
    packed_checksum: int | None = None  # of all its images, if its offsets are Parquet's rows

    def add(self, name: str, label: int | None, image: tuple[int, int] | None) -> bool:
        """`image` is an offset and a size. Returns whether the record is usable."""
        if image and label is not None and 0 <= label <= MAX_CLASSES:
            self.entries.add_record(name[:300].encode(errors="replace"), label, *image)
            return True
        self.unusable += 1
        self.first_unusable = self.first_unusable or name[:300]
        return False

    def damage(self, expected: str) -> str | None:
        reasons = [self.refusal]
        if self.cut_off:
            reasons.append(
                msg("it is cut off or damaged after {:,} image(s) ({})", len(self.entries), self.cut_off)
            )
        if self.unusable:
            details = self.unusable, expected, self.first_unusable
            reasons.append(msg("it has {:,} record(s) without {}, first {}", *details))
        return join(" and ", reasons) or None


@dataclass(frozen=True)
class ShardFormat:
    is_shard: Callable[[str], object]  # by a file's name
    scan: Callable[[Path], ShardContents]
    write: Callable[[BinaryIO, Iterable[Example]], None] | None
    record_contents: str  # what a usable record holds, for messages
    suffix: str = ""  # of the shards that are written
    first_label: int = 0  # unless the labels show that they count from 0
    has_end_marker: bool = True  # without one, a cut between two records does not show
    # The byte ranges of the records that fail their checksums. Without it, the manifest's are verified.
    corrupt_records: Callable[[str], list[tuple[int, int]]] | None = None
    # Whether the first bytes are a plain shard's, though they may look like gzip's.
    is_uncompressed: Callable[[bytes], bool] = lambda head: False
    # Why a file is no shard, if that shows before it is unpacked.
    refusal: Callable[[Path], str | None] = lambda path: None
    remedy: str | None = None  # for a split in which no shard is usable
    scan_with_progress: Callable[[Path, Progress], ShardContents] | None = None  # for a split in one file
    sidecars: tuple[str, ...] = ()  # the suffixes of files beside a shard that a scan also reads


def shard_format(name: str) -> ShardFormat:
    found: ShardFormat = importlib.import_module(f"{__package__}.{name}").FORMAT
    return found
