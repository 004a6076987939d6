"""`trainmark report`."""

import argparse
from collections.abc import Callable
from pathlib import Path

from trainmark.config import values
from trainmark.config.parser import Commands, flag_type
from trainmark.interop import registry
from trainmark.interop.log_flags import add_log_flags, log_options
from trainmark.report import format_names
from trainmark.util.errors import UsageError
from trainmark.util.output import EXIT_OK, print_json, print_note

_LANGUAGES = {"en": "en", "english": "en", "zh": "zh", "zh-cn": "zh", "zh_cn": "zh", "chinese": "zh"}


def add_to(commands: Commands) -> None:
    summary = "report on our results and other tools' logs"
    parser = commands.add_parser("report", help=summary, description=f"{summary.capitalize()}.")
    formats = (*format_names.OWN, *registry.FILE_EXPORTS, *registry.FOLDER_EXPORTS)
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", type=Path, help="a result folder, a log, or a folder of them")
    add(
        "--format",
        type=flag_type(lambda text: format_names.ALIASES.get(text.lower()) or values.one_of(formats)(text)),
        metavar="NAME",
        help=f"{', '.join(formats)}; default: by the name of --out, or else terminal",
    )
    add("--out", type=Path, metavar="PATH", help="a file, or a folder for the formats that have several")
    add("--submitter", type=flag_type(_submitter), default="anonymous", metavar="NAME", help="for ai-rank")
    parser.add_json_flag()
    add_log_flags(parser)
    add = parser.add_argument_group("pages, charts and cost").add_argument
    add_page_flags(add)
    amount = flag_type(values.number_from(1e-6, 1e9))
    add("--price", type=amount, metavar="AMOUNT", help="of one device for one hour")
    add("--currency", default="USD", metavar="TEXT", help="of --price; default: USD")
    add("--power", type=amount, metavar="WATTS", help="the draw per device; default: what the GPUs reported")
    parser.set_defaults(run=_run)


def add_page_flags(add: Callable[..., object]) -> None:
    add(
        "--language",
        "--lang",
        type=flag_type(lambda text: _LANGUAGES[values.one_of(_LANGUAGES)(text)]),
        default="en",
        metavar="en|zh",
        help="of Markdown, HTML and the charts; default: en",
    )
    add("--title", metavar="TEXT", help="the page's heading")


def _submitter(text: str) -> str:
    if not text.isprintable() or "/" in text or text[:1] in ("", ".") or len(text) > 60:
        raise ValueError("Give a name that can be a folder's.")
    return text


def _run(options: argparse.Namespace) -> int:
    from trainmark.analysis.cost import Pricing
    from trainmark.report.document import report_document
    from trainmark.report.pages.formats import PageOptions
    from trainmark.results.acceptance import is_acceptance
    from trainmark.runners import reporting

    form, pricing = chosen_format(options), Pricing(options.price, options.currency, options.power)
    page = PageOptions(options.language, options.title, pricing, options.command_line)
    if len(options.paths) == 1 and is_acceptance(options.paths[0]):
        reporting.write_acceptance(options.paths[0], form, options.out, page)
        if options.json and options.out:
            reporting.write_acceptance(options.paths[0], "json", None, page)
        return EXIT_OK
    result = reporting.load(options.paths, log_options(options))
    if result.records and (options.warmup is not None or options.steps):
        print_note(
            "--warmup and --steps apply to other tools' logs. Our results keep the window that they ran."
        )
    reporting.write_report(result, form, options.out, page, options.submitter)
    if options.json and options.out:
        print_json(report_document(result, pricing))
    return EXIT_OK


def chosen_format(options: argparse.Namespace) -> str:
    out = options.out
    implied = out and format_names.BY_SUFFIX.get(out.suffix.lower())
    form = options.format or implied or ("json" if options.json else None)
    if out and not form:
        raise UsageError(f"The name {out} implies no format. Add --format, or end it in .html, .md or .csv.")
    if not out and form in registry.FOLDER_EXPORTS:
        raise UsageError(f"--format {form} writes several files. Add --out FOLDER.")
    if not out and options.json and form != "json":
        raise UsageError(f"--json and --format {form} both need standard output. Add --out FILE.")
    if out and out.exists() and not (out.is_file() or out.is_dir()):  # writing would replace it
        raise UsageError(f"{out} is no ordinary file. Remove --out to use standard output.")
    if out and form in registry.FOLDER_EXPORTS and out.is_file():
        raise UsageError(f"{out} is a file. Give --out a folder.")
    return form or "terminal"
