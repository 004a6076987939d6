"""From the `data` setting to a described data set."""

import os
from collections.abc import Callable
from pathlib import Path

from trainmark.data import sample
from trainmark.data.index import save_index, scan_class_folders
from trainmark.spec.errors import UsageError, nearest
from trainmark.spec.job import DataSet
from trainmark.suite.settings import DATA_KEYWORDS


def find_data(setting: str, dry_run: bool) -> DataSet:
    """The sample set is only named here. `made_sample` makes it, once nothing else can be refused."""
    if setting == "synthetic":
        return DataSet("synthetic")
    if setting == "sample":
        images = sample.SAMPLE_CLASSES * sample.IMAGES_PER_CLASS
        return DataSet("sample", str(sample.sample_folder()), images, sample.SAMPLE_CLASSES)
    path = Path(os.path.realpath(os.path.expanduser(setting)))  # noqa: PTH111 (pathlib raises for ~nobody)
    if not os.path.lexists(path) and (keyword := nearest(setting, DATA_KEYWORDS)):
        raise UsageError(f"The data folder {path} does not exist. Did you mean {keyword}?")
    return _indexed("folder", path, dry_run)


def made_sample(named: DataSet, dry_run: bool, announce: Callable[[str], None]) -> DataSet:
    if dry_run and not sample.is_cached():
        return named
    return _indexed("sample", sample.ensure_sample(announce), dry_run)


def _indexed(kind: str, path: Path, dry_run: bool) -> DataSet:
    listing = scan_class_folders(path)
    if not dry_run:
        save_index(listing)
    return DataSet(
        kind,
        str(listing.root),
        len(listing.names),
        len(listing.classes),
        listing.size_bytes,
        listing.fingerprint,
    )
