"""`trainmark history`, on stored results."""

import csv
import io
import json
import os
import random
import re
import shutil
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
from junitparser import JUnitXml
from log_samples import SAMPLES, save
from nights import FIRST, night, planned
from records import environment, rank_events
from studies import calls_in

import trainmark
from trainmark.analysis.history.series import Point, groups_of
from trainmark.analysis.history.verdict import History, Rules, judge
from trainmark.cli.main import main
from trainmark.report.history import series_names
from trainmark.report.history_page import headline
from trainmark.report.pages.trend_charts import _ticks
from trainmark.report.pages.words import Words
from trainmark.results.model import CaseResult, RunResult
from trainmark.results.reading import read_result
from trainmark.spec.machine import Missing
from trainmark.spec.outcome import Outcome

PROJECT = Path(__file__).parents[2]
FIXTURES = PROJECT / "tests/fixtures"
GATE = "--fail-on-regression"


@pytest.fixture
def run(capsys):
    def command(*words, status=0):
        assert main(["history", *map(str, words)]) == status
        printed = capsys.readouterr()
        return printed.err if status == 2 else printed.out

    return command


def steady(count, sweep=None):
    generator, sweep = random.Random(0), sweep or planned()
    return [night(day, generator.gauss(1, 0.003), sweep) for day in range(count)]


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """From day 12, a new driver and PyTorch are 6 % slower. Day 3 failed. Names are out of order."""
    folder, generator, machine = tmp_path_factory.mktemp("upgraded"), random.Random(0), environment(gpus=2)
    newer = replace(
        environment(gpus=2, gpu_driver="560"),
        framework=replace(machine.framework, versions={"torch": "2.12"}),
    )
    sweeps = [planned(host, devices=[1, 2]) for host in (machine, newer)]
    for day in range(15):
        speed, tags = (
            generator.gauss(0.94 if day >= 12 else 1, 0.003),
            {"image": "=<b>" if day >= 12 else "a"},
        )
        failure = Outcome.failure("rank_hung", "It hung") if day == 3 else None
        night(day, speed, sweeps[day >= 12], folder / f"r{(7 * day) % 15}", tags, failure)
    return folder


def test_a_change_has_its_place_size_and_causes(upgraded, run):
    document = json.loads(run(upgraded, "--json"))
    assert (document["outcome"], document["passed"]) == ("regression", False)
    assert [series["devices"] for series in document["series"]] == [1, 2]
    series = document["series"][1]
    days = [(FIRST + timedelta(days=day)).isoformat() for day in range(15)]
    assert [point["started"] for point in series["points"]] == days[:3] + days[4:]
    assert [(each["started"], each["code"]) for each in series["failed"]] == [(days[3], "rank_hung")]
    assert series["points"][0]["images_per_second"] == pytest.approx(2000, rel=0.01)
    [change] = series["changes"]
    assert change["folder"] == str(upgraded / "r9") and change["interval"][0] < 0.94 < change["interval"][1]
    assert {each["name"]: each["new"] for each in change["changed_environment"]} == {
        "gpu_driver": "560",
        "torch": "2.12",
        "tag.image": "=<b>",
    }
    assert document == trainmark.history(upgraded).to_dict()
    documented = (PROJECT / "docs/history.md").read_text()
    keys = [*document, *series, *series["points"][0], *change]
    assert [key for key in keys if f"`{key}`" not in documented] == []


def test_only_a_recent_drop_beyond_the_threshold_fails(upgraded, run):
    text = run(upgraded, GATE, status=1)
    assert "gpu_driver 550 -> 560" in text and "PyTorch 2.12, driver 560" in text and "2026-01-13" in text
    assert text.splitlines()[-1].startswith("REGRESSION. 2 series")
    assert "fell earlier, and did not recover" in run(upgraded, GATE, "--recent", 2)
    run(upgraded, GATE, "--threshold", "10%")
    assert "too few results" in run(upgraded, GATE, "--since", "2026-01-13")
    run(upgraded, "--fail-on-inconclusive", "--since", "2026-01-13", status=1)


