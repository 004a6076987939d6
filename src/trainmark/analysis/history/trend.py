"""Steps, drift and outliers in a series of throughputs.

The model, on their logarithms: a level for each segment, at most one linear drift, and independent noise.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainmark.results.statistics import student_t
from trainmark.util.errors import UsageError

Values = NDArray[np.float64]

# Shared between all the places at which a flat series could seem to change.
_ERROR_RATE = 0.025
# Of the test for a change in the last results, which is where a CI job looks.
_LATEST_ERROR_RATE, _LATEST = 0.002, 3
# A short series cannot show its noise, so a guess counts as much as three results.
_ASSUMED_NOISE, _ASSUMED_WEIGHT = 0.01, 3
_SHORTEST_DRIFT = 10
# A step may be wherever it fits worse than at its best place by less than this many variances.
_PLAUSIBLE = 6.0


@dataclass(frozen=True)
class Step:
    index: int  # of the first result after it
    earliest: int  # where it may really be
    latest: int
    ratio: float
    interval: tuple[float, float]  # with 95 % confidence


@dataclass(frozen=True)
class Drift:
    first: int
    last: int
    ratio: float  # of the last to the first, without any step between them
    interval: tuple[float, float]


@dataclass(frozen=True)
class Trend:
    levels: list[float]  # what the model expects of each result
    noise: float  # the standard deviation of one result, as a share
    detectable: float  # a drop of this share in one further result would be a change
    steps: list[Step]
    drift: Drift | None
    outliers: list[int]


@dataclass(frozen=True)
class _Fit:
    starts: list[int]  # of the segments after the first
    span: tuple[int, int] | None  # of the drift
    slope: float
    ramp: Values  # from 0 to 1 over the span
    residuals: Values

    @property
    def freedom(self) -> int:
        return len(self.residuals) - len(self.starts) - 1 - bool(self.span) + _ASSUMED_WEIGHT

    def variance(self, assumed: float) -> float:
        return (float(self.residuals @ self.residuals) + _ASSUMED_WEIGHT * assumed**2) / self.freedom


def find_trend(throughputs: Sequence[float], run_noise: float = 0.0, smallest: float = 0.01) -> Trend:
    """`run_noise` is that between one result's runs. A change below `smallest` is part of the noise."""
    logs, assumed = np.log(np.asarray(throughputs, np.float64)), max(run_noise, _ASSUMED_NOISE)
    kept = np.arange(len(logs))
    fit = _best_fit(logs, assumed, smallest)
    # One result between two steps is an outlier. The first and the last may be all there is of a level.
    while alone := [
        a for a, b in itertools.pairwise(fit.starts) if b == a + 1 and _sticks_out(logs[kept], a)
    ]:
        kept = np.delete(kept, [each for each in alone if each - 1 not in alone])
        fit = _best_fit(logs[kept], assumed, smallest)
    values, variance = logs[kept], fit.variance(assumed)
    quantile, edges = student_t(fit.freedom), [0, *fit.starts, len(values)]
    centred = _centred(fit.ramp, fit.starts)
    slope_variance = variance / float(centred @ centred) if fit.span else 0.0

    def estimate(shift: float, its_variance: float) -> tuple[float, tuple[float, float]]:
        margin = quantile * math.sqrt(its_variance)
        return math.exp(shift), (math.exp(shift - margin), math.exp(shift + margin))

    level = values - fit.slope * fit.ramp
    expected = np.interp(np.arange(len(logs)), kept, values - fit.residuals)
    steps = []
    for first, start, stop in zip(edges, edges[1:], edges[2:], strict=False):
        shift, gap = (float(each[start:stop].mean() - each[first:start].mean()) for each in (level, fit.ramp))
        shift_variance = variance * (1 / (start - first) + 1 / (stop - start)) + gap**2 * slope_variance
        gains = _gains(level[first:stop])
        places = first + 1 + np.flatnonzero(gains >= gains[start - first - 1] - _PLAUSIBLE * variance)
        index, before = int(kept[start]), int(kept[start - 1])
        expected[before:index] = expected[before]
        # An outlier just before it, which lies beyond the new level, was its first result.
        while index - 1 > before and (logs[index - 1] - expected[index]) * shift > 0:
            index -= 1
            expected[index] = expected[index + 1]
        span = min(index, int(kept[places[0]])), int(kept[places[-1]])
        steps.append(Step(index, *span, *estimate(shift, shift_variance)))
    drift = None
    if fit.span:
        drift = Drift(int(kept[fit.span[0]]), int(kept[fit.span[1]]), *estimate(fit.slope, slope_variance))
    next_s = math.sqrt(variance * (1 + 1 / (edges[-1] - edges[-2])))
    detectable = -math.expm1(-student_t(fit.freedom, 1 - _LATEST_ERROR_RATE / 2) * next_s)
    outliers = sorted(set(range(len(logs))) - {*kept.tolist(), *(step.index for step in steps)})
    return Trend(
        np.exp(expected).tolist(), math.sqrt(variance), max(detectable, smallest), steps, drift, outliers
    )


def _sticks_out(values: Values, index: int) -> bool:
    """Otherwise it is a stair between two levels."""
    return bool((values[index] - values[index - 1]) * (values[index] - values[index + 1]) > 0)


