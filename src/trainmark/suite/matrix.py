"""From axes to one request for each cell of the matrix."""

import itertools
import math
from typing import Any

from trainmark.spec.errors import UsageError
from trainmark.suite.settings import SETTINGS, Axes

# The settings that the user gave for one case.
Request = dict[str, Any]

MAX_CASES = 1000


def expand(suite: list[Axes], flags: Axes) -> list[Request]:
    """Flags override the suite. Device counts vary fastest, so that a scaling study's rows are adjacent."""
    matrices = [axes | flags for axes in suite or [{}]]
    count = sum(math.prod(map(len, axes.values())) for axes in matrices)
    if count > MAX_CASES:
        raise UsageError(f"The sweep has {count:,} cases, over the limit of {MAX_CASES:,}. Split it.")
    requests = []
    for axes in matrices:
        names = sorted((name for name in SETTINGS if name in axes), key=lambda name: name == "devices")
        requests += [
            dict(zip(names, cell, strict=True)) for cell in itertools.product(*map(axes.__getitem__, names))
        ]
    return requests
