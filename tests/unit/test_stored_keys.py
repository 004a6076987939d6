"""Stored keys are the file format, and field names are free to change."""

import dataclasses
import json
import tomllib
import typing
from dataclasses import dataclass, field, make_dataclass, replace
from pathlib import Path

import pytest

from trainmark.data.formats.manifest import Manifest
from trainmark.data.index import Header
from trainmark.launch.interpreters import _Remembered
from trainmark.results.acceptance import Acceptance
from trainmark.results.acceptance_store import AcceptInvocation, Subject
from trainmark.results.record import Invocation, Sweep
from trainmark.spec.acceptance import Measurement
from trainmark.spec.events import EVENT_TYPES, EventReader, EventWriter, Step
from trainmark.spec.job import Case, Job
from trainmark.spec.outcome import Outcome
from trainmark.spec.recipe import Recipe
from trainmark.util.files import from_json, read_record, stored_as, stored_keys, to_json
from trainmark.worker.checkpoints import find_checkpoint, run_digest
from trainmark.worker.tensorfiles import Metadata

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED = {
    "job": Job,
    "result": Sweep,
    "invocation": Invocation,
    "outcome": Outcome,
    "checkpoint": Metadata,
    "manifest": Manifest,
    "index": Header,
    "interpreter": _Remembered,
    **{f"event.{name}": kind for name, kind in EVENT_TYPES.items()},
    "acceptance": Subject,
    "accept_invocation": AcceptInvocation,
    "measurement": Measurement,
    "verdict": Acceptance,
}


def records_in(kind, path, found):
    """Notes each record under the first path of stored keys that leads to it."""
    for argument in typing.get_args(kind):
        records_in(argument, path, found)
    if dataclasses.is_dataclass(kind) and kind not in found:
        found[kind], hints = path, typing.get_type_hints(kind)
        for key, name in stored_keys(kind).items():
            records_in(hints[name], f"{path}.{key}", found)


def all_stored_keys():
    found = {}
    for path, kind in STORED.items():
        records_in(kind, path, found)
    return {path: list(stored_keys(kind)) for kind, path in found.items()}


def test_the_keys_of_every_stored_record_are_pinned():
    """Rename a field with `stored_as`. Give a new one a default, and add its key to the fixture."""
    pinned = tomllib.loads((FIXTURES / "stored-keys.toml").read_text())
    assert all_stored_keys() == {path: keys.split() for path, keys in pinned.items()}


def with_fields(kind, change):
    """A later release's version of a record. `change` edits its fields, each a name, a type and a field."""
    hints, names = typing.get_type_hints(kind), {name: key for key, name in stored_keys(kind).items()}
    members = [
        (
            each.name,
            hints[each.name],
            field(
                default=each.default,
                default_factory=each.default_factory,
                compare=each.compare,
                metadata=stored_as(names[each.name]),
            ),
        )
        for each in dataclasses.fields(kind)
    ]
    return make_dataclass(kind.__name__, change(members), frozen=True, kw_only=True)


CHANGES = {
    "renamed": lambda members: [(f"new_{name}", *rest) for name, *rest in members],
    "reordered": lambda members: members[::-1],
    "added": lambda members: [("added", float, field(default=0.5)), *members],
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize(("result", "step"), [("interrupted", 3), ("trained", 12)])
def test_format_1_opens_and_resumes_after_a_change_of_fields(result, step, change):
    folder = FIXTURES / "format-1" / result
    file = folder / "runs/001-case1/job.json"
    job, stored = read_record(file, Job), json.loads(file.read_text())["case"]

    later = from_json(with_fields(Case, change), stored)
    assert to_json(later).items() >= to_json(job.case).items()

    recipe = from_json(with_fields(Recipe, change), stored["recipe"])
    schedule = job.case.training.schedule
    schedule = from_json(with_fields(type(schedule), change), stored["training"]["schedule"])
    case = replace(job.case, recipe=recipe, training=replace(job.case.training, schedule=schedule))
    assert find_checkpoint(folder / "training/case1-seed0", run_digest(case, job.seed)).step == step


def test_every_setting_of_a_recipe_is_in_a_checkpoints_digest():
    """A new setting must change the digest only where it differs from its default."""
    case = read_record(FIXTURES / "format-1/trained/runs/001-case1/job.json", Job).case
    training = case.training
    changed = [
        replace(case, recipe=replace(case.recipe, **{name: "other"})) for name in stored_keys(Recipe).values()
    ] + [
        replace(case, training=replace(training, schedule=replace(training.schedule, **{name: "other"})))
        for name in stored_keys(type(training.schedule)).values()
    ]
    assert len({run_digest(each, 0) for each in [case, *changed]}) == len(changed) + 1


def test_a_field_is_read_and_written_only_by_its_stored_key():
    @dataclass
    class Record:
        throughput: float = field(metadata=stored_as("rate"))

    assert to_json({"all": [Record(2.0)], "best": None}) == {"all": [{"rate": 2.0}], "best": None}
    assert from_json(Record, {"rate": 2.0, "throughput": "unknown"}) == Record(2.0)
    with pytest.raises(ValueError, match="lacks one of rate"):
        from_json(Record, {"throughput": 2.0})


def test_the_events_of_format_1_are_written_back_the_same():
    for number, file in enumerate(FIXTURES.glob("format-1/*/runs/*/*.events.jsonl")):
        writer = EventWriter(copy := Path(f"{number}.jsonl"))
        for _, event in EventReader(file).read():
            writer.write(event)
        for old, new in zip(EventReader(file).read_json(), EventReader(copy).read_json(), strict=True):
            assert [(key, new[key]) for key in new if key in old and key != "t"] == [
                (key, old[key]) for key in old if key != "t"
            ]


def test_unknown_events_and_keys_are_skipped_and_damage_is_named():
    step = {"event": "step", "t": 1.5, **to_json(Step(1, 6.9, 1.0, 0.0, 1.0, False))}
    lines = [{"event": "later"}, {"event": []}, step | {"later": 1}, step | {"loss": "low"}]
    Path("events").write_text("".join(json.dumps(line) + "\n" for line in lines))
    stream = EventReader(Path("events")).read()
    assert next(stream) == (1.5, Step(1, 6.9, 1.0, 0.0, 1.0, False))
    with pytest.raises(ValueError, match="loss has the unexpected value 'low'"):
        next(stream)
