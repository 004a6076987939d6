"""From a location to its index: from the cache while that is true, else by a scan."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainmark.data.cache import cache_error, cache_folder
from trainmark.data.formats.folders import scan_folders
from trainmark.data.formats.shards import scan_shards
from trainmark.data.index import FOLDERS, Header, Index, stamp
from trainmark.data.layout import Location
from trainmark.data.progress import Progress, silent

# A file that is overwritten in place leaves its folder's stamp alone. Up to this many are all looked at.
ALWAYS_SCANNED = 100_000
_SAMPLED_SIZES = 256


@dataclass(frozen=True)
class Catalog:
    progress: Progress = silent
    rescan: bool = False
    writes: bool = True  # to the cache

    def index(self, location: Location, train: Header | None = None) -> Index:
        """A validation split is given its training split, whose labels it takes."""
        key = [
            location.format,
            str(location.root),
            location.shards,
            train and [train.classes, train.first_label],
        ]
        path = cache_folder() / "indexes-1" / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]
        try:
            cached = Index.load(path)
        except (OSError, ValueError):
            cached = None
        if cached and not self.rescan and _is_current(cached):
            return cached

        scan = scan_folders if location.format == FOLDERS else scan_shards
        index = scan(location, train, self.progress)
        if cached and cached.header == index.header and not self.rescan:
            return cached
        if not self.writes:
            return index
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            index.save(path)
        except OSError as error:
            raise cache_error(error) from error
        return Index.load(path)


def _is_current(index: Index) -> bool:
    header = index.header
    try:
        if any(stamp(path) != known for path, known in header.stamps.items()):
            return False
        if header.shards:
            return True
        sampled = np.random.default_rng().integers(len(index), size=_SAMPLED_SIZES).tolist()
        return (
            len(index) > ALWAYS_SCANNED
            and bool(index.sizes.min() > 0)  # a bad file may have been mended in place
            and all(Path(index.file(image)).stat().st_size == index.sizes[image] for image in sampled)
        )
    except OSError:
        return False
