"""Finding the base of a speed-up, in time that grows with the number of cases.

It is the same case on one device, or where there is none, on the smallest topology.
"""

import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainmark.analysis.checks import MAX_SPREAD
from trainmark.results.model import CaseResult, Result, ScalingBase
from trainmark.spec.outcome import OUT_OF_MEMORY
from trainmark.util.messages import Diagnostic, join, msg

# Noise and caches explain a little over 100 %. Much more shows that the base is another system.
MAX_USUAL_EFFICIENCY = 1.05
MAX_EFFICIENCY = 1.25
WARNING_CODES = ("implausible_speedup", "unlike_hosts", "unconfirmed_base")

_ALWAYS_ALIKE = ("tool", "framework", "batch_size", "precision")
_ALIKE_IF_KNOWN = ("model", "image_size", "data", "device_name")
# By default these follow from a sweep's largest number of GPUs, so two sweeps differ in them.
_PER_DEVICE_RESOURCES = ("cores_per_device", "workers")
# In a folder's name: 4n8g, N1C8, 8gpus, GPUx8, 8xA100, run2, or a bare number.
_SIZE_OR_REPEAT = re.compile(
    r"(?<![a-z0-9])(\d+n\d+g|n\d+c\d+|\d+[-_]?(gpu|device|node|host|card)s?|\d{1,2}x"
    r"|(gpu|device|node|host|card|run|seed|repeat|trial)s?[-_x]?\d+)[-_]?|^\d{1,3}$"
)


def scales_with(case: CaseResult, other: CaseResult) -> bool:
    """Whether the two differ only in their devices and hosts, as far as both are known."""
    if case.has_implausible_speedup != other.has_implausible_speedup:
        return False
    if case.spec and other.spec:
        this, that = case.spec, other.spec
        if case.origin != other.origin and this.devices != that.devices and this.device_kind.is_accelerator:
            that = replace(that, **{name: getattr(this, name) for name in _PER_DEVICE_RESOURCES})
        if (this.devices == 1) != (that.devices == 1):  # one device shards nothing, whatever it was asked
            that = replace(that, sharding=this.sharding)
        is_alike = (case.batch_size, case.device_name) == (other.batch_size, other.device_name)
        return is_alike and this.scales_with(that)
    if _always_alike(case) != _always_alike(other):
        return False
    # One log of a series may lack the header that another has.
    mine, theirs = _known_facts(case), _known_facts(other)
    return all(mine[name] == theirs[name] for name in mine.keys() & theirs.keys())


def is_base(case: CaseResult) -> bool:
    """Whether scaling starts from it, so that its own efficiency says nothing."""
    return case.devices == 1 or bool(case.base and _size(case.base) == _size(case))


def _size(case: CaseResult | ScalingBase) -> tuple[int, int]:
    return case.devices or 0, case.nodes or 1


def _fits(case: CaseResult) -> bool:
    """One that cannot fit is passed over as a base. One that failed, or is still to run, keeps its place."""
    return bool(case.images_per_second) or case.status != OUT_OF_MEMORY


def differ_in_sharding(case: CaseResult, other: CaseResult) -> bool:
    """Of several one-device cases that scale with a case, that with its own sharding is preferred."""
    return case.settings.get("sharding") != other.settings.get("sharding")


def families(cases: list[CaseResult]) -> list[Hashable]:
    """A key for each case. Only cases with equal keys can scale with each other."""
    known_to_all: dict[Hashable, set[str]] = {}
    for case in cases:
        names = set(_known_facts(case))
        known_to_all.setdefault(_always_alike(case), names).intersection_update(names)

    def family(case: CaseResult) -> Hashable:
        if not case.spec:
            work = _known_facts(case)
            names = known_to_all[_always_alike(case)]
            return _always_alike(case), frozenset((name, work[name]) for name in names)
        resources: dict[str, Any] = dict.fromkeys(
            _PER_DEVICE_RESOURCES if case.spec.device_kind.is_accelerator else (), 0
        )
        return case.batch_size, case.device_name, replace(case.spec, sharding=None, **resources).scaling_key()

    return list(map(family, cases))


def series_folder(case: CaseResult) -> tuple[str, ...]:
    """Its folder, without what names a size or a repeat, so that a series of logs has one."""
    if case.spec or not case.runs:
        return Path(case.origin).absolute().parts
    parts = Path(case.runs[0].source).absolute().parent.parts
    return tuple(filter(None, (_SIZE_OR_REPEAT.sub("", part.lower()) for part in parts)))


@dataclass
class _Bases:
    """Bases that nothing but their figures tells apart."""

    first: CaseResult
    lowest: float
    highest: float


