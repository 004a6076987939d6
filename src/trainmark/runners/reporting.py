"""The work of `trainmark report` and `trainmark compare`, and of `load` and `compare` in Python."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from trainmark.analysis import comparison
from trainmark.analysis.comparison import THROUGHPUT, TIME_TO_TARGET, WORK, Rules
from trainmark.config import values
from trainmark.interop import registry
from trainmark.interop.exporting import Export, export_resnets
from trainmark.interop.log_analysis.runs import LogOptions
from trainmark.interop.sources import read_results
from trainmark.report import format_names
from trainmark.report.document import report_document
from trainmark.report.pages import formats
from trainmark.report.pages.formats import PageOptions
from trainmark.report.public import Comparison, Result
from trainmark.report.result_tests import result_junit
from trainmark.report.terminal import render_report
from trainmark.results.model import Unread
from trainmark.results.reading import INVOCATIONS, RESULT_FILE, RUNS
from trainmark.util.errors import UsageError, suggest
from trainmark.util.files import write_whole
from trainmark.util.output import print_note, print_result
from trainmark.util.units import counted, printable

_LISTING_THE_UNREAD = ("terminal", "markdown", "html")


def load(paths: Iterable[Path], options: LogOptions | None = None) -> Result:
    return Result.of(read_results(paths, options))


def compare(base: Result, new: Result, rules: Rules) -> Comparison:
    return Comparison(**vars(comparison.compare(base, new, rules)))


def read_rules(
    threshold: str | float = 2,
    confidence: str | float = 95,
    metric: str = THROUGHPUT,
    allow: str | Iterable[str] = (),
    fail_on_inconclusive: bool = False,
) -> Rules:
    """From the values of the flags of `trainmark compare`, or of the same keywords."""
    allowed = read_allowed(allow, WORK)
    if metric not in (THROUGHPUT, TIME_TO_TARGET):
        raise UsageError(f"--metric does not know {metric!r}. Give {THROUGHPUT} or {TIME_TO_TARGET}.")
    return Rules(
        read_share("--threshold", str(threshold), 0.01, 50),
        read_share("--confidence", str(confidence), 50, 99.99),
        metric,
        allowed,
        fail_on_inconclusive,
    )


def read_allowed(allow: str | Iterable[str], known: Sequence[str]) -> frozenset[str]:
    listed = allow.split(",") if isinstance(allow, str) else allow
    names = [name.strip().lower().replace("-", "_") for name in listed if name.strip()]
    if unknown := next((name for name in names if name not in known), None):
        raise UsageError(f"--allow does not know {unknown!r}. {suggest(unknown, known)}")
    return frozenset(names)


def read_share(flag: str, text: str, lowest: float, highest: float) -> float:
    """0.02 and 0.95 are fractions, as elsewhere. But whoever writes a threshold of 0.5 may mean 0.5 %."""
    try:
        percent = values.percentage(text)
    except ValueError as error:
        raise UsageError(f"{flag} cannot be {text!r}. {error}") from error
    if 0 < percent < 1 and not text.endswith("%"):
        percent *= 100
        if percent >= 20 and highest <= 50:
            raise UsageError(f"{flag} {text} is ambiguous. Add the sign: {text}% or {percent:g}%.")
    if not lowest <= percent <= highest:
        raise UsageError(f"{flag} cannot be {text!r}. Give a percentage from {lowest:g}% to {highest:g}%.")
    return percent / 100


def write_report(result: Result, form: str, out: Path | None, options: PageOptions, submitter: str) -> None:
    """In any format, to `out` or else to standard output."""
    if form == "prometheus":
        raise UsageError("--format prometheus is for a folder of trainmark accept. Use json or csv here.")
    if out and out.is_file():
        files = [Path(run.source) for case in result.cases for run in case.runs]
        refuse_sources(out, [record.folder for record in result.records], files, "report")
    if form in format_names.PAGES and not result.cases:
        raise UsageError("The result has no cases. Restore its result.json from a copy, or measure again.")
    if form in format_names.PICTURES:
        if out is None:
            raise UsageError(f"Charts need a place. Add --out FOLDER, or --out FILE.{form} for one sheet.")
        _write(formats.pictures(result, form, out, options))
    elif entry := (registry.FILE_EXPORTS | registry.FOLDER_EXPORTS).get(form):
        _write_export(export_resnets(registry.load(entry), result, submitter), out)
    else:
        write_text(_text(result, form, options), out)
    if form not in _LISTING_THE_UNREAD and not result.record:
        note_unread(result.unread)


def write_acceptance(folder: Path, form: str, out: Path | None, options: PageOptions) -> None:
    from trainmark.runners.accept.report import report_text

    write_text(report_text(folder, form, out, options), out)


def note_unread(unread: list[Unread]) -> None:
    for each in unread:
        print_note(f"Not read: {each.source}: {each.reason}")


def refuse_sources(out: Path, folders: Iterable[Path], files: Iterable[Path], made: str) -> None:
    """Writing must replace neither these files nor what these result folders have stored."""
    stored = {(folder / name).resolve() for folder in folders for name in (RESULT_FILE, INVOCATIONS, RUNS)}
    is_stored = any(map(out.resolve().is_relative_to, stored))
    if is_stored or any(file.exists() and file.samefile(out) for file in files):
        raise UsageError(f"{out} is one of the files that the {made} is made from. Give another --out.")


def _text(result: Result, form: str, options: PageOptions) -> str:
    if form in format_names.PAGES:
        return formats.text(result, form, options)
    if form == "junit":
        return result_junit(result)
    if form == "terminal":
        return printable(render_report(result, options.pricing)) + "\n"
    return json.dumps(report_document(result, options.pricing), indent=2) + "\n"


def write_text(text: str, out: Path | None) -> None:
    if out:
        _write({out: text.encode()})
    else:
        print_result(text.removesuffix("\n"))


def _write(files: dict[Path, bytes], is_quiet: bool = False) -> None:
    for path, content in files.items():
        if path.is_dir():
            raise UsageError(f"{path} is a folder. Give --out the name of a file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, content)
        if not is_quiet:
            print_note(f"Wrote {path}")


def _write_export(export: Export, out: Path | None) -> None:
    if isinstance(export.content, str):
        write_text(export.content, out)
    else:
        assert out is not None
        _write_folder(export.content, out)
    for note in export.notes:
        print_note(note)


def _write_folder(texts: dict[Path, str], out: Path) -> None:
    if not texts:
        raise UsageError("No case has a throughput to export. trainmark report without --format says why.")
    files = {out / name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    # These are the names of people's own logs, which cannot be made again.
    for path, content in files.items():
        if path.exists() and (path.stat().st_size != len(content) or path.read_bytes() != content):
            raise UsageError(f"{path} exists, and would be overwritten. Remove it, or give another --out.")
    _write(files, is_quiet=True)
    print_note(f"Wrote {counted(len(files), 'file')} under {out}")
