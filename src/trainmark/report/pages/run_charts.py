"""Charts of what happened within the runs."""

import math
import statistics
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from trainmark.report.naming import Row, devices_label
from trainmark.report.pages.axes import DASHED, PLAIN_NUMBERS, add_legend, label, legend_height_in, panel_grid
from trainmark.report.pages.blocks import Chart
from trainmark.report.pages.drawing import LIGHT, series_colour
from trainmark.report.pages.words import Words
from trainmark.results.model import RunResult

MAX_PANELS = 24
MAX_LINES = 10  # in a panel
MAX_POINTS = 400  # of a line, so that a long run makes no large page
_PANELS_ACROSS = 3
_PANEL_IN = 2.1
_TITLE_WIDTH = 44

Values = NDArray[np.float64]


def thinned(x: Sequence[float], y: Sequence[float | None], keep_extremes: bool) -> tuple[Values, Values]:
    """Each segment of a long line gives its mean, or its lowest and highest point so that stalls show."""
    xs, ys = np.asarray(x, np.float64), np.asarray(y, np.float64)  # None becomes NaN
    known = np.isfinite(xs) & np.isfinite(ys)
    xs, ys = xs[known], ys[known]
    if len(xs) <= MAX_POINTS:
        return xs, ys
    edges = np.linspace(0, len(xs), MAX_POINTS // 2 + 1, dtype=int)
    if not keep_extremes:
        starts, sizes = edges[:-1], np.diff(edges)
        return np.add.reduceat(xs, starts) / sizes, np.add.reduceat(ys, starts) / sizes
    parts = zip(edges, np.split(ys, edges[1:-1]), strict=False)
    kept = sorted({start + place for start, part in parts for place in (part.argmin(), part.argmax())})
    return xs[kept], ys[kept]


def _panels(figure: FigureBase, rows: list[Row], say: Words) -> Iterator[tuple[Axes, Row]]:
    """For step times: a titled panel for each case that there is room for."""
    shown = rows[:MAX_PANELS]
    for axes, row in zip(panel_grid(figure, len(shown), _PANELS_ACROSS, _PANEL_IN), shown, strict=True):
        axes.set_ylabel(say("ms per step"))
        subject = f"{say('Case {}', row.number)} · {devices_label(row.case, say)}"
        axes.set_title(f"{subject}\n{label(row.label, _TITLE_WIDTH)}", fontsize=8.5)
        axes.yaxis.set_major_locator(MaxNLocator(4))
        yield axes, row


def _room(rows: list[Row], say: Words) -> tuple[float, str]:
    """The height of their panels, and a sentence on those that get none."""
    omitted = " " + say("The first {} of {} cases are shown.", MAX_PANELS, len(rows))
    down = math.ceil(len(rows[:MAX_PANELS]) / _PANELS_ACROSS)
    return 0.3 + _PANEL_IN * down, omitted if rows[MAX_PANELS:] else ""


def _timed_runs(row: Row) -> list[RunResult]:
    return [run for run in row.case.runs if run.succeeded and np.isfinite(run.trace.step_s).any()][:MAX_LINES]


def step_time(all_rows: list[Row], say: Words) -> list[Chart]:
    if not (rows := [row for row in all_rows if _timed_runs(row)]):
        return []
    height_in, omitted = _room(rows, say)

    def draw(figure: FigureBase) -> None:
        for axes, row in _panels(figure, rows, say):
            _draw_steps(axes, _timed_runs(row), series_colour(row.series))
            axes.set_xlabel(say("step"))

    caption = say(
        "A line for each run. Steps outside the window are shaded, and the warm-up may leave the scale."
    )
    return [Chart("step-time", say("Step time over the run"), caption + omitted, height_in, draw)]


def _draw_steps(axes: Axes, runs: list[RunResult], colour: str) -> None:
    highest = 0.0
    for run in runs:
        steps, seconds = thinned(run.trace.step, run.trace.step_s, keep_extremes=True)
        # A point stands for all the steps since the one before it.
        start = max(0, 2 * steps[0] - steps[1]) if len(steps) > 1 else 0
        flats = np.insert(steps, 0, start), 1000 * np.insert(seconds, 0, seconds[0])
        axes.plot(*flats, drawstyle="steps-pre", color=colour, linewidth=1, alpha=0.6 if runs[1:] else 1)
        warm = seconds[steps > (run.warmup or 0)]
        highest = max(highest, *(warm if len(warm) else seconds))
    last_step = axes.dataLim.x1
    opening = max(run.warmup or 0 for run in runs)
    closing = max((run.warmup or 0) + (run.steps or last_step) for run in runs)
    for start, end in ((0, opening), (closing, last_step)):
        if start < end:
            axes.axvspan(start, end, color=LIGHT["rule"], alpha=0.55, linewidth=0, zorder=0)
    axes.set(ylim=(0, 1300 * highest or 1), xlim=(0, max(last_step, 1)))
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PLAIN_NUMBERS)


