"""The tables that have a row for each case. The terminal and the pages take their columns from here."""

import statistics
from collections.abc import Iterable

from trainmark.report.naming import Row, batch_label, software
from trainmark.report.pages.blocks import UNKNOWN, Column, Table, or_unknown
from trainmark.report.pages.words import Words
from trainmark.results.model import CaseResult
from trainmark.results.peak import MEASURED_GEMM
from trainmark.results.units import TOKENS, Unit, comparable
from trainmark.spec.outcome import OK
from trainmark.util.messages import Message, msg
from trainmark.util.units import format_bytes, format_clock, format_throughput

format_accuracy = "{:.2f}%".format
_share = "{:.1%}".format
_factor = "{:.2f}×".format

_TOTALS = ["total tokens", "total samples"]
_SCALING = ["spread", "per device", "speed-up", "efficiency", "scaled from", "data wait"]
_TOP1 = ["best top-1", "top-1 range"]
_TIME = ["time to target", "time range", "speed-up in time"]
_SCORES = [*_TOP1, "target", *_TIME]

# The columns of each table, as keys of `_cells`. The first two are a page's.
THROUGHPUT = [*_TOTALS, *_SCALING, "MFU"]
TRAINING = ["status", "epochs", *_SCORES, "whole run"]
# The terminal's, for one result folder of ours.
OUR_THROUGHPUT = [*_TOTALS, *_SCALING, "peak memory", "FLOP/s", "MFU"]
OUR_TRAINING = ["epochs", *_TOP1, "its top-5", *_TIME, "total samples", "without data wait", "MFU"]
# The terminal's, for logs or several results.
MIXED = ["window steps", *_TOTALS, "the log's images/s", *_SCALING, "MFU", *_SCORES, "MLPerf score"]

_TEXT_COLUMNS = ("software", "tool", "framework", "precision", "status")
_TITLES = {"software": msg("framework")}
_MEDIAN_TITLES = {"best top-1": msg("median best top-1"), "time to target": msg("median time to target")}


def case_table(
    rows: list[Row], software: list[str], figures: list[str], say: Words, with_hosts: bool = False
) -> Table:
    """What tells the cases apart, and then their figures. A column with no value is left out."""
    units = comparable(row.case.unit for row in rows)
    cells = [_cells(row.case, unit, say) for row, unit in zip(rows, units, strict=True)]
    has_seeds = any(row.case.times_to_target_s[1:] for row in rows)
    titles = _TITLES | (_MEDIAN_TITLES if has_seeds else {})
    titles |= {
        "total tokens": total_title(TOKENS),
        "total samples": total_title(units[0].of_samples),
        "per device": msg("{} per device", units[0].label),
    }
    if not any(row.case.base for row in rows):  # one device goes without saying
        figures = [name for name in figures if name != "scaled from"]
    hosts = ["hosts"] if with_hosts or any((row.case.nodes or 1) > 1 for row in rows) else []

    def column(name: str) -> Column:
        return Column(say.text(titles.get(name, name)), [each[name] for each in cells], name in _TEXT_COLUMNS)

    varying = [Column(say.name(name), [row.varying[name] for row in rows], True) for name in rows[0].varying]
    rest = [*hosts, "devices", "precision", "batch", "runs", *figures]
    return Table.of_known([case_numbers(rows, say), *map(column, software), *varying, *map(column, rest)])


def total_title(unit: Unit) -> Message:
    return msg("total {}", unit.label)


def format_mfu(case: CaseResult | None) -> str:
    """Wherever this is shown, so is `mfu_note`."""
    if not (case and case.mfu):
        return UNKNOWN
    return _share(case.mfu) + "*" * (case.mfu_basis == MEASURED_GEMM)


def mfu_note(cases: Iterable[CaseResult | None], say: Words) -> list[str]:
    note = say("* This MFU is of the measured GEMM rate: the device has no data sheet for the precision.")
    return [note] if any(case and case.mfu_basis == MEASURED_GEMM for case in cases) else []


def case_numbers(rows: Iterable[Row], say: Words) -> Column:
    return Column.of(say("case"), (row.number for row in rows))


