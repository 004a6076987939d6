"""Speed-up and efficiency from the smallest topology, where a study has no case on one device."""

import csv
import io

import pytest
from commands import trainmark
from records import environment, plan, rank_events, replay

from trainmark.analysis.scaling import merge
from trainmark.report.document import summary_document
from trainmark.report.terminal import render
from trainmark.spec.outcome import Outcome

TOO_LARGE = Outcome.failure("out_of_memory", "Too large")


def study(folder, step_s, **settings):
    """`step_s` has, by the number of devices, a step's seconds or the outcome of a failed run."""
    planned = plan(environment(gpus=8), devices=list(step_s), batch_size=100, repeats=1, **settings)
    runs = [
        (index, [], each) if isinstance(each, Outcome) else (index, [rank_events([each])] * devices)
        for index, (devices, each) in enumerate(step_s.items())
    ]
    return replay(folder, planned, *runs)


def scaling(result):
    return [(case.base_devices, case.relative_speedup, case.efficiency) for case in result.cases]


def test_it_starts_from_the_smallest_topology_and_every_output_says_so(tmp_path):
    result = study(tmp_path / "out", {2: 1.0, 8: 1.25}, min_efficiency=0.8)
    assert scaling(result) == [(2, 1, 1), (2, 3.2, 0.8)]
    assert [(each.case_number, each.passed) for each in result.acceptance] == [(2, True)]
    text = " ".join(render(result).split())
    assert "3.20x 80.0% 2 devices" in text and "80.0% efficiency from 2 devices" in text
    largest = summary_document(result)["cases"][1]
    assert (largest["speedup"], largest["relative_speedup"], largest["base_devices"]) == (None, 3.2, 2)
    page = trainmark("report", tmp_path / "out", "--format", "markdown").stdout
    assert "speed-up over 2 devices, 80.0% of the ideal" in page and "scaled from" in page
    rows = csv.DictReader(io.StringIO(trainmark("report", tmp_path / "out", "--format", "csv").stdout))
    assert [(row["speedup"], row["base_devices"]) for row in rows] == [("", "2")] * 2


def test_one_device_stays_the_base_and_goes_without_saying(tmp_path):
    result = study(tmp_path / "out", {1: 1.0, 2: 1.25, 8: 2.0})
    assert scaling(result) == [(1, 1, 1), (1, 1.6, 0.8), (1, 4, 0.5)]
    assert [case.speedup for case in result.cases] == [1, 1.6, 4] and "scaled" not in render(result)


@pytest.mark.parametrize(
    ("step_s", "passed"),
    [
        ({1: TOO_LARGE, 2: 1.0, 4: 1.0}, [True]),
        ({1: TOO_LARGE, 2: 1.0, 4: 2.0}, [False]),
        ({1: TOO_LARGE, 2: 1.0}, [False]),
        ({2: 1.0, 4: TOO_LARGE}, [False]),
        ({1: Outcome.failure("rank_died", "Rank 0 died"), 2: 1.0, 4: 1.0}, [False, False]),
    ],
)
def test_only_a_case_that_cannot_fit_is_passed_over_and_no_base_passes_a_minimum(tmp_path, step_s, passed):
    result = study(tmp_path / "out", step_s, min_efficiency=0.9, model="llama-tiny", sharding="fsdp")
    assert [each.passed for each in result.acceptance] == passed
    assert scaling(merge([result])) == scaling(result)


def test_it_reaches_across_results_and_gives_way_to_one_device(tmp_path):
    one, two, eight = (study(tmp_path / str(n), {n: s}) for n, s in ((1, 0.5), (2, 1.0), (8, 1.25)))
    assert scaling(two) == scaling(merge([two])) == [(None, None, None)]
    assert scaling(merge([eight, two])) == [(2, 3.2, 0.8), (2, 1, 1)]
    both = study(tmp_path / "both", {2: 1.0, 8: 1.25})
    assert scaling(merge([both, one])) == [(1, 1, 0.5), (1, 3.2, 0.4), (1, 1, 1)]


def test_a_base_in_another_result_must_be_plausible(tmp_path):
    merged = merge([study(tmp_path / "a", {2: 2.0}), study(tmp_path / "b", {8: 1.0})])
    assert merged.cases[1].efficiency is None
    assert "implausible_speedup" in [each.code for each in merged.cases[1].warnings]
