"""A chart for each series of a history."""

import functools
import itertools
from datetime import UTC, datetime
from typing import Any

import numpy as np
from matplotlib.figure import FigureBase
from matplotlib.ticker import MaxNLocator

from trainmark.analysis.comparison import REGRESSION
from trainmark.analysis.history.verdict import ENDED, History, Series
from trainmark.report.history import series_names
from trainmark.report.labels import date_names
from trainmark.report.pages.axes import DASHED, PLAIN_NUMBERS
from trainmark.report.pages.blocks import Chart
from trainmark.report.pages.drawing import LIGHT, series_colour
from trainmark.report.pages.words import Words
from trainmark.spec.outcome import FAILED

MAX_CHARTS = 24
_MAX_DOTS = 200  # more results are drawn as a line
_TICKS = 4  # whose dates fit on a phone
_DAY_S = 86_400
_LABELS = 4  # of the largest changes
_LEAST_RANGE = 0.1  # of the throughput, or a steady series' noise would fill the chart


def charts(history: History, say: Words) -> list[Chart]:
    """Where there are too many, those that bear on the verdict are kept."""
    drawn = [
        (number, series, name)
        for number, (series, name) in enumerate(
            zip(history.series, series_names(history, say), strict=True), 1
        )
        if series.points and series.results[1:]
    ]
    drawn.sort(key=lambda each: {REGRESSION: 0, FAILED: 1, ENDED: 3}.get(each[1].status, 2))
    return [
        Chart(f"series-{number}", say("Series {}", number), name, 2.5, functools.partial(_draw, series, say))
        for number, series, name in drawn[:MAX_CHARTS]
    ]


def _ticks(first: float, last: float, count: int) -> list[float]:
    """Whole days apart, so that a night's dot stands over its own date."""
    offsets = np.linspace(0, last - first, count)
    if last - first >= count * _DAY_S:
        offsets[:-1] = np.round(offsets[:-1] / _DAY_S) * _DAY_S
    return [first + float(each) for each in offsets]


def _draw(series: Series, say: Words, figure: FigureBase) -> None:
    assert series.trend
    axes, levels = figure.add_subplot(ylabel=say.text(series.case.unit.label)), series.trend.levels
    times = [point.started.timestamp() for point in series.points]
    figures = [point.throughput for point in series.points]
    style: dict[str, Any] = (
        {"linewidth": 0.5} if times[_MAX_DOTS:] else {"linestyle": "none", "marker": "o", "markersize": 3.5}
    )
    axes.plot(times, figures, color=series_colour(0), **style)
    edges = [0, *(change.step.index for change in series.changes), len(times)]
    for start, stop in itertools.pairwise(edges):
        axes.plot(times[start:stop], levels[start:stop], color=LIGHT["ink"], linewidth=1.1)
    first, last = (series.results[end].started.timestamp() for end in (0, -1))
    largest = sorted(series.changes, key=lambda each: (each.is_regression, abs(each.step.ratio - 1)))[
        -_LABELS:
    ]
    rows = itertools.cycle((0.97, 0.03))  # so that neighbours' labels do not meet
    for change in series.changes:
        time, ratio = times[change.step.index], change.step.ratio
        colour = LIGHT["bad" if ratio < 1 else "good"]
        axes.axvline(time, color=colour, **DASHED)
        if any(change is each for each in largest):
            height, side = next(rows), "right" if time > (first + last) / 2 else "left"
            place: dict[str, Any] = {"ha": side, "va": "top" if height > 0.5 else "bottom"}
            axes.text(
                time,
                height,
                f" {ratio - 1:+.1%} ",
                transform=axes.get_xaxis_transform(),
                color=colour,
                **place,
            )
    if failed := [point.started.timestamp() for point in series.failed]:
        on_axis = axes.get_xaxis_transform()
        axes.plot(failed, [0] * len(failed), "x", color=LIGHT["bad"], transform=on_axis, clip_on=False)
    low, high = min(figures), max(figures)
    margin = max(0.2 * (high - low), (_LEAST_RANGE * high - (high - low)) / 2)
    pad = max(0.03 * (last - first), 1)
    axes.set(xlim=(first - pad, last + pad), ylim=(max(0, low - margin), high + margin))
    ticks = _ticks(first, last, min(_TICKS, len(series.results)))
    names = date_names([datetime.fromtimestamp(tick, UTC) for tick in ticks])
    axes.set_xticks(ticks, [name.replace(" ", "\n") for name in names])
    axes.yaxis.set_major_locator(MaxNLocator(4))
    axes.yaxis.set_major_formatter(PLAIN_NUMBERS)
    axes.grid(False, axis="x")
