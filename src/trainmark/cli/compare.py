"""`trainmark compare`."""

import argparse
from pathlib import Path

from trainmark.config.parser import Commands
from trainmark.interop.log_flags import add_log_flags, log_options
from trainmark.util.output import EXIT_FAILED, EXIT_OK, EXIT_USAGE, print_json, print_result


def add_to(commands: Commands) -> None:
    summary = "judge whether new results are faster or slower"
    parser = commands.add_parser("compare", help=summary, description=f"{summary.capitalize()}.")
    add = parser.add_argument
    add("base", metavar="BASE", type=Path, help="a result folder, a log, or a folder of them")
    add("new", metavar="NEW", type=Path, help="the same, after the change")
    add("--threshold", default="2", metavar="PERCENT", help="a smaller change counts as the same; default: 2")
    add(
        "--confidence",
        default="95",
        metavar="PERCENT",
        help="that all the cases' intervals hold at once; default: 95",
    )
    add(
        "--metric", choices=("throughput", "time-to-target"), default="throughput", help="default: throughput"
    )
    add("--allow", default="", metavar="NAMES", help="compare cases although they differ in these settings")
    add("--fail-on-inconclusive", action="store_true", help="exit 1 also where a case is left unsettled")
    forms = ("terminal", "markdown", "json", "junit")
    add("--format", choices=forms, default="terminal", help="default: terminal")
    parser.add_json_flag()
    add_log_flags(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    from trainmark.report.comparison import comparison_junit, comparison_page
    from trainmark.report.pages import markdown, plain
    from trainmark.runners import reporting

    rules = reporting.read_rules(
        options.threshold, options.confidence, options.metric, options.allow, options.fail_on_inconclusive
    )
    base, new = (reporting.load([path], log_options(options)) for path in (options.base, options.new))
    comparison = reporting.compare(base, new, rules)
    reporting.note_unread(base.unread + new.unread)
    paths = str(options.base), str(options.new)
    if options.json or options.format == "json":
        print_json(comparison.to_dict())
    elif options.format == "junit":
        print_result(comparison_junit(comparison, paths).removesuffix("\n"))
    else:
        page = comparison_page(comparison, paths)
        text = markdown.render(page) if options.format == "markdown" else plain.render_page(page)
        print_result(text.removesuffix("\n"))
    return EXIT_OK if comparison.passed else EXIT_FAILED if comparison.has_verdicts else EXIT_USAGE
