"""From axes to one request, a `Settings`, for each cell of a sweep."""

import itertools
import math

from trainmark.config.settings import SETTINGS, Axes, Settings
from trainmark.util.errors import UsageError

MAX_CASES = 1000
_DEVICE_COUNTS = {"devices", "topology"}
# Two ways to say one thing. A flag for either overrides both in a suite.
_ALTERNATIVES = (_DEVICE_COUNTS, {"hosts", "hostfile"})


def expand(suite: list[Axes], flags: Axes) -> list[Settings]:
    """Flags override the suite. Device counts vary fastest, so that a scaling study's rows are adjacent."""
    matrices = [_overridden(axes, flags) for axes in suite or [{}]]
    count = sum(math.prod(map(len, axes.values())) for axes in matrices)
    if count > MAX_CASES:
        raise UsageError(f"The sweep has {count:,} cases, over the limit of {MAX_CASES:,}. Split it.")
    cells = []
    for axes in matrices:
        names = sorted((name for name in SETTINGS if name in axes), key=lambda name: name in _DEVICE_COUNTS)
        cells += [
            dict(zip(names, cell, strict=True)) for cell in itertools.product(*map(axes.__getitem__, names))
        ]
    return [
        Settings.of(cell | {"devices": cell["topology"].devices} if "topology" in cell else cell)
        for cell in cells
    ]


def _overridden(axes: Axes, flags: Axes) -> Axes:
    displaced = {name for names in _ALTERNATIVES if names & flags.keys() for name in names}
    merged = {name: values for name, values in axes.items() if name not in displaced} | flags
    if merged.keys() >= _DEVICE_COUNTS:
        raise UsageError("--topology already has the devices of each host. Remove --devices.")
    if "tag" in axes and "tag" in flags:  # they add up, key by key
        merged["tag"] = [
            tuple(each for each in axes["tag"][0] if each not in flags["tag"][0]) + flags["tag"][0]
        ]
    return merged
