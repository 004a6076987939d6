"""`trainmark accept`."""

import argparse
from pathlib import Path

from trainmark.config import values
from trainmark.config.parser import Commands, flag_type, given_axes
from trainmark.config.settings import CLUSTER_SETTINGS, SETTINGS, TOLERANCE
from trainmark.spec.levels import LEVELS, QUICK
from trainmark.util.errors import UsageError

_GROUPS = {
    "hosts": ["topology", *CLUSTER_SETTINGS],
    "devices": "devices device_type cores_per_device precision python memory_budget hang_timeout".split(),  # noqa: SIM905
    "model and data": (  # noqa: SIM905
        "model batch_size image_size sequence_length sharding activation_checkpointing accumulation_steps "
        "profile seed data loader workers prefetch decoder skip_bad_images"
    ).split(),
    "how long": ["duration", "warmup", "steps"],
    "criteria (they override the file's)": ["min_rate", "min_efficiency"],
    "the result": ["tag"],
}
_HELP = {
    "topology": "hosts, and devices on each. Several, as in 1n8g,2n8g,4n8g, are the steps of the scaling",
    "hosts": "those to test",
    "devices": "on each host (default: all GPUs, or 1 on a CPU)",
    "model": "for sdc and training, as in bench (default: resnet50, and the scaling of a Llama that fits)",
    "batch_size": "per device",
    "data": "also test the storage that holds these images",
    "duration": "of all the measuring (default: by --level; 4h for a soak)",
    "warmup": "untimed steps before each training window",
    "steps": "of each training window (default: by --duration)",
    "tolerance": "how far a figure may be below the fleet's median (default: 10% on GPUs, 25% on CPUs)",
}


def add_to(commands: Commands) -> None:
    summary = "test a delivered machine or cluster, and write a report to sign"
    parser = commands.add_parser(
        "accept",
        help=summary,
        usage="trainmark accept [CRITERIA.toml] [options]",
        description=f"{summary.capitalize()}. It names the hosts to drain, and changes nothing itself.",
    )
    add = parser.add_argument
    add("criteria", nargs="?", type=Path, metavar="CRITERIA.toml", help="a contract's minimums, if any")
    add(
        "--level",
        type=flag_type(values.one_of(LEVELS)),
        default=QUICK,
        metavar="|".join(LEVELS),
        help="about 5 minutes (the default), about 30, or hours",
    )
    add("--checks", metavar="NAME,...", help="run only these; the others count as not tested")
    add("--out", type=Path, metavar="DIR", help="the folder; one that exists is completed, or tested again")
    add("--dry-run", action="store_true", help="print what would run, and stop")
    parser.add_json_flag()
    for title, names in _GROUPS.items():
        settings = [SETTINGS[name] for name in names] + [TOLERANCE] * ("min_rate" in names)
        parser.add_settings(title, settings, _HELP)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    from trainmark.runners.accept.command import run_accept
    from trainmark.runners.command import Command

    axes = given_axes(options, [*SETTINGS.values(), TOLERANCE])
    if several := [SETTINGS[name].flag for name, each in axes.items() if each[1:] and name != "topology"]:
        raise UsageError(f"In accept, {several[0]} takes one value. Give one, without commas.")
    output = run_accept(axes, options.criteria, options.level, options.checks, Command.of(options))
    return output.show(options.json)