def with_own_speedups(cases: list[CaseResult]) -> list[CaseResult]:
    """Of one result folder. Its cases ran on one system, so their speed-ups need no check."""
    keys, kin = families(cases), dict[Hashable, list[CaseResult]]()
    for case, family in zip(cases, keys, strict=True):
        kin.setdefault(family, []).append(case)

    def scaled(case: CaseResult, family: Hashable) -> CaseResult:
        if not case.images_per_second:
            return case
        study = [each for each in kin[family] if scales_with(each, case)]
        base = min(
            filter(_fits, study),
            key=lambda each: (_size(each), not each.images_per_second, differ_in_sharding(case, each)),
        )
        is_scaled = base.devices == 1 or any(_size(each) > _size(base) for each in study)
        return _over(case, base) if base.images_per_second and is_scaled else case

    return list(map(scaled, cases, keys))


def merge(results: Iterable[Result]) -> Result:
    """One result of them all. A case with no speed-up gets one, if any result has it on fewer devices."""
    merged = Result([])
    for result in results:
        before = len(merged.cases)
        merged.acceptance.extend(
            replace(verdict, case_number=before + verdict.case_number) for verdict in result.acceptance
        )
        merged.cases.extend(result.cases)
        merged.unread.extend(result.unread)
        merged.records.extend(result.records)
    keys = families(merged.cases)
    cases = _with_speedups(
        merged.cases, keys, lambda case, _: case.devices == 1, lambda case: case.speedup is None
    )
    return replace(merged, cases=_from_smallest(cases, keys))


def _from_smallest(cases: list[CaseResult], keys: list[Hashable]) -> list[CaseResult]:
    """For the cases that found no base on one device."""

    def is_unscaled(case: CaseResult) -> bool:
        return bool(case.devices and case.images_per_second and not case.has_implausible_speedup)

    sizes: dict[Hashable, set[tuple[int, int]]] = {}
    for case, family in zip(cases, keys, strict=True):
        if case.devices and _fits(case) and not (case.speedup or case.has_implausible_speedup):
            sizes.setdefault(family, set()).add(_size(case))
    smallest = {family: min(own) for family, own in sizes.items() if len(own) > 1}
    return _with_speedups(
        cases,
        keys,
        lambda case, family: is_unscaled(case) and not case.speedup and _size(case) == smallest.get(family),
        lambda case: is_unscaled(case) and not case.base_devices,
    )


def _with_speedups(
    cases: list[CaseResult],
    keys: list[Hashable],
    may_be_base: Callable[[CaseResult, Hashable], bool],
    lacks_base: Callable[[CaseResult], bool],
) -> list[CaseResult]:
    index: dict[Hashable, dict[Hashable, _Bases]] = {}
    for case, family in zip(cases, keys, strict=True):
        if may_be_base(case, family) and _is_timed(case):
            throughput, facts = case.images_per_second or 0, frozenset(_known_facts(case).items())
            for scope in _search_scopes(case):
                bases = index.setdefault((family, scope), {}).setdefault(
                    facts, _Bases(case, throughput, throughput)
                )
                bases.lowest, bases.highest = min(bases.lowest, throughput), max(bases.highest, throughput)

    def fitting(case: CaseResult, family: Hashable) -> list[_Bases]:
        if not (case.devices and _is_timed(case) and lacks_base(case)) or may_be_base(case, family):
            return []
        for scope in _search_scopes(case):
            near = index.get((family, scope), {}).values()
            if found := [each for each in near if scales_with(each.first, case)]:
                return sorted(
                    found,
                    key=lambda each: (len(_unshared(case, each.first)), differ_in_sharding(case, each.first)),
                )
        return []

    def series(case: CaseResult, base: CaseResult) -> Hashable:
        """A series in a folder of its own is one system, so what one size shows holds for the others."""
        return id(base), series_folder(case), series_folder(case) == series_folder(base) and id(case)

    found = list(zip(cases, map(fitting, cases, keys), strict=True))
    most: dict[Hashable, float] = {}
    for case, base in ((case, bases[0].first) for case, bases in found if bases):
        most[series(case, base)] = max(most.get(series(case, base), 0), _efficiency(case, base))

    used = {id(bases[0].first) for _, bases in found if bases}

    def scaled(case: CaseResult, bases: list[_Bases]) -> CaseResult:
        if bases:
            return _checked(case, bases, most[series(case, bases[0].first)])
        is_own_base = (case.devices == 1 or id(case) in used) and lacks_base(case) and _is_timed(case)
        return _over(case, case) if is_own_base else case

    return list(itertools.starmap(scaled, found))


def _is_timed(case: CaseResult) -> bool:
    return bool(case.images_per_second or (case.time_to_target_s and any(run.succeeded for run in case.runs)))


