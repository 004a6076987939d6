"""`--tag`, from a flag, a suite file and Python to the stored result."""

from pathlib import Path

import pytest
from records import environment, plan_requests

from trainmark.analysis.summary import summarise
from trainmark.cli.main import build_parser
from trainmark.config.keywords import read_keywords
from trainmark.config.matrix import expand
from trainmark.config.parser import given_axes
from trainmark.config.requests import read_requests
from trainmark.results.reading import read_result
from trainmark.results.store import open_store
from trainmark.runners.diagnose.stages import pinned, plan_stages
from trainmark.util.errors import UsageError


def requests_of(*words, command="bench"):
    options = build_parser().parse_command([command, "--data", "synthetic", *words])
    with read_requests(options.suite, given_axes(options)) as requests:
        return requests


@pytest.mark.parametrize("command", ["bench", "train", "diagnose"])
def test_the_flag_repeats_and_its_value_stays_whole(command):
    [request] = requests_of("--tag", "commit=1a", "--tag=note=a, b=c", "--tag", "commit=2b", command=command)
    assert request.tags == {"commit": "2b", "note": "a, b=c"}


@pytest.mark.parametrize(
    "text",
    [
        'tag = ["site=x", "ci.job=7"]',
        'tag = {site = "x", ci.job = 7}',
        '[tag]\nsite = "x"\n"ci.job" = 7\n[[case]]\nseed = 1',
    ],
)
def test_flags_add_to_the_tags_of_a_suite(text):
    Path("suite.toml").write_text(text)
    assert requests_of("suite.toml")[0].tags == {"site": "x", "ci.job": "7"}
    merged = requests_of("suite.toml", "--tag", "site=y", "--tag", "commit=1a")[0].tags
    assert merged == {"site": "y", "ci.job": "7", "commit": "1a"}


def test_a_case_of_a_suite_has_no_tags_of_its_own():
    Path("suite.toml").write_text('[[case]]\ntag = "a=b"')
    with pytest.raises(UsageError, match="above the first"):
        requests_of("suite.toml")


@pytest.mark.parametrize("value", [{"commit": "1a", "n": 2}, ["commit=1a", "n=2"]])
def test_python_takes_a_dictionary_or_a_list(value):
    axes, flags = read_keywords("bench", {"tag": value}, [])
    assert expand([], axes)[0].tags == {"commit": "1a", "n": "2"}
    assert flags == ["--tag", "commit=1a", "--tag", "n=2"]


@pytest.mark.parametrize("text", ["commit", "commit=", "=1a", "a b=c", "a=b\nc", "a=" + "b" * 1001, ""])
def test_a_bad_tag_is_refused(text):
    with pytest.raises(UsageError, match=r"--tag .*Give"):
        requests_of("--tag", text)


def test_another_tag_does_not_block_a_resume_and_both_values_are_kept():
    for commit in ("1a", "2b", "2b"):
        planned = plan_requests(requests_of("--tag", f"commit={commit}", "--tag", "site=x"))
        with open_store(Path("out"), planned.cases, planned.invocation(["trainmark"])):
            pass
    assert summarise(read_result(Path("out"))).cases[0].tags == {"commit": "1a, 2b", "site": "x"}


def test_a_diagnosis_keeps_its_tags():
    [request] = requests_of("--tag", "commit=1a", "--devices", "2", command="diagnose")
    asked = plan_requests([request], environment(gpus=2))
    assert plan_stages(pinned(request, asked), asked).invocation([]).tags == {"commit": "1a"}
