"""From the `data` setting to a checked and described data set."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from trainmark.config.settings import DATA_KEYWORDS
from trainmark.data import sample
from trainmark.data.check import CheckedData, Split, check_data, real_path
from trainmark.data.names import TRAIN, VAL, split_named
from trainmark.data.progress import plain_lines
from trainmark.data.tokens import describe_tokens, is_token_file
from trainmark.spec.dataset import SYNTHETIC, TOKENS, DataCheck, DataSet
from trainmark.util.errors import CheckFailure, UsageError, nearest
from trainmark.workloads.imagenet import CLASSES


class FoundData(NamedTuple):
    data: DataSet
    checked: CheckedData | None = None


def find_data(
    setting: str, skip_bad_images: bool, dry_run: bool, announce: Callable[[str], None]
) -> FoundData:
    """The sample set is only named here. `generate_sample` makes it, once nothing else can be refused."""
    if setting == "synthetic":
        return FoundData(SYNTHETIC)
    if setting == "sample":
        images = sample.SAMPLE_CLASSES * sample.IMAGES_PER_CLASS
        return FoundData(DataSet("sample", str(sample.sample_folder()), images, sample.SAMPLE_CLASSES))
    path = real_path(setting)
    if not os.path.lexists(path) and (keyword := nearest(setting, DATA_KEYWORDS)):
        raise UsageError(f"The data folder {path} does not exist. Did you mean {keyword}?")
    if is_token_file(path):
        return FoundData(describe_tokens(path))
    checked = _check(path, skip_bad_images, dry_run, announce)
    checked.main.require_usable(skip_bad_images)
    if checked.main.index.labels.max() >= CLASSES:
        raise UsageError(
            f"{checked.main.index.header.root} is over the limit of {CLASSES:,} classes. Use a part of it."
        )
    return FoundData(describe_split("folder", checked, checked.main), checked)


def with_local_tokens(imagined: dict[str, DataSet]) -> dict[str, DataSet]:
    """Before any host is asked, this host's copy of a token file tells what theirs hold."""
    paths = {name: real_path(name) for name, data in imagined.items() if data.kind == TOKENS}
    return imagined | {name: describe_tokens(path) for name, path in paths.items() if is_token_file(path)}


def images_path(setting: str) -> Path:
    """For a command that takes only images."""
    if is_token_file(path := real_path(setting)):
        raise UsageError(
            f"{path} is a file of token ids, and this command takes images. "
            "Give it to trainmark bench --data, with a language model."
        )
    return path


def generate_sample(named: FoundData, dry_run: bool, announce: Callable[[str], None]) -> FoundData:
    if dry_run and not sample.is_cached():
        return named
    checked = _check(sample.ensure_sample(announce), False, dry_run, announce)
    return FoundData(describe_split("sample", checked, checked.main), checked)


def find_validation(
    setting: str, skip_bad_images: bool, dry_run: bool, announce: Callable[[str], None]
) -> tuple[CheckedData, Split]:
    """A root's validation split, or else the split that the path names."""
    if setting == "synthetic":
        raise UsageError("Synthetic data has no true labels. Give a folder of labelled images.")
    path = sample.ensure_sample(announce) if setting == "sample" else images_path(setting)
    checked = _check(path, skip_bad_images, dry_run, announce, scores=split_named(path.name) != TRAIN)
    split = checked.main
    if split_named(path.name) != TRAIN or split.index.header.root != str(path):
        if checked.unreadable:  # scoring the training images in its place would mislead
            raise CheckFailure(checked.unreadable[0].message)
        split = checked.splits.get(VAL, split)
    split.require_usable(skip_bad_images)
    return checked, split


def describe_split(kind: str, checked: CheckedData, split: Split) -> DataSet:
    index, validation, own = split.index, checked.splits.get(VAL), split.errors + split.warnings
    if validation is split:  # the only split, so the training shards may be what is missing
        own += checked.missing
    others = [each for each in checked.errors + checked.warnings if each not in own]
    check = DataCheck(
        is_whole_imagenet=checked.is_whole_imagenet,
        inspected_images=split.inspection.images,
        bad_files=len(split.bad_files),
        warnings=own,
        validation_images=len(validation.index) if validation else None,
        validation_findings=others if split is checked.main else [],
    )
    header, classes = index.header, len(index.class_counts())
    contents = len(index), classes, index.size_bytes, header.fingerprint
    return DataSet(kind, header.root, *contents, header.format, check, max_side=split.max_side)


def _check(
    path: Path, skip_bad_images: bool, dry_run: bool, announce: Callable[[str], None], scores: bool = False
) -> CheckedData:
    check = functools.partial(
        check_data, path, plain_lines(announce), writes_cache=not dry_run, scores=scores
    )
    checked = check(unpacks=False)
    if dry_run or not any(split.index.header.packed_checksums for split in checked.splits.values()):
        return checked
    checked.main.require_usable(skip_bad_images)  # before the long work of unpacking
    return check(unpacks=True)