def test_every_format_tells_the_same(upgraded, run):
    rows = list(csv.DictReader(io.StringIO(run(upgraded, "--format", "csv"))))
    assert len(rows) == 30 and (rows[3]["status"], rows[3]["images_per_second"]) == ("failed", "")
    assert [round(float(row["change_ratio"]), 1) for row in rows if row["change_ratio"]] == [0.9, 0.9]
    assert (rows[-1]["framework_version"], rows[-1]["driver_version"]) == ("2.12", "560")
    run(upgraded, "--out", "history.xml")
    [suite] = JUnitXml.fromfile("history.xml")
    assert (suite.tests, suite.failures) == (3, 3)
    chinese = run(upgraded, "--format", "md", "--language", "zh")
    assert "性能回退" in chinese and re.findall(r"\b[A-Z][a-z]*(?: [a-z]+){3,}.*", chinese) == []
    page = run(upgraded, "--format", "html")
    assert page.count("<figure") == 2 and "<b>" not in page and "=&lt;b&gt;" in page


def test_a_drop_on_the_last_night_fails_until_it_is_mended(run):
    steady(10)
    assert "No recent regression, with caveats" in run("nightly", GATE)  # of its one run a night
    night(10, 0.93)
    assert "Only the latest result shows it" in " ".join(run("nightly", GATE, status=1).split())
    night(11)
    assert "Single outliers\n  Series 1: 2026-01-11" in run("nightly", GATE)


def cut(file):
    file.write_bytes(file.read_bytes()[:-30])


def without_a_step(file):
    lines = file.read_text().splitlines(keepends=True)
    file.write_text("".join(lines[:6] + lines[7:]))


EVENTS = "runs/001-case1/rank-0.events.jsonl"


@pytest.mark.parametrize(
    "damage",
    [
        lambda last: cut(last / EVENTS),
        lambda last: without_a_step(last / EVENTS),
        lambda last: cut(last / "result.json"),
        lambda last: (last / "result.json").unlink(),
        lambda last: cut(last / "invocations/001/invocation.json"),
        lambda last: (last / "runs/001-case1/outcome.json").unlink(),
        lambda last: shutil.rmtree(last / "runs"),
        lambda last: night(5, outcome=Outcome.failure("out_of_memory", "No room")),
        lambda last: night(5, sweep=replace(planned(), missing=[Missing("jax", None, "It is gone")])),
    ],
)
def test_a_failed_or_damaged_last_night_is_no_pass(damage, run):
    damage(steady(6)[-1])
    document = json.loads(run("nightly", GATE, "--json", status=1))
    assert (document["outcome"], document["passed"]) == ("incomplete", False)


@pytest.mark.parametrize("damage", [cut, without_a_step, lambda file: file.write_bytes(bytes(999))])
def test_damage_to_an_old_night_is_listed_and_gives_no_figure(damage, run):
    folders = steady(24)
    damage(folders[0] / EVENTS)
    cut(folders[1] / "result.json")
    document = json.loads(run("nightly", GATE, "--json"))
    [series], [unread] = document["series"], document["unread"]
    assert len(series["points"]) == 22 and [each["code"] for each in series["failed"]] == ["damaged_result"]
    assert (unread["source"], unread["may_be_latest"]) == (str(folders[1]), False)


@pytest.mark.parametrize(
    "name", ["format-1/result", "format-1/trained", "format-1/interrupted", "other-models/llama"]
)
def test_real_results_of_earlier_releases_skim_to_their_reports_figures(name):
    skimmed, whole = (read_result(FIXTURES / name, skim) for skim in (True, False))
    for quick, full in zip(skimmed.runs, whole.runs, strict=True):
        assert quick.outcome == full.outcome
        for a, b in zip(quick.ranks, full.ranks, strict=True):
            assert (a.window_s, len(a.step_s), a.transport) == (b.window_s, len(b.step_s), b.transport)
            assert bool(a.wait_s) == bool(full.job.case.training)  # or it was not skimmed
    figures = [each.case.images_per_second for each in trainmark.history(FIXTURES / name).series]
    assert figures == [case.images_per_second for case in trainmark.load(FIXTURES / name).cases]


def test_worker_processes_read_the_same(upgraded, monkeypatch):
    alone = trainmark.history(upgraded).to_dict()
    monkeypatch.setattr("trainmark.data.parallel._SERIAL_S", 0)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    assert trainmark.history(upgraded).to_dict() == alone


def test_skimming_takes_no_more_calls_for_more_steps():
    calls = []
    for steps in (10, 10, 2000):
        folder = night(steps, events=lambda step_s, rank, steps=steps: rank_events([step_s] * steps))
        calls.append(calls_in(lambda folder=folder: read_result(folder, skim=True)))
    assert calls[2] < 1.1 * calls[1]


