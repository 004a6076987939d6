"""`trainmark doctor`."""

import argparse

from trainmark.config.parser import Commands, given_axes
from trainmark.config.settings import CLUSTER_SETTINGS, SETTINGS, TOLERANCE
from trainmark.util.errors import UsageError

_SETTINGS = [SETTINGS["framework"], SETTINGS["python"]]
_HOSTS = [SETTINGS[name] for name in CLUSTER_SETTINGS if name != "preflight"]
_TRIAL_NAMES = (
    "data devices device_type cores_per_device model image_size sequence_length sharding "
    "activation_checkpointing batch_size steps duration"
)
_TRIALS = [SETTINGS[name] for name in _TRIAL_NAMES.split()]
_HELP = {
    "framework": "exit 1 unless it loads (default: list all; on hosts, pytorch)",
    "data": "compare it between the hosts, and train on it (default: synthetic)",
    "tolerance": "how much slower than the others a host or a device may be (default: 15%)",
    "devices": "per host (default: all GPUs)",
    "steps": "of each host's benchmark (default: 5 s)",
    "duration": "of each host's benchmark (default: 5 s)",
}


def add_to(commands: Commands) -> None:
    summary = "list what the frameworks can do on this machine, or check a cluster's hosts"
    parser = commands.add_parser(
        "doctor", help=summary, usage="trainmark doctor [options]", description=f"{summary.capitalize()}."
    )
    parser.add_json_flag()
    parser.add_argument(
        "--deep", action="store_true", help="also time each device, each host and each pair of neighbours"
    )
    parser.add_settings("what to look at", _SETTINGS, _HELP)
    parser.add_settings("hosts", _HOSTS)
    parser.add_settings("on hosts", [*_TRIALS, TOLERANCE], _HELP)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    from trainmark.runners.command import Command
    from trainmark.runners.preflight.doctor import run_doctor

    axes = given_axes(options, [*_SETTINGS, *_HOSTS, *_TRIALS, TOLERANCE])
    if several := [each.flag for each in _TRIALS if len(axes.get(each.name, ())) > 1]:
        raise UsageError(f"In doctor, {several[0]} takes one value. Give one, without commas.")
    host_flags = [each.flag for each in (*_TRIALS, TOLERANCE) if each.name in axes]
    return run_doctor(axes, Command.of(options), options.deep, host_flags).show(options.json)