def _cells(case: CaseResult, unit: Unit, say: Words) -> dict[str, str]:
    """Its cell in every column. A title that a page shows is a `msg`, which has a translation."""
    runs, status = len(case.successful_runs), status_label(case.status, say)
    no_figure = case.status != OK and not case.throughputs
    epochs = [run.evaluations[-1].epoch for run in case.scored_runs]
    bests = [run.best_evaluation for run in case.scored_runs]
    top5s = [best.top5 for best in bests if best and best.top5 is not None]
    return {
        "software": software(case),
        "tool": case.tool,
        "framework": or_unknown(case.framework),
        msg("hosts"): or_unknown(case.nodes),
        msg("devices"): or_unknown(case.devices),
        msg("precision"): or_unknown(case.precision),
        msg("batch"): batch_label(case),
        msg("runs"): f"{runs}/{case.goal.repeats}" if case.goal else str(runs),
        msg("status"): UNKNOWN if case.status == OK else status,
        "window steps": _window(case),
        "total tokens": or_unknown(case.tokens_per_second, format_throughput),
        "total samples": status if no_figure else or_unknown(case.images_per_second, format_throughput),
        "the log's images/s": or_unknown(case.own_images_per_second, format_throughput),
        "without data wait": or_unknown(case.compute_images_per_second, format_throughput),
        msg("spread"): or_unknown(case.statistics and case.statistics.spread, _share),
        "per device": or_unknown(case.images_per_second_per_device, unit.format),
        msg("speed-up"): or_unknown(case.relative_speedup, _factor),
        msg("efficiency"): or_unknown(case.efficiency, _share),
        msg("scaled from"): base_label(case, say),
        msg("data wait"): or_unknown(case.data_wait_share, _share),
        "peak memory": or_unknown(case.peak_memory_bytes, format_bytes),
        "FLOP/s": or_unknown(case.flops_per_second, _flops),
        msg("MFU"): format_mfu(case),
        msg("epochs"): f"{statistics.median(epochs):g}" if epochs else UNKNOWN,
        msg("best top-1"): or_unknown(case.best_top1, format_accuracy),
        msg("top-1 range"): describe_top1_range(case, say),
        "its top-5": format_accuracy(statistics.median(top5s)) if top5s else UNKNOWN,
        msg("target"): or_unknown(case.target, "{:g}%".format),
        msg("time to target"): _time_to_target(case, say),
        msg("time range"): describe_time_range(case, say),
        msg("speed-up in time"): or_unknown(case.time_to_target_speedup, _factor),
        msg("whole run"): or_unknown(case.median(lambda run: run.total_s), format_clock),
        "MLPerf score": or_unknown(case.mlperf_score_s, format_clock),
    }


def base_label(case: CaseResult, say: Words) -> str:
    """What its speed-up and its efficiency start from."""
    if not case.base_devices:
        return UNKNOWN
    devices, nodes = say("{:,} device(s)", case.base_devices), case.base and case.base.nodes
    return say("{} on {} hosts", devices, nodes) if nodes and nodes > 1 else devices


def status_label(status: str, say: Words) -> str:
    return say.name(status.replace("_", " "))


def describe_top1_range(case: CaseResult, say: Words) -> str:
    ends = case.best_top1_range
    return say("{} to {}", *map(format_accuracy, ends)) if ends else UNKNOWN


def describe_time_range(case: CaseResult, say: Words) -> str:
    if not (ends := case.time_to_target_range_s):
        return UNKNOWN
    return say("{} to {}", *(msg("not reached") if end is None else format_clock(end) for end in ends))


def _window(case: CaseResult) -> str:
    spans = {
        f"{run.warmup}-{run.warmup + run.steps}" for run in case.runs if run.steps and run.warmup is not None
    }
    return "varies" if len(spans) > 1 else min(spans, default=UNKNOWN)


def _time_to_target(case: CaseResult, say: Words) -> str:
    if case.spec and case.spec.training and case.spec.training.weights_digest and case.throughputs:
        return say("not valid")
    return say("not reached") if case.has_missed_target else or_unknown(case.time_to_target_s, format_clock)


def _flops(count: float) -> str:
    return f"{count / 1e12:,.1f} T" if count >= 1e12 else f"{count / 1e9:.1f} G"
