"""Summing up a case's runs. Nothing is trimmed."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

# Student's t at 97.5 %, for 1 to 5 degrees of freedom. From 6 on, the series below is within 0.1 %.
_SMALL_T = (12.7062, 4.3027, 3.1824, 2.7764, 2.5706)


@dataclass(frozen=True)
class Statistics:
    median: float
    mean: float
    lowest: float
    highest: float
    # With two runs or more: the range as a share of the median, and the mean's 95 % confidence interval.
    spread: float | None
    interval: tuple[float, float] | None


def describe(values: Sequence[float]) -> Statistics:
    median, mean = statistics.median(values), statistics.fmean(values)
    if len(values) < 2:
        return Statistics(median, mean, min(values), max(values), None, None)
    margin = student_t(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    spread = (max(values) - min(values)) / median
    return Statistics(median, mean, min(values), max(values), spread, (mean - margin, mean + margin))


def student_t(freedom: int) -> float:
    """The two-sided 95 % point, by the Cornish-Fisher series."""
    if freedom <= len(_SMALL_T):
        return _SMALL_T[freedom - 1]
    z = statistics.NormalDist().inv_cdf(0.975)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))
