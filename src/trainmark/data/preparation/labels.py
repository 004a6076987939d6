"""The split and class of an ImageNet image: from its path, or from any of the usual label files."""

import os
import re
from typing import IO, NamedTuple

from trainmark.data.names import TRAIN, VAL, split_named
from trainmark.spec import imagenet
from trainmark.util.errors import UsageError
from trainmark.util.text import decode_text

# By an image's name in lower case and without its suffix, its synset.
Labels = dict[str, str]

MAX_LABEL_BYTES = 2**25
FORMS = (
    "the devkit (or its ILSVRC2012_validation_ground_truth.txt), Kaggle's LOC_val_solution.csv, "
    "or imagenet_2012_validation_synset_labels.txt"
)
_KNOWN_NAME = re.compile(r"(?!ILSVRC201[^2]).*(ground_truth|synset_labels|val_solution).*\.(txt|csv)", re.I)
_HEADING = re.compile(r"image[ _]?id|^sep=")
_FIRST_IMAGE = "ilsvrc2012_val_00000001"
_FIRST_SYNSET = "n01751748"
_CLASS_TAR = re.compile(r"(n[0-9]{8})\.tar", re.I)
_MAX_NAME_BYTES = 255


class ImageClass(NamedTuple):
    split: str
    synset: str | None  # None where only the label file can tell
    label_key: str = ""


def class_of_tar(name: str) -> str | None:
    found = _CLASS_TAR.fullmatch(name)
    return found[1].lower() if found else None


def classify(parts: tuple[str, ...]) -> ImageClass | None:
    """None for an image that is of neither split."""
    *folders, name = parts
    if "\0" in name or len(os.fsencode(name)) > _MAX_NAME_BYTES:
        return None
    if synset := next(filter(None, map(class_of_tar, folders)), None):
        return ImageClass(TRAIN, synset)
    validation_name = imagenet.VALIDATION_NAME.match(name)
    split = next(filter(None, map(split_named, reversed(folders))), VAL if validation_name else TRAIN)
    if synset := next((folder for folder in reversed(folders) if imagenet.SYNSET.fullmatch(folder)), None):
        return ImageClass(split, synset.lower())
    if found := imagenet.NAMED_SYNSET.fullmatch(name):
        return ImageClass(split, (found[1] or found[2]).lower())
    return ImageClass(VAL, None, validation_name[0].lower()) if validation_name else None


def is_label_file(name: str) -> bool:
    return bool(_KNOWN_NAME.fullmatch(name))


def read_limited(file: IO[bytes]) -> bytes:
    return file.read(MAX_LABEL_BYTES + 1)


def merge_labels(files: dict[str, bytes]) -> Labels:
    """From the content of each file, by its name."""
    merged: Labels = {}
    for name, content in files.items():
        for image, synset in parse_labels(name, content).items():
            if merged.setdefault(image, synset) != synset:
                raise UsageError(
                    f"The label files disagree: {name} has {synset} for {image}, "
                    f"and another has {merged[image]}. Choose one with --labels."
                )
    return merged


def parse_labels(name: str, content: bytes) -> Labels:
    """A line holds an image and its class, or the next image's class alone."""
    if len(content) > MAX_LABEL_BYTES:
        raise UsageError(f"{name} is over the limit of {MAX_LABEL_BYTES >> 20} MiB for labels. Give {FORMS}.")
    lines = decode_text(content).lower().splitlines()
    values: Labels = {}
    is_named = None
    for number, line in enumerate(lines, 1):
        cells = re.findall(r"""[^\s,;"']+""", line)
        if not values and _HEADING.search(line):
            is_named = True  # so lines that have lost their names are not counted off in order
            continue
        if not cells:
            continue
        image = imagenet.VALIDATION_NAME.search(line)
        others = [cell for cell in cells if not image or image[0] not in cell]
        is_named = bool(image) if is_named is None else is_named
        key = image[0] if image else f"ilsvrc2012_val_{len(values) + 1:08}"
        value = "".join(others[:1]) if image else " ".join(cells)
        if bool(image) != is_named or not re.fullmatch(r"n[0-9]{8}|[0-9]{1,4}", value):
            raise UsageError(f"Line {number} of {name} is no validation label: {line[:40]!r}. Give {FORMS}.")
        if values.setdefault(key, value) != value:
            raise UsageError(f"Line {number} of {name} gives {key} a second class. Remove the wrong line.")
    if not values:
        raise UsageError(f"{name} has no labels. Give {FORMS}.")

    synsets = _numbering(values, bool(is_named))
    try:
        return {image: synsets[int(value)] if value.isdigit() else value for image, value in values.items()}
    except KeyError as error:
        raise UsageError(f"{name} has the class {error}, which ImageNet has not. Give {FORMS}.") from None


def _numbering(values: Labels, is_named: bool) -> dict[int, str]:
    """Bare numbers are the devkit's IDs. Beside names they are sorted classes from 0, as Caffe has them."""
    devkit = dict(enumerate(imagenet.devkit_synsets(), 1))
    from_0, from_1 = (dict(enumerate(sorted(devkit.values()), first)) for first in (0, 1))
    first = values.get(_FIRST_IMAGE, "")
    if len(values) == imagenet.VAL_IMAGES and first.isdigit():  # a whole list shows its numbering
        for numbering in (devkit, from_0, from_1):
            if numbering.get(int(first)) == _FIRST_SYNSET:
                return numbering
    return from_0 if is_named or "0" in values.values() else devkit
