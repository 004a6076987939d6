"""Where a page's figures come from, and how to get them again."""

import shlex
from collections import Counter

from trainmark.report.labels import (
    describe_dates,
    describe_network,
    describe_step,
    describe_tags,
    describe_versions,
    describe_workload,
    distinct,
)
from trainmark.report.naming import Row, cases_having, data_name
from trainmark.report.pages.blocks import Block, Column, Command, Facts, Table
from trainmark.report.pages.words import Words
from trainmark.results.model import CaseResult
from trainmark.spec.job import Case
from trainmark.workloads.base import Family
from trainmark.workloads.registry import model_title


def subtitle(cases: list[CaseResult], say: Words) -> str:
    tools = distinct(case.tool for case in cases if not case.spec)
    others = list(filter(None, map(_other_model, cases)))
    is_one_step = len({describe_step(spec) for spec in others}) == 1  # or the tables tell them apart
    facts = [
        distinct(model_title(case.model) for case in cases if case.model and not _other_model(case)),
        distinct((say.text(describe_workload(spec)) for spec in others), "; "),
        distinct((say.text(describe_step(spec)) for spec in others), "; ") if is_one_step else "",
        distinct(case.device_name for case in cases) if all(case.device_name for case in cases) else "",
        distinct(data_name(case.data, say) for case in cases),
        say("read from logs of {}", tools) if tools else "",
        say.text(describe_versions(cases)),
        say.text(describe_dates(cases)),
    ]
    return " · ".join(filter(None, facts))


def _other_model(case: CaseResult) -> Case | None:
    """A ResNet's name says all, and other models need describing."""
    return case.spec if case.spec and case.spec.family is not Family.RESNET else None


def environment(rows: list[Row], say: Words) -> list[Block]:
    def machine(case: CaseResult) -> dict[str, str]:
        hosts = {"host": ", ".join(case.hosts)} if case.hosts else {}
        device = {"device_name": case.device_name} if case.device_name else {}
        network = describe_network(case.successful_records) if case.spec else ""
        facts = {"date": describe_dates([case]), "tags": describe_tags(case.tags)}
        facts |= device | case.environment | hosts | {"transport": network}
        return {name: value for name, value in facts.items() if value}

    facts = _merged([machine(row.case) for row in rows], say)
    settings = _merged([row.case.settings for row in rows], say)
    blocks: list[Block] = [Facts(facts) if facts else say("The logs do not record it.")]
    if settings:
        names = Column(say("setting"), list(settings), is_text=True)
        values = Column(say("value"), list(settings.values()), is_text=True)
        blocks.append(Table([names, values], folded_title=say("Every setting")))
    return blocks


def _merged(by_case: list[dict[str, str]], say: Words) -> dict[str, str]:
    """A value names its cases, unless all have it."""
    values: dict[str, list[str]] = {}
    counts = Counter(fact for facts in by_case for fact in facts.items())
    for (name, value), cases in cases_having([facts.items() for facts in by_case], say).items():
        is_shared = counts[name, value] == len(by_case)
        values.setdefault(say.name(name), []).append(value if is_shared else f"{value} ({cases.lower()})")
    return {name: "; ".join(each) for name, each in values.items()}


def commands(cases: list[CaseResult], report_command: list[str], say: Words) -> list[Block]:
    reporting = shlex.join(report_command)
    measuring = dict.fromkeys(shlex.join(case.command) for case in cases if case.command)
    measuring.pop(reporting, None)
    again = [say("To measure again, with a new folder for any --out:")] if measuring else []
    return [*again, *map(Command, measuring), say("This report was made by:"), Command(reporting)]
