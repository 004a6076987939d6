"""A result's page, and each format of it. Matplotlib loads only for those that have charts."""

from dataclasses import dataclass
from pathlib import Path

from trainmark.analysis.cost import Pricing
from trainmark.report.naming import rows_of
from trainmark.report.pages import diagnosis, headline, markdown, provenance, spreadsheet, tables
from trainmark.report.pages.blocks import Chart, Page, Section
from trainmark.report.pages.words import Words
from trainmark.results.model import Result
from trainmark.util.errors import UsageError

# Any other chart goes in the section of its own name.
_CHART_SECTIONS = {"scaling": "throughput", "ranks": "step-time"}


@dataclass(frozen=True)
class PageOptions:
    language: str
    title: str | None
    pricing: Pricing
    command: list[str]  # the one that asked for the report


def page_of(result: Result, options: PageOptions, charts: list[Chart]) -> Page:
    say = Words(options.language)
    rows = rows_of(result.cases, say)
    throughput = [*tables.throughput(rows, say), *tables.runs(rows, say)]
    sections = [
        Section(say("Acceptance"), headline.acceptance(result, say), "acceptance"),
        Section(say("Warnings"), headline.warnings(result, say), "warnings"),
        Section(say("Not measured"), headline.not_measured(result, say), "not-measured"),
        *diagnosis.sections(result, say),
        Section(say("Throughput and scaling"), throughput, "throughput"),
        Section(say("Side by side"), [], "side-by-side"),
        Section(say("The logs' own figures"), tables.own_figures(rows, say), "own-figures"),
        Section(say("Step time"), [], "step-time"),
        Section(say("Loss and accuracy"), tables.training(rows, say), "training"),
        Section(say("Published results"), tables.published(rows, say), "published"),
        Section(say("Cost and projection"), tables.cost_table(rows, options.pricing, say), "cost"),
        Section(say("Environment"), provenance.environment(rows, say), "environment"),
        Section(say("Reproduce"), provenance.commands(result.cases, options.command, say), "reproduce"),
    ]
    for section in sections:
        own = [chart for chart in charts if _CHART_SECTIONS.get(chart.name, chart.name) == section.name]
        section.blocks[:0] = own
    title, subtitle = options.title or say("Training benchmark"), provenance.subtitle(result.cases, say)
    return Page(title, subtitle, headline.headline(result, rows, say), sections)


def _charts(result: Result, say: Words) -> list[Chart]:
    """Each is left out where the result has nothing for it."""
    from trainmark.report.pages import diagnosis_charts, run_charts, throughput_charts

    rows = rows_of(result.cases, say)
    return [
        *diagnosis_charts.charts(result, say),
        *throughput_charts.scaling(rows, say),
        *throughput_charts.side_by_side(rows, say),
        *run_charts.step_time(rows, say),
        *run_charts.ranks(rows, say),
        *run_charts.training(rows, say),
    ]


def text(result: Result, form: str, options: PageOptions) -> str:
    if form == "csv":
        return spreadsheet.render(result, options.pricing)
    if form == "markdown":
        return markdown.render(page_of(result, options, charts=[]))
    from trainmark.report.pages import html

    say = Words(options.language)
    return html.render(page_of(result, options, _charts(result, say)), say)


def pictures(result: Result, form: str, out: Path, options: PageOptions) -> dict[Path, bytes]:
    """A file with every chart if `out` is named like one, and otherwise a folder of them."""
    from trainmark.report.pages import drawing

    if not (drawn := _charts(result, Words(options.language))):
        raise UsageError(
            "There is nothing to chart: no run has step times, and no cases can be compared. "
            "--format markdown shows what there is."
        )
    if form == "png" and options.language == "zh" and not drawing.chinese_fonts():
        raise UsageError(
            "A PNG in Chinese needs a Chinese font. Install one, such as fonts-noto-cjk, or use --format svg."
        )
    if out.suffix.lower() == f".{form}":
        return {out: drawing.picture(drawn, form)}
    if out.is_file():
        raise UsageError(f"{out} is a file. Give --out a folder, or a name that ends in .{form}.")
    return {out / f"{chart.name}.{form}": drawing.picture([chart], form) for chart in drawn}
