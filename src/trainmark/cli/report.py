"""`trainmark report`."""

import argparse
from pathlib import Path

from trainmark.cli.output import EXIT_OK, print_json, print_result
from trainmark.cli.parser import Commands


def add_to(commands: Commands) -> None:
    summary = "rebuild the table from a result folder"
    parser = commands.add_parser("report", help=summary, description=f"{summary.capitalize()}.")
    parser.add_argument("folder", metavar="DIR", type=Path, help="a folder that trainmark bench wrote")
    parser.add_json_flag()
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    from trainmark.analysis.summary import summarise
    from trainmark.report.document import summary_document
    from trainmark.report.terminal import render
    from trainmark.results.reading import read_result

    summary = summarise(read_result(options.folder))
    if options.json:
        print_json(summary_document(summary))
    else:
        print_result(render(summary))
    return EXIT_OK
