"""The bandwidth curves, and the pair matrix of many hosts. Neither grows with the hosts."""

import math
import statistics

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from trainmark.report.acceptance import network
from trainmark.report.acceptance.findings import grouped
from trainmark.report.pages.axes import (
    PLAIN_NUMBERS,
    add_legend,
    label,
    legend_height_in,
    panel_grid,
)
from trainmark.report.pages.blocks import Chart
from trainmark.report.pages.drawing import LIGHT, series_colour
from trainmark.report.pages.words import Words
from trainmark.results.acceptance import Acceptance
from trainmark.spec.acceptance import Curve, Link
from trainmark.util.messages import join, msg

_SCOPES = {"host": msg("Within a host"), "pair": msg("Between two hosts"), "cluster": msg("Over all hosts")}
_MARKERS = "osD^v"
_MOST_CELLS = 64  # along a side of the matrix


def curves(verdict: Acceptance, say: Words) -> list[Chart]:
    if not (by_scope := grouped((each for each in verdict.curves if _points(each)), lambda each: each.scope)):
        return []
    names = list(dict.fromkeys(each.collective for own in by_scope.values() for each in own))
    labels = [name.replace("_", "-") for name in names]

    def draw(figure: FigureBase) -> None:
        handles = {}
        for axes, own in zip(panel_grid(figure, len(by_scope), 3, 1.9), by_scope.values(), strict=True):
            for name, alike in grouped(own, lambda each: each.collective).items():
                handles[name] = _draw_band(axes, alike, names.index(name))
            axes.set_title(_scope_title(verdict, own, say), fontweight="bold")
            axes.set(xlabel=say("message size"), ylabel=say("bus bandwidth (GB/s)"), ylim=(0, None))
            axes.yaxis.set_major_formatter(PLAIN_NUMBERS)
            sizes = sorted({size for each in own for size, _ in _points(each)})
            ticks = sizes[:: -math.ceil(len(sizes) / 5)]
            axes.set_xscale("log")
            axes.set_xticks(ticks, list(map(_size, ticks)))
            axes.minorticks_off()
        add_legend(figure, [handles[name] for name in names], labels)

    caption = say("Lines are medians, and bands reach from the slowest host or pair to the fastest.")
    if "pair" in by_scope and any(link.is_slow for link in verdict.links):
        caption = say.text(
            join(" ", [caption, msg("A slow host is in more pairs, and so lowers their line.")])
        )
    return [
        Chart(
            "curves", say("Bus bandwidth over message sizes"), caption, 2.9 + legend_height_in(labels), draw
        )
    ]


def _scope_title(verdict: Acceptance, own: list[Curve], say: Words) -> str:
    """Hosts that have failed are left out of the cluster's test."""
    scope, count = own[0].scope, max(len(each.hosts) for each in own)
    if scope == "cluster" and count < len(verdict.hosts):
        return say("Over {:,} of the {:,} hosts", count, len(verdict.hosts))
    return say.text(_SCOPES.get(scope, scope))


def _points(curve: Curve) -> list[tuple[int, float]]:
    points = zip(curve.message_bytes, curve.bus_bytes_per_second, strict=False)
    return [(size, rate / 1e9) for size, rate in points if size > 0 and math.isfinite(rate)]


def _draw_band(axes: Axes, alike: list[Curve], index: int) -> Line2D:
    by_size = grouped(sorted(point for each in alike for point in _points(each)), lambda point: point[0])
    sizes, rates = list(by_size), [[rate for _, rate in points] for points in by_size.values()]
    colour, marker = series_colour(index), _MARKERS[index % len(_MARKERS)]
    axes.fill_between(
        sizes, list(map(min, rates)), list(map(max, rates)), color=colour, alpha=0.09, linewidth=0
    )
    return axes.plot(sizes, list(map(statistics.median, rates)), color=colour, marker=marker, markersize=3.5)[
        0
    ]


def _size(count: int) -> str:
    """A message is a little under a power of two where the ranks do not divide that."""
    if math.isclose(count, near := 2 ** round(math.log2(count)), rel_tol=0.05):
        count = near
    power = min(3, (count.bit_length() - 1) // 10)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def pair_matrix(verdict: Acceptance, links: list[Link], say: Words) -> list[Chart]:
    if len(hosts := network.hosts_of(verdict, links)) <= network.MOST_IN_A_TABLE:
        return []
    step = math.ceil(len(hosts) / _MOST_CELLS)
    slot, side = {host: index // step for index, host in enumerate(hosts)}, math.ceil(len(hosts) / step)
    lowest, slow = np.full((side, side), np.nan), set()
    for (host, peer), link in network.cells_of(links).items():
        cell = slot[host], slot[peer]
        lowest[cell] = np.fmin(lowest[cell], link.value)
        slow |= {cell} if link.is_slow else set()

    def draw(figure: FigureBase) -> None:
        axes = figure.subplots()
        image = axes.imshow(lowest, cmap="viridis", vmin=0, interpolation="none")
        figure.colorbar(image, axes.inset_axes((1.03, 0, 0.04, 1)), label=links[0].unit)
        if slow:
            down, across = zip(*sorted(slow), strict=True)
            axes.plot(
                across,
                down,
                "X",
                color=LIGHT["bad"],
                markeredgecolor=LIGHT["paper"],
                markersize=8,
                clip_on=False,
            )
        ticks = [int(each) for each in MaxNLocator(12, integer=True).tick_values(0, side) if each < side]
        names = [label(hosts[each * step][-16:]) for each in ticks]
        axes.set_xticks(ticks, names, rotation=90)
        axes.set_yticks(ticks, names)
        axes.grid(False)
        axes.set_anchor("C")

    caption = network.with_direction(
        say("A cross marks a slow pair. Empty cells were not measured."), links, say
    )
    if step > 1:
        caption += " " + say("A cell shows the slowest pair between two groups of {} hosts.", step)
    return [Chart(f"pairs-{links[0].name}", network.title_of(verdict, links, say), caption, 4.8, draw)]
