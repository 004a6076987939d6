"""The note that `data convert` leaves beside its shards. They can be read without it."""

from dataclasses import dataclass
from pathlib import Path

from trainmark.spec.files import read_record

MANIFEST_FILE = "trainmark.json"


@dataclass(frozen=True)
class Manifest:
    format: str
    classes: list[str]  # by label, from 0
    source_fingerprints: dict[str, str]  # by split
    images_per_shard: int
    seed: int


def find_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST_FILE
    return read_record(path, Manifest) if path.exists() else None
