"""What the sources hold, counted before anything is written."""

import contextlib
from pathlib import Path

from trainmark.data.check import CheckedData
from trainmark.data.layout import KAGGLE_IMAGES
from trainmark.data.limits import MAX_FILE_BYTES, MAX_IMAGES
from trainmark.data.names import TRAIN, is_image, visible_entries
from trainmark.data.preparation import labels
from trainmark.data.preparation.shard_sources import holds_shards, open_shards
from trainmark.data.preparation.sources import Member, Walker, is_archive, is_wanted_archive
from trainmark.data.progress import Progress, silent
from trainmark.spec import imagenet
from trainmark.util.errors import UsageError
from trainmark.util.units import counted

_SOURCES = (
    "ILSVRC2012_img_train.tar, ILSVRC2012_img_val.tar, Kaggle's download, Parquet or RecordIO files, "
    "or a folder that holds them"
)


class Inventory:
    def __init__(self, progress: Progress = silent) -> None:
        self._progress = progress
        self.sources: list[Path] = []  # those that hold images
        self.shard_sets: list[CheckedData] = []  # the others, which are Parquet or RecordIO
        self.splits: set[str] = set()
        self.images = self.size_bytes = self.loose_bytes = 0  # a class's tar gives an estimate
        self.unlabelled: set[str] = set()
        self.label_files: dict[str, bytes] = {}
        self.walker = Walker(self._count, enters_class_tars=False)

    def add(self, source: Path) -> None:
        """A file that is no archive is taken for labels."""
        if not source.is_dir() and not source.is_file():
            problem = "is not a file or a folder" if source.exists() else "does not exist"
            raise UsageError(f"{source} {problem}. Check the path.")
        if source.is_file() and holds_shards(source):
            self._add_shards(source)
            return
        if source.is_file() and not is_archive(source):
            with source.open("rb") as file:
                self.label_files[str(source)] = labels.read_limited(file)
            return
        before = self.images, len(self.label_files)
        self.walker.walk(source)
        if self.images > before[0]:
            self.sources.append(source)
        elif holds_shards(source):
            self._add_shards(source)
        elif str(source) in self.walker.damaged and len(self.label_files) == before[1]:
            raise UsageError(
                f"{source} is not a tar or zip archive, or is damaged from its start. Download it again."
            )

    def require_images(self, sources: list[Path]) -> None:
        if not self.images:
            damaged = list(self.walker.damaged.items())
            damage = "".join(f" {name} is damaged ({why})." for name, why in damaged[:3])
            raise UsageError(
                f"There are no ImageNet images in {', '.join(map(str, sources))}.{damage} Give {_SOURCES}."
            )

    def _add_shards(self, source: Path) -> None:
        if checked := open_shards(source, self._progress):
            self.shard_sets.append(checked)
            for name, split in checked.splits.items():
                self._add_images(name, len(split.index), split.index.size_bytes)

    def _count(self, member: Member) -> None:
        if labels.is_label_file(member.name):
            with member.open() as file:
                self.label_files[member.description] = labels.read_limited(file)
        elif labels.class_of_tar(member.name):
            self._add_images(TRAIN, 1 + member.size // imagenet.MEAN_IMAGE_BYTES, member.size)
        elif (
            is_image(member.name)
            and member.size <= MAX_FILE_BYTES
            and (found := labels.classify(member.parts))
        ):
            self._add_images(found.split, 1, member.size)
            self.loose_bytes += member.size if member.path else 0
            if found.synset is None:
                self.unlabelled.add(found.label_key)

    def _add_images(self, split: str, images: int, size_bytes: int) -> None:
        self.splits.add(split)
        self.images += images
        self.size_bytes += size_bytes
        if self.images > MAX_IMAGES:
            raise UsageError(
                f"The sources are over the limit of {MAX_IMAGES:,} images. Prepare a part of them."
            )
        self._progress("Counting the sources' images", self.images, 0)


def find_labels(inventory: Inventory, chosen: Path | None) -> tuple[labels.Labels, list[str]]:
    """The labels and their files: the chosen one, else those among the sources, else those beside them."""
    if not inventory.unlabelled:
        return {}, []
    files = _label_files([chosen]) if chosen else inventory.label_files or _beside(inventory.sources)
    if not files:
        where = f"{chosen} holds" if chosen else "the sources hold"
        raise UsageError(
            f"The validation images are in no class folders, and {where} no labels for them. "
            f"Add --labels with {labels.FORMS}."
        )
    found = labels.merge_labels(files)
    if missing := sorted(inventory.unlabelled - found.keys()):
        raise UsageError(
            f"{', '.join(files)} has no label for {counted(len(missing), 'image')}, first {missing[0]}. "
            "Give a whole label file with --labels."
        )
    return found, list(files)


def _label_files(paths: list[Path]) -> dict[str, bytes]:
    inventory = Inventory()
    for path in paths:
        inventory.add(path)
    return inventory.label_files


def _beside(sources: list[Path]) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    folders = {source.parent for source in sources}
    # Kaggle keeps its labels above its ILSVRC folder.
    kaggle = Path(KAGGLE_IMAGES).parts[0]
    folders |= {above.parent for source in sources for above in source.parents if above.name == kaggle}
    for folder in sorted(folders):
        with contextlib.suppress(OSError, UsageError):  # nobody asked for these
            files |= _label_files(
                [Path(entry.path) for entry in visible_entries(folder) if _may_label(entry.name)]
            )
    return files


def _may_label(name: str) -> bool:
    is_devkit = "devkit" in name.lower() and (is_wanted_archive(name) or "." not in name)
    return is_devkit or labels.is_label_file(name.removesuffix(".zip"))
