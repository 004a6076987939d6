"""`trainmark history`."""

import argparse
from pathlib import Path

from trainmark.cli.report import add_page_flags, chosen_format
from trainmark.config import values
from trainmark.config.parser import Commands, flag_type
from trainmark.interop.log_flags import add_log_flags, log_options
from trainmark.report import format_names
from trainmark.util.errors import UsageError
from trainmark.util.output import EXIT_FAILED, EXIT_OK, print_json, print_note

_FORMATS = ("terminal", "json", "csv", "markdown", "html", "junit")


def add_to(commands: Commands) -> None:
    summary = "follow each case through many results, and find where it changed"
    parser = commands.add_parser("history", help=summary, description=f"{summary.capitalize()}.")
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", type=Path, help="a result folder, a log, or a folder of them")
    add("--since", metavar="DATE", help="leave out earlier results, as in --since 2026-03-01")
    add(
        "--by",
        action="append",
        default=[],
        metavar="NAMES",
        help="a series for each value of these tags or facts",
    )
    add("--allow", default="", metavar="NAMES", help="keep one series although these settings differ")
    add(
        "--format",
        type=flag_type(lambda text: values.one_of(_FORMATS)(format_names.ALIASES.get(text.lower(), text))),
        metavar="NAME",
        help=f"{', '.join(_FORMATS)}; default: by the name of --out, or else terminal",
    )
    add("--out", type=Path, metavar="FILE", help="in place of standard output")
    parser.add_json_flag()
    add_page_flags(add)
    add = parser.add_argument_group("for a CI job").add_argument
    add(
        "--fail-on-regression",
        action="store_true",
        help="exit 1 on a recent regression or a failed latest result",
    )
    add(
        "--fail-on-inconclusive",
        action="store_true",
        help="exit 1 on those, and where a series has no verdict",
    )
    add("--threshold", default="2", metavar="PERCENT", help="a smaller drop is no regression; default: 2")
    add(
        "--recent", default="7", metavar="N", help="how many of a series' last results are recent; default: 7"
    )
    add_log_flags(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    from trainmark.report.history_page import headline
    from trainmark.report.pages.words import Words
    from trainmark.runners.history import read_history, read_rules, write_history

    if (form := chosen_format(options)) not in _FORMATS:
        raise UsageError(f"A history has no format {form}. Its charts are in the page: end --out in .html.")
    is_strict = options.fail_on_inconclusive
    rules = read_rules(
        options.threshold, options.recent, options.since, ",".join(options.by), options.allow, is_strict
    )
    history = read_history(options.paths, rules, log_options(options))
    write_history(history, form, options.out, Words(options.language), options.title)
    if options.json and options.out:
        print_json(history.to_dict())
    if options.out or form != "terminal":  # a CI log should say why its job failed
        said = headline(history, Words())
        print_note(f"{said.verdict}. {said.reason}")
    return EXIT_FAILED if (options.fail_on_regression or is_strict) and not history.passed else EXIT_OK
