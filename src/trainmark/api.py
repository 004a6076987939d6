"""The Python interface. Keywords are the flags' names, and the commands run the same code."""

import os
from collections.abc import Iterable, Mapping
from datetime import date, timedelta
from pathlib import Path
from typing import TypeAlias

from trainmark.config.keywords import read_keywords, read_path, read_switch, refuse_unknown
from trainmark.config.parser import Parser
from trainmark.config.requests import read_requests
from trainmark.config.settings import Axes
from trainmark.interop.log_analysis.runs import LogOptions
from trainmark.interop.log_flags import add_log_flags, log_options
from trainmark.report.public import Comparison, History, Result
from trainmark.runners import history as following
from trainmark.runners import reporting
from trainmark.runners.command import Command, Output
from trainmark.spec.switches import flag_of
from trainmark.util.errors import UsageError

StrPath: TypeAlias = str | os.PathLike[str]
Scalar: TypeAlias = StrPath | int | float | bool | timedelta
Value: TypeAlias = Scalar | Iterable[Scalar] | Mapping[str, Scalar] | None


def bench(
    suite: StrPath | None = None, *, out: StrPath | None = None, dry_run: bool = False, **settings: Value
) -> Result:
    """Measures training throughput and scaling, as `trainmark bench` does.

        trainmark.bench(data="synthetic", devices=[1, 8], batch_size=256, compile=True, out="results/node7")

    Progress goes to standard error. A case that fails or misses a minimum raises nothing: see
    `Result.succeeded`, and each case's `status`.

    Args:
        suite: A TOML file of settings. Keywords override it.
        out: The result folder. One that exists is completed. The default is a new one.
        dry_run: Only plan. The result has the cases and no runs.
        **settings: The flags of `trainmark bench --help`, with underscores. Give a number, a bool, a path, a
            `timedelta` or the flag's own text, such as "10m". A list is a sweep, and None is the default.
            `tag` takes a dictionary.

    Returns:
        The result. That of a dry run on a cluster, of `detach` or of a `node_rank` above 0 is a
        `LaunchResult`, which says what was launched.

    Raises:
        UsageError: A keyword is unknown, a value is bad, or the hosts cannot run what is asked.
        CheckFailure: The data is broken, or the hosts fail the preflight.
        KeyboardInterrupt: The sweep was stopped. Its runs are saved, and the same `out` completes it.
    """
    return _measure("bench", suite, out, {"dry_run": dry_run}, settings)


def train(
    suite: StrPath | None = None,
    *,
    out: StrPath | None = None,
    resume: bool = False,
    dry_run: bool = False,
    **settings: Value,
) -> Result:
    """Trains by a recipe and measures the time to its target accuracy, as `trainmark train` does.

        trainmark.train(data="/data/imagenet", recipe="nvidia-90", out="results/nvidia-90")

    The arguments and the errors are those of `bench`, with the flags of `trainmark train --help`. `data` is
    required. `resume` carries on from the checkpoints in `out`, given the same settings as the first call.
    """
    return _measure("train", suite, out, {"resume": resume, "dry_run": dry_run}, settings)


def load(*paths: StrPath | Iterable[StrPath], **log_flags: Scalar | None) -> Result:
    """Reads result folders and other tools' logs into one result, as `trainmark report` does.

        trainmark.load("results/node7").to_pandas()
        trainmark.load("logs/", batch_size=128, warmup=20)

    Args:
        *paths: Result folders, logs or folders of them, one by one or in a list.
        **log_flags: How to read other tools' logs, as in `trainmark report --help`: `warmup`, `steps`,
            `target`, `framework`, `topology`, `nodes`, `devices`, `devices_per_node`, `batch_size`,
            `precision` and `device_name`.

    Raises:
        UsageError: A keyword is unknown, a value is bad, or nothing can be read. Where only a part cannot be
            read, `Result.unread` lists it.
    """
    return reporting.load(_paths("load", paths), _log_options("load", log_flags))


