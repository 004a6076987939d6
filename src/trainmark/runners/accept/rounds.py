"""Running whatever checks a round still lacks, with second tries and a soak."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from trainmark.analysis.accept.figures import judge_figures
from trainmark.results.acceptance import Acceptance
from trainmark.results.acceptance_store import AcceptInvocation
from trainmark.runners.accept import preflight
from trainmark.runners.accept.check import Check
from trainmark.runners.accept.fleet import Fleet
from trainmark.runners.accept.mpirun import launches, restart_in_parts
from trainmark.runners.accept.verdict import Judge, draining_rows
from trainmark.spec.acceptance import FAIL, Measurement, Row
from trainmark.spec.cluster import MPI, name_some
from trainmark.util.output import print_note
from trainmark.util.units import counted, format_duration


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass
class Round:
    fleet: Fleet
    judge: Judge
    soak_s: float  # 0 unless it is a soak
    _lost: set[str] = field(default_factory=set)
    _launches: Iterator[int] = field(default_factory=launches)

    def complete(self, started: str, command: list[str], surveyed: Measurement) -> Acceptance:
        """`surveyed` is the preflight's. An interruption gives a verdict too, which says so."""
        store, is_complete = self.judge.store, False
        self.fleet.has_load = any(each.runs_ranks for each in self._checks)
        has_ended = self._begin(AcceptInvocation(started, command, 1, self.judge.hosts, []), surveyed)
        with contextlib.suppress(KeyboardInterrupt):
            if not has_ended or self._has_work():
                self._add(preflight.PREFLIGHT, surveyed)
                store.save(self.judge.verdict(is_complete=False))
                self._run_all()
            is_complete = True
        store.save(verdict := self.judge.verdict(is_complete))
        return verdict

    def _begin(self, invocation: AcceptInvocation, surveyed: Measurement) -> bool:
        """Goes on with the last round, or begins one after a repair. Returns whether this one has ended."""
        store = self.judge.store
        if not store.invocations:
            store.begin(invocation)
            return False
        last, has_ended = store.current, bool(store.last_verdict and store.last_verdict.complete)
        failures = [row for row in (*self.judge.rows(), *surveyed.rows) if row.status == FAIL]
        failed = {row.host for row in failures}
        by_host = {each.name for each in self.judge.checks if each.scope == "host"}
        if any(row.check in by_host and not row.host for row in failures):  # or nothing would run it again
            failed.update(last.hosts)
        if has_ended and (failed or set(last.hosts) != set(invocation.hosts)):
            sound = set(last.hosts) - failed
            retested = [name for name in invocation.hosts if name not in sound]
            store.begin(replace(invocation, round=last.round + 1, retested=retested))
            return False
        store.begin(replace(invocation, round=last.round, retested=last.retested))
        return has_ended

    @property
    def _checks(self) -> list[Check]:
        return [each for each in self.judge.checks[1:] if each.name in self.judge.chosen]

    def _run_all(self) -> None:
        around = [each for each in self._checks if each.surrounds_load]
        repeated = [each for each in self._checks if each.is_in_soak]
        for check in (*self._checks, *around):
            self._run(check)
        while self._soak_goes_on():
            self.fleet.cycle = self._last_cycle() + 1
            if not any(self._lacking(each, self._candidates(each)) for each in repeated):
                return
            left = format_duration(max(0.0, self._soak_left_s()))
            print_note(f"Soak cycle {self.fleet.cycle}, with {left} left")
            for check in (*repeated, *around):
                self._run(check)

    def _has_work(self) -> bool:
        return self._soak_goes_on() or any(
            self._lacking(each, self._candidates(each)) for each in self._checks
        )

    def _add(self, check: Check, measurement: Measurement) -> None:
        self.judge.store.add(replace(measurement, check=check.name, cycle=self.fleet.cycle, ended=now()))

    def _run(self, check: Check) -> None:
        candidates = self._candidates(check)
        hosts = candidates if check.surrounds_load else self._lacking(check, candidates)
        before = {each.name for each in self.judge.checks[: self.judge.checks.index(check)]}
        self.fleet.drained = set(draining_rows([r for r in self.judge.rows() if r.check in before], hosts))
        if hosts:
            print_note(f"{check.title}: {counted(len(hosts), 'host')}")
            # What went wrong under load stays until there is load again, so an idle reading only adds to it.
            only_adds = check.surrounds_load and not self.fleet.has_load and self._was_loaded()
            self._measure(check, hosts, lambda names: check.measure(self.fleet, names), only_adds)
        if suspects := self._suspects(check):
            named = self.fleet.alive(dict.fromkeys(row.host for row in suspects if row.host))
            print_note(f"{check.title}: measuring {name_some(named) or 'the cluster'} again")

            def again(names: list[str]) -> Measurement:
                if check.measure_again:
                    return check.measure_again(self.fleet, suspects)
                return check.measure(self.fleet, names)

            self._measure(
                check, named if check.scope == "host" else self.fleet.alive(candidates), again, True
            )
        self.judge.store.save(self.judge.verdict(is_complete=False))

    def _measure(
        self,
        check: Check,
        hosts: list[str],
        measure: Callable[[list[str]], Measurement],
        is_retry: bool = False,
    ) -> None:
        while hosts:
            began = time.monotonic()
            found = replace(measure(hosts), hosts=hosts, is_retry=is_retry, seconds=time.monotonic() - began)
            spoilt = self._note_lost_hosts(check)
            if not (check.runs_ranks and spoilt.intersection(hosts)):
                self._add(check, found)
                return
            # What a lost host spoilt starts again without it. Only wrong results are kept.
            again = [name for name in hosts if name in spoilt or check.scope != "host"]
            if whole := set(hosts).difference(again):
                self._add(check, found.of_hosts(whole))
            part = found.of_hosts(set(again))
            failures = [row for row in part.rows if row.status == FAIL and not row.code]
            self._add(check, Measurement(rows=failures, hashes=part.hashes, hosts=again, is_retry=True))
            hosts = self.fleet.alive(again)

    def _note_lost_hosts(self, check: Check) -> set[str]:
        """Returns those whose agents have ended since the last call."""
        cluster = self.fleet.cluster
        known = [host for host in cluster.named(list(self.fleet.records)) if host.name not in self._lost]
        ended = dead = [host for host in known if host.failure()]
        rows = []
        if ended and cluster.options.launcher == MPI:
            cause, launchers = ended[0].failure() or "", {host.launcher for host in ended}
            ended = [host for host in known if host.launcher in launchers]
            if ended[1:]:
                restart_in_parts(cluster, ended, self._launches)
            dead = [host for host in ended if host.failure()]
            rows = [] if dead else [preflight.lost_by_mpirun(check, cause)]
        rows += [preflight.lost(host, check) for host in dead]
        for row in rows:
            print_note(f"{row.host or 'The cluster'}: {row.reason}")
        self._lost.update(host.name for host in dead)
        if rows:
            self._add(preflight.PREFLIGHT, Measurement(rows=rows, hosts=[host.name for host in dead]))
        return {host.name for host in ended}

    def _candidates(self, check: Check) -> list[str]:
        self._note_lost_hosts(check)
        hosts = self.fleet.alive(self.fleet.fit if check.runs_ranks else self.fleet.records)
        if check.scope == "healthy":
            drained = draining_rows(self.judge.rows(), hosts)
            healthy = [name for name in hosts if name not in drained]
            return healthy if healthy[1:] else hosts
        return hosts

    def _lacking(self, check: Check, candidates: list[str]) -> list[str]:
        own = [each for each in self._of_this_round(check) if not each.is_retry]
        done = {name for each in own if each.cycle == self.fleet.cycle for name in each.hosts}
        if check.scope != "host":
            return [] if done.issuperset(candidates) else candidates
        earlier = [each for each in self.judge.evidence(check).measurements if not each.is_retry]
        standing = {name for each in earlier for name in each.hosts} - set(self.judge.store.current.retested)
        if self.fleet.cycle:  # a soak goes on with the hosts that this round tests
            standing -= {name for each in own for name in each.hosts}
        return [name for name in candidates if name not in done and name not in standing]

    def _suspects(self, check: Check) -> list[Row]:
        """The figures that fall short, and have had no second try."""
        own = [each for each in self.judge.evidence(check).measurements if each.cycle == self.fleet.cycle]
        retried = {name for each in own if each.is_retry and each.seconds for name in each.hosts}
        alive: set[str | None] = {None, *self.fleet.alive(self.fleet.fit)}
        rows = [
            row for row in judge_figures(own, self.judge.criteria) if row.status == FAIL and not row.tries
        ]
        if check.scope != "host" and retried:
            return []
        return [row for row in rows if row.host in alive and row.host not in retried]

    def _of_this_round(self, check: Check | None = None) -> list[Measurement]:
        store = self.judge.store
        own = (each for each in store.measurements if not check or each.check == check.name)
        return [each for each in own if store.round_of(each) == store.current.round]

    def _was_loaded(self) -> bool:
        loads = {each.name for each in self.judge.checks if each.runs_ranks}
        return any(each.check in loads for each in self.judge.store.measurements)

    def _last_cycle(self) -> int:
        return max((each.cycle for each in self._of_this_round()), default=0)

    def _soak_goes_on(self) -> bool:
        return bool(self.soak_s) and (self._soak_left_s() > 0 or not self._last_cycle())

    def _soak_left_s(self) -> float:
        return self.soak_s - sum(each.seconds for each in self._of_this_round())
