"""What the tools' exports share: their output, and the names of their files.

Other tools name a file by its topology alone, so cases that differ in more go into separate series.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trainmark.analysis.scaling import scales_with
from trainmark.interop.log_analysis.setup import FLAGS
from trainmark.report.labels import distinct
from trainmark.report.naming import rows_of
from trainmark.report.pages.words import Words
from trainmark.results.model import CaseResult, Result
from trainmark.util.errors import UsageError
from trainmark.workloads.base import Family
from trainmark.workloads.registry import REFERENCE_MODEL


@dataclass(frozen=True)
class Export:
    content: str | dict[Path, str]  # one file's text, or each file's by its path within --out
    notes: Sequence[str] = ()  # for the user


def export_resnets(export: Callable[[Result, str], Export], result: Result, submitter: str) -> Export:
    """The layouts are those of ResNet's tools, whose readers would take any figure in them for ResNet's."""
    ours = [case for case in result.cases if not case.spec or case.spec.family is Family.RESNET]
    others = distinct(
        case.model for case in result.cases if case.spec and case.spec.family is not Family.RESNET
    )
    if others and not ours:
        raise UsageError(
            f"This format is only for ResNet, and the result is of {others}. Use --format csv or json."
        )
    made = export(replace(result, cases=ours) if others else result, submitter)
    notes = [f"Left out, since this format is only for ResNet: {others}."] if others else []
    if any(warning.code == "resized_images" for case in ours for warning in case.warnings):
        notes.append("It has runs on resized images. Say so beside their figures: others' are of full size.")
    return replace(made, notes=[*notes, *made.notes])


def series_of(result: Result, needed: tuple[str, ...]) -> dict[str, list[CaseResult]]:
    """The measured cases, by a name that is safe in a path. A lone series has the empty name."""
    groups: list[list[CaseResult]] = []
    by_series: dict[int, list[list[CaseResult]]] = {}  # the report's, so that a speed-up has the same base
    for row in rows_of(result.cases, Words()):
        case, near = row.case, by_series.setdefault(row.series, [])
        if flags := [FLAGS[name] for name in needed if getattr(case, name) is None]:
            if not case.spec:
                cause = f"This format needs to know more than {case.runs[0].source} says."
                raise UsageError(f"{cause} Add {' and '.join(flags)}.")
        elif case.throughputs or case.over_runs(lambda run: run.best_top1):
            group = next((group for group in near if _may_join(case, group, needed)), None)
            if group is None:
                groups.append(group := [])
                near.append(group)
            group.append(case)
    if not groups:
        raise UsageError("No case has a figure to export. trainmark report without --format says why.")
    series: dict[str, list[CaseResult]] = {}
    for group in groups:
        case = group[0]
        words = (case.framework, case.precision, case.batch_size and f"b{case.batch_size}")
        name = "_".join(safe_name(str(word)) for word in words if word) or "series"
        series[f"{name}_{len(series) + 1}" if name in series else name] = group
    return series if groups[1:] else {"": groups[0]}


def _may_join(case: CaseResult, group: list[CaseResult], needed: tuple[str, ...]) -> bool:
    def is_named_apart(other: CaseResult) -> bool:
        return any(getattr(case, name) != getattr(other, name) for name in needed)

    return all(scales_with(case, other) and is_named_apart(other) for other in group)


def safe_name(text: str) -> str:
    """Without underscores, which separate a name's fields."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:40] or "unknown"


def model_label(case: CaseResult, reference_name: str, series: str = "") -> str:
    """`reference_name` is the tool's own for ResNet-50 v1.5."""
    model = reference_name if case.model in (None, REFERENCE_MODEL) else safe_name(case.model or "")
    return f"{model}_{series}" if series else model
