"""Reading `dcgmi diag -j`, of DCGM 2 to 4."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trainmark.spec.acceptance import FAIL, NOT_TESTED, PASS, Row
from trainmark.spec.cluster import name_some
from trainmark.spec.health import DcgmOutput
from trainmark.util.messages import join, msg

NAME = "dcgm"
_ROOTS = ("DCGM Diagnostic", "DCGM GPU Diagnostic")  # from version 4 on, and before it
_CONFIG_SEVERITY = 5  # DCGM_ERROR_CONFIG
# Before errors had a severity, these tests stood for the software's setup.
_SETUP_TESTS = re.compile(r"list$|Library|Permissions|Persistence|Environment|Graphics Processes")
_MAX_TEXT = 300
_MOST_STARTS = 20  # of what may be the document, among other output


@dataclass(frozen=True)
class _Result:
    test: str
    status: str
    entity: str
    messages: list[str]
    severities: list[int]


def judge_dcgm(host: str, level: int, output: DcgmOutput) -> list[Row]:
    def untested(reason: str) -> list[Row]:
        return [Row(NAME, host, None, NOT_TESTED, reason)]

    if output.exit_status is None:
        return untested(msg("dcgmi is not installed. Install NVIDIA's DCGM to add its diagnosis."))
    if output.timed_out:
        return untested(msg("`dcgmi diag -r {}` did not end in time, and was stopped.", level))
    document = _find_document(output.text)
    try:
        results = list(_results(document))
    except (AttributeError, KeyError, TypeError):
        results = []
    tests: dict[str, list[_Result]] = {}
    for result in results:
        tests.setdefault(result.test, []).append(result)
    failed = {name: [one for one in each if one.status == "fail"] for name, each in tests.items()}
    if any(failed.values()):
        return [_failure(host, level, each) for each in failed.values() if each]
    passed = [name for name, each in tests.items() if any(one.status in ("pass", "warn") for one in each)]
    is_understood = all(each.status in ("pass", "warn", "skip", "not run") for each in results)
    if output.exit_status or document.get("runtime_error") or not passed or not is_understood:
        said = _short(str(document.get("runtime_error") or output.text)) or msg("nothing")
        reason = msg("`dcgmi diag -r {}` gave no verdict. Its exit status was {}.", level, output.exit_status)
        return untested(join(" ", [reason, msg("It said: {}", said)]))
    skipped = [name for name, each in tests.items() if any(one.status in ("skip", "not run") for one in each)]
    warnings = _messages([each for each in results if each.status in ("pass", "warn")])
    reasons = [
        msg("`dcgmi diag -r {}` passed {}.", level, name_some(passed, 20)),
        msg("It skipped {}.", name_some(skipped, 20)) if skipped else None,
        msg("It said: {}", warnings) if warnings else None,
    ]
    return [Row(NAME, host, None, PASS, join(" ", reasons))]


def _failure(host: str, level: int, results: list[_Result]) -> Row:
    """DCGM numbers the GPUs in its own way, so the reason names them, and not the row."""
    test, severities = results[0].test, {one for each in results for one in each.severities}
    is_setup = severities == {_CONFIG_SEVERITY} if severities else bool(_SETUP_TESTS.search(test))
    entities, said = [each.entity for each in results if each.entity], _messages(results)
    where = msg(" ({})", name_some(entities)) if entities else ""
    reason = msg("`dcgmi diag -r {}` failed its test {}{}.", level, test, where)
    reason = join(" ", [reason, msg("It said: {}", said) if said else None])
    return Row(NAME, host, None, FAIL, reason, conditions=test, drains=not is_setup)


def _find_document(text: str) -> dict[str, Any]:
    """Complaints may come before it, and after it."""
    for _, start in zip(range(_MOST_STARTS), re.finditer(r"^\{", text, re.M), strict=False):
        try:
            document = json.JSONDecoder().raw_decode(text, start.start())[0]
        except (ValueError, RecursionError):
            continue
        if found := next((document[root] for root in _ROOTS if isinstance(document.get(root), dict)), None):
            return dict(found)
    return {}


def _results(document: dict[str, Any]) -> Iterator[_Result]:
    for category in filter(None, document.get("test_categories") or []):
        for test in filter(None, category.get("tests") or []):
            for result in filter(None, [*(test.get("results") or []), test.get("test_summary")]):
                warnings = result.get("warnings") or []
                warnings = warnings if isinstance(warnings, list) else [warnings]
                number = next(
                    (result[key] for key in ("entity_id", "gpu_id", "gpu_ids") if key in result), None
                )
                yield _Result(
                    str(test["name"]),
                    str(result["status"]).lower(),
                    "" if number is None else f"{result.get('entity_group', 'GPU')} {number}",
                    [str(each.get("warning", "") if isinstance(each, dict) else each) for each in warnings],
                    [each["error_severity"] for each in warnings if _has_severity(each)],
                )


def _has_severity(warning: Any) -> bool:
    return isinstance(warning, dict) and isinstance(warning.get("error_severity"), int)


def _messages(results: list[_Result]) -> str:
    return _short(" ".join(dict.fromkeys(text for each in results for text in each.messages)))


def _short(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _MAX_TEXT else f"{line[:_MAX_TEXT]}…"