def _rank_times_ms(row: Row) -> dict[int, tuple[float, float]]:
    """By rank, the medians over the runs of its mean step and of its own part. NaN where unknown."""
    found: dict[int, tuple[list[float], list[float]]] = {}
    for rank in (rank for run in row.case.runs if run.succeeded for rank in run.ranks):
        whole, own = found.setdefault(rank.rank, ([], []))
        whole += [statistics.fmean(rank.step_s)] if len(rank.step_s) else []
        own += [rank.own_step_s] if rank.own_step_s else []
    return {
        rank: (1000 * statistics.median(whole or [math.nan]), 1000 * statistics.median(own or [math.nan]))
        for rank, (whole, own) in found.items()
        if whole or own
    }


def ranks(all_rows: list[Row], say: Words) -> list[Chart]:
    times = {row.number: _rank_times_ms(row) for row in all_rows}
    if not (rows := [row for row in all_rows if len(times[row.number]) > 1]):
        return []
    height_in, omitted = _room(rows, say)
    colours = LIGHT["rule"], series_colour(0)
    labels = [say("the whole step"), say("its own work, before the all-reduce")]

    def draw(figure: FigureBase) -> None:
        handles = {}
        for axes, row in _panels(figure, rows, say):
            by_rank = times[row.number]
            parts = zip(*by_rank.values(), strict=True)
            for values, colour, name in zip(parts, colours, labels, strict=True):
                if np.isfinite(values).any():
                    axes.bar(list(by_rank), np.nan_to_num(values), width=0.7, color=colour)
                    handles[name] = Patch(color=colour)
            axes.set_xlabel(say("rank"))
            axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
            axes.grid(False, axis="x")
        add_legend(figure, list(handles.values()), list(handles))

    caption = say("Ranks wait for each other, so a slow one shows only in its own work.")
    height_in += legend_height_in(labels)
    return [Chart("ranks", say("Step time per rank"), caption + omitted, height_in, draw)]


def _curves(run: RunResult, by_time: bool) -> list[tuple[Values, Values]]:
    """Its loss and its top-1, against seconds or epochs."""
    places = [(each.clock_s if by_time else each.epoch) or math.nan for each in run.evaluations]
    loss = thinned(places, [each.loss for each in run.evaluations], keep_extremes=False)
    top1 = thinned(places, [each.top1 for each in run.evaluations], keep_extremes=False)
    if by_time and len(run.trace.loss):
        finer = thinned(run.trace.clock_s, run.trace.loss, keep_extremes=False)
        loss = max(loss, finer, key=lambda curve: len(curve[0]))
    return [loss, top1]


def training(all_rows: list[Row], say: Words) -> list[Chart]:
    rows = [row for row in all_rows if any(run.evaluations for run in row.case.runs)]
    by_time = all(any(each.clock_s for run in row.case.runs for each in run.evaluations) for row in rows)
    curves = [[_curves(run, by_time) for run in row.case.runs[:MAX_LINES]] for row in rows]
    ends = [
        [curve[kind][0].max() for each in curves for curve in each if len(curve[kind][0])] for kind in (0, 1)
    ]
    if not (kinds := [kind for kind in (0, 1) if ends[kind]]):
        return []
    unit, unit_name = _time_unit(max(ends[0] + ends[1]), say) if by_time else (1, say("epochs"))
    targets = sorted({row.case.target for row in rows if row.case.target})
    labels = [f"{row.full_label} ({row.number})" for row in rows]

    def draw(figure: FigureBase) -> None:
        for axes, kind in zip(panel_grid(figure, len(kinds), 2, 1.6), kinds, strict=True):
            for index, runs in enumerate(curves):
                colour = series_colour(index)
                for x, y in (each[kind] for each in runs):
                    marker = "o" if len(x) < 25 else ""
                    axes.plot(x / unit, y, color=colour, linewidth=1.3, marker=marker, markersize=3)
            axes.set(xlabel=unit_name, ylabel=(say("training loss"), say("top-1 (%)"))[kind], xlim=(0, None))
            for target in targets if kind else []:
                axes.axhline(target, color=LIGHT["muted"], **DASHED)
                text = say("target {}%", f"{target:g}")
                axes.annotate(text, (0, target), (4, 3), textcoords="offset points", color=LIGHT["muted"])
            axes.margins(y=0.08)
        add_legend(figure, [Line2D([], [], color=series_colour(index)) for index in range(len(rows))], labels)

    caption = say("A line for each run.") + (" " + say("The time includes evaluation.") if by_time else "")
    return [Chart("training", say("Towards the target"), caption, 3.2 + legend_height_in(labels), draw)]


def _time_unit(longest_s: float, say: Words) -> tuple[int, str]:
    if longest_s < 300:
        return 1, say("time (s)")
    return (60, say("time (min)")) if longest_s < 3 * 3600 else (3600, say("time (h)"))
