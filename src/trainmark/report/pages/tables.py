"""A page's tables of figures. Each function gives no blocks where it has nothing to show."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trainmark.analysis.cost import Pricing, cost_of
from trainmark.analysis.differences import Change
from trainmark.analysis.published import references_for
from trainmark.report.naming import Row, data_name
from trainmark.report.pages.blocks import UNKNOWN, Block, Column, Table
from trainmark.report.pages.words import Words
from trainmark.report.tables import (
    THROUGHPUT,
    TRAINING,
    case_numbers,
    case_table,
    format_accuracy,
    mfu_note,
    status_label,
    total_title,
)
from trainmark.results.model import CaseResult
from trainmark.results.units import comparable
from trainmark.util.messages import join
from trainmark.util.units import format_clock, format_duration, format_throughput


def throughput(rows: list[Row], say: Words) -> list[Block]:
    method = say(
        "A run's throughput is its window's {} ÷ the window's time, and a case's is the median of its "
        "runs. Spread is (fastest − slowest) ÷ median. The batch is per device.",
        comparable(row.case.unit for row in rows)[0].noun,
    )
    cases = [row.case for row in rows]
    mfu = [say("MFU is the model's FLOP/s ÷ the devices' peak.")] if any(case.mfu for case in cases) else []
    unit = comparable(case.unit for case in cases)[0]
    table = _with_main(case_table(rows, ["software"], THROUGHPUT, say), say.text(total_title(unit)))
    return [table, *mfu_note(cases, say), " ".join([method, *mfu])]


def _with_main(table: Table, *titles: str) -> Table:
    return Table([replace(each, is_main=each.title in titles) for each in table.columns])


def own_figures(all_rows: list[Row], say: Words) -> list[Block]:
    def causes(case: CaseResult) -> str:
        gaps = {each.code: each.cause for run in case.runs if run.own_figure for each in run.own_figure.gaps}
        return say.text(join(" ", gaps.values())) or UNKNOWN

    if not (rows := [row for row in all_rows if row.case.own_images_per_second]):
        return []
    cases = [row.case for row in rows]
    ours, theirs = [case.images_per_second for case in cases], [case.own_images_per_second for case in cases]
    gaps = [own / figure - 1 if figure and own else None for figure, own in zip(ours, theirs, strict=True)]
    columns = [
        case_numbers(rows, say),
        Column.of(say("devices"), (case.devices for case in cases)),
        Column.of(say("recomputed images/s"), ours, format_throughput),
        Column.of(say("the log's images/s"), theirs, format_throughput),
        Column.of(say("gap"), gaps, "{:+.2%}".format),
        Column(say("why the log's differs"), list(map(causes, cases)), is_text=True),
    ]
    return [Table.of_known(columns)]


def training(all_rows: list[Row], say: Words) -> list[Block]:
    rows = [row for row in all_rows if row.case.best_top1 is not None]
    titles = say("best top-1"), say("median best top-1")
    return [_with_main(case_table(rows, ["software"], TRAINING, say), *titles)] if rows else []


def runs(rows: list[Row], say: Words) -> list[Block]:
    if not (each_run := [run for row in rows for run in row.case.runs]):
        return []
    units = comparable(row.case.unit for row in rows for _ in row.case.runs)
    totals = [
        run.images_per_second and run.images_per_second * unit.per_sample
        for run, unit in zip(each_run, units, strict=True)
    ]
    columns = [
        case_numbers((row for row in rows for _ in row.case.runs), say),
        Column(say("run"), [Path(*Path(run.source).parts[-2:]).as_posix() for run in each_run], is_text=True),
        Column(say("status"), [status_label(run.status, say) for run in each_run], is_text=True),
        Column.of(say("warm-up"), (run.warmup for run in each_run), "{:,}".format),
        Column.of(say("steps"), (run.steps for run in each_run), "{:,}".format),
        Column.of(say("window (s)"), (run.window_s for run in each_run), "{:,.2f}".format),
        Column.of(say.text(total_title(units[0])), totals, "{:,.2f}".format),
        Column.of(say("best top-1"), (run.best_top1 for run in each_run), format_accuracy),
        Column.of(say("time to target"), (run.time_to_target_s for run in each_run), format_clock),
    ]
    return [Table.of_known(columns, folded_title=say("Every run"))]


def published(all_rows: list[Row], say: Words) -> list[Block]:
    def difference(change: Change) -> str:
        theirs, ours = (
            data_name(value, say) if change.name == "data" else value for value in (change.base, change.new)
        )
        if change.name in ("framework", "device_name"):  # the table names both already
            return say.name(change.name)
        return say("{} {} (here {})", say.name(change.name), theirs, ours or say("unknown"))

    if not (pairs := [(row, each) for row in all_rows for each in references_for(row.case)]):
        return []
    rows, references = zip(*pairs, strict=True)
    results = [each.published for each in references]
    differences = [
        [*map(difference, each.differences), *filter(None, [say.name(each.published.note or "")])]
        for each in references
    ]
    units = comparable(row.case.unit for row in rows)
    ours = [unit.format(row.case.images_per_second or 0) for unit, row in zip(units, rows, strict=True)]
    theirs = [unit.format(each.images_per_second) for unit, each in zip(units, results, strict=True)]
    columns = [
        case_numbers(rows, say),
        Column(say("{} here", units[0].label), ours),
        Column(say("published"), theirs),
        Column(say("ratio per device"), [f"{each.ratio:.2f}×" for each in references]),
        Column(say("source"), [each.source for each in results], True, [each.url for each in results]),
        Column(say("their run"), [f"{each.software}, {each.device}" for each in results], is_text=True),
        Column(say("what differs"), ["; ".join(each) or UNKNOWN for each in differences], is_text=True),
    ]
    caution = say(
        "These were measured by others, on the same chip. Hosts, versions and input pipelines may differ too."
    )
    return [Table(columns), caution]


def _amount(value: float) -> str:
    """To three digits, or in whole units."""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def cost_table(all_rows: list[Row], pricing: Pricing, say: Words) -> list[Block]:
    rows = [row for row in all_rows if row.case.images_per_second]
    costs = [cost for row in rows if (cost := cost_of(row.case, pricing))]
    is_projected = any(cost.projected_90_epochs_s for cost in costs)
    if not rows or not (is_projected or pricing.applies_to(row.case for row in rows)):
        return []

    def column(title: str, name: str, form: Callable[[float], str] = _amount) -> Column:
        return Column.of(title, (getattr(cost, name) for cost in costs), form)

    def per_million(what: str, name: str) -> list[Column]:
        """Each case is in the column of its own unit."""
        by_noun: dict[str, list[float | None]] = {}
        for place, (row, cost) in enumerate(zip(rows, costs, strict=True)):
            unit = row.case.unit
            value = getattr(cost, f"{name}_per_million_{'tokens' if unit.counts_tokens else 'images'}")
            by_noun.setdefault(unit.noun, [None] * len(rows))[place] = value
        return [
            Column.of(say("{} per million {}", what, noun), each, _amount) for noun, each in by_noun.items()
        ]

    money = pricing.currency
    columns = [
        case_numbers(rows, say),
        Column.of(say("devices"), (row.case.devices for row in rows)),
        *per_million(money, "cost"),
        column(say("power (W)"), "power_w"),
        *per_million("kWh", "kwh"),
        column(say("90 epochs, projected"), "projected_90_epochs_s", format_duration),
        column(say("{}, projected", money), "projected_90_epochs_cost"),
        column(say("{}, projected", "kWh"), "projected_90_epochs_kwh"),
    ]
    projection = say(
        "Projected, not measured: 90 epochs of 1,281,167 images at the case's throughput, without "
        "start-up or evaluation."
    )
    terms = [projection] if is_projected else []
    sources = {cost.power_source for cost in costs}
    if pricing.price:
        terms.append(say("The price is {} {} per device and hour.", f"{pricing.price:g}", money))
    if "given" in sources:
        terms.append(say("The power is the {} W per device that was given.", f"{pricing.power_w:g}"))
    if "measured" in sources:
        terms.append(say("The power is what the GPUs reported, without their hosts."))
    if (pricing.price or pricing.power_w) and any(row.case.devices is None for row in rows):
        terms.append(say("Cost and energy need the number of devices: give --devices."))
    return [Table.of_known(columns), " ".join(terms)]
