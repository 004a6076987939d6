"""Naming cases by what tells them apart, whichever tool ran them."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from trainmark.analysis.scaling import differ_in_sharding, families, scales_with, series_folder
from trainmark.report.labels import date_names, loader_name
from trainmark.report.pages.blocks import UNKNOWN, or_unknown
from trainmark.report.pages.words import Words
from trainmark.results.model import OUR_TOOL, CaseResult
from trainmark.spec.dataset import RESIZED, TOKENS
from trainmark.spec.frameworks import FRAMEWORKS
from trainmark.spec.job import Case
from trainmark.spec.recipe import ADAMW_RECIPE, Recipe
from trainmark.spec.switches import OPTIONS, SWITCHES
from trainmark.util.files import select_keys, to_json
from trainmark.util.units import format_bytes
from trainmark.workloads.registry import REFERENCE_MODEL

T = TypeVar("T")

_DATA_NAMES = {
    "folder": "real images",
    RESIZED: "resized images",
    "sample": "generated JPEGs",
    "synthetic": "synthetic",
    TOKENS: "a file of tokens",
}


@dataclass(frozen=True)
class Row:
    number: int  # from 1
    case: CaseResult
    varying: dict[str, str]  # the other settings in which the cases differ
    label: str  # all that tells it from the others, but for its devices
    full_label: str  # with its devices
    series: int  # shared by the cases that scale with each other

    @property
    def test_name(self) -> str:
        """The same on every night, so that a CI system can follow it."""
        model = self.case.model
        return self.full_label if not model or model in self.label else f"{model}, {self.full_label}"


def batch_label(case: CaseResult) -> str:
    """One of ours has no batch size until `--batch-size max` has found one."""
    return str(case.batch_size or ("max" if case.spec else UNKNOWN))


def software(case: CaseResult) -> str:
    known = FRAMEWORKS.get(case.framework or "")
    return case.tool if case.tool != OUR_TOOL else known.title if known else case.framework or UNKNOWN


def data_name(data: str | None, say: Words) -> str | None:
    return data and say.name(_DATA_NAMES.get(data, data))


def device_count(case: CaseResult, say: Words) -> str:
    return say("{:,} device(s)", case.devices) if case.devices else say("devices unknown")


def devices_label(case: CaseResult, say: Words) -> str:
    devices = device_count(case, say)
    return say("{} on {} hosts", devices, case.nodes) if (case.nodes or 1) > 1 else devices


def cases_having(by_case: Sequence[Iterable[T]], say: Words) -> dict[T, str]:
    """For each item that any case has, such as a warning, the cases that have it: "Cases 1, 3"."""
    having: dict[T, list[str]] = {}
    for number, things in enumerate(by_case, 1):
        for thing in dict.fromkeys(things):
            having.setdefault(thing, []).append(str(number))
    return {
        thing: say("All cases")
        if len(numbers) == len(by_case) > 1
        else say("Cases {}" if numbers[1:] else "Case {}", ", ".join(numbers))
        for thing, numbers in having.items()
    }


def rows_of(cases: list[CaseResult], say: Words) -> list[Row]:
    varying = _varying(cases, say)
    series = _series(cases, by_folder="from" in varying)
    rows: list[Row] = []
    for index, case in enumerate(cases):
        own, batch = {name: values[index] for name, values in varying.items()}, batch_label(case)
        parts = [software(case), case.precision, batch != UNKNOWN and say("batch {}", batch)]
        parts += [_setting_label(name, value, say) for name, value in own.items()]
        label = ", ".join(str(part) for part in parts if part)
        rows.append(Row(index + 1, case, own, label, f"{label}, {devices_label(case, say)}", series[index]))
    return rows


def case_labels(specs: list[Case]) -> list[str]:
    """For cases that have not run yet."""
    say = Words()
    rows = rows_of(list(map(CaseResult.planned, specs)), say)
    return [f"{devices_label(row.case, say)}, {row.label}" for row in rows]


def _setting_label(name: str, value: str, say: Words) -> str | None:
    """The reference workload on real images is not mentioned."""
    if value in (UNKNOWN, REFERENCE_MODEL, data_name("folder", say)):
        return None
    return value if name in ("date", "model", "data", "device_name") else f"{say.name(name)} {value}"


def _series(cases: list[CaseResult], by_folder: bool) -> list[int]:
    """Where only their folders tell cases apart, each goes with the base of its speed-up."""
    firsts: dict[Hashable, dict[int, CaseResult]] = {}  # of each series, by its number
    numbers, unused = [], itertools.count()
    for case, family in zip(cases, families(cases), strict=True):
        near = firsts.setdefault((family, by_folder and (case.base_folder or series_folder(case))), {})
        fitting = {
            n: differ_in_sharding(first, case) for n, first in near.items() if scales_with(first, case)
        }
        number = min(fitting, key=fitting.__getitem__, default=None)
        if number is None:
            near[number := next(unused)] = case
        elif near[number].devices == 1 and case.settings.get("sharding"):
            near[number] = case  # one device scales with every sharding, and a series has only one
        numbers.append(number)
    return numbers


def _varying(cases: list[CaseResult], say: Words) -> dict[str, list[str]]:
    ours = {index: case.spec for index, case in enumerate(cases) if case.spec}
    varying = {}
    for name, values in varying_settings(list(ours.values())).items():
        by_index = dict(zip(ours, values, strict=True))
        varying[name] = [by_index.get(index, UNKNOWN) for index in range(len(cases))]
    varying.pop("framework", None)

    def is_ambiguous(cells: list[str]) -> bool:
        """Whether two cases that differ in these would have one name."""
        names = [
            (software(case), case.precision, case.batch_size, case.nodes, case.devices, *others)
            for case, *others in zip(cases, *varying.values(), strict=True)
        ]
        return len(set(zip(names, cells, strict=True))) > len(set(names))

    common = {
        "model": [case.model or UNKNOWN for case in cases],
        "px": [str(case.image_size or UNKNOWN) for case in cases],
        "data": [data_name(case.data, say) or UNKNOWN for case in cases],
        "device_name": [case.device_name or UNKNOWN for case in cases],
    }
    for name, cells in common.items():
        if len(set(cells) - {UNKNOWN}) > 1 and (name not in varying or len(ours) < len(cases)):
            varying[name] = cells
    # It is all that some log says of its batch, and with accumulation it is more than devices × batch.
    if any(case.global_batch or (case.spec and case.spec.batches_per_step > 1) for case in cases):
        varying["global batch"] = [or_unknown(case.images_per_step, "{:,}".format) for case in cases]
    names = dict.fromkeys(name for case in cases for name in case.settings)
    rare = {name: [case.settings.get(name, UNKNOWN) for case in cases] for name in names}
    for name, cells in rare.items():
        if is_ambiguous(cells):
            varying[name] = cells
    origins, dates = [case.origin for case in cases], _dates(cases)
    is_dated = is_ambiguous(dates)
    if is_ambiguous(origins):
        varying["from"] = origins
    # One path may hold the logs of several systems.
    folders = [
        str(Path(case.runs[0].source).parent) if case.runs and not case.spec else case.origin
        for case in cases
    ]
    if is_ambiguous(folders):
        varying["from"] = folders
    # One case that was measured again and again goes by its dates.
    return {"date": dates} | varying if is_dated and "from" in varying else varying


def _dates(cases: list[CaseResult]) -> list[str]:
    times = list({case.started for case in cases if case.started})
    names = dict(zip(times, date_names(times), strict=True))
    return [names[case.started] if case.started else UNKNOWN for case in cases]


def _settings(case: Case) -> dict[str, str]:
    """By column title. A dash means that a setting does not apply."""
    has_images = case.family.takes_images
    usual = to_json(Recipe(case.recipe.lr_per_256_images) if has_images else ADAMW_RECIPE)
    recipe = to_json(case.recipe)
    step_changes = ", ".join(f"{name} {value}" for name, value in recipe.items() if value != usual[name])
    states = {True: "on", False: "off", None: None}
    settings = {
        "framework": case.framework,
        "python": case.python or "own",
        "device": case.device_type,
        "cores": str(case.cores_per_device),
        "model": case.model,
        "px": case.image_size,
        "sequence": case.sequence_length,
        "data": Path(case.data.path or "").name if case.data.kind in ("folder", TOKENS) else case.data.kind,
        "sharding": case.sharding,
        "checkpointing": states[case.activation_checkpointing],
        "accumulation": case.accumulation_steps,
        "profile": case.profile,
        **{switch.name: states[case.switch_overrides.get(switch.name)] for switch in SWITCHES},
        **{name: case.options.get(name) for name in OPTIONS},
        "loss scale": f"{case.loss_scale:g}" if case.loss_scale_mode == "static" else case.loss_scale_mode,
        "loader": loader_name(case),
        "skipping": case.loader and states[case.skip_bad_images],
        "decoder": case.decoder,
        "workers": case.workers,
        "prefetch": case.prefetch,
        "warm-up": str(case.warmup),
        "steps": str(case.steps),
        "seconds": f"{case.min_seconds:g}",
        "lr/256": has_images and f"{case.recipe.lr_per_256_images:g}",
        "step": not case.training and step_changes,
        "budget": format_bytes(case.memory_budget_bytes) if case.memory_budget_bytes else "auto",
        "seed": str(case.seed),
    }
    return {title: str(value or UNKNOWN) for title, value in settings.items()}


def _recipe_values(case: Case) -> dict[str, str]:
    if not (training := case.training):
        return {}
    values = {
        "recipe": training.recipe_name,
        "weights": training.weights or "-",
        "validation": training.validation.path,
        "schedule": training.schedule.shape,
        **to_json(training.schedule),
        **to_json(case.recipe),
        **select_keys(training, "optimizer_batch_size target stop_at_target"),
    }
    return {name: str(value) for name, value in values.items()}


def varying_settings(cases: list[Case]) -> dict[str, list[str]]:
    """The settings in which the cases differ: by column title, the value of each case."""
    if not cases:
        return {}
    settings, recipes = list(map(_settings, cases)), list(map(_recipe_values, cases))
    columns = {title: [each[title] for each in settings] for title in settings[0]}
    if len(set(columns["data"])) < len({case.data for case in cases}):  # two folders of one name
        columns["data"] = [case.data.path or case.data.kind for case in cases]
    # Two named recipes say all there is to say, unless they were changed.
    changed = {each.setting for case in cases if case.training for each in case.training.overrides}
    for name in next(filter(None, recipes), {}):
        is_shown = name in changed or name in ("recipe", "weights", "validation")
        if is_shown and len({each[name] for each in recipes if each}) > 1:
            columns[name] = [each.get(name, UNKNOWN) for each in recipes]
    optional = {"loss scale", "loader", "skipping", "decoder", "workers", "prefetch"}
    optional |= {"px", "lr/256", "sequence", "sharding", "checkpointing", "accumulation"}  # of some models
    frameworks = len({case.framework for case in cases})
    if len({case.runtime for case in cases}) == frameworks:  # each has one interpreter
        del columns["python"]
    # Where frameworks are compared, their loaders are named even if they are the same.
    always = {"loader"} if frameworks > 1 and any(case.loader for case in cases) else set()
    return {
        title: values
        for title, values in columns.items()
        if title in always or len(set(values) - ({UNKNOWN} if title in optional else set())) > 1
    }
