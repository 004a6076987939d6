"""Detecting, from a path, where a data set's splits are and in which format."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from trainmark.data import names
from trainmark.data.formats.base import shard_format
from trainmark.data.names import TEST, TRAIN, VAL, is_folder, split_named, visible_entries
from trainmark.spec.data_formats import FOLDERS, PARQUET, SHARD_FORMATS
from trainmark.util.errors import UsageError

KAGGLE_IMAGES = "ILSVRC/Data/CLS-LOC"
LAYOUTS = (
    "Give a folder with one subfolder of images per class, "
    "or with TFRecord, WebDataset, Parquet or RecordIO files."
)


@dataclass(frozen=True)
class Location:
    format: str
    root: Path
    shards: tuple[str, ...] = ()


def find_layout(path: Path) -> tuple[dict[str, Location], dict[str, Path]]:
    """The splits, with training first, and the markers of unfinished ones.

    A root and its `train` folder have the same layout. Raises OSError for what cannot be listed.
    """
    if not path.exists():
        raise UsageError(f"The data folder {path} does not exist. {LAYOUTS}")
    if not path.is_dir():
        return _lone_shard(path), {}
    if (path / KAGGLE_IMAGES).is_dir():
        path /= KAGGLE_IMAGES
    path = _hugging_face_data(path)
    root = path.parent if split_named(path.name) else path
    folders = _split_folders(path)
    if folders:
        root = path
    elif split_named(path.name) == TRAIN:
        folders = _siblings(path) | {TRAIN: path}
    markers = {split: names.unfinished_marker(root, split) for split in (TRAIN, VAL)}
    unfinished = {split: marker for split, marker in markers.items() if os.path.lexists(marker)}

    splits = {} if folders else _locate(path, split_named(path.name))
    for split, folder in sorted(folders.items()):
        splits |= {
            name: found
            for name, found in _locate(folder, split).items()
            if name == split or name not in folders
        }
    return dict(sorted(splits.items())), unfinished


def is_root(folder: Path) -> bool:
    """Whether it holds a data set's splits, and so is no class."""
    splits = _split_folders(folder).values()
    return len(splits) > 1 or any(is_folder(entry) for split in splits for entry in visible_entries(split))


def _hugging_face_data(path: Path) -> Path:
    """The folder of a repository's Parquet files, in a download or the hub's cache. Else `path` itself."""
    repository = (
        _snapshot(path) if path.name.startswith("datasets--") and (path / "snapshots").is_dir() else path
    )
    if _split_folders(repository) or _shards_among([entry.name for entry in visible_entries(repository)]):
        return repository
    with contextlib.suppress(OSError):
        # `default` is where the hub's own conversion to Parquet puts them.
        for data in filter(Path.is_dir, (repository / "data", repository / "default")):
            files = (
                entry.name
                for folder in (data, *_split_folders(data).values())
                for entry in visible_entries(folder)
            )
            if any(map(shard_format(PARQUET).is_shard, files)):
                return data
    return repository


def _snapshot(cached: Path) -> Path:
    snapshots = {entry.name: Path(entry.path) for entry in visible_entries(cached / "snapshots")}
    main = cached / "refs/main"
    if main.is_file() and (found := snapshots.get(main.read_text(errors="replace").strip())):
        return found
    if len(snapshots) != 1:
        raise UsageError(
            f"{cached} has {len(snapshots)} snapshots, and none is of the main branch. "
            f"Download the data set, or give a folder in {cached / 'snapshots'}."
        )
    return snapshots.popitem()[1]


def _lone_shard(file: Path) -> dict[str, Location]:
    if names.is_imagenet_archive(file.name):
        raise UsageError(f"{file} is an archive. Unpack it with: trainmark data prepare SOURCE DEST")
    if not (found := _shards_among([file.name])) or not file.is_file():
        raise UsageError(f"{file} is not a folder or a shard. {LAYOUTS}")
    return {VAL if _shard_split(file.name) == VAL else TRAIN: Location(found[0], file.parent, (file.name,))}


def _split_folders(root: Path) -> dict[str, Path]:
    """Empty where "train" is a class among others, as it is in a set of vehicles."""
    subfolders = [Path(entry.path) for entry in visible_entries(root) if is_folder(entry)]
    # The first wins, so `train` does over ILSVRC2012_img_train.
    candidates = sorted(subfolders, key=lambda folder: not folder.name.isalpha())
    named = {split: folder for folder in reversed(candidates) if (split := split_named(folder.name))}
    others = [folder for folder in subfolders if not split_named(folder.name) and folder.name.lower() != TEST]
    if named and any(map(_holds_images, others)) and all(map(_holds_images, named.values())):
        return {}
    return named


def _siblings(train: Path) -> dict[str, Path]:
    try:
        return _split_folders(train.parent)
    except PermissionError:
        return {}


def _holds_images(folder: Path) -> bool:
    """Directly, and nothing deeper."""
    try:
        entries = visible_entries(folder)
    except OSError:
        return False
    return any(names.is_image(entry.name) for entry in entries) and not any(map(is_folder, entries))


def _locate(folder: Path, split: str | None) -> dict[str, Location]:
    """Shards go to the splits that their names give, or to `split` if those are all alike."""
    entries = visible_entries(folder)
    subfolders = [Path(entry.path) for entry in entries if is_folder(entry)]
    found = _shards_among([entry.name for entry in entries if not is_folder(entry)])
    if not found or any(map(_holds_images, subfolders)):
        return {split or TRAIN: Location(FOLDERS, folder)}
    format_name, files = found
    shards: dict[str, list[str]] = {}
    for file in files:
        shards.setdefault(_shard_split(file), []).append(file)
    if len(shards) == 1:
        shards = {split or (TRAIN if TRAIN in shards else VAL): files}
    return {
        name: Location(format_name, folder, tuple(shards[name])) for name in (TRAIN, VAL) if name in shards
    }


def _shards_among(files: list[str]) -> tuple[str, list[str]] | None:
    """The first format that has any shards, and those."""
    for name in SHARD_FORMATS:
        if shards := list(filter(shard_format(name).is_shard, files)):
            return name, shards
    return None


def _shard_split(name: str) -> str:
    return (names.splits_in(name) or [TRAIN])[-1]
