"""The random resized crop and flip, as geometry."""

import math
import random
from typing import NamedTuple

from trainmark.spec.workload import CROP_AREA, CROP_ASPECT

_ATTEMPTS = 10
_LOG_ASPECT = (math.log(CROP_ASPECT[0]), math.log(CROP_ASPECT[1]))


class Crop(NamedTuple):
    left: int
    top: int
    width: int
    height: int
    flip: bool


def random_crop(width: int, height: int, seed: int) -> Crop:
    draws = random.Random(seed)
    flip = draws.random() < 0.5
    for _ in range(_ATTEMPTS):
        area = width * height * draws.uniform(*CROP_AREA)
        aspect = math.exp(draws.uniform(*_LOG_ASPECT))
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            return Crop(draws.randint(0, width - across), draws.randint(0, height - down), across, down, flip)
    # A very long image gives its largest central part of an allowed aspect.
    across = min(width, round(height * CROP_ASPECT[1]))
    down = min(height, round(width / CROP_ASPECT[0]))
    return Crop((width - across) // 2, (height - down) // 2, across, down, flip)
