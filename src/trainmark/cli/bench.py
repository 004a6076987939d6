"""`trainmark bench`."""

import argparse
import sys
from pathlib import Path

from trainmark.cli.output import print_note
from trainmark.cli.parser import Commands, given_axes
from trainmark.spec.errors import UsageError
from trainmark.suite.settings import GROUPS, SETTINGS


def add_to(commands: Commands) -> None:
    parser = commands.add_parser(
        "bench",
        help="measure training throughput and scaling",
        usage="trainmark bench [SUITE.toml] [options]",
        description="Measure training throughput and scaling. Give an option several values, as in "
        "--devices 1,2,4, to sweep them. What you leave out is chosen to suit the hardware.",
    )
    parser.add_argument(
        "suite", nargs="?", type=Path, metavar="SUITE.toml", help="settings; flags override them"
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="the result folder; one that exists is completed (default: a new one)",
    )
    parser.add_argument("--dry-run", action="store_true", help="print the cases and their commands, and stop")
    parser.add_json_flag()
    for title, settings in GROUPS.items():
        parser.add_settings(title, settings)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    from trainmark.suite.matrix import expand
    from trainmark.suite.suitefile import read_suite

    flags = given_axes(options, SETTINGS.values())
    requests = expand(read_suite(options.suite) if options.suite else [], flags)
    if sys.platform != "linux":
        raise UsageError("Training is measured on Linux only. trainmark report works anywhere.")

    from trainmark.cli.sweeping import describe_plan, run_plan
    from trainmark.suite.planning import make_plan

    plan = make_plan(requests, options.dry_run, print_note)
    act = describe_plan if options.dry_run else run_plan
    return act(plan, options.out, options.command_line, options.json)
