"""Class folders. Classes are numbered in the sorted order of their names."""

import os
import stat
from array import array
from dataclasses import dataclass, field
from pathlib import Path

from trainmark.data.index import FLAT, FOLDERS, NO_FILE, Entries, Header, Index, stamp
from trainmark.data.layout import LAYOUTS, Location, is_archive
from trainmark.data.limits import MAX_CLASSES
from trainmark.data.names import is_folder, is_image, visible_entries
from trainmark.data.parallel import map_waiting
from trainmark.data.progress import Progress
from trainmark.spec.errors import UsageError


@dataclass
class _Class:
    entries: Entries = field(default_factory=Entries)
    stamps: dict[str, list[int]] = field(default_factory=dict)


def scan_folders(location: Location, train: Header | None, progress: Progress) -> Index:
    root = location.root
    header = Header(FOLDERS, str(root), list(train.classes) if train else [], stamps={str(root): stamp(root)})
    listed = visible_entries(root)
    folders = [entry for entry in listed if is_folder(entry)]
    loose = [entry for entry in listed if is_image(entry.name) and not is_folder(entry)]
    if len(folders) > MAX_CLASSES:
        raise UsageError(f"{root} is over the limit of {MAX_CLASSES:,} classes. Use a part of it.")

    labels = {name: label for label, name in enumerate(header.classes)}
    entries, real_root = Entries(), os.path.realpath(root)

    def scan_class(folder: os.DirEntry[str]) -> _Class:
        found = _Class()
        _walk(folder.path, os.fsencode(folder.name), frozenset([real_root]), found)
        return found

    for done, (folder, found) in enumerate(zip(folders, map_waiting(scan_class, folders), strict=True), 1):
        header.stamps |= found.stamps
        if found.entries:
            found.entries.labels = array("q", [labels.setdefault(folder.name, len(labels))]) * len(
                found.entries
            )
            entries.extend(found.entries)
        else:
            header.empty_classes.append(folder.name)
        progress(f"Indexing {root}", done, len(folders))
    header.classes, header.loose_images = list(labels), len(loose)
    # A class that was on a disk that is no longer mounted.
    header.empty_classes += [entry.name for entry in listed if _dangles(entry) and not is_image(entry.name)]

    if entries:
        return Index.of(header, entries)
    if loose:
        for entry in loose:
            entries.add(os.fsencode(entry.name), _size(entry))
        entries.labels = array("q", [0]) * len(loose)
        return Index.of(Header(FLAT, str(root), [root.name], stamps=header.stamps), entries)
    if any(is_archive(entry.name) for entry in listed):
        raise UsageError(f"{root} holds archives. Unpack them with: trainmark data prepare SOURCE DEST")
    raise UsageError(f"The data folder {root} has no images in class folders. {LAYOUTS}")


def _walk(folder: str, prefix: bytes, ancestors: frozenset[str], found: _Class) -> None:
    real = os.path.realpath(folder)
    if real in ancestors:  # a link that leads back up
        return
    found.stamps[folder] = stamp(folder)
    for entry in visible_entries(folder):
        name = prefix + b"/" + os.fsencode(entry.name)
        if is_folder(entry):
            _walk(entry.path, name, ancestors | {real}, found)
        elif is_image(entry.name):
            found.entries.add(name, _size(entry))


def _size(entry: os.DirEntry[str]) -> int:
    try:
        status = entry.stat()
    except OSError:
        return NO_FILE
    return status.st_size if stat.S_ISREG(status.st_mode) else NO_FILE


def _dangles(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink() and not Path(entry.path).exists()
