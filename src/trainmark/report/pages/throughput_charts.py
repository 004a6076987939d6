"""Charts of the cases' throughput."""

from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from trainmark.report.naming import Row, device_count
from trainmark.report.pages.axes import (
    DASHED,
    add_legend,
    draw_bars,
    is_narrow,
    label,
    legend_height_in,
    panel_grid,
    set_log_log,
)
from trainmark.report.pages.blocks import Chart
from trainmark.report.pages.drawing import LIGHT, series_colour
from trainmark.report.pages.words import Words
from trainmark.report.tables import total_title
from trainmark.results.statistics import Statistics, describe
from trainmark.results.units import comparable

_MARKERS = "osD^vP<"
_BAR_LABEL_WIDTH = 52
# Ticks closer than this share of a linear axis would overlap.
_TICK_GAP = 0.028


def _series(rows: list[Row]) -> list[list[Row]]:
    """Those that were measured on several numbers of devices."""
    grouped: dict[int, list[Row]] = {}
    for row in sorted((row for row in rows if row.case.images_per_second_per_device), key=_devices):
        grouped.setdefault(row.series, []).append(row)
    return [each for _, each in sorted(grouped.items()) if len(set(map(_devices, each))) > 1]


def _devices(row: Row) -> int:
    return row.case.devices or 0


def _statistics(row: Row) -> Statistics:
    return describe(row.case.throughputs)


def _plot_points(axes: Axes, rows: list[Row], scales: list[float]) -> Line2D:
    """Medians, with bars from the slowest run to the fastest."""
    points = list(zip(map(_statistics, rows), scales, strict=True))
    bars = [
        [(each.median - each.lowest) * scale for each, scale in points],
        [(each.highest - each.median) * scale for each, scale in points],
    ]
    return axes.errorbar(
        list(map(_devices, rows)),
        [each.median * scale for each, scale in points],
        bars,
        color=series_colour(rows[0].series),
        marker=_MARKERS[rows[0].series % len(_MARKERS)],
        capsize=4 if any(each.spread for each, _ in points) else 0,
        elinewidth=1,
    ).lines[0]


def scaling(rows: list[Row], say: Words) -> list[Chart]:
    if not (series := _series(rows)):
        return []
    counts = sorted({_devices(row) for each in series for row in each})
    # One axis has one base.
    base = min((row.case.base_devices for each in series for row in each if row.case.base_devices), default=1)
    based = [each for each in series if all(row.case.base_devices == base for row in each)]
    labels = [*(each[-1].label for each in series), say("ideal scaling")]

    def draw(figure: FigureBase) -> None:
        throughput_axes, *speedup_axes = panel_grid(figure, 2 if based else 1, 2, 1.6)
        handles = _draw_throughputs(throughput_axes, series, counts, say)
        for axes in speedup_axes:
            _draw_speedups(axes, based, counts, say)
        add_legend(figure, [*handles, Line2D([], [], color=LIGHT["muted"], **DASHED)], labels)

    caption = say("Points are medians, and bars reach from the slowest run to the fastest.")
    return [Chart("scaling", say("Against ideal scaling"), caption, 3.4 + legend_height_in(labels), draw)]


