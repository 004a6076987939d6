"""examples/nightly.yml, and the commands in it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from junitparser import JUnitXml
from nights import night, planned

from trainmark.cli.main import build_parser, main
from trainmark.config.parser import given_axes

WORKFLOW = Path(__file__).parents[2] / "examples/nightly.yml"
JOBS = yaml.safe_load(WORKFLOW.read_text())["jobs"]
SCRIPTS = {step["name"]: step["run"] for job in JOBS.values() for step in job["steps"] if "run" in step}
RECORDING = 'record() { printf "%s\\n" "$@" > called; }'


def run_step(name, functions):
    """With the shell that `shell: bash` starts."""
    variables = {each: each.lower() for each in re.findall(r"\$([A-Z_]+)", SCRIPTS[name])} | {
        "RESULTS": "nightly"
    }
    script = f'trainmark() {{ "$PYTHON" -m trainmark "$@"; }}\n{RECORDING}\n{functions}\n{SCRIPTS[name]}'
    command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", script]
    return subprocess.run(command, env=os.environ | variables | {"PYTHON": sys.executable}).returncode


def test_actionlint_passes_it():
    if not (
        program := shutil.which("actionlint")
        or shutil.which("actionlint", path=f"{sys.prefix}/actionlint/bin")
    ):
        pytest.skip("there is no actionlint on PATH")
    linted = subprocess.run([program, WORKFLOW], capture_output=True, text=True)
    assert (linted.returncode, linted.stdout) == (0, "")


@pytest.mark.parametrize("step", ["Measure", "Measure both"])
def test_its_measuring_commands_are_valid(step):
    assert run_step(step, 'trainmark() { record "$@"; }; git() { echo 1a; }') == 0
    options = build_parser().parse_command(Path("called").read_text().splitlines())
    assert given_axes(options)["tag"][0][0].startswith("commit=")


def test_a_slow_night_fails_the_job_and_leaves_its_reports():
    for day in range(6):
        night(day, 0.8 if day == 5 else 1, tags={"branch": "main"})
    assert run_step("Judge the history", "") == 1
    assert "**REGRESSION**" in Path("github_step_summary").read_text()
    assert (
        "<svg" in Path("reports/history.html").read_text()
        and JUnitXml.fromfile("reports/history.xml").failures
    )


def test_a_slow_pull_request_fails_and_gets_its_comment():
    for side, speed in (("base", 1), ("new", 0.8)):
        night(0, speed, planned(repeats=3), side)
    assert (run_step("Compare", ""), run_step("Comment", 'gh() { record "$@"; }')) == (1, 0)
    assert "REGRESSION" in Path("comment.md").read_text() and JUnitXml.fromfile("compare.xml").failures
    assert "--body-file\ncomment.md" in Path("called").read_text()


def test_it_compares_a_model_that_lies_in_each_checkout():
    for side in ("base", "new"):
        shutil.copytree(WORKFLOW.parents[1] / "tests/fixtures/other-models/task", side)
        for file in Path(side).rglob("*.json"):
            file.write_text(file.read_text().replace("/home/user", f"/work/{side}"))
    assert main(SCRIPTS["Compare"].splitlines()[-1].split(">")[0].split()[1:]) == 0
    assert main(["compare", "base", "new"]) == 2
