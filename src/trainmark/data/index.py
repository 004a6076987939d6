"""The list of a data set's images, in one file that a host's workers all map."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainmark.data.cache import cache_error, cache_folder
from trainmark.spec.errors import UsageError
from trainmark.spec.files import write_whole
from trainmark.spec.workload import CLASSES

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".mpo", ".ppm", ".tif", ".tiff")
MAX_IMAGES = 50_000_000
_LAYOUT = "Give --data a folder with one subfolder of images per class, or use --data sample."


@dataclass(frozen=True)
class Listing:
    """Class folders as found on disk. Classes are numbered in the sorted order of their names."""

    root: Path
    classes: list[str]
    names: list[bytes]  # relative to the root
    labels: list[int]
    size_bytes: int
    fingerprint: str


def scan_class_folders(path: Path) -> Listing:
    """`path` holds the class folders, or a `train` folder that does."""
    try:
        if not path.is_dir():
            problem = "is not a folder" if path.exists() else "does not exist"
            raise UsageError(f"The data folder {path} {problem}. {_LAYOUT}")
        train = [entry.path for entry in _subfolders(path) if entry.name.lower() == "train"]
        # A class may itself be called "train", and then holds images and no folders.
        return _scan(Path(train[0]) if train and _subfolders(train[0]) else path)
    except OSError as error:
        raise UsageError(
            f"Cannot read {error.filename}: {error.strerror}. Check its permissions and where it links to."
        ) from error


def _scan(root: Path) -> Listing:
    classes: list[str] = []
    names: list[bytes] = []
    labels: list[int] = []
    size_bytes = 0
    digest = hashlib.sha256()
    for folder in _subfolders(root):
        before = len(names)
        for name, size in _images(folder.path, folder.name, frozenset()):
            names.append(os.fsencode(name))
            digest.update(b"%s\0%d\0" % (names[-1], size))
            size_bytes += size
        if len(names) > before:
            labels += [len(classes)] * (len(names) - before)
            classes.append(folder.name)
        if len(classes) > CLASSES or len(names) > MAX_IMAGES:
            raise UsageError(
                f"{root} is over the limit of {CLASSES:,} classes or {MAX_IMAGES:,} images. Use a part of it."
            )
    if not names:
        raise UsageError(f"The data folder {root} has no images in class folders. {_LAYOUT}")
    return Listing(root, classes, names, labels, size_bytes, digest.hexdigest()[:16])


def _visible_entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))]
    return sorted(visible, key=lambda entry: entry.name)


def _subfolders(folder: str | Path) -> list[os.DirEntry[str]]:
    return [entry for entry in _visible_entries(folder) if entry.is_dir() and entry.name != "lost+found"]


def _images(folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[tuple[str, int]]:
    real = os.path.realpath(folder)
    if real in ancestors:  # a link that leads back up
        return
    for entry in _visible_entries(folder):
        if entry.is_dir():
            yield from _images(entry.path, f"{prefix}/{entry.name}", ancestors | {real})
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            yield f"{prefix}/{entry.name}", entry.stat().st_size


def index_path(fingerprint: str) -> Path:
    return cache_folder() / "index-1" / fingerprint


def save_index(listing: Listing) -> None:
    """Writes int64s (the count, each label, each name's start and the last one's end), then the names."""
    bounds = np.cumsum([0, *map(len, listing.names)])
    numbers = np.concatenate([[len(listing.names)], listing.labels, bounds]).astype("<i8")
    path = index_path(listing.fingerprint)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, numbers.tobytes() + b"".join(listing.names))
    except OSError as error:
        raise cache_error(error) from error


class Index:
    def __init__(self, path: Path, root: Path) -> None:
        self.path, self.root = path, root
        content = np.memmap(path, mode="r").view(np.ndarray)
        count = int(content[:8].view("<i8")[0])
        names_start = 8 * (2 * count + 2)
        numbers = content[8:names_start].view("<i8")
        self.labels = numbers[:count]
        self._bounds = numbers[count:]
        self._names = content[names_start:]

    def __len__(self) -> int:
        return len(self.labels)

    def file(self, image: int) -> Path:
        return self.root / os.fsdecode(self._names[self._bounds[image] : self._bounds[image + 1]].tobytes())
