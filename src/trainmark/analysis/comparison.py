"""Pairing the cases of two results, and judging each pair."""

import statistics
from collections import Counter
from dataclasses import dataclass, field, replace

from trainmark.analysis.differences import Change, changed_kernels, changes, environment_of, settings_of
from trainmark.analysis.pairing import paired, pooled
from trainmark.analysis.ratios import INCONCLUSIVE, SLOWER, Ratio, ratio_of
from trainmark.analysis.triage import Triage, one_device_runs, triage
from trainmark.devices import device_kind
from trainmark.results.model import INCOMPLETE, CaseResult, Result, RunResult, Unread
from trainmark.spec.outcome import FAILED, OK, OUT_OF_MEMORY
from trainmark.util.units import counted

NOT_COMPARABLE = "not_comparable"
REGRESSION, NO_REGRESSION = "regression", "no_regression"
THROUGHPUT, TIME_TO_TARGET = "throughput", "time-to-target"
# Where these differ, the two sides did different work.
WORK = (
    *("model", "workload_fingerprint", "image_size", "data", "device_type", "nodes", "devices"),
    *("cores_per_device", "batch_size", "global_batch", "precision", "target", "data_set", "validation_set"),
    *("sequence_length", "accumulation_steps"),
)
_OF_THE_TARGET = {"target", "validation_set"}
_ALLOWED_WITH = {
    "data": ("data_set", "validation_set"),
    "batch_size": ("global_batch",),
    "devices": ("global_batch",),
}


@dataclass(frozen=True)
class Rules:
    threshold: float = 0.02
    confidence: float = 0.95  # that all the intervals hold at once
    metric: str = THROUGHPUT
    allowed: frozenset[str] = frozenset()  # those of WORK that may differ
    fail_on_inconclusive: bool = False

    def samples(self, case: CaseResult | None) -> list[float]:
        if case is None:
            return []
        if self.metric == THROUGHPUT:  # in the case's unit, since a longer sequence is more work
            return [each * case.unit.per_sample for each in case.throughputs]
        return case.over_runs(lambda run: run.time_to_target_s)

    def figure(self, case: CaseResult | None) -> float | None:
        return statistics.geometric_mean(samples) if (samples := self.samples(case)) else None

    def lost_runs(self, case: CaseResult | None) -> list[RunResult]:
        """Runs that gave no sample, so that the others look too good. Interrupted ones do not count."""
        if case is None:
            return []
        is_aimed = self.metric == TIME_TO_TARGET and case.target is not None
        return [
            run
            for run in case.runs
            if run.has_failed or (is_aimed and run.succeeded and not run.time_to_target_s)
        ]


@dataclass(frozen=True)
class Pair:
    """A case of each side, or of the only side that has it.

    Attributes:
        verdict: "faster", "slower", "same", "inconclusive", "failed" or "not_comparable".
        ratio: NEW's speed over BASE's, with its `value`, its `interval` and the `runs_needed` to settle it.
        reason: Why it has no ratio, or why its ratio settles nothing.
        settings, environment: What changed, each with its `name` and its `base` and `new` values.
        triage: With a ratio, each side's parts of a step, and its memory, clocks and power.
    """

    base: CaseResult | None
    new: CaseResult | None
    verdict: str = NOT_COMPARABLE
    ratio: Ratio | None = None
    reason: str | None = None
    settings: list[Change] = field(default_factory=list)
    environment: list[Change] = field(default_factory=list)
    triage: Triage | None = None

    @property
    def case(self) -> CaseResult:
        case = self.new or self.base
        assert case is not None
        return case


@dataclass(frozen=True)
class Comparison:
    rules: Rules
    pairs: list[Pair]
    unread: tuple[list[Unread], list[Unread]]  # of BASE, and of NEW

    def having(self, *verdicts: str) -> list[Pair]:
        return [pair for pair in self.pairs if pair.verdict in verdicts]

    @property
    def has_verdicts(self) -> bool:
        return any(pair.verdict != NOT_COMPARABLE for pair in self.pairs)

    @property
    def regressions(self) -> list[Pair]:
        """The cases that became slower, or that fail only in NEW."""
        return self.having(SLOWER, FAILED)

    @property
    def unsettled(self) -> list[Pair]:
        """Cases of the base that may have regressed unseen."""
        return [pair for pair in self.having(INCONCLUSIVE, NOT_COMPARABLE) if self.rules.samples(pair.base)]

    @property
    def has_gaps(self) -> bool:
        """Whether a side did not finish a case, or a case of the base was not compared."""
        statuses = {case.status for pair in self.pairs for case in (pair.base, pair.new) if case}
        is_finished = statuses <= {OK, OUT_OF_MEMORY}
        return not is_finished or any(pair.verdict == NOT_COMPARABLE for pair in self.unsettled)

    @property
    def broken_sides(self) -> list[str]:
        """Those with a failed run or a damaged result, whose other figures cannot be trusted."""
        sides = {"BASE": [pair.base for pair in self.pairs], "NEW": [pair.new for pair in self.pairs]}
        return [
            side
            for (side, cases), unread in zip(sides.items(), self.unread, strict=True)
            if any(case and case.is_broken for case in cases) or any(each.has_runs for each in unread)
        ]

    @property
    def passed(self) -> bool:
        """Whether `trainmark compare` exits with 0."""
        has_failed = (
            self.regressions or self.broken_sides or (self.rules.fail_on_inconclusive and self.unsettled)
        )
        return self.has_verdicts and not has_failed

    @property
    def outcome(self) -> str:
        """One of "regression", "no_regression", "inconclusive", "incomplete" and "not_comparable"."""
        if self.regressions:
            return REGRESSION
        if not self.has_verdicts:
            return NOT_COMPARABLE
        if self.broken_sides or self.has_gaps or any(self.unread):
            return INCOMPLETE
        return INCONCLUSIVE if self.having(INCONCLUSIVE) else NO_REGRESSION