def test_chosen_fast_paths_versions_and_hosts_names_keep_one_series():
    for day in range(8):
        sweep = planned(environment(gpus=2, name=f"pod-{day}", gpu_driver=str(day)), data="sample")
        [case] = sweep.cases
        chosen = replace(
            case.switched({"cuda_graphs": day % 2 == 0}), loader="nvjpeg" if day % 2 else case.loader
        )
        sweep.cases[0] = replace(chosen, workers=day + 1, workload_fingerprint=str(day))
        night(day, sweep=sweep, tags={"commit": str(day)})
    [series] = trainmark.history("nightly").series
    assert len(series.points) == 8 and series.status == "no_regression"


def test_the_cases_of_a_sweep_are_series_of_their_own_and_copies_count_once():
    steady(3, planned(data="sample", workers=[1, 2], profile=["tuned", "stock"]))
    shutil.copytree("nightly/n1", "nightly/copy")
    history = trainmark.history("nightly", "nightly/n2")
    assert [len(each.points) for each in history.series] == [3] * 4
    assert len({each["name"] for each in history.to_dict()["series"]}) == 4


def test_logs_of_one_day_are_one_result_and_other_files_are_passed_over(run):
    for name in ("logs/run1.log", "logs/run2.log"):
        save(name, SAMPLES["pytorch"]())
    Path("logs/notes.txt").write_text("Remember the milk")
    Path("logs/accepted").mkdir()
    Path("logs/accepted/acceptance.json").write_text("{}")
    document = json.loads(run("logs", "--batch-size", 50, GATE, "--json"))
    assert [point["runs"] for series in document["series"] for point in series["points"]] == [2]
    assert ["acceptance test" in each["reason"] for each in document["unread"]] == [False, True]
    save("logs/undated.log", SAMPLES["tf_cnn"]())
    assert "The log has no date" in run("logs", GATE, status=1)
    assert "made from" in run("logs", "--format", "csv", "--out", "logs/run1.log", status=2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nowhere", "does not exist"),
        ("empty", "Nothing usable"),
        ("nightly --recent 0", "whole number"),
        ("nightly --since yesterday", "Give a date"),
        ("nightly --since 2030-01-01", "Lower --since"),
        ("nightly --by hots", "Did you mean host?"),
        ("nightly --allow batchsize", "Did you mean batch_size?"),
        ("nightly --out chart.png", "end --out in .html"),
        ("nightly --out nightly/n0/runs/001-case1/job.json", "made from"),
    ],
)
def test_wrong_usage_names_its_remedy(words, message, run):
    night(0)
    Path("empty").mkdir()
    assert message in run(*words.split(), status=2)


def point(day, speed=1.0, folder=None, host="a", **facts):
    case = CaseResult(
        [RunResult("", images_per_second=1000 * speed)], hosts=[host], **{"batch_size": 8} | facts
    )
    return Point.of(case, folder or f"{host}{day}{facts}", FIRST + timedelta(days=day))


def history_of(points, **rules):
    rules = Rules(**rules)
    return History(rules, judge(groups_of(points, rules.by, rules.allowed), rules), [])


@pytest.mark.parametrize(
    ("points", "sizes"),
    [
        ([point(day, host=host) for day in range(3) for host in "ab"], [3, 3]),
        ([point(day) for day in range(30)] + [point(day, host="b") for day in (28, 29)], [30, 2]),
        ([point(day, host="ab"[day % 2]) for day in range(20)], [10, 10]),
        ([point(day, host="ab"[day > 9]) for day in range(20)], [20]),
        ([point(day, host=f"node{day % 7}") for day in range(28)], [28]),
        ([point(day / 4, host=f"pod{day}") for day in range(20)], [20]),
        ([point(day, device_name="XY"[day % 2]) for day in range(8)], [4, 4]),
        ([point(day, device_name="XY"[day > 3]) for day in range(8)], [8]),
    ],
)
def test_machines_side_by_side_are_two_series_and_a_replacement_is_one(points, sizes):
    assert [len(group.points) for group in groups_of(points)] == sizes


def test_by_parts_a_series_and_allow_joins_two():
    branches = [point(day, tags={"branch": "xy"[day % 2]}) for day in range(6)]
    assert [len(groups_of(branches, by)) for by in ([], ["branch"])] == [1, 2]
    batches = [point(day, batch_size=8 + (day > 2)) for day in range(6)]
    assert [len(groups_of(batches, allowed=frozenset(names))) for names in ([], ["batch_size"])] == [2, 1]


