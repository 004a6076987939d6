"""From ImageNet's downloads to `train` and `val` class folders."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainmark.data.check import Split, read_error
from trainmark.data.decode import image_size
from trainmark.data.jpeg import END, has_zeroed_end
from trainmark.data.limits import MAX_FILE_BYTES, BadImage
from trainmark.data.names import TRAIN, VAL, is_image
from trainmark.data.preparation.destination import require_room, writing
from trainmark.data.preparation.inventory import Inventory, find_labels
from trainmark.data.preparation.labels import Labels, classify
from trainmark.data.preparation.shard_sources import image_paths
from trainmark.data.preparation.sources import Member, Walker
from trainmark.data.progress import Progress
from trainmark.util.errors import UsageError
from trainmark.util.messages import Diagnostic


@dataclass(frozen=True)
class Prepared:
    written_images: int
    kept_images: int  # which were there already
    label_files: list[str]
    warnings: list[Diagnostic]
    errors: list[Diagnostic]


def prepare(
    sources: list[Path], dest: Path, label_file: Path | None, link: bool, progress: Progress
) -> Prepared:
    _refuse_overlap(sources, dest)
    inventory = Inventory(progress)
    try:
        for source in sources:
            inventory.add(source)
        inventory.require_images(sources)
        labels, label_files = find_labels(inventory, label_file)
        present_bytes, present_files = _present([dest / split for split in inventory.splits])
    except OSError as error:
        raise read_error(error) from error
    copied_bytes = inventory.size_bytes - (inventory.loose_bytes if link else 0)
    require_room(dest, copied_bytes - present_bytes, inventory.images - present_files)

    writer = _ImageWriter(dest, labels, link, inventory.size_bytes, progress)
    walker = Walker(writer.add, enters_class_tars=True, leave=writer.leave_archive)
    splits = [split for each in inventory.shard_sets for split in each.splits.values()]
    with writing(dest, inventory.splits):
        for source in inventory.sources:
            walker.walk(source)
        for split in splits:
            writer.add_shards(split, is_imagenet=any(each.is_whole_imagenet for each in splits))
    damaged = dict.fromkeys(writer.zeroed, "it ends in zeros") | inventory.walker.damaged | walker.damaged
    warnings = list(_warnings(damaged | writer.damaged, walker.refused, writer))
    # A lone file's name counts the others too.
    folders = [each for each in inventory.shard_sets if each.path.is_dir()]
    warnings += [warning for each in folders for warning in each.warnings if warning.code == "missing_shards"]
    if not writer.written + writer.kept:
        reasons = " ".join(warning.message for warning in warnings)
        raise UsageError(f"No image could be prepared. {reasons or 'Check the sources.'}")
    zeroed = writer.zeroed + walker.zeroed + inventory.walker.zeroed
    errors = [_zeroed_error(archive) for archive in zeroed[-1:]]
    errors += [error for each in folders for error in each.unreadable]
    return Prepared(writer.written, writer.kept, label_files, warnings, errors)


class _ImageWriter:
    """Writes each image under a checked class and its bare name, whatever path it came with."""

    def __init__(self, dest: Path, labels: Labels, link: bool, total_bytes: int, progress: Progress) -> None:
        self._dest, self._labels, self._link = dest, labels, link
        self._done_bytes, self._total_bytes, self._progress = 0, total_bytes, progress
        self._folders: set[Path] = set()
        self.written = self.kept = 0
        self.conflicts: list[str] = []
        self.unclassified: list[str] = []
        self.zeroed: list[str] = []
        self.damaged: dict[str, str] = {}  # by shard or record, the reason
        # An archive's latest image waits, since only what follows it shows that it is whole.
        self._pending: tuple[Member, Path, bytes] | None = None

    def add(self, member: Member) -> None:
        pending, self._pending = self._pending, None
        if pending:
            self._copy(*pending[1:])
        if not is_image(member.name):
            return
        found = classify(member.parts)
        synset = found and (found.synset or self._labels.get(found.label_key))
        if not found or not synset or member.size > MAX_FILE_BYTES:
            if "_test_" not in member.name:  # ImageNet's test images have no published labels
                self.unclassified.append(member.description)
            return
        target = self._dest / found.split / synset / member.name
        self._done_bytes += member.size
        self._progress(f"Preparing {self._dest}", self._done_bytes, self._total_bytes)
        is_there = target.is_file()
        if member.path and is_there and target.samefile(member.path):
            self.kept += 1
        elif member.path and not is_there and self._link:
            self._write(target, member.path)
        else:
            with member.open() as file:
                content = file.read()
            if member.path:
                self._copy(target, content)
            else:
                self._pending = member, target, content

    def add_shards(self, split: Split, is_imagenet: bool) -> None:
        index = split.index
        self.damaged |= index.header.damage
        for image, path in enumerate(image_paths(split, is_imagenet)):
            self._done_bytes += int(index.sizes[image])
            self._progress(f"Preparing {self._dest}", self._done_bytes, self._total_bytes)
            try:
                self._copy(self._dest / path, index.read(image))
            except BadImage as error:
                self.damaged[index.describe(image)] = str(error)

    def leave_archive(self, is_whole: bool) -> None:
        if not self._pending:
            return
        (member, target, content), self._pending = self._pending, None
        if _is_zeroed(content):
            self.zeroed.append(member.description)
        elif is_whole or content.endswith(END):  # zeros in a compressed archive unpack as anything
            self._copy(target, content)

    def _copy(self, target: Path, content: bytes) -> None:
        present, is_there = b"", target.is_file()
        if is_there:
            with target.open("rb") as file:
                present = file.read(len(content) + 1)
        if is_there and present == content:
            self.kept += 1
        elif _is_unfinished_copy(present, content):
            self._write(target, content)
        else:
            self.conflicts.append(str(target))

    def _write(self, target: Path, content: bytes | Path) -> None:
        if target.parent not in self._folders:
            for folder in (target.parent.parent, target.parent):
                if folder.is_symlink() or folder.is_file():
                    raise UsageError(f"{folder} is a link or a file. Move it away, or choose another DEST.")
                folder.mkdir(exist_ok=True)
            self._folders.add(target.parent)
        partial = self._dest / f".{os.getpid()}.partial"
        try:
            if isinstance(content, Path):
                partial.symlink_to(content)
            else:
                partial.write_bytes(content)
            partial.replace(target)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise
        self.written += 1


def _is_zeroed(content: bytes) -> bool:
    """A download that was given its full size at the start, and then stopped, ends so within some image."""
    if content.endswith(b"\0"):
        try:
            image_size(content)
        except BadImage:
            return True
    return has_zeroed_end(content)


def _is_unfinished_copy(present: bytes, content: bytes) -> bool:
    """A crash or a stopped download leaves an image cut off or with zeros. Replacing that loses nothing."""
    old, new = np.frombuffer(present, np.uint8), np.frombuffer(content, np.uint8)
    return len(old) <= len(new) and not old[old != new[: len(old)]].any()


def _zeroed_error(archive: str) -> Diagnostic:
    return Diagnostic(
        "zeroed_archive",
        f"{archive} has zeros in place of data, as a stopped download has, so images are missing.",
        "Finish or repeat the download, and repeat the command.",
    )


def _refuse_overlap(sources: list[Path], dest: Path) -> None:
    real_dest = Path(os.path.realpath(dest))
    for source in sources:
        real = Path(os.path.realpath(source))
        if real_dest.is_relative_to(real) or any(
            real.is_relative_to(real_dest / split) for split in (TRAIN, VAL)
        ):
            raise UsageError(
                f"Writing to {dest} would change the source {source}. "
                "Choose a DEST outside it, or name the archives themselves."
            )


def _present(folders: list[Path]) -> tuple[int, int]:
    """The bytes and files that an earlier attempt has left."""
    size_bytes = files = 0
    for parent, _, names in (level for folder in folders for level in os.walk(folder)):
        size_bytes += sum(os.lstat(f"{parent}/{name}").st_size for name in names)
        files += len(names)
    return size_bytes, files


def _warnings(damaged: dict[str, str], refused: list[str], writer: _ImageWriter) -> Iterator[Diagnostic]:
    if damaged:
        archive, reason = list(damaged.items())[-1]
        cause = f"{archive} is cut off or damaged ({reason}), and only its whole images were prepared."
        cause += f" So are {len(damaged) - 1:,} more." if len(damaged) > 1 else ""
        yield Diagnostic(
            "partial_archive", cause, "Download it again, and repeat the command to add the rest."
        )
    if refused:
        cause = f"Links, special files and unsafe names were skipped: {len(refused):,}, first {refused[0]}."
        yield Diagnostic("unsafe_entries", cause, "ImageNet's own archives have none, so check the source.")
    if skipped := writer.unclassified:
        cause = f"Images of no known class, or too large, were skipped: {len(skipped):,}, first {skipped[0]}."
        yield Diagnostic("other_images", cause, "Put any that you want in a folder named by its synset.")
    if kept := writer.conflicts:
        cause = f"Existing files with other content were kept: {len(kept):,}, first {kept[0]}."
        yield Diagnostic("name_conflicts", cause, "To replace them, delete them and repeat the command.")
