"""What `trainmark accept` prints and writes. Matplotlib loads only for the HTML page."""

import json
from pathlib import Path

from trainmark.report.acceptance import exports, terminal
from trainmark.report.acceptance.exports import document
from trainmark.report.acceptance.page import page_of
from trainmark.report.pages import markdown
from trainmark.report.pages.words import ENGLISH, Words
from trainmark.results.acceptance import Acceptance
from trainmark.util.files import FORMAT_VERSION, write_whole
from trainmark.util.units import printable

__all__ = ["FILES", "FORMATS", "document", "terminal_text", "text", "write_files"]

FORMATS = ("terminal", "html", "markdown", "json", "csv", "junit", "prometheus")
# With their formats and languages. The pages are last, since they take the longest.
FILES = {
    "report.json": ("json", ENGLISH),
    "report.csv": ("csv", ENGLISH),
    "junit.xml": ("junit", ENGLISH),
    "report.prom": ("prometheus", ENGLISH),
    "report.zh.html": ("html", "zh"),
    "report.html": ("html", ENGLISH),
}


def terminal_text(verdict: Acceptance, folder: Path) -> str:
    return terminal.render(verdict, folder, reversed(FILES))


def text(
    verdict: Acceptance, folder: Path, form: str, language: str = ENGLISH, title: str | None = None
) -> str:
    say = Words(language)
    match form:
        case "html":
            from trainmark.report.pages import html

            return html.render(page_of(verdict, title, say, has_charts=True), say)
        case "markdown":
            return markdown.render(page_of(verdict, title, say))
        case "json":
            return json.dumps({"format_version": FORMAT_VERSION} | document(verdict, folder), indent=2) + "\n"
        case "csv":
            return exports.csv_text(verdict)
        case "junit":
            return exports.junit_text(verdict)
        case "prometheus":
            from trainmark.report.acceptance import prometheus

            return prometheus.render(verdict)
    return printable(terminal_text(verdict, folder)) + "\n"


def write_files(verdict: Acceptance, folder: Path) -> None:
    """Those of an earlier verdict go first, so that none is left beside the new ones."""
    for name in FILES:
        (folder / name).unlink(missing_ok=True)
    for name, (form, language) in FILES.items():
        write_whole(folder / name, text(verdict, folder, form, language).encode())
