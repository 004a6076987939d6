"""Judging cases against the user's minimums."""

from collections.abc import Iterator

from trainmark.analysis.scaling import is_base
from trainmark.results.model import CaseResult, Verdict


def judge(cases: list[CaseResult]) -> Iterator[Verdict]:
    for number, case in enumerate(cases, 1):
        if case.goal and case.goal.min_rate is not None:
            yield Verdict(number, "images_per_second", case.goal.min_rate, case.images_per_second)
        if case.goal and case.goal.min_efficiency is not None and not is_base(case):
            yield Verdict(number, "efficiency", case.goal.min_efficiency, case.efficiency)
