"""`trainmark doctor`."""

import argparse
import sys
from dataclasses import asdict

from trainmark.cli.output import EXIT_FAILED, EXIT_OK, print_json, print_note, print_result
from trainmark.cli.parser import Commands, given_axes
from trainmark.spec.errors import UsageError
from trainmark.spec.frameworks import FRAMEWORKS
from trainmark.suite.settings import SETTINGS

_SETTINGS = [SETTINGS["framework"], SETTINGS["python"]]


def add_to(commands: Commands) -> None:
    summary = "list the installed frameworks, and what each can do on this machine"
    parser = commands.add_parser(
        "doctor", help=summary, usage="trainmark doctor [options]", description=f"{summary.capitalize()}."
    )
    parser.add_json_flag()
    parser.add_settings(
        "what to look at", _SETTINGS, {"framework": "exit 1 unless it loads (default: list all)"}
    )
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    from trainmark.cli.doctor_reports import doctor_text
    from trainmark.suite.inventory import take_inventory
    from trainmark.suite.matrix import expand

    axes = given_axes(options, _SETTINGS)
    if sys.platform != "linux":
        raise UsageError("trainmark trains on Linux only. trainmark report works anywhere.")
    print_note("Loading the frameworks")
    inventory = take_inventory(expand([{"framework": list(FRAMEWORKS)}], axes))
    if options.json:
        print_json(asdict(inventory))
    else:
        print_result(doctor_text(inventory))
    return EXIT_FAILED if not inventory.installed or (inventory.missing and "framework" in axes) else EXIT_OK
