"""From the `data` setting to a checked and described data set."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from trainmark.data import sample
from trainmark.data.catalog import Catalog
from trainmark.data.check import Checked, check_data, real_path
from trainmark.data.names import VAL
from trainmark.data.progress import plain_lines
from trainmark.spec.dataset import DataCheck, DataSet
from trainmark.spec.errors import UsageError, nearest
from trainmark.spec.workload import CLASSES
from trainmark.suite.settings import DATA_KEYWORDS


class Found(NamedTuple):
    data: DataSet
    index_path: Path | None = None


def find_data(setting: str, skip_bad_images: bool, dry_run: bool, announce: Callable[[str], None]) -> Found:
    """The sample set is only named here. `made_sample` makes it, once nothing else can be refused."""
    if setting == "synthetic":
        return Found(DataSet("synthetic"))
    if setting == "sample":
        images = sample.SAMPLE_CLASSES * sample.IMAGES_PER_CLASS
        return Found(DataSet("sample", str(sample.sample_folder()), images, sample.SAMPLE_CLASSES))
    path = real_path(setting)
    if not os.path.lexists(path) and (keyword := nearest(setting, DATA_KEYWORDS)):
        raise UsageError(f"The data folder {path} does not exist. Did you mean {keyword}?")
    return _described("folder", _check(path, dry_run, announce), skip_bad_images)


def made_sample(named: Found, dry_run: bool, announce: Callable[[str], None]) -> Found:
    if dry_run and not sample.is_cached():
        return named
    checked = _check(sample.ensure_sample(announce), dry_run, announce)
    if checked.errors and not dry_run:
        checked = _check(sample.ensure_sample(announce, anew=True), dry_run, announce)
    return _described("sample", checked, skip_bad_images=dry_run)


def _check(path: Path, dry_run: bool, announce: Callable[[str], None]) -> Checked:
    return check_data(path, Catalog(plain_lines(announce), writes=not dry_run))


def _described(kind: str, checked: Checked, skip_bad_images: bool) -> Found:
    split, index, validation = checked.main, checked.main.index, checked.splits.get(VAL)
    split.require_sound(skip_bad_images)
    if index.labels.max() >= CLASSES:
        raise UsageError(f"{index.header.root} is over the limit of {CLASSES:,} classes. Use a part of it.")
    own = split.errors + split.warnings
    check = DataCheck(
        is_whole_imagenet=checked.is_whole_imagenet,
        inspected_images=split.inspection.images,
        bad_files=len(split.bad_files),
        warnings=own,
        validation_images=len(validation.index) if validation else None,
        validation_findings=[finding for finding in checked.errors + checked.warnings if finding not in own],
    )
    header, classes = index.header, len(index.class_counts())
    data = DataSet(
        kind, header.root, len(index), classes, index.size_bytes, header.fingerprint, header.format, check
    )
    return Found(data, index.path)