def _draw_throughputs(axes: Axes, series: list[list[Row]], counts: list[int], say: Words) -> list[Line2D]:
    units = comparable(each[0].case.unit for each in series)
    for each, unit in zip(series, units, strict=True):
        colour = series_colour(each[0].series) if series[1:] else LIGHT["muted"]
        own_counts, per_device = list(map(_devices, each)), each[0].case.images_per_second_per_device or 0
        axes.plot(
            own_counts, [count * per_device * unit.per_sample for count in own_counts], color=colour, **DASHED
        )
    lines = [
        _plot_points(axes, each, [unit.per_sample] * len(each))
        for each, unit in zip(series, units, strict=True)
    ]
    set_log_log(axes, counts, say("devices"), say.text(total_title(units[0])))
    lowest, highest = axes.get_ylim()
    marks = (1, 2, 5) if highest > 8 * lowest else (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
    axes.yaxis.set_major_locator(LogLocator(subs=marks, numticks=20))
    axes.margins(x=0.12, y=0.1)
    for row in series[0] if len(series) == 1 else []:
        median = _statistics(row).median
        _annotate(axes, row, median * units[0].per_sample, units[0].format(median))
    return lines


def _draw_speedups(axes: Axes, series: list[list[Row]], counts: list[int], say: Words) -> None:
    base = series[0][0].case.base_devices or 1
    axes.plot([base, counts[-1]], [1, counts[-1] / base], color=LIGHT["muted"], **DASHED)
    for each in series:
        _plot_points(axes, each, [(row.case.relative_speedup or 0) / _statistics(row).median for row in each])
    for row in series[0] if len(series) == 1 else []:
        if _devices(row) > max(base, counts[-1] / 10):
            _annotate(axes, row, row.case.relative_speedup or 0, f"{row.case.relative_speedup:.2f}×")
    ticks, gap = counts[:1], _TICK_GAP * (1.6 if is_narrow(axes.figure) else 1)
    for count in counts[1:]:
        ticks += [count] if count - ticks[-1] > gap * counts[-1] else []
    axes.set_xticks(ticks)
    axes.margins(x=0.12)
    title = say("speed-up") if base == 1 else say("speed-up over {:,} devices", base)
    axes.set(xlabel=say("devices"), ylabel=title, ylim=(0, None))
    axes.set_xlim(left=max(0, axes.get_xlim()[0]))


def _annotate(axes: Axes, row: Row, value: float, text: str) -> None:
    axes.annotate(text, (_devices(row), value), (6, -11), textcoords="offset points", fontsize=8.5)


def side_by_side(rows: list[Row], say: Words) -> list[Chart]:
    measured = sorted((row for row in rows if row.case.throughputs), key=_devices)
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in measured:
        key = device_count(row.case, say), say.text(total_title(row.case.unit))
        groups.setdefault(key, []).append(row)
    groups = {key: group for key, group in groups.items() if group[1:]}  # a lone bar compares nothing
    if not groups:
        return []
    heights = [
        0.55 + sum(0.12 + 0.15 * len(_bar_label(row).splitlines()) for row in group)
        for group in groups.values()
    ]

    def draw(figure: FigureBase) -> None:
        grid = figure.subplots(len(groups), squeeze=False, height_ratios=[height - 0.5 for height in heights])
        is_mixed = len({unit for _, unit in groups}) > 1
        for axes, ((title, unit), group) in zip(grid.flat, groups.items(), strict=True):
            _draw_group(axes, sorted(group, key=lambda row: -describe(_in_its_unit(row)).median))
            axes.set_title(f"{title} · {unit}" if is_mixed else title, fontweight="bold")
        axes.set_xlabel("" if is_mixed else unit)

    caption = say("Bars are medians, and dots are runs. Each panel has its own scale.")
    return [Chart("side-by-side", say("Frameworks and precisions"), caption, 0.25 + sum(heights), draw)]


def _bar_label(row: Row) -> str:
    return label(f"{row.label} ({row.number})", _BAR_LABEL_WIDTH)


def _in_its_unit(row: Row) -> list[float]:
    return [each * row.case.unit.per_sample for each in row.case.throughputs]


def _draw_group(axes: Axes, rows: list[Row]) -> None:
    rates = list(map(_in_its_unit, rows))
    medians, colours = [describe(each).median for each in rates], [series_colour(row.series) for row in rows]
    draw_bars(axes, list(map(_bar_label, rows)), medians, colours)
    for place, samples in enumerate(rates):
        if samples[1:]:
            axes.plot(samples, [place] * len(samples), "o", color=LIGHT["ink"], markersize=2.5)
    axes.set_xlim(0, 1.02 * max(map(max, rates)))
