"""What charts share: labels, legends, bars and logarithmic axes."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import MaxNLocator

from trainmark.report.pages.drawing import LIGHT, NARROW_IN
from trainmark.util.units import format_throughput, printable

DASHED: dict[str, Any] = {"linestyle": (0, (4, 3)), "linewidth": 0.9}  # what was not measured
PLAIN_NUMBERS = "{x:,.10g}"

_LONGEST_LABEL = 110
_LEGEND_CHARACTERS = 150  # that fit across a chart
_LEGEND_LINE_IN = 0.21
NARROW_CHARACTERS = 46  # that fit across a phone's
_TEXT_LINE_IN = 0.16


def is_narrow(figure: FigureBase) -> bool:
    """Whether it is being drawn for a phone."""
    return isinstance(figure, Figure) and figure.get_figwidth() <= NARROW_IN


def _grow(figure: FigureBase, height_in: float) -> None:
    assert isinstance(figure, Figure)
    figure.set_figheight(figure.get_figheight() + height_in)


def panel_grid(figure: FigureBase, count: int, across: int, panel_in: float = 2.1) -> list[Axes]:
    """In even rows of at most `across`. On a phone they are in one column, and the figure grows for them."""
    down = math.ceil(count / across)
    if is_narrow(figure):
        _grow(figure, (count - down) * panel_in)
        down = count
    grid = figure.add_gridspec(down, math.ceil(count / down))
    return [figure.add_subplot(grid[index]) for index in range(count)]


def label(text: str, width: int = _LONGEST_LABEL) -> str:
    """Users' text, on three lines at most."""
    return textwrap.fill(printable(text), width, max_lines=3, placeholder="…")


def draw_bars(
    axes: Axes,
    names: list[str],
    throughputs: Sequence[float],
    colours: list[str],
    longest: float = math.inf,
    beyond: str = "",  # stands in place of a bar that is longer
) -> None:
    """From the top down. The figures have a column of their own, so that none seems to be a run's."""
    narrow, beside = is_narrow(axes.figure), axes.get_yaxis_transform()
    lengths = [value if value <= longest else 0 for value in throughputs]
    axes.barh(range(len(names)), lengths, height=0.3 if narrow else 0.66, color=colours)
    for place, value in enumerate(throughputs):
        axes.text(1.01, place, format_throughput(value), transform=beside, va="center")
        if value > longest:  # a bar that was cut would look close to the others
            axes.text(0.99, place, beyond, transform=beside, ha="right", va="center", color=LIGHT["muted"])
    if narrow:  # each name is above its bar
        names = [label(name, NARROW_CHARACTERS) for name in names]
        _grow(axes.figure, len(names) * _TEXT_LINE_IN * (1.5 * max(name.count("\n") for name in names) + 1))
        for place, name in enumerate(names):
            axes.text(0.01, place - 0.17, name, transform=beside, va="bottom", fontsize=8.5, in_layout=False)
        axes.set(yticks=[], ylim=(len(names) - 0.65, -0.85))
        axes.xaxis.set_major_locator(MaxNLocator(4))
    else:
        axes.set_yticks(range(len(names)), names, color=LIGHT["ink"])
        axes.set_ylim(len(names) - 0.4, -0.6)
    axes.xaxis.set_major_formatter(PLAIN_NUMBERS)
    axes.grid(False, axis="y")
    axes.tick_params(axis="y", length=0)


def set_log_log(axes: Axes, ticks: list[int], xlabel: str, ylabel: str) -> None:
    axes.set(xscale="log", yscale="log", xlabel=xlabel, ylabel=ylabel)
    ticks = ticks[:: math.ceil(len(ticks) / 8)] if is_narrow(axes.figure) else ticks
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.yaxis.set_major_formatter(PLAIN_NUMBERS)
    axes.minorticks_off()


def _legend_columns(labels: Sequence[str], characters: int = _LEGEND_CHARACTERS) -> int:
    return max(1, min(len(labels), characters // (max(map(len, labels)) + 9)))


def legend_height_in(labels: Sequence[str]) -> float:
    return math.ceil(len(labels) / _legend_columns(labels)) * _LEGEND_LINE_IN


def add_legend(figure: FigureBase, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    shown, columns = list(map(label, labels)), _legend_columns(labels)
    if is_narrow(figure):
        shown = [label(each, NARROW_CHARACTERS) for each in labels]
        columns = _legend_columns(labels, NARROW_CHARACTERS if all(map(str.isascii, labels)) else 36)
        lines = math.ceil(sum(each.count("\n") + 1 for each in shown) / columns)
        _grow(figure, lines * _LEGEND_LINE_IN - legend_height_in(labels))
    figure.legend(handles, shown, loc="outside lower center", ncols=columns)
