"""The errors and warnings of a data check. docs/reference.md lists the codes."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from trainmark.data.formats.manifest import MANIFEST_FILE
from trainmark.data.formats.shards import absent_names, missing_shards
from trainmark.data.index import Index
from trainmark.data.names import TRAIN, VAL
from trainmark.spec import imagenet
from trainmark.spec.data_formats import FLAT
from trainmark.util.messages import Diagnostic, join, msg
from trainmark.util.units import format_bytes
from trainmark.workloads.imagenet import CLASSES

BAD_IMAGES, UNSORTED = "bad_images", "unsorted"
_NAMED = 3
_COPY_THE_REST = "Copy the rest, unless you mean to use a part."
_COMPARE_ALIKE = "Compare its throughput and accuracy only with runs on images of the same size."
_IMAGENET_BYTES = {TRAIN: 147 * 10**9, VAL: 67 * 10**8}


def bad_images(reasons: dict[str, str]) -> Diagnostic:
    first = msg("Cannot use {}: {}.", *next(iter(reasons.items())))
    others = msg("{:,} more file(s) cannot be used either.", len(reasons) - 1) if len(reasons) > 1 else None
    remedy = "Repair or remove the bad files, or skip them with --skip-bad-images."
    return Diagnostic(BAD_IMAGES, join(" ", [first, others]), remedy)


def left_out(reasons: dict[str, str]) -> Diagnostic:
    first = next(iter(reasons.items()))
    cause = msg("Images of {:,} damaged shard(s) were left out, first {}: {}.", len(reasons), *first)
    return Diagnostic("partial_archive", cause, "Download it again, and convert into a new DEST.")


def corrupt_data(complaints: dict[str, str]) -> Diagnostic:
    listed = _some([f"{name} ({complaint})" for name, complaint in complaints.items()])
    cause = msg("libjpeg warns about {:,} image(s), so pixels may be wrong: {}.", len(complaints), listed)
    return Diagnostic("corrupt_data", cause, "Look at them, and compare them with their source.")


def missing_split(root: str, split: str) -> Diagnostic:
    cause = msg("{} has none of the {} shards that {} lists.", root, split, MANIFEST_FILE)
    return Diagnostic("missing_shards", cause, _COPY_THE_REST)


def resized(split: str, max_side: int) -> Diagnostic:
    whose = msg("training set") if split == TRAIN else msg("validation set")
    return Diagnostic(
        "resized_images",
        msg(
            "The {} was resized to at most {} px a side, so it decodes faster and has less detail.",
            whose,
            max_side,
        ),
        _COMPARE_ALIKE,
    )


def shrunk(split: str, index: Index) -> Diagnostic | None:
    """Other tools leave no mark when they resize, but the size of the whole of ImageNet is known."""
    if 2 * index.size_bytes >= _IMAGENET_BYTES[split]:
        return None
    cause = msg(
        "{} has {} of images where ImageNet has {}, so they were resized or compressed further.",
        index.header.root,
        *map(format_bytes, (index.size_bytes, _IMAGENET_BYTES[split])),
    )
    return Diagnostic("resized_images", cause, _COMPARE_ALIKE)


def unfinished(marker: Path) -> Diagnostic:
    return Diagnostic(
        "unfinished",
        msg("{} is still being written, or that was interrupted.", marker.parent),
        msg("Repeat the data prepare or data convert command. To use the data as it is, delete {}", marker),
    )


def unsorted(index: Index) -> Diagnostic | None:
    classes = list(index.class_counts())
    in_one_folder = (
        len(classes) == 1
        and not index.header.shards
        and not imagenet.SYNSET.fullmatch(classes[0])
        and imagenet.VALIDATION_NAME.search(index.name(0))
    )
    if index.header.format != FLAT and not in_one_folder:
        return None
    return Diagnostic(
        UNSORTED,
        msg(
            "{} has {:,} image(s) and no class folders, so there are no labels.",
            index.header.root,
            len(index),
        ),
        "Put each in its class's folder. For ImageNet's validation images, run: "
        "trainmark data prepare SOURCE DEST --labels FILE",
    )


def is_whole_imagenet(split: str, index: Index) -> bool:
    """By its counts, and by its classes' names where it has any."""
    counts = index.class_counts()
    has_names = not index.header.shards or not all(map(str.isdigit, counts))
    return (len(index), len(counts)) == (imagenet.IMAGES[split], CLASSES) and (
        not has_names or list(counts) == sorted(imagenet.devkit_synsets())
    )


def split_warnings(split: str, index: Index, train: Index | None) -> Iterator[Diagnostic]:
    header, root, counts = index.header, index.header.root, index.class_counts()
    if _looks_like_imagenet(counts) and not is_whole_imagenet(split, index):
        whole = msg("training set") if split == TRAIN else msg("validation set")
        sizes = len(counts), CLASSES, len(index), imagenet.IMAGES[split]
        yield Diagnostic(
            "partial_imagenet",
            msg(
                "This is only part of ImageNet's {}: {:,} of {:,} classes, and {:,} of {:,} images.",
                whole,
                *sizes,
            ),
            "Throughput is not affected. For comparable accuracy, prepare it from the whole archives.",
        )
    if missing := missing_shards(header.shards):
        cause = msg(
            "{} lacks {:,} of its {:,} {} shards.", root, missing, missing + len(header.shards), split
        )
        if first := ", ".join(itertools.islice(absent_names(header.shards), min(missing, _NAMED))):
            names = msg("{} and {:,} more", first, missing - _NAMED) if missing > _NAMED else first
            cause = join(" ", [cause, msg("Missing: {}.", names)])
        yield Diagnostic("missing_shards", cause, _COPY_THE_REST)
    if header.short_shard:
        cause = msg(
            "{} has fewer images than the set's shards should have. "
            "It was cut off between two records, or images were left out when it was written.",
            f"{root}/{header.short_shard}",
        )
        yield Diagnostic("short_shard", cause, "Compare it with its source, or convert the data again.")
    if nested := _some(header.nested_classes):
        cause = msg("These folders in {} hold only subfolders, and each is one class: {}.", root, nested)
        remedy = "If the subfolders are the classes, give the folder that holds them."
        yield Diagnostic("nested_classes", cause, remedy)
    if empty := _some(header.empty_classes):
        cause = msg("These folders in {} have no images, and are not counted as classes: {}.", root, empty)
        yield Diagnostic("empty_classes", cause, "Fill or remove them.")
    if header.loose_images:
        cause = msg("{} has {:,} image(s) outside any class folder.", root, header.loose_images)
        yield Diagnostic("loose_images", cause, "Move them into class folders to have them used.")
    if split == VAL and train and (unknown := _some(sorted(counts.keys() - train.class_counts().keys()))):
        cause = msg("These validation classes have no training images: {}.", unknown)
        yield Diagnostic("unknown_classes", cause, "Complete the training set, or remove them.")


def _looks_like_imagenet(counts: dict[str, int]) -> bool:
    synsets = len(counts.keys() & set(imagenet.devkit_synsets()))
    is_numbered = CLASSES / 2 < len(counts) <= CLASSES and all(map(str.isdigit, counts))
    return synsets > len(counts) / 2 or is_numbered


def _some(names: list[str]) -> str:
    first = ", ".join(names[:_NAMED])
    return msg("{} and {:,} more", first, len(names) - _NAMED) if len(names) > _NAMED else first
