"""The manifest that `data convert` writes beside its shards. They can be read without it."""

from dataclasses import dataclass, field
from pathlib import Path

from trainmark.util.errors import DamagedFile
from trainmark.util.files import read_record
from trainmark.util.messages import msg

MANIFEST_FILE = "trainmark.json"


@dataclass(frozen=True)
class WrittenShard:
    images: int
    size_bytes: int
    crc32: int

    def mismatch(self, images: int, size_bytes: int) -> str | None:
        if images != self.images:
            return msg("it has {:,} image(s), and {} lists {:,}", images, MANIFEST_FILE, self.images)
        if size_bytes != self.size_bytes:
            return msg("it has {:,} bytes, and {} lists {:,}", size_bytes, MANIFEST_FILE, self.size_bytes)
        return None


@dataclass(frozen=True)
class Manifest:
    format: str
    classes: list[str]  # by label, from 0
    source_fingerprints: dict[str, str]  # by split
    images_per_shard: int
    seed: int
    # By name. The first release wrote none.
    shards: dict[str, WrittenShard] = field(default_factory=dict, compare=False)
    max_side: int | None = None  # that the images were resized to, by this conversion or an earlier one
    is_shuffled: bool = True  # or else the training images have the source's order


def find_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST_FILE
    try:
        return read_record(path, Manifest) if path.exists() else None
    except DamagedFile as error:
        raise DamagedFile(error.cause, "Restore it, or delete it to read the shards without it.") from error


def shard_ends(images: int, images_per_shard: int) -> list[int]:
    """How `data convert` shares a split's images among its shards: evenly."""
    count = -(-images // images_per_shard)
    return [images * (shard + 1) // count for shard in range(count)]
