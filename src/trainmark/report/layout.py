"""Tables and lists as plain text. A table is never cut to the terminal, since it is pasted and logged."""

import textwrap
from collections.abc import Iterable

_WIDTH = 110


def table(columns: dict[str, list[str]]) -> list[str]:
    """A title may have two lines."""
    aligned = []
    for title, cells in columns.items():
        upper, _, lower = title.rpartition("\n")
        width = max(map(len, [upper, lower, *cells]))
        aligned.append([text.rjust(width) for text in (upper, lower, "-" * width, *cells)])
    return list(filter(None, ("  ".join(line).rstrip() for line in zip(*aligned, strict=True))))


def section(title: str, entries: Iterable[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(
        _WIDTH, initial_indent="  ", subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )
    lines = [wrapper.fill(entry) for entry in entries]
    return [title, *lines] if lines else []
