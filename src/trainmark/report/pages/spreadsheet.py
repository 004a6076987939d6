"""A result as CSV: a row for each case, unrounded, and empty where a value is unknown."""

import csv
import io

from trainmark.analysis.cost import Cost, Pricing, cost_of
from trainmark.report.document import RATES, SCALING, attributes, origin_document
from trainmark.report.labels import describe_tags
from trainmark.results.model import CaseResult, Result
from trainmark.util.files import stored_keys, to_json
from trainmark.util.units import printable

_ATTRIBUTES = (
    "tool framework model image_size data device_name nodes devices batch_size precision status "
    "images_per_second speedup efficiency own_images_per_second target time_to_target_s best_top1 "
    "images_per_second_per_device"
)
# Later columns come last, so that a script may rely on the places of the others.
_LATER_ATTRIBUTES = f"{RATES} sequence_length parameters"
_LATER_COSTS = ("cost_per_million_tokens", "kwh_per_million_tokens")


def render(result: Result, pricing: Pricing) -> str:
    return render_rows(case_rows(result, pricing))


def render_rows(rows: list[dict[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([rows[0].keys(), *(map(_cell, row.values()) for row in rows)])
    return text.getvalue()


def case_rows(result: Result, pricing: Pricing) -> list[dict[str, object]]:
    return [_row(number, case, pricing) for number, case in enumerate(result.cases, 1)]


def _row(number: int, case: CaseResult, pricing: Pricing) -> dict[str, object]:
    cost = to_json(cost_of(case, pricing)) or dict.fromkeys(stored_keys(Cost))
    later_costs = {name: cost.pop(name) for name in _LATER_COSTS}
    return {
        "case": number,
        **attributes(case, _ATTRIBUTES),
        **{name: getattr(case.statistics, name, None) for name in ("mean", "lowest", "highest", "spread")},
        "runs": len(case.successful_runs),
        "run_images_per_second": " ".join(map(str, case.throughputs)),
        **cost,
        "warnings": " ".join(dict.fromkeys(warning.code for warning in case.warnings)),
        "hosts": " ".join(case.hosts),
        "origin": case.origin,
        "settings": "; ".join(f"{name}={value}" for name, value in case.settings.items()),
        "time_to_target_speedup": case.time_to_target_speedup,
        "run_best_top1": " ".join(map(str, case.top1s)),
        **attributes(case, _LATER_ATTRIBUTES),
        "global_batch_size": case.images_per_step,
        **later_costs,
        **origin_document(case),
        "tags": describe_tags(case.tags),
        **attributes(case, SCALING),
    }


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts as a formula does."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
