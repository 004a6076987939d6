"""Gathering logged runs into cases."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from trainmark.analysis.checks import MAX_SPREAD
from trainmark.analysis.differences import settings_of
from trainmark.interop.log_parsing.log import RECIPE_SETTINGS
from trainmark.interop.mlperf.reader import mlperf_score_s
from trainmark.results.model import CaseResult
from trainmark.spec.outcome import OK
from trainmark.util.messages import Diagnostic, msg
from trainmark.workloads.imagenet import IMAGE_SIZE
from trainmark.workloads.registry import REFERENCE_WORKLOAD

_SAME_RUN_S = 0.003
_REPEAT_FOLDER = re.compile(r"^\d{1,3}$|(?:run|seed|repeat|trial)[-_]?\d+$", re.IGNORECASE)


@dataclass(frozen=True)
class LoggedCase(CaseResult):
    has_flagged_nodes: bool = False  # only --nodes says how many hosts it has
    has_any_model: bool = False  # its tool is not one for ResNet-50 in particular
    is_found_beside: bool = False  # its log was not named, but lies beside a file that was

    @property
    def is_reference_workload(self) -> bool:
        return super().is_reference_workload and not (self.has_any_model and self.model is None)


def gather(singles: Iterable[CaseResult]) -> list[CaseResult]:
    """Runs are repeats of one case if all that is known of them is alike, and they lie together."""
    groups: dict[object, list[CaseResult]] = {}
    records: set[object] = set()
    for single in _with_targets(_with_safe_nodes(list(singles))):
        identity = _identity(single)
        if not _is_second_record(single, identity, records):
            groups.setdefault(identity, []).append(single)
    return sorted(map(_merged, groups.values()), key=_order)


def _with_safe_nodes(singles: list[CaseResult]) -> list[CaseResult]:
    """Logs of several sizes may all be of one host, but hardly all of four. Nothing says which are."""

    def is_flagged(case: CaseResult) -> bool:
        return isinstance(case, LoggedCase) and case.has_flagged_nodes and case.nodes != 1

    flagged = {case.nodes for case in singles if is_flagged(case)}
    sizes = sorted({case.devices for case in singles if case.nodes in flagged and case.devices})
    if len(sizes) < 2:
        return singles
    cause = msg(
        "--nodes was not used, since logs of {} and {} devices would have as many hosts.", sizes[0], sizes[-1]
    )
    warning = Diagnostic("unknown_facts", cause, "Give --devices-per-node instead.")
    return [
        replace(case, nodes=None, warnings=[warning, *case.warnings]) if is_flagged(case) else case
        for case in singles
    ]


def _with_targets(singles: list[CaseResult]) -> list[CaseResult]:
    """A seed that diverged before its first evaluation still counts against its siblings' time to train."""

    def family(case: CaseResult) -> object:
        # A log's recipe is kept only if it has scores.
        settings = {name: value for name, value in case.settings.items() if name not in RECIPE_SETTINGS}
        return _identity(replace(case, target=None, settings=settings))

    trained = {family(case): case for case in reversed(singles) if case.target is not None}
    return [
        replace(case, target=sibling.target, settings=sibling.settings)
        if case.target is None and not case.runs[0].succeeded and (sibling := trained.get(family(case)))
        else case
        for case in singles
    ]


def _identity(case: CaseResult) -> object:
    path = Path(case.runs[0].source).absolute()
    folder = tuple(_REPEAT_FOLDER.sub("", part) for part in path.parent.parts)
    # Where the set-up is unknown, only names that differ in a last number stand for repeats.
    is_known = case.devices and case.batch_size
    name = None if is_known else re.sub(r"[-_.]\d{1,2}(?=(\.[a-z]+)*$)", "", path.name)
    return folder, name, frozenset((settings_of(case) | case.environment).items())


def _is_second_record(case: CaseResult, identity: object, records: set[object]) -> bool:
    """Some tools log a run twice: to the screen, and to a table or JSON. A first record joins `records`."""
    run = case.runs[0]
    is_data = ".json" in Path(run.source).suffixes or (isinstance(case, LoggedCase) and case.is_found_beside)
    window, total = (round((seconds or 0) / _SAME_RUN_S) for seconds in (run.window_s, run.total_s))
    near = itertools.product((window - 1, window, window + 1), (total - 1, total, total + 1))
    if any((identity, not is_data, times) in records for times in near):
        return True
    records.add((identity, is_data, (window, total)))
    return False


def _merged(group: list[CaseResult]) -> CaseResult:
    runs = [single.runs[0] for single in group]
    status = OK if any(run.succeeded for run in runs) else runs[-1].status
    case = replace(group[0], runs=runs, status=status, warnings=_run_warnings(group))
    return replace(case, warnings=case.warnings + _case_warnings(case), mlperf_score_s=mlperf_score_s(case))


def _run_warnings(group: list[CaseResult]) -> list[Diagnostic]:
    """A warning that only some runs have is given once, in the words of the first of them."""
    shared = [warning for warning in group[0].warnings if all(warning in each.warnings for each in group)]
    others: dict[str, list[tuple[str, Diagnostic]]] = {}
    for single in group:
        for warning in single.warnings:
            if warning not in shared:
                others.setdefault(warning.code, []).append((Path(single.runs[0].source).name, warning))
    for found in others.values():
        name, first = found[0]
        cause = msg("In {} of {} runs, as in {}: {}", len(found), len(group), name, first.cause)
        shared.append(replace(first, cause=cause))
    return shared


def _case_warnings(case: CaseResult) -> list[Diagnostic]:
    warnings = []
    if not case.is_reference_workload and (case.model or case.image_size not in (None, IMAGE_SIZE)):
        size = f"{case.image_size} px" if case.image_size else None
        workload = " at ".join(filter(None, [case.model, size]))
        cause = msg("This is {}, not {} at {} px.", workload, REFERENCE_WORKLOAD.title, IMAGE_SIZE)
        remedy = "Do not compare it with published figures."
        warnings.append(Diagnostic("nonstandard_workload", cause, remedy))
    if case.status == OK and (failed := [Path(run.source).name for run in case.runs if not run.succeeded]):
        cause = msg(
            "{:,} run(s) failed, such as {}, and the figure is from the others.", len(failed), failed[0]
        )
        warnings.append(Diagnostic("failed_runs", cause, "Find the cause before you trust it."))
    if case.statistics and (spread := case.statistics.spread or 0) > MAX_SPREAD:
        cause = msg("The fastest and the slowest run differ by {:.0%} of the median.", spread)
        warnings.append(Diagnostic("noisy_runs", cause, "Check that they are repeats of one case."))
    return warnings


def _order(case: CaseResult) -> tuple[object, ...]:
    return case.tool, case.framework or "", case.precision or "", case.batch_size or 0, case.devices or 0
