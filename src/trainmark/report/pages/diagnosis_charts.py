"""Charts of a diagnosis."""

import itertools
from collections.abc import Iterator

from matplotlib.figure import FigureBase

from trainmark.analysis import throughput
from trainmark.analysis.diagnosis import Diagnosis
from trainmark.report.pages.axes import DASHED, add_legend, draw_bars, label, legend_height_in, set_log_log
from trainmark.report.pages.blocks import Chart
from trainmark.report.pages.diagnosis import diagnoses_of, stage_rows, time_parts
from trainmark.report.pages.drawing import LIGHT, series_colour
from trainmark.report.pages.words import Words
from trainmark.results.model import Result
from trainmark.results.units import unit_of

# A loader or an all-reduce far faster than GEMM would flatten the other bars, and gets none.
_LONGEST_BAR = 4


def charts(result: Result, say: Words) -> Iterator[Chart]:
    for suffix, found in diagnoses_of(result).items():
        yield from (*_stages(found, say, suffix), _time(found, say, suffix), *_projection(found, say, suffix))


def _stages(found: Diagnosis, say: Words, suffix: str) -> list[Chart]:
    names, samples, shares = zip(*stage_rows(found.stages, say), strict=True)
    unit = unit_of(found.stages.case)
    throughputs = [each * unit.per_sample for each in samples]
    computed = [value for value, share in zip(throughputs, shares, strict=True) if share] or throughputs

    def draw(figure: FigureBase) -> None:
        axes = figure.subplots()
        colours = [series_colour(0) if share and share != 1 else series_colour(9) for share in shares]
        longest = max(each for each in throughputs if each <= _LONGEST_BAR * max(computed))
        draw_bars(axes, list(map(label, names)), throughputs, colours, longest, say("far beyond the scale →"))
        axes.set(xlim=(0, 1.02 * longest), xlabel=say("{} per device", unit.label))

    caption = say("The throughput that each stage alone would allow a device.")
    chart = Chart(f"ladder{suffix}", say("Stages"), caption, 0.6 + 0.28 * len(names), draw)
    return [chart] if names[1:] else []


def _time(found: Diagnosis, say: Words, suffix: str) -> Chart:
    parts = time_parts(found, say)
    shares = [100 * seconds / found.breakdown.step_s for seconds in parts.values()]
    labels = [f"{name} {share:.0f}%" for name, share in zip(parts, shares, strict=True)]

    def draw(figure: FigureBase) -> None:
        axes, colours = figure.subplots(), [series_colour(index) for index in range(len(shares))]
        bars = axes.barh(0, shares, left=[0, *itertools.accumulate(shares[:-1])], color=colours)
        axes.set(xlim=(0, 100), yticks=[], xlabel=say("per cent of a step"))
        axes.grid(False)
        add_legend(figure, bars, labels)

    caption = say("A step of the real run, as the rank that finished last spent it.")
    return Chart(f"time{suffix}", say("Where the time goes"), caption, 1.1 + legend_height_in(labels), draw)


def _projection(found: Diagnosis, say: Words, suffix: str) -> list[Chart]:
    if not found.projection:
        return []
    points, run = found.projection.points, found.stages.all_devices
    hosts, unit = [each.hosts for each in points], unit_of(run.job.case)

    def draw(figure: FigureBase) -> None:
        axes = figure.subplots()
        throughputs = [each.images_per_second * unit.per_sample for each in points]
        ideal = [value / each.efficiency for value, each in zip(throughputs, points, strict=True)]
        measured = throughput.images_per_second(run) * unit.per_sample
        handles = [
            *axes.plot([run.job.case.nodes], [measured], "o", color=series_colour(0), zorder=3),
            *axes.plot(hosts, throughputs, "o", color=series_colour(1), fillstyle="none", **DASHED),
            *axes.plot(hosts, ideal, color=LIGHT["muted"], **DASHED),
        ]
        set_log_log(axes, sorted({run.job.case.nodes, *hosts}), say("hosts"), say("total {}", unit.label))
        add_legend(figure, handles, [say("measured"), say("projected"), say("ideal scaling")])

    caption = say("Only the filled point was measured.")
    return [Chart(f"projection{suffix}", say("More hosts: projected, not measured"), caption, 3.2, draw)]
