"""`trainmark data`: its four commands' flags."""

import argparse
import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainmark.config import values
from trainmark.config.parser import Commands, Parser, given_axes
from trainmark.config.settings import CLUSTER_SETTINGS, SETTINGS, Setting
from trainmark.spec.data_formats import READ_ONLY_FORMATS, SHARD_FORMATS
from trainmark.spec.frameworks import REFERENCE
from trainmark.util.errors import UsageError
from trainmark.workloads.imagenet import IMAGE_SIZE

_HOSTS = [SETTINGS[name] for name in CLUSTER_SETTINGS if name not in ("preflight", "require_rdma")]


def add_to(commands: Commands) -> None:
    summary = "prepare, check, convert and time a data set"
    parser = commands.add_parser("data", help=summary, description=f"{summary.capitalize()}.")
    actions = parser.add_subparsers(title="commands", metavar="COMMAND")

    prepare = _command(actions, "prepare", "make train and val class folders from ImageNet's downloads")
    prepare.add_argument(
        "sources", nargs="+", metavar="SOURCE", help="an archive, a folder, Parquet or RecordIO, or labels"
    )
    prepare.add_argument("dest", metavar="DEST", help="the folder to fill; an unfinished one is completed")
    prepare.add_argument(
        "--labels", type=Path, metavar="FILE", help="the devkit, or a file of validation labels"
    )
    prepare.add_argument(
        "--link", action="store_true", help="link to images that are in no archive, without copying"
    )

    check = _command(actions, "check", "report a data set's layout, counts, fingerprint and faults")
    check.add_argument("path", metavar="PATH", help="class folders or shards")
    check.add_argument("--deep", action="store_true", help="decode every image")
    check.add_argument("--rescan", action="store_true", help="index anew, even if nothing seems changed")

    convert = _command(actions, "convert", "write a data set as TFRecord or WebDataset shards")
    convert.add_argument("source", metavar="SOURCE", help="class folders or shards")
    convert.add_argument("dest", metavar="DEST", help="a new folder; an unfinished one is completed")
    written = [name for name in SHARD_FORMATS if name not in READ_ONLY_FORMATS]
    to = Setting("to", values.one_of(written), "|".join(written), "the format to write")
    _add(convert, to, required=True)
    usual = "default: 1,252, for ImageNet's usual 1,024 shards"
    _add(convert, Setting("images_per_shard", values.whole_number(1, 10**7), "N", usual), default=1252)
    _add(convert, SETTINGS["seed"], "of the training images' order (default: 0)", default=0)
    shrink = "resize larger images to N pixels on their longer side, so that they decode faster"
    _add(convert, Setting("max_side", values.whole_number(16, 16384), "N", shrink))
    convert.add_argument("--skip-bad-images", action="store_true", help="leave them out, and count them")

    bench = _command(actions, "bench", "measure loaders alone, and cold reads from storage")
    bench.add_argument("path", metavar="PATH|sample", help="class folders, shards, or the generated JPEGs")
    _add(bench, SETTINGS["loader"], several=True, default=["trainmark"])
    _add(bench, SETTINGS["framework"], "whose loader --loader framework is", default=REFERENCE)
    _add(bench, SETTINGS["python"])
    _add(bench, SETTINGS["workers"], "counts to try (default: 1, 2, 4 and so on, to all CPUs)", several=True)
    rate = "the throughput of one device, in images/s (default: 4,000)"
    _add(bench, Setting("rate", values.positive_number, "RATE", rate), default=4000.0)
    batch = "default: 32, or 4 for each worker"
    _add(bench, Setting("batch_size", values.whole_number(1, values.MAX_BATCH), "N", batch))
    _add(bench, SETTINGS["image_size"], default=IMAGE_SIZE)
    _add(bench, SETTINGS["decoder"])
    duration = "of the cold reads, and of each timing from the page cache (default: 3 s)"
    _add(bench, Setting("duration", values.duration, "TIME", duration), default=3.0)
    bench.add_argument("--skip-bad-images", action="store_true", help="go on past them, and count them")
    bench.add_settings("hosts (only their cold reads are timed, all at once)", _HOSTS)


def _command(actions: Commands, name: str, summary: str) -> Parser:
    parser = actions.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.add_json_flag()
    parser.set_defaults(run=functools.partial(_run, name))
    return parser


def _add(parser: Parser, setting: Setting, about: str = "", several: bool = False, **options: Any) -> None:
    def read(text: str) -> Any:
        parsed = replace(setting, is_axis=several).parse([text], setting.flag)
        return parsed if several else parsed[0]

    about = about or setting.description
    parser.add_argument(setting.flag, type=read, metavar=setting.placeholder, help=about, **options)


def _run(command: str, options: argparse.Namespace) -> int:
    if sys.platform != "linux":
        raise UsageError("trainmark data works on Linux only. trainmark report works anywhere.")

    from trainmark.runners.command import Command
    from trainmark.runners.data import commands, loader_bench

    def call(function: Callable[..., Any]) -> Any:
        """With the flags that its parameters name."""
        return function(**{name: getattr(options, name) for name in inspect.signature(function).parameters})

    if command == "bench":
        flags, hosts = call(loader_bench.BenchOptions), given_axes(options, _HOSTS)
        return loader_bench.bench(flags, hosts, Command.of(options)).show(options.json)
    return int(call(getattr(commands, command)).show(options.json))
