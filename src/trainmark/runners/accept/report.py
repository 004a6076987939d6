"""`trainmark report` on a folder of `trainmark accept`."""

from pathlib import Path

from trainmark.report import format_names
from trainmark.report.acceptance import outputs
from trainmark.report.pages.formats import PageOptions
from trainmark.results.acceptance import ACCEPTANCE_FILE, read_acceptance
from trainmark.results.reading import INVOCATIONS
from trainmark.util.errors import UsageError


def report_text(folder: Path, form: str, out: Path | None, options: PageOptions) -> str:
    if form not in outputs.FORMATS:
        names = ", ".join(name for name in format_names.OWN if name in outputs.FORMATS)
        raise UsageError(f"{folder} is a result of accept, which has no format {form}. Give one of {names}.")
    stored = [(folder / name).resolve() for name in (ACCEPTANCE_FILE, INVOCATIONS)]
    if out and any(map(out.resolve().is_relative_to, stored)):
        raise UsageError(f"{out} is among the files that the report is made from. Give another --out.")
    return outputs.text(read_acceptance(folder), folder, form, options.language, options.title)