@pytest.mark.parametrize(
    ("speeds", "status"),
    [
        ([1] * 4, "too_few_results"),
        ([1] * 20 + [1.1], "no_regression"),
        ([1] * 20 + [0.9] * 7, "regression"),
        ([1] * 20 + [0.9] * 8, "no_regression"),
        ([1] * 20 + [0.9] * 3 + [1] * 2, "no_regression"),
        ([1] * 20 + [0.8] * 3 + [0.9] * 2, "regression"),
        ([1] * 20 + [0.985] * 5, "no_regression"),
        ([1.02, 0.98, 1] * 7 + [0.965], "unsettled"),
        ([1] * 20 + [0.8, 1, 0.8, 1], "unsettled"),
        ([1] * 20 + [0.8, 1, 0.8] + [1] * 7, "no_regression"),
        ([1, 0.9, 0.8, 0.7], "regression"),
        ([1, 0.9, 0.8, 0.7, 0.6], "regression"),
        ([1 - 0.001 * day for day in range(60)], "regression"),
        ([1 - 0.001 * min(day, 50) for day in range(100)], "no_regression"),
    ],
)
def test_a_series_status(speeds, status):
    assert [each.status for each in history_of(list(map(point, range(100), speeds))).series] == [status]


@pytest.mark.parametrize("folder", [str, lambda day: None], ids=["one sweep", "two jobs"])
def test_a_case_that_stops_is_first_overdue_and_later_ended(folder):
    def history(last):
        points = [point(day, folder=folder(day), devices=1) for day in range(20)]
        return history_of(points + [point(day, folder=folder(day), devices=2) for day in range(last)])

    assert [history(last).series[1].status for last in (20, 18, 8)] == ["no_regression", "overdue", "ended"]
    assert [history(last).outcome for last in (18, 8)] == ["inconclusive", "no_regression"]


def test_a_weekly_case_is_not_overdue_on_the_nights_between():
    nightly = [point(day, folder=str(day), devices=1) for day in range(34)]
    weekly = [point(day, folder=str(day), devices=8) for day in range(0, 34, 7)]
    assert history_of(nightly + weekly).outcome == "no_regression"


@pytest.mark.parametrize(
    ("points", "words"),
    [
        (map(point, range(22), [1] * 20 + [0.8, 1]), "1 recent result fell, and the next recovered."),
        (map(point, range(20), [0.8, 1, 1.2, 0.9, 1.1] * 4), "The noise could hide a drop of"),
        (map(point, [*range(9), 90_000]), "dated in the future"),
        (map(point, range(30), [1 - day / 290 for day in range(30)]), "continuing drift is -10.0%."),
    ],
)
def test_the_headline_says_what_may_hide_a_drop(points, words):
    said = headline(history_of(list(points)), Words())
    assert said.tone != "good" and words in said.reason
    assert headline(history_of(list(map(point, range(5)))), Words()).tone == "good"


@pytest.mark.parametrize(("name", "status"), [("n6", 1), ("lost+found", 0)])
def test_a_folder_that_cannot_be_opened_may_be_the_latest(name, status, run, monkeypatch):
    steady(6)
    Path("nightly", name).mkdir()

    def locked(path, scandir=os.scandir):
        if Path(path).name == name:
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", locked)
    assert "Permission denied" in run("nightly", GATE, status=status)


def test_a_model_in_another_checkout_keeps_its_series():
    [case] = trainmark.load(FIXTURES / "other-models/task").cases

    def measured(day, folder, code):
        spec = replace(case.spec, workload_fingerprint=code)
        own = replace(case, model=f"/{folder}/regression.py:build", spec=spec)
        return Point.of(own, str(day), FIRST + timedelta(days=day))

    points = map(measured, range(5), "abbac", "11223")
    assert [len(group.points) for group in groups_of(points)] == [4, 1]


def test_series_of_one_name_are_told_apart_by_their_settings():
    first, second = series_names(history_of([point(0, target=75.9), point(1, target=70.0)]), Words())
    assert first.endswith("target 75.9") and second.endswith("target 70.0")


def test_a_charts_dates_are_whole_days_apart():
    assert [tick / 86_400 for tick in _ticks(0, 29 * 86_400, 4)] == [0, 10, 19, 29]
