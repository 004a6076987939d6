"""Where `compare` says that the time moved, JUnit, and dates and versions in reports."""

import csv
import io
import json
from dataclasses import replace
from pathlib import Path

import pytest
from junitparser import JUnitXml
from nights import night, planned
from records import environment, rank_events
from studies import case, study

import trainmark
from trainmark.analysis.comparison import Rules, compare
from trainmark.cli.main import main
from trainmark.report import junit
from trainmark.report.triage import triage_document
from trainmark.results.model import RunResult
from trainmark.spec.outcome import Outcome

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1"


@pytest.fixture
def run(capsys):
    def command(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr().out

    return command


def measured(name, wait=0.0, compute=0.0, link=0.0, lag=0.0, update=0.0, gpu=None, **settings):
    """A step computes for 80 ms, all-reduces for 10 and updates for 10. The arguments add to that."""
    sweep = planned(**{"devices": [1, 2], "repeats": 3} | settings)
    order = iter([each.devices for each in sweep.cases for _ in range(3 * each.devices)])

    def events(jittered_s, rank):
        is_alone = next(order) == 1
        own = 0.8 * jittered_s + compute
        step_s = wait + own + 0.01 + update + (0 if is_alone else 0.01 + link + lag)
        samples = [gpu if rank == 1 else {}] if gpu is not None else []
        return rank_events([step_s] * 8, wait, own + lag * rank, gpu=samples)

    return night(0, sweep=sweep, folder=name, events=events)


@pytest.mark.parametrize(
    ("cause", "part"),
    [
        ("wait", "input"),
        ("compute", "compute"),
        ("update", "compute"),
        ("link", "communication"),
        ("lag", "stragglers"),
    ],
)
def test_planted_time_shows_in_its_part_alone(cause, part):
    found = trainmark.compare(measured("base"), measured("new", **{cause: 0.02})).to_dict()["cases"][1]
    moves = {name: times["new"] - times["base"] for name, times in found["step_s"].items()}
    expected = dict.fromkeys(("input", "compute", "communication", "stragglers"), 0) | {part: 0.02}
    assert moves == pytest.approx(expected, abs=1e-9) and found["time_moved_to"] == part
    assert sum(times["new"] for times in found["step_s"].values()) == pytest.approx(
        200 / found["new"]["figure"], 1e-4
    )


def test_without_one_device_a_slower_update_is_not_called_communication(run):
    measured("base"), measured("new", update=0.02, devices=2)
    text = run("compare base new", status=1)
    assert "A step is 20.0 ms longer. The largest move is in communication and update: +20.0 ms." in text


def test_no_part_is_blamed_without_a_change_and_other_batches_are_rescaled():
    same = trainmark.compare(measured("base"), measured("same")).to_dict()["cases"][0]
    assert same["time_moved_to"] is None and same["step_s"].keys() == {"input", "compute"}
    doubled = trainmark.compare("base", measured("new", batch_size=200), allow="batch_size").pairs[0].triage
    assert doubled.is_rescaled and doubled.step_s["compute"] == pytest.approx((0.09, 0.045), 1e-2)


def test_clocks_are_the_slowest_gpus_and_the_unknown_stays_unknown(run):
    hot = {"sm_clock_mhz": 1200, "power_w": 400.0, "throttle_reasons": ["thermal"], "memory_clock_mhz": None}
    measured("base", gpu={}), measured("new", gpu=hot), measured("cpu")
    text = run("compare base new")
    assert all(
        each in text
        for each in ("1,980 MHz -> 1,200 MHz", "1,300 W -> 1,050 W", "none -> thermal", "2,619 MHz -> -")
    )
    assert "clock" not in run("compare cpu cpu").replace("Memory, clocks", "")


def test_a_log_gives_only_what_it_measured():
    def logged(share):
        return study(case(runs=[RunResult("", images_per_second=256.0, data_wait_share=share)]))

    assert compare(logged(0.25), logged(0.5), Rules()).pairs[0].triage.step_s == {
        "input": (0.25, 0.5),
        "other": (0.75, 0.5),
    }
    assert compare(logged(None), logged(0.5), Rules()).pairs[0].triage.step_s == {}


def test_a_real_trainings_parts_add_up_to_its_step():
    [pair] = trainmark.compare(FIXTURES / "trained", FIXTURES / "trained").pairs
    step_s = pair.case.images_per_step / pair.case.images_per_second
    assert sum(base for base, _ in pair.triage.step_s.values()) == pytest.approx(step_s)


def problems(text):
    [suite] = JUnitXml.fromstring(text.encode())
    return [type(test.result[0]).__name__ if test.result else None for test in suite]


@pytest.mark.parametrize(
    ("new", "flags", "status", "expected"),
    [
        ({}, "", 0, [None, None]),
        ({"speed": 0.8}, "", 1, ["Failure", "Failure"]),
        ({"outcome": Outcome.failure("rank_hung", "It <hung> \x1b")}, "", 1, ["Failure", "Failure"]),
        ({"sweep": planned()}, "", 0, ["Skipped", "Skipped"]),
        ({"sweep": planned()}, "--fail-on-inconclusive", 1, ["Failure", "Failure"]),
        ({"sweep": planned(batch_size=8)}, "", 2, ["Skipped", "Failure"]),
    ],
)
def test_a_comparisons_junit_fails_when_the_command_does(new, flags, status, expected, run):
    night(0, sweep=planned(repeats=3), folder="base")
    night(1, **{"sweep": planned(repeats=3), "folder": "new"} | new)
    assert problems(run(f"compare base new --format junit {flags}", status)) == expected


def test_a_reports_junit_has_cases_minimums_and_damage(run):
    night(0, sweep=planned(devices=[1, 2], min_rate=1500), tags={"commit": "1a"})
    night(1, outcome=Outcome.failure("rank_hung", "It hung"))
    (night(2) / "result.json").write_text("{")
    run("report nightly --out results.xml")
    text = Path("results.xml").read_text()
    assert problems(text) == [None, None, "Error", "Failure", None, "Error"]
    assert all(
        each in text for each in ("too_few_runs", "PyTorch 2.11, driver 550", '"tag.commit"', "2026-01-01")
    )
    assert problems(run(f"report {FIXTURES / 'result'} --format junit")) == [None, None, "Skipped", None]


def test_nightly_results_go_by_their_dates_and_every_output_has_their_versions(run):
    for day in range(3):
        night(
            day,
            sweep=planned(environment(gpus=1, gpu_driver=f"55{day}.1")),
            folder=f"n/{day + 1}",
            tags={"commit": "1a2b"},
        )
    rows = [line.split() for line in run("report n").splitlines() if "fp" in line or "bf16" in line]
    assert [row[3] for row in rows] == ["2026-01-01", "2026-01-02", "2026-01-03"]
    forms = ("terminal", "markdown", "json", "junit")
    lines = [f"report {path} --format {form}" for path in ("n", "n/3") for form in (*forms, "csv")]
    for line in [*lines, *(f"compare n/1 n/3 --format {form}" for form in forms)]:
        text = run(line)
        assert all(each in text for each in ("2026-01-03", "2.11", "552.1", "1a2b")), line
    [row] = csv.DictReader(io.StringIO(run("report n/1 --format csv")))
    assert row["started"] == json.loads(run("report n/1 --json"))["started"] == "2026-01-01T02:00:00+00:00"


def test_a_later_target_with_the_same_step_names_no_part():
    def side(speed, time_s):
        runs = [
            RunResult("", images_per_second=speed + n, time_to_target_s=time_s + n, data_wait_share=0.1)
            for n in range(3)
        ]
        return study(replace(case(100), runs=runs, target=75.9))

    for speed, part in ((999, None), (500, "other")):
        [pair] = compare(side(1000, 1000), side(speed, 2000), Rules(metric="time-to-target")).pairs
        assert (pair.verdict, triage_document(pair)["time_moved_to"]) == ("slower", part)


def test_junit_tests_of_one_name_stay_apart():
    tests = [junit.JUnitCase("group", "case", "failure"), junit.JUnitCase("group", "case")]
    [suite] = JUnitXml.fromstring(junit.render("suite", tests, {}, None).encode())
    assert [each.name for each in suite] == ["case", "case #2"]


def test_a_report_does_not_replace_a_stored_record(run):
    run(f"report {night(0)} --out nightly/n0/invocations/001/invocation.json", 2)
