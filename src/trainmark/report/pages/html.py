"""A page as one HTML file, with no script and nothing to fetch."""

import jinja2
from markupsafe import Markup

from trainmark import __version__
from trainmark.report.pages import drawing
from trainmark.report.pages.blocks import UNKNOWN, Page, Table
from trainmark.report.pages.words import Words
from trainmark.util.units import printable


def _is_wide(table: Table) -> bool:
    """A phone has no room for its columns, and shows each row as a card."""
    widths = [max(map(len, [*column.cells, ""])) for column in table.columns]
    return not table.is_grid and (len(widths) > 4 or (len(widths) > 2 and sum(widths) > 50))


def _size(cell: str) -> str:
    """A class of the style sheet."""
    return (
        "unknown"
        if cell in ("", UNKNOWN)
        else "long"
        if len(cell) > 30
        else "short"
        if len(cell) < 18
        else ""
    )


def render(page: Page, say: Words) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: (
            printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
        ),
    )
    return templates.get_template("page.html.jinja").render(
        page=page,
        language={"zh": "zh-Hans"}.get(say.language, say.language),
        footer=say("Made by trainmark {}", __version__),
        colours=drawing.COLOURS,
        kind=lambda block: type(block).__name__,
        is_wide=_is_wide,
        size=_size,
        svg=lambda chart: Markup(drawing.inline_svg(chart) + drawing.inline_svg(chart, is_narrow=True)),
    )
