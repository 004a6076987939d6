"""From the measurements that count to the verdict."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from trainmark import __version__
from trainmark.analysis.accept.figures import judge_figures
from trainmark.results.acceptance import Acceptance, EarlierFailure
from trainmark.results.acceptance_store import AcceptanceStore
from trainmark.runners.accept.check import Check, Evidence
from trainmark.runners.accept.preflight import PREFLIGHT
from trainmark.spec.acceptance import CRITERIA, FAIL, NOT_TESTED, Criteria, Measurement, Row
from trainmark.spec.cluster import KUBERNETES
from trainmark.util.files import hashable
from trainmark.util.messages import join, msg

_MOST_REASONS = 3


@dataclass
class Judge:
    store: AcceptanceStore
    checks: Sequence[Check]  # with the preflight first
    hosts: list[str]
    criteria: Criteria
    level: str
    launcher: str
    chosen: set[str]  # the names of the checks that this invocation runs
    versions: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    _judged: dict[str, tuple[int, list[Row]]] = field(default_factory=dict)  # with its count of measurements

    def evidence(self, check: Check) -> Evidence:
        return Evidence(*self.store.split(check.name, self.hosts, check.scope == "host"), self.criteria)

    def rows(self) -> list[Row]:
        unfit = {row.host for row in self._found(PREFLIGHT) if row.status == FAIL}
        return [replace(row, check=check.name) for check in self.checks for row in self._rows(check, unfit)]

    def verdict(self, is_complete: bool) -> Acceptance:
        rows, store = self.rows(), self.store
        if is_complete and store.verdicts_before_repairs:
            rows = _keep_uncleared(rows, store.verdicts_before_repairs[-1].failures)
        counted = [each for check in self.checks for each in self.evidence(check).measurements]
        row_titles = {name: title for check in self.checks for name, title in check.row_titles.items()}
        metrics = [metric for check in self.checks for metric in check.metrics]
        row_titles |= {metric.name: metric.title for metric in metrics}
        titles = {check.name: check.title for check in self.checks}
        drained = draining_rows(rows, self.hosts)
        return Acceptance(
            passed=is_complete and not any(row.status == FAIL for row in rows),
            complete=is_complete,
            drain=list(drained),
            drain_reasons={host: _reasons(own, titles | row_titles) for host, own in drained.items()},
            drain_commands=[self._drain_command(host, own) for host, own in drained.items()],
            checks=rows,
            started=store.invocations[min(store.invocations)].started,
            ended=max((each.ended for each in counted), default=store.current.started),
            level=self.level,
            hosts=self.hosts,
            launcher=self.launcher,
            command=store.current.command,
            version=__version__,
            criteria=self.criteria,
            titles=titles,
            row_titles=titles | row_titles,
            units={metric.name: metric.unit for metric in metrics if metric.name in self.criteria.minimums},
            versions=self.versions,
            tags=self.tags,
            soak_cycles=max((each.cycle for each in counted), default=0),
            retested=store.current.retested if store.current.round > 1 else [],
            earlier_failures=[
                EarlierFailure(each.ended, row)
                for each in store.verdicts_before_repairs
                for row in each.failures
            ],
            warnings=list(dict.fromkeys(warning for each in counted for warning in each.warnings)),
            inventories=list({one.host: one for each in counted for one in each.inventories}.values()),
            measurement_count=len(store.measurements),
            **_latest_curves_and_links(counted),
        )

    def _found(self, check: Check) -> list[Row]:
        """Every save judges all checks, and only one has anything new."""
        count = sum(each.check == check.name for each in self.store.measurements)
        if self._judged.get(check.name, (None,))[0] != count:
            self._judged[check.name] = count, self._judge(check)
        return self._judged[check.name][1]

    def _judge(self, check: Check) -> list[Row]:
        evidence = self.evidence(check)
        rows = [row for each in evidence.measurements for row in each.rows]
        rows += judge_figures(evidence.measurements, self.criteria)
        rows += check.judge(evidence) if check.judge and evidence.measurements else []
        # Of a test that ran several times, every failure stays, and otherwise the last word.
        failures = {hashable(row): row for row in rows if row.status == FAIL}
        failed = set(map(_subject, failures.values()))
        others = {(_subject(row), row.status): row for row in rows if _subject(row) not in failed}
        return [*failures.values(), *others.values()]

    def _rows(self, check: Check, unfit: set[str | None]) -> Iterator[Row]:
        """Also says what is missing, so that no host and no criterion passes by silence."""
        rows, measurements = self._found(check), self.evidence(check).measurements
        yield from rows
        told, measured = {row.host for row in rows}, {name for each in measurements for name in each.hosts}
        for host in self.hosts:
            if host in told or (rows and host in measured and check.scope != "host" and host not in unfit):
                continue
            if host in unfit:
                reason = msg("The host failed the preflight, or was lost.")
            elif check.name not in self.chosen:
                reason = msg("--checks left it out.")
            elif measurements and check.scope == "healthy" and host not in measured:
                reason = msg("The host was left out, since it had failed another check.")
            else:
                reason = msg("The check gave no result." if host in measured else "The check has not run.")
            yield Row(check.name, host, None, NOT_TESTED, reason)
        for metric in check.metrics:
            if limit := self.criteria.minimums.get(metric.name):
                judged = {row.host for row in rows if (row.name, row.basis) == (metric.name, CRITERIA)}
                reason = msg("It was not measured, and {} asks for it.", limit.source)
                for place in [None] if metric.of == "cluster" else self.hosts:
                    if place not in judged:
                        row = Row(metric.name, place, None, FAIL, reason, CRITERIA, unit=metric.unit)
                        yield replace(row, limit=limit.minimum, source=limit.source, drains=False)

    def _drain_command(self, host: str, rows: list[Row]) -> str:
        node = host.rpartition("@")[2]
        if self.launcher == KUBERNETES:
            return shlex.join(["kubectl", "cordon", node])
        reason = f"trainmark accept: {', '.join(dict.fromkeys(row.name for row in rows))}"
        return f"scontrol update NodeName={shlex.quote(node)} State=DRAIN Reason={shlex.quote(reason)}"


def draining_rows(rows: list[Row], hosts: list[str]) -> dict[str, list[Row]]:
    """By host, in their order."""
    found: dict[str | None, list[Row]] = {}
    for row in rows:
        if row.status == FAIL and row.drains:
            found.setdefault(row.host, []).append(row)
    return {host: found[host] for host in hosts if host in found}


def _keep_uncleared(rows: list[Row], earlier: list[Row]) -> list[Row]:
    """Only a test clears a host that was to be drained. A criterion is the user's to withdraw."""
    uncleared = {(row.name, row.host) for row in earlier if row.host and row.drains and row.basis != CRITERIA}
    uncleared -= {(row.name, row.host) for row in rows if row.status != NOT_TESTED}
    said = msg("It failed before the repair, and could not be tested after it.")
    return [
        replace(row, status=FAIL, reason=join(" ", [said, row.reason]), drains=True)
        if (row.name, row.host) in uncleared
        else row
        for row in rows
    ]


def _subject(row: Row) -> tuple[object, ...]:
    return row.name, row.host, row.device, row.peer, row.basis, row.conditions


def _reasons(rows: list[Row], titles: dict[str, str]) -> str:
    first = list({row.name: row for row in reversed(rows)}.values())[::-1]
    parts = [
        msg("{}: {}", msg(titles.get(row.name, row.name)), row.reason)
        if row.device is None
        else msg("{} (device {}): {}", msg(titles.get(row.name, row.name)), row.device, row.reason)
        for row in first[:_MOST_REASONS]
    ]
    more = len(first) - _MOST_REASONS
    return join(" ", [*parts, msg("{} more test(s) failed.", more) if more > 0 else None])


def _latest_curves_and_links(measurements: list[Measurement]) -> dict[str, list]:  # type: ignore[type-arg]
    curves = {(one.collective, one.scope, *one.hosts): one for each in measurements for one in each.curves}
    links = {(one.name, one.host, one.peer): one for each in measurements for one in each.links}
    return {"curves": list(curves.values()), "links": list(links.values())}
