"""Numbers and times from a log's text. What is garbled becomes NaN or None."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A clock that loses less than this share of the time measured does no harm.
HARMLESS_CLOCK_LOSS = 0.005

_MAX_COUNT = 10**9


def number(value: Any) -> float:
    try:
        return float(value)
    except (ValueError, TypeError, OverflowError):
        return math.nan


def positive(value: Any) -> float | None:
    return figure if 1e-9 < (figure := number(value)) < 1e15 else None


def count(value: Any) -> int | None:
    """A whole number of 1 or more."""
    figure = number(value)
    return int(figure) if 1 <= figure <= _MAX_COUNT and figure.is_integer() else None


def per_cent(value: Any, scale: float = 1) -> float | None:
    """Rounded, or a fraction of 0.759 would fall short of 75.9."""
    return figure if 0 <= (figure := round(number(value) * scale, 9)) <= 100 else None


def columns(pattern: re.Pattern[str], text: str) -> tuple[list[list[str]], str]:
    """A column of texts for each group, and the unmatched text. It is much faster than `findall`."""
    parts, width = pattern.split(text), pattern.groups + 1
    return [parts[group::width] for group in range(1, width)], "".join(parts[::width])


def numbers(texts: Sequence[str]) -> NDArray[Any]:
    try:
        return np.fromiter(map(float, texts), float, len(texts))
    except (ValueError, TypeError):
        return np.fromiter(map(number, texts), float, len(texts))


def loss(value: Any) -> float:
    """Infinite where it is printed as not a number, since NaN stands for none."""
    return math.inf if str(value).lower().lstrip("-") in ("nan", "inf") else number(value)


def losses(texts: Sequence[str]) -> NDArray[Any]:
    values = numbers(texts)
    for row in np.flatnonzero(np.isnan(values)).tolist():
        values[row] = loss(texts[row])
    return values


def unix_times(dates: Sequence[str]) -> NDArray[Any]:
    """Of ISO dates. Logs name no zone, so they are read as UTC."""
    try:
        return np.array(dates, "datetime64[us]").astype(np.int64) / 1e6
    except ValueError:
        return np.concatenate([unix_times([date]) for date in dates]) if dates[1:] else np.array([np.nan])


def found(pattern: str, text: str) -> str | None:
    """The first group of the first match."""
    match = re.search(pattern, text)
    return match[1] if match else None