def _search_scopes(case: CaseResult) -> Iterator[Hashable]:
    """Where to look for its base: what the two may share, from the most to nothing."""
    if case.spec:
        yield case.origin
        machine = frozenset(case.environment.items())
        for facts in (machine, frozenset(each for each in machine if each[0] != "host")):
            yield facts, *map(case.settings.get, _PER_DEVICE_RESOURCES)
            yield facts
    folder = series_folder(case)
    for origin in (None,) if case.spec else (case.origin, None):
        yield origin, folder, "itself"
        yield from ((origin, folder[:depth]) for depth in range(len(folder), -1, -1))


def _over(case: CaseResult, base: CaseResult) -> CaseResult:
    throughput, base_throughput = case.images_per_second, base.images_per_second
    if base.devices != 1:
        assert base.devices and base_throughput
        return replace(case, base=ScalingBase(base.nodes, base.devices, base_throughput))
    time, base_time = case.time_to_target_s, base.time_to_target_s
    return replace(
        case,
        base=None,
        speedup=throughput / base_throughput if throughput and base_throughput else None,
        time_to_target_speedup=base_time / time
        if time and base_time and case.target == base.target
        else None,
    )


def _efficiency(case: CaseResult, base: CaseResult) -> float:
    scaled = _over(case, base)
    return scaled.efficiency or (scaled.time_to_target_speedup or 0) / (case.devices or 1)


def _checked(case: CaseResult, fitting: list[_Bases], most: float) -> CaseResult:
    """`most` is the highest efficiency in its series."""
    base = fitting[0].first
    if not (efficiency := _efficiency(case, base)):
        return case
    if most > MAX_EFFICIENCY:
        source = base.origin if base.spec else base.runs[0].source
        cause = msg(
            "It has no speed-up, since an efficiency of {:.0%} over {} is not plausible.", most, source
        )
        if efficiency != most:
            cause = msg("{} Another size of its series has that efficiency.", cause)
        warning = Diagnostic("implausible_speedup", cause, _measure_base(base))
        return replace(case, has_implausible_speedup=True, warnings=[*case.warnings, warning])
    warnings = [*_unlike_hosts(case, base), *_unconfirmed_base(case, base, fitting, efficiency)]
    return replace(_over(case, base), base_folder=series_folder(base), warnings=case.warnings + warnings)


def _unlike_hosts(case: CaseResult, base: CaseResult) -> list[Diagnostic]:
    shared = sorted((case.environment.keys() & base.environment.keys()) - {"host"})
    unlike = [name for name in shared if case.environment[name] != base.environment[name]]
    unlike += [
        name
        for name in _PER_DEVICE_RESOURCES
        if case.spec and case.settings.get(name) != base.settings.get(name)
    ]
    if not unlike:
        return []
    cause = msg("Its speed-up is over a run whose environment differs in: {}.", ", ".join(unlike))
    return [Diagnostic("unlike_hosts", cause, _measure_base(base))]


def _measure_base(base: CaseResult) -> str:
    if base.devices == 1:
        return msg("Measure one device on the same hosts.")
    return msg("Measure the smallest topology on the same hosts.")


def _unconfirmed_base(
    case: CaseResult, base: CaseResult, fitting: list[_Bases], efficiency: float
) -> list[Diagnostic]:
    causes = []
    if names := ", ".join(_unshared(case, base)):
        causes.append(
            msg("Its speed-up is over a run that may differ in what only one of them records: {}.", names)
        )
    elif not (case.spec or case.device_name) and series_folder(case) != series_folder(base):
        causes.append(msg("Its speed-up is over a run in another folder, and neither names its device."))
    lowest, highest = min(each.lowest for each in fitting), max(each.highest for each in fitting)
    if base.images_per_second and 0 < (1 + MAX_SPREAD) * lowest < highest:
        figures = base.unit.describe(base.images_per_second), *map(base.unit.format, (lowest, highest))
        causes.append(
            msg("Its base ran at {}, and the one-device cases that fit it range from {} to {}.", *figures)
            if base.devices == 1
            else msg("Its base ran at {}, and the cases of that size range from {} to {}.", *figures)
        )
    if efficiency > MAX_USUAL_EFFICIENCY:
        causes.append(msg("An efficiency of {:.0%} is more than the devices explain.", efficiency))
    remedy = "Check that both ran the same work on the same kind of device."
    return [Diagnostic("unconfirmed_base", join(" ", causes), remedy)] if causes else []


def _always_alike(case: CaseResult) -> Hashable:
    return *(getattr(case, name) for name in _ALWAYS_ALIKE), case.target is None


def _known_facts(case: CaseResult) -> dict[str, object]:
    known = {name: value for name in _ALIKE_IF_KNOWN if (value := getattr(case, name)) is not None}
    if capability := case.environment.get("compute_capability"):  # all that Paddle's logs say of a device
        known["compute_capability"] = capability
    return known | case.settings


def _unshared(case: CaseResult, other: CaseResult) -> list[str]:
    return sorted(_known_facts(case).keys() ^ _known_facts(other).keys())