def compare(base: Result, new: Result, rules: Rules) -> Comparison:
    pairs = [_examine(*cases, rules) for cases in paired(pooled(base.cases), pooled(new.cases), _work(rules))]
    # Bonferroni's correction: the tests share one chance of error.
    tests = sum(
        pair.reason is None and min(len(rules.samples(pair.base)), len(rules.samples(pair.new))) > 1
        for pair in pairs
    )
    error_rate = (1 - rules.confidence) / max(tests, 1)
    judged = [pair if pair.reason else _judge(pair, rules, error_rate) for pair in pairs]
    alone = one_device_runs(base.cases + new.cases)
    triaged = [
        replace(pair, triage=triage(pair.base, pair.new, alone))
        if pair.ratio and pair.base and pair.new
        else pair
        for pair in judged
    ]
    return Comparison(rules, triaged, (base.unread, new.unread))


def with_implied(allowed: frozenset[str]) -> frozenset[str]:
    return allowed.union(*(_ALLOWED_WITH.get(name, ()) for name in allowed))


def _work(rules: Rules) -> set[str]:
    return set(WORK) - with_implied(rules.allowed) - (_OF_THE_TARGET if rules.metric == THROUGHPUT else set())


def _examine(base: CaseResult | None, new: CaseResult | None, rules: Rules) -> Pair:
    """The pair has a reason unless it can be judged."""
    if base is None or new is None:
        return Pair(base, new, reason=f"Only {'BASE' if base else 'NEW'} has it.")

    def changed(before: dict[str, str], after: dict[str, str]) -> list[Change]:
        # What one tool records and the other does not has not changed.
        return [each for each in changes(before, after) if base.tool == new.tool or (each.base and each.new)]

    is_vague = not all(case.devices and case.batch_size for case in (base, new))
    settings = changed(settings_of(base, is_vague), settings_of(new, is_vague)) + changed_kernels(base, new)
    pair = Pair(base, new, settings=settings, environment=changed(environment_of(base), environment_of(new)))
    if base.unit.counts_tokens != new.unit.counts_tokens:
        return replace(pair, reason=f"BASE is measured in {base.unit.label}, and NEW in {new.unit.label}.")
    # On a GPU the cores are part of the host, and on a CPU they are the device.
    work = _work(rules) - ({"cores_per_device"} if device_kind(base.device_type).is_accelerator else set())
    if other_work := [each for each in settings if each.name in work and each.base and each.new]:
        listed = ", ".join(f"{each.name} ({each.base} and {each.new})" for each in other_work)
        names = ",".join(each.name for each in other_work)
        return replace(pair, reason=f"They differ in {listed}. To compare them anyway, add --allow {names}.")
    figure = "throughput" if rules.metric == THROUGHPUT else "time to the target"
    if not rules.samples(base):
        return replace(pair, reason=f"BASE has no {figure}.")
    if failures := _added_failures(base, new):
        first = failures[0]
        share = f", {len(failures)} of {len(new.runs)} runs failed" if rules.samples(new) else ""
        return replace(
            pair, verdict=FAILED, reason=f"It ran in BASE. In NEW{share}: {first.message or first.status}"
        )
    if rules.metric == TIME_TO_TARGET and new.has_missed_target:
        return replace(pair, verdict=FAILED, reason="NEW did not reach the target.")
    return pair if rules.samples(new) else replace(pair, reason=f"NEW has no {figure}.")


def _added_failures(base: CaseResult, new: CaseResult) -> list[RunResult]:
    """NEW's failed runs, but for a kind of failure that is at least as common in BASE."""
    before, after = (Counter(run.code for run in case.runs if run.has_failed) for case in (base, new))
    ended = [sum(run.succeeded or run.has_failed for run in case.runs) for case in (base, new)]
    return [
        run for run in new.runs if run.has_failed and after[run.code] * ended[0] > before[run.code] * ended[1]
    ]


def _judge(pair: Pair, rules: Rules, error_rate: float) -> Pair:
    power = 1 if rules.metric == THROUGHPUT else -1
    base, new = ([sample**power for sample in rules.samples(case)] for case in (pair.base, pair.new))
    ratio = ratio_of(base, new, rules.threshold, error_rate)
    lost = {"BASE": rules.lost_runs(pair.base), "NEW": rules.lost_runs(pair.new)}
    # Leaving out BASE's seeds that never reached the target would make NEW look slower than it is.
    is_slower = ratio.verdict == SLOWER and (rules.metric == THROUGHPUT or not lost["BASE"])
    if is_slower or not any(lost.values()):
        return replace(pair, verdict=ratio.verdict, ratio=ratio)
    causes = [
        f"The ratio leaves out {counted(len(runs), 'run')} of {side}: {_cause(runs[0])}"
        for side, runs in lost.items()
        if runs
    ]
    return replace(pair, verdict=INCONCLUSIVE, ratio=ratio, reason=" ".join(causes))


def _cause(run: RunResult) -> str:
    return "It has no time to the target." if run.succeeded else run.message or f"{run.status}."
