"""How a logged run was set up: from the log, else from its path, else from the flags. Nothing is guessed."""

from dataclasses import fields, replace

from trainmark.interop.log_parsing.log import Log, Setup
from trainmark.util.messages import Diagnostic, join, msg

# The flags to advise. Each applies to all logs that lack its value, so --nodes would be wrong for some.
FLAGS = {
    "framework": "--framework",
    "model": "--model",
    "nodes": "--devices-per-node",
    "devices": "--devices",
    "batch_size": "--batch-size",
    "precision": "--precision",
}
_WORDS = {
    "framework": msg("framework"),
    "model": msg("model"),
    "nodes": msg("number of hosts"),
    "devices": msg("number of devices"),
    "batch_size": msg("batch per device"),
    "precision": msg("precision"),
}


def resolve(log: Log, of_path: Setup, of_flags: Setup) -> tuple[Setup, list[Diagnostic]]:
    setup, warnings = _completed(replace(log.setup)), list[Diagnostic]()
    of_path, of_flags = (_without_too_few_devices(each, log, warnings) for each in (of_path, of_flags))
    for other in (of_path, of_flags):
        if (setup.precision, other.precision) == ("fp32", "tf32"):  # no log tells the two apart
            setup.precision = other.precision
        if not _hosts_fit(other, setup):
            other = replace(other, nodes=None)
        if setup.nodes and other.devices and other.devices % setup.nodes:
            other = replace(other, devices=None)
        if setup.global_batch and (setup.devices or other.devices):  # the batch per device follows from them
            other = replace(other, batch_size=None)
        for each in fields(Setup):
            if getattr(setup, each.name) is None:
                setattr(setup, each.name, getattr(other, each.name))
        setup = _completed(setup)
    if not setup.devices and (log.setup.devices_per_node or log.ranks_seen > 1):
        setup = _completed(replace(setup, devices=max(log.setup.devices_per_node or 1, log.ranks_seen)))
        cause = msg("The log does not state its devices, and its lines show {}.", setup.devices)
        remedy = "If other hosts logged elsewhere, or the file holds several runs, add --devices."
        warnings.append(Diagnostic("counted_devices", cause, remedy))
    return setup, _conflicts(setup, of_path, of_flags) + _unknowns(setup, log) + warnings


def _without_too_few_devices(other: Setup, log: Log, warnings: list[Diagnostic]) -> Setup:
    """Its batch goes too, since that is then likely to be a whole host's."""
    devices = _completed(replace(other, global_batch=log.setup.global_batch)).devices
    if not devices or devices >= log.min_devices:
        return other
    cause = msg("Its lines name {:,} devices, so it was not run on {:,}.", log.min_devices, devices)
    warnings.append(
        Diagnostic("conflicting_facts", cause, "Check the path's name, --devices and --batch-size.")
    )
    return replace(other, nodes=None, devices=None, devices_per_node=None, batch_size=None)


def _hosts_fit(other: Setup, setup: Setup) -> bool:
    """A source that is wrong about the devices is about another run, and so are its hosts."""
    if not (other.nodes and setup.devices):
        return True
    return _completed(replace(other)).devices in (None, setup.devices) and setup.devices % other.nodes == 0


def _completed(setup: Setup) -> Setup:
    """Fills in what follows from the rest."""
    if not setup.devices and setup.nodes and setup.devices_per_node:
        setup.devices = setup.nodes * setup.devices_per_node
    if setup.global_batch and setup.batch_size:
        setup.devices = setup.devices or _quotient(setup.global_batch, setup.batch_size)
    if setup.global_batch and setup.devices:
        setup.batch_size = setup.batch_size or _quotient(setup.global_batch, setup.devices)
    if setup.devices and setup.devices_per_node:
        setup.nodes = setup.nodes or _quotient(setup.devices, min(setup.devices, setup.devices_per_node))
    if setup.devices == 1:
        setup.nodes = 1
    if setup.devices and setup.batch_size:
        setup.global_batch = setup.global_batch or setup.devices * setup.batch_size
    return setup


def _quotient(whole: int, part: int) -> int | None:
    return None if whole % part else whole // part


def _conflicts(setup: Setup, of_path: Setup, of_flags: Setup) -> list[Diagnostic]:
    conflicts = []
    size = msg("{:,} device(s)" if setup.devices else "{:,} host(s)", setup.devices or setup.nodes or 0)
    of_path = replace(of_path, model=None)  # a file's name may spell it in any way
    for name, flag in (FLAGS | {"nodes": "--nodes"}).items():
        for source, other in ((msg("its path"), of_path), (flag, of_flags)):
            if (value := getattr(other, name)) not in (None, getattr(setup, name)):
                known = getattr(setup, name) or msg("unknown for {}", size)
                cause = msg("The {} is {}, although {} says {}.", _WORDS[name], known, source, value)
                remedy = "The log overrides its path, and the path overrides a flag. Check which is right."
                conflicts.append(Diagnostic("conflicting_facts", cause, remedy))
    return conflicts


def _unknowns(setup: Setup, log: Log) -> list[Diagnostic]:
    wanted = (name for name in FLAGS if name != "model" or log.has_any_model)
    if not (names := [name for name in wanted if getattr(setup, name) is None]):
        return []
    words, flags = [_WORDS[name] for name in names], [FLAGS[name] for name in names]
    cause = msg(
        "Neither the log nor its path gives the {}.", join(" or ", [join(", ", words[:-1]), words[-1]])
    )
    remedy = [
        msg("Add {}.", join(" and ", [join(", ", flags[:-1]), flags[-1]])),
        msg("--devices counts those of all hosts.") if "devices" in names else None,
        msg("Name only logs that the flags are true of."),
    ]
    return [Diagnostic("unknown_facts", cause, join(" ", remedy))]
