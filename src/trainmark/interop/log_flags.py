"""The flags that say how to read other tools' logs."""

import argparse
from typing import TYPE_CHECKING

from trainmark.config import values
from trainmark.config.parser import Parser, flag_type
from trainmark.config.settings import PRECISIONS
from trainmark.spec.frameworks import FRAMEWORKS
from trainmark.util.errors import UsageError

if TYPE_CHECKING:
    from trainmark.interop.log_analysis.runs import LogOptions

_STEP = flag_type(values.whole_number(0, 10**9))
_COUNT = flag_type(values.whole_number(1, 10**6))


def add_log_flags(parser: Parser) -> None:
    add = parser.add_argument_group("other tools' logs").add_argument
    add("--warmup", type=_STEP, metavar="W", help="time from step W; default: the log's own warm-up")
    add("--steps", type=flag_type(values.window_steps), metavar="N", help="default: to the first epoch's end")
    add("--target", type=flag_type(_target), metavar="TOP1", help="per cent; default: the run's own, or 75.9")
    add = parser.add_argument_group("what neither a log nor its path says").add_argument
    add("--framework", type=flag_type(values.one_of([*FRAMEWORKS, "mxnet"])), metavar="NAME")
    add("--model", metavar="NAME", help="such as resnet50")
    add("--topology", type=flag_type(_topology), metavar="4n8g", help="hosts, and devices on each")
    add("--nodes", type=_COUNT, metavar="N", help="hosts, if all logs are of one size")
    add("--devices", type=_COUNT, metavar="N", help="on each host; in all, if --nodes is not given")
    add("--devices-per-node", type=_COUNT, metavar="N", help="gives the hosts of logs of several sizes")
    add("--batch-size", type=_COUNT, metavar="N", help="per device")
    add("--precision", type=flag_type(values.one_of(PRECISIONS)), metavar="NAME", help="amp means fp16")
    add("--device-name", metavar="TEXT", help="such as V100, to show the published results beside it")


def log_options(options: argparse.Namespace) -> "LogOptions":
    from trainmark.interop.log_analysis.runs import LogOptions
    from trainmark.interop.log_parsing.log import Setup, model_name

    if options.topology and (options.nodes or options.devices):
        raise UsageError("--topology already gives the hosts and the devices. Remove --nodes and --devices.")
    nodes, devices = options.topology or (options.nodes, options.devices)
    setup = Setup(
        framework=options.framework,
        model=options.model and model_name(options.model),
        device_name=options.device_name,
        nodes=nodes,
        devices=devices and devices * (nodes or 1),
        devices_per_node=options.devices_per_node,
        batch_size=options.batch_size,
        precision="fp16" if options.precision == "amp" else options.precision,
    )
    return LogOptions(options.warmup, options.steps, options.target, setup)


def _target(text: str) -> float:
    if (target := values.percentage(text)) < 1 and not text.endswith("%"):
        raise ValueError("Give per cent, such as 75.9. For a target below 1%, add the sign.")
    return target


def _topology(text: str) -> tuple[int, int]:
    from trainmark.interop.log_parsing.paths import topology

    if not (shape := topology(text)):
        raise ValueError("Give hosts and devices on each, such as 4n8g.")
    return shape
