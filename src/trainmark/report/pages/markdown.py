"""A page as GitHub's Markdown. It has no charts."""

import re

from trainmark.report.pages.blocks import Block, Column, Command, Facts, Form, Heading, Notes, Page, Table
from trainmark.util.units import printable

# An underscore within a word is no emphasis.
_MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "\n": " "})


def escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text)).translate(_ENTITIES)


def render(page: Page) -> str:
    headline = page.headline
    parts = [
        f"# {escaped(page.title)}",
        escaped(page.subtitle),
        f"**{escaped(headline.verdict)}** · {escaped(headline.reason)}",
        "\n".join(f"- **{each.value}** {each.unit}: {escaped(each.detail)}" for each in headline.highlights),
    ]
    for section in page.sections:
        if section.blocks:
            parts += [f"## {escaped(section.title)}", *map(_block, section.blocks)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _block(block: Block) -> str:
    match block:
        case str(text):
            return escaped(text)
        case Notes(notes):
            return "\n".join(
                f"- **{escaped(note.subject)}**{f' ({escaped(note.code)})' if note.code else ''}: "
                + escaped(note.text)
                for note in notes
            )
        case Facts(values):
            return "\n".join(f"- **{escaped(name)}**: {escaped(value)}" for name, value in values.items())
        case Command(text):
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            return f"{fence}sh\n{printable(text)}\n{fence}"
        case Heading(text):
            return f"### {escaped(text)}"
        case Form(notes_title, parties, blanks):
            columns = [
                Column("", blanks, True),
                *(Column(each, [""] * len(blanks), True) for each in parties),
            ]
            return f"**{escaped(notes_title)}**\n\n{_block(Table(columns))}"
        case Table(columns, folded_title):
            lines = "\n".join(f"| {' | '.join(line)} |" for line in zip(*map(_column, columns), strict=True))
            return f"### {escaped(folded_title)}\n\n{lines}" if folded_title else lines
    return ""


def _column(column: Column) -> list[str]:
    cells = list(map(escaped, column.cells))
    if column.details:
        cells = [
            " · ".join(filter(None, each)) for each in zip(cells, map(escaped, column.details), strict=True)
        ]
    if column.links:
        cells = [f"[{cell}]({link})" for cell, link in zip(cells, column.links, strict=True)]
    return [escaped(column.title), "---" if column.is_text else "---:", *cells]
