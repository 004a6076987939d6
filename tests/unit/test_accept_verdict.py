"""How `accept` judges, tries again, resumes and tests anew after a repair."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from simulated_fleet import Host, Simulation

from trainmark.analysis.accept.figures import judge_figures
from trainmark.results.acceptance import read_acceptance
from trainmark.results.acceptance_store import Subject, open_acceptance
from trainmark.spec.acceptance import Criteria, Figure, Limit, Measurement, Row
from trainmark.util.errors import UsageError

ALL = ["node1", "node2", "node3", "node4"]


def judged(values, criteria=None, reference=None, conditions=None):
    figures = [
        Figure(
            "gemm", f"node{number}", 0, value, "TFLOP/s", (conditions or {}).get(number, ""), 0.1, reference
        )
        for number, value in enumerate(values, 1)
    ]
    rows = judge_figures([Measurement(figures)], criteria or Criteria())
    return [(row.host, row.basis, row.status) for row in rows if row.status != "pass"], rows


def test_a_criterion_replaces_the_reference_and_the_fleet_always_counts():
    reference, contract = Limit(700, "a data sheet"), Criteria({"gemm": Limit(400, "the contract")})
    assert judged([600, 600], reference=reference)[0] == [(f"node{n}", "reference", "fail") for n in (1, 2)]
    short, rows = judged([600, 500], contract, reference)
    assert short == [("node2", "fleet", "fail")]
    assert [(row.basis, row.limit) for row in rows[:2]] == [("criteria", 400), ("fleet", 540)]
    assert rows[0].source == "the contract" and "600 TFLOP/s, the median of 2" in rows[1].source


def test_a_figure_with_nothing_to_judge_it_by_is_no_pass():
    assert judged([600])[0] == [("node1", "reference", "not_tested")]
    assert judged([600, 600, 50], conditions={3: "another GPU"})[0] == [("node3", "reference", "not_tested")]
    assert {status for *_, status in judged([0.0, 0.0])[0]} == {"not_tested"}


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_figure_that_is_no_number_fails(value):
    assert judged([600, 600, value])[0] == [("node3", "fleet", "fail")]


def test_half_of_a_fleet_may_be_slow():
    assert [host for host, *_ in judged([600, 300, 600, 300])[0]] == ["node2", "node4"]


def test_a_near_miss_shows_the_digits_that_differ():
    figure = Figure("gemm", "node1", 0, 494.96, "TFLOP/s", "", None, Limit(495, "a source"))
    [row] = judge_figures([Measurement([figure])], Criteria())
    assert row.reason == "494.96 TFLOP/s is below 495.00 TFLOP/s (a source)."


def test_the_users_tolerance_replaces_the_figures_own():
    assert (
        judged([600, 560], Criteria(tolerance=0.05))[0] and not judged([600, 400], Criteria(tolerance=0.5))[0]
    )


@pytest.mark.parametrize(("noise", "spread"), [(0.02, 0), (0, 0.02)])
def test_among_1024_devices_only_the_one_that_is_15_per_cent_slow_is_drained(noise, spread):
    fleet = Simulation(128, 8, noise, spread, speeds={("node7", 3): 0.85})
    verdict = fleet.accept(chosen={"device"})
    assert verdict.drain == ["node7"] and {row.device for row in verdict.failures} == {3}


def test_a_slow_host_is_measured_again_and_left_out_of_the_scaling():
    fleet = Simulation(speeds={("node2", 1): 0.5})
    verdict = fleet.accept()
    assert [each for each in fleet.calls if each[0] != "sdc"] == [
        ("health", ALL),
        ("device", ALL),
        ("device", ["node2"]),
        ("scaling", ["node1", "node3", "node4"]),
        ("health", ALL),
    ]
    assert not verdict.passed and verdict.complete and verdict.drain == ["node2"]
    assert {(row.device, tuple(row.tries)) for row in verdict.failures} == {(1, (50, 50))}
    reason = verdict.drain_reasons["node2"]
    assert "50.0 GB/s is below 90.0 GB/s" in reason and "The tries gave 50.0 GB/s, then 50.0 GB/s." in reason
    assert shlex.split(verdict.drain_commands[0])[:4] == [
        "scontrol",
        "update",
        "NodeName=node2",
        "State=DRAIN",
    ]
    assert ("scaling", "node2") in {(row.name, row.host) for row in verdict.untested}
    assert read_acceptance(Path("out")) == verdict


def test_a_passing_second_try_clears_a_figure_and_does_not_raise_the_bar_for_others():
    fleet = Simulation(2, 1, speeds={("node1", 0): 0.5})
    fleet.before = lambda check, hosts: hosts == ["node1"] and fleet.speeds.update({("node1", 0): 2})
    verdict = fleet.accept()
    assert verdict.passed and {tuple(row.tries) for row in verdict.checks if row.tries} == {(50, 200)}


def test_a_host_name_stays_one_word_in_its_command():
    fleet = Simulation(corrupt={"root@a b;c"})
    fleet.hosts["root@a b;c"] = Host("root@a b;c")
    assert shlex.split(fleet.accept().drain_commands[0])[2] == "NodeName=a b;c"


def test_a_criterion_that_was_not_measured_fails_and_drains_nothing():
    criteria = Criteria({"gemm": Limit(50, "a"), "efficiency": Limit(0.5, "b")})
    assert Simulation().accept("whole", criteria).passed
    verdict = Simulation().accept("part", criteria, chosen={"sdc"})
    assert [(row.name, row.host, row.measured) for row in verdict.failures] == [
        *(("gemm", host, None) for host in ALL),
        ("efficiency", None, None),
    ]
    assert not verdict.passed and verdict.drain == []


def test_a_lost_host_fails_and_the_others_start_the_spoilt_check_again():
    fleet = Simulation()
    fleet.before = lambda check, _: (
        check == "scaling" and setattr(fleet.hosts["node3"], "error", "it is gone")
    )
    verdict = fleet.accept()
    rest = ["node1", "node2", "node4"]
    assert fleet.calls[-3:] == [("scaling", ALL), ("scaling", rest), ("health", rest)]
    [failure] = verdict.failures
    assert verdict.drain == ["node3"] and failure.reason == "It was lost in the check scaling: it is gone."
    assert [row.conditions for row in verdict.checks if row.name == "efficiency"] == ["3 hosts"]


def test_a_host_that_is_lost_in_the_last_check_fails():
    fleet = Simulation()
    fleet.before = lambda *_: len(fleet.calls) == 5 and setattr(fleet.hosts["node3"], "error", "it is gone")
    assert fleet.accept().drain == ["node3"] and len(fleet.calls) == 5


def interrupt_at(name):
    def before(check, hosts):
        if check == name:
            raise KeyboardInterrupt

    return before


def test_an_interrupted_test_is_no_pass_and_resumes_with_its_failures():
    fleet = Simulation(before=interrupt_at("sdc"))
    assert not fleet.accept("healthy").passed
    fleet = Simulation(corrupt={"node2"}, before=interrupt_at("scaling"))
    assert not fleet.accept().complete
    fleet = Simulation()
    verdict = fleet.accept()
    assert [name for name, _ in fleet.calls] == ["health", "scaling", "health"]
    assert verdict.complete and verdict.drain == ["node2"]


def test_after_a_repair_only_the_failed_hosts_and_the_fleets_checks_run_and_the_page_remembers():
    assert Simulation(corrupt={"node2"}, speeds={("node4", 0): 0.5}).accept().drain == ["node2", "node4"]
    fleet = Simulation(speeds={("node4", 0): 0.5})
    assert fleet.accept().drain == ["node4"]
    assert fleet.calls[:4] == [
        ("health", ALL),
        ("device", ["node2", "node4"]),
        ("device", ["node4"]),
        ("sdc", ["node2", "node4"]),
    ]
    fleet = Simulation()
    verdict = fleet.accept()
    assert fleet.calls[1:4] == [("device", ["node4"]), ("sdc", ["node4"]), ("scaling", ALL)]
    assert verdict.passed and verdict.retested == ["node4"]
    assert {each.row.host for each in verdict.earlier_failures} == {"node2", "node4"}
    assert len([row for row in verdict.checks if row.name == "gemm"]) == 8
    assert replace(fleet.accept(), ended="") == replace(verdict, ended="") and fleet.calls == []


def test_leaving_out_the_check_that_failed_does_not_clear_it():
    Simulation(corrupt={"node2"}).accept()
    assert Simulation().accept(chosen={"device"}).drain == ["node2"]


def test_a_failure_that_cannot_be_tested_after_the_repair_stays():
    assert Simulation(2, 1, speeds={("node1", 0): 0.5}).accept().drain == ["node1"]
    for _ in range(2):  # alone, it has nothing to be compared with
        verdict = Simulation(1, 1, speeds={("node1", 0): 0.5}).accept()
        assert not verdict.passed and verdict.drain == ["node1"]
        assert all(row.reason.count("could not be tested after it") == 1 for row in verdict.failures)
    assert Simulation(2, 1).accept().passed


def test_a_new_host_is_tested_against_the_stored_fleet():
    Simulation().accept()
    fleet = Simulation(5, speeds={("node5", 0): 0.8})
    assert fleet.accept().drain == ["node5"] and ("device", ["node5"]) in fleet.calls


@pytest.mark.parametrize("fault", ["slow", "corrupt"])
def test_a_soak_repeats_the_load_and_one_bad_cycle_fails(fault):
    fleet = Simulation()

    def before(check, hosts):
        cycle = sum(name == "health" for name, _ in fleet.calls) - 1
        fleet.speeds = {("node3", 0): 0.5} if (fault, cycle) == ("slow", 2) else {}
        fleet.corrupt = {"node3"} if (fault, cycle) == ("corrupt", 2) else set()
        if cycle == 4:
            raise KeyboardInterrupt

    fleet.before = before
    verdict = fleet.accept(soak_s=3600)
    assert verdict.soak_cycles == 3 and verdict.drain == ["node3"]
    assert sum(name == "scaling" for name, _ in fleet.calls) == 1


def test_the_shortest_soak_has_a_cycle():
    verdict = Simulation().accept(soak_s=1e-9)
    assert verdict.passed and verdict.soak_cycles == 1


def test_a_damaged_folder_is_never_a_pass():
    Simulation(corrupt={"node2"}).accept()
    file = Path("out/invocations/001/verdict.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"passed": True}))
    with pytest.raises(UsageError, match="it says that it passed"):
        read_acceptance(Path("out"))
    assert Simulation().accept().drain == ["node2"]  # that round has no verdict, so it goes on
    next(Path("out/invocations/001/measurements").glob("*-sdc.json")).unlink()
    with pytest.raises(UsageError, match=r"004-\*\.json is missing"):
        Simulation().accept()


def test_a_folder_is_refused_with_other_settings():
    with open_acceptance(Path("out"), Subject({"level": "quick"})):
        pass
    for settings, words in [
        ({"level": "soak"}, "with --level quick"),
        ({"level": "quick", "seed": "1"}, "without --seed"),
    ]:
        with pytest.raises(UsageError, match=words), open_acceptance(Path("out"), Subject(settings)):
            pass


@pytest.mark.parametrize("lost", ["001/measurements/*-health.json", "001"])
def test_a_folder_that_has_lost_its_last_measurement_or_an_invocation_is_refused(lost):
    Simulation().accept()
    Simulation().accept()
    path = max(Path("out/invocations").glob(lost))
    path.rename("elsewhere")
    with pytest.raises(UsageError, match="lacks a measurement"):
        Simulation().accept()


def test_only_load_clears_what_went_wrong_under_load():
    Simulation(unhealthy={"node2"}).accept()
    assert Simulation().accept(chosen={"health"}).drain == ["node2"]
    assert Simulation().accept().passed
    Simulation(unhealthy={"node2"}).accept("idle", chosen={"health"})
    assert Simulation().accept("idle", chosen={"health"}).passed


@pytest.mark.parametrize(
    ("values", "drained"),
    [([12, 12, 12], set()), ([12, 6, 12], {"node2"}), ([12, 50, 12], {"node1", "node3"}), ([12], {"node1"})],
)
def test_a_reference_that_all_hosts_miss_fails_them_and_drains_only_stragglers(values, drained):
    failures = [row for row in judged(values, reference=Limit(35, "the link"))[1] if row.status == "fail"]
    assert len({row.host for row in failures}) == sum(value < 35 for value in values)
    assert {row.host for row in failures if row.drains} == drained


def test_a_check_of_each_host_that_failed_as_a_whole_runs_again():
    fleet, broken = Simulation(), Measurement(rows=[Row("sdc", None, None, "fail", "It could not start.")])
    fleet.checks = [
        replace(each, measure=lambda *_: broken) if each.name == "sdc" else each for each in fleet.checks
    ]
    assert not fleet.accept().passed
    assert Simulation().accept().passed