def compare(
    base: Result | StrPath,
    new: Result | StrPath,
    *,
    threshold: float | str | None = None,
    confidence: float | str | None = None,
    metric: str | None = None,
    allow: str | Iterable[str] | None = None,
    fail_on_inconclusive: bool = False,
    **log_flags: Scalar | None,
) -> Comparison:
    """Judges whether new results are faster or slower than a baseline, as `trainmark compare` does.

        assert trainmark.compare("results/before", "results/after", threshold="3%").passed

    Args:
        base: A result, or a path to `load`.
        new: The same, after the change.
        threshold: A smaller change counts as the same: "2%" (the default), 2 or 0.02.
        confidence: That all the cases' intervals hold at once: "95%" (the default), 95 or 0.95.
        metric: "throughput" (the default) or "time-to-target".
        allow: Settings in which cases may differ and still be compared, such as "batch_size".
        fail_on_inconclusive: Whether a case without a verdict keeps the comparison from passing.
        **log_flags: As for `load`.

    Raises:
        UsageError: As for `load`. A regression raises nothing: see `Comparison.passed`.
    """
    texts = {"threshold": threshold, "confidence": confidence, "metric": metric}
    options = _log_options("compare", log_flags, *texts, "allow", "fail_on_inconclusive")
    rules = reporting.read_rules(
        **{name: str(value) for name, value in texts.items() if value is not None},
        allow=_listed(allow),
        fail_on_inconclusive=read_switch("fail_on_inconclusive", fail_on_inconclusive),
    )
    before, after = (
        side if isinstance(side, Result) else reporting.load([read_path(name, side)], options)
        for name, side in (("base", base), ("new", new))
    )
    return reporting.compare(before, after, rules)


def history(
    *paths: StrPath | Iterable[StrPath],
    threshold: float | str | None = None,
    recent: int | None = None,
    since: date | str | None = None,
    by: str | Iterable[str] | None = None,
    allow: str | Iterable[str] | None = None,
    fail_on_inconclusive: bool = False,
    **log_flags: Scalar | None,
) -> History:
    """Follows each case through many results and finds where it changed, as `trainmark history` does.

        assert trainmark.history("results/nightly", by="branch").passed

    Args:
        *paths: As for `load`.
        threshold: A smaller drop is no regression: "2%" (the default), 2 or 0.02.
        recent: A regression is a drop within so many of a series' last results. The default is 7.
        since: Earlier results are left out. A date, or text such as "2026-03-01".
        by: Tags, or facts such as "host", whose values each get a series.
        allow: Settings in which the results of one series may differ, such as "batch_size".
        fail_on_inconclusive: Whether a series without a verdict keeps the history from passing.
        **log_flags: As for `load`.

    Raises:
        UsageError: As for `load`. A regression raises nothing: see `History.passed`.
    """
    texts = {"threshold": threshold, "recent": recent, "since": since}
    options = _log_options("history", log_flags, *texts, "by", "allow", "fail_on_inconclusive")
    rules = following.read_rules(
        **{name: str(value) for name, value in texts.items() if value is not None},
        by=_listed(by),
        allow=_listed(allow),
        fail_on_inconclusive=read_switch("fail_on_inconclusive", fail_on_inconclusive),
    )
    return following.read_history(_paths("history", paths), rules, options)


def _paths(function: str, paths: Iterable[StrPath | Iterable[StrPath]]) -> list[Path]:
    listed = [
        each
        for path in paths
        for each in (path if isinstance(path, Iterable) and not isinstance(path, str | bytes) else [path])
    ]
    if not listed:
        raise UsageError(
            f"trainmark.{function}() needs a path. Give a result folder, a log, or a folder of them."
        )
    return [read_path("A path", each) for each in listed]


def _listed(names: str | Iterable[str] | None) -> str:
    several = names if isinstance(names, Iterable) and not isinstance(names, str) else [names or ""]
    return ",".join(map(str, several))


def run_sweep(command: Command, suite: Path | None, flags: Axes) -> Output:
    """`bench` or `train`, once flags or keywords have been read."""
    from trainmark.runners.bench import run_command  # `load` and `compare` work without Linux

    with read_requests(suite, flags) as requests:
        return run_command(requests, command)


def _measure(
    name: str,
    suite: StrPath | None,
    out: StrPath | None,
    modes: dict[str, bool],
    settings: Mapping[str, Value],
) -> Result:
    axes, flags = read_keywords(name, settings, ["suite", "out", *modes])
    suite_file = None if suite is None else read_path("suite", suite)
    folder = None if out is None else read_path("out", out)
    chosen = [mode for mode, value in modes.items() if read_switch(mode, value)]
    line = ["trainmark", name, *([str(suite_file)] if suite_file else []), *flags]
    line += [*(["--out", str(folder)] if folder else []), *map(flag_of, chosen)]
    output = run_sweep(Command(line, folder, "dry_run" in chosen, "resume" in chosen), suite_file, axes)
    assert output.result is not None
    if output.was_interrupted:
        raise KeyboardInterrupt(
            f"The runs so far are in {output.result.folder or 'the folder of node rank 0'}"
        )
    return output.result


def _log_options(function: str, keywords: Mapping[str, Scalar | None], *others: str) -> LogOptions:
    parser = Parser(prog="trainmark report")
    add_log_flags(parser)
    known = vars(parser.parse_args([])).keys() - {"parser", "run"}
    refuse_unknown(function, keywords, [*known, *others])
    flags = [f"{flag_of(name)}={value}" for name, value in keywords.items() if value is not None]
    return log_options(parser.parse_args(flags))