def _best_fit(values: Values, assumed: float, smallest: float) -> _Fit:
    """The noise sets the penalty of a change, and the changes set the noise, so the two take turns."""
    count, values = len(values), values - values.mean()
    fit = _fit(values, [], None)
    if count < 2:
        return fit
    # Neighbours' differences show the noise whatever the level does. 0.954 makes their median a deviation.
    noise = float(np.median(np.abs(np.diff(values)))) / 0.954 if count > 3 else 0.0
    if count < _SHORTEST_DRIFT and (np.diff(values) < 0).all():  # it falls, and is too short for a drift
        noise = min(noise, assumed)
    freedom = max(count - 3, 0) + _ASSUMED_WEIGHT
    variance = ((freedom - _ASSUMED_WEIGHT) * noise**2 + _ASSUMED_WEIGHT * assumed**2) / freedom
    for turn in range(4):
        last, penalty = fit, variance * student_t(freedom, 1 - _ERROR_RATE / count / 2) ** 2
        fit = _penalised_fit(values, penalty, smallest)
        if turn and (fit.starts, fit.span) == (last.starts, last.span):
            break
        variance, freedom = fit.variance(assumed), fit.freedom
    return _with_latest_step(values, fit, assumed, smallest)


def _penalised_fit(values: Values, penalty: float, smallest: float) -> _Fit:
    """Steps alone would cut a drift into stairs, so fits with a drift compete with them."""

    def cost(fit: _Fit) -> float:
        inner_ends = (fit.span[0] > 0) + (fit.span[1] < len(values) - 1) if fit.span else 0
        parts = len(fit.starts) + bool(fit.span) * 0.75 + inner_ends * 0.4
        return float(fit.residuals @ fit.residuals) + penalty * parts

    fits = [_fit(values, _change_points(values, penalty, smallest), None)]
    if len(values) < _SHORTEST_DRIFT:
        return fits[0]
    spans = _spans(len(values))
    ramps = np.stack([_ramp(len(values), span) for span in spans], axis=1)
    prices = penalty * 0.4 * np.array([(first > 0) + (last < len(values) - 1) for first, last in spans])
    tried: list[list[int]] = []
    for starts in (fits[0].starts, _change_points(values, 8 * penalty, smallest), []):
        while starts not in tried and len(tried) < 12:
            tried.append(starts)
            centred = _centred(ramps, starts)
            gains = (values @ centred) ** 2 / np.maximum((centred**2).sum(axis=0), 1e-9)
            fit = _fit(values, starts, spans[int(np.argmax(gains - prices))])
            starts = _change_points(values - fit.slope * fit.ramp, penalty, smallest)
            fits.append(_fit(values, starts, fit.span))
    return min((fit for fit in fits if not fit.span or abs(fit.slope) >= smallest), key=cost)


def _change_points(values: Values, penalty: float, smallest: float) -> list[int]:
    """The best segmentation by PELT, without its steps that are too small to matter."""
    try:
        from ruptures import KernelCPD
    except ImportError:
        raise UsageError("A history needs ruptures. Install it with: pip install ruptures") from None
    starts = [int(each) for each in KernelCPD(min_size=1).fit_predict(values, pen=penalty)[:-1]]
    while starts and (shifts := np.abs(np.diff(_means(values, starts)))).min() < smallest:
        del starts[int(shifts.argmin())]
    return starts


def _with_latest_step(values: Values, fit: _Fit, assumed: float, smallest: float) -> _Fit:
    """The last results have a test of their own, which has fewer places to allow for."""
    first, level = max(fit.starts, default=0), values - fit.slope * fit.ramp
    gains = _gains(level[first:])
    if not len(gains):
        return fit
    start = len(values) - len(gains[-_LATEST:]) + int(gains[-_LATEST:].argmax())
    split = _fit(values, [*fit.starts, start], fit.span)
    gain = float(fit.residuals @ fit.residuals - split.residuals @ split.residuals)
    needed = split.variance(assumed) * student_t(split.freedom, 1 - _LATEST_ERROR_RATE / 2) ** 2
    return (
        split if gain > needed and abs(level[start:].mean() - level[first:start].mean()) >= smallest else fit
    )


def _gains(values: Values) -> Values:
    """For each place after the first, how much a step there would lower the sum of squares."""
    before = np.arange(1, len(values))
    sums = np.cumsum(values - values.mean())[:-1]
    return np.asarray(sums**2 * len(values) / (before * (len(values) - before)))


def _fit(values: Values, starts: list[int], span: tuple[int, int] | None) -> _Fit:
    """By least squares."""
    ramp = _ramp(len(values), span) if span else np.zeros(len(values))
    centred = _centred(ramp, starts)
    slope = float(values @ centred) / max(float(centred @ centred), 1e-9)
    return _Fit(starts, span, slope, ramp, _centred(values, starts) - slope * centred)


def _spans(count: int) -> list[tuple[int, int]]:
    """Where a drift may begin and end: at each tenth, and more finely among the last results."""
    knots = {(count - 1) * tenth // 10 for tenth in range(11)}
    knots |= {count - back for back in (15, 30, 60) if back < count}
    return [(a, b) for a, b in itertools.combinations(sorted(knots), 2) if b - a + 1 >= _SHORTEST_DRIFT]


def _ramp(count: int, span: tuple[int, int]) -> Values:
    return np.asarray(np.interp(np.arange(count), span, (0.0, 1.0)))


def _means(values: Values, starts: list[int]) -> Values:
    return np.asarray((np.add.reduceat(values, [0, *starts]).T / np.diff([0, *starts, len(values)])).T)


def _centred(values: Values, starts: list[int]) -> Values:
    """Less each segment's mean."""
    return np.asarray(values - np.repeat(_means(values, starts), np.diff([0, *starts, len(values)]), axis=0))
