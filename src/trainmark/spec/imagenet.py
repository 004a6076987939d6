"""The ILSVRC2012 data set: counts, file names and classes. workloads/imagenet.py has its preprocessing."""

import functools
import re
from importlib import resources

TRAIN_IMAGES, VAL_IMAGES = 1_281_167, 50_000
IMAGES = {"train": TRAIN_IMAGES, "val": VAL_IMAGES}
MEAN_IMAGE_BYTES = 110_000
SYNSET = re.compile(r"n[0-9]{8}", re.I)
# In an image's name. Hugging Face adds it to those of validation.
NAMED_SYNSET = re.compile(r"(n[0-9]{8})_.*|ILSVRC2012_val_[0-9]{8}_(n[0-9]{8})\.\w+", re.I)
VALIDATION_NAME = re.compile(r"ILSVRC2012_val_[0-9]{8}", re.I)


@functools.cache
def devkit_synsets() -> tuple[str, ...]:
    """In the order of the devkit's IDs, which start at 1. Class numbers follow the sorted order instead."""
    return tuple(resources.files("trainmark.spec").joinpath("synsets.txt").read_text().split())
