"""`dcgmi diag -j`, in the layouts that DCGM's source writes."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from commands import wait_for

from trainmark.agent.dcgm import diagnose
from trainmark.analysis.accept.dcgm import judge_dcgm
from trainmark.spec.health import DcgmOutput


def document(root, **tests):
    listed = [{"name": name.replace("_", " "), **test} for name, test in tests.items()]
    return json.dumps({root: {"test_categories": [{"category": "Hardware", "tests": listed}]}}, indent="\t")


def version_4(status="Pass", severity=2):
    warning = {"error_category": 4, "error_id": 4, "error_severity": severity, "warning": "Bad\nmemory."}
    entity = {"entity_group": "GPU", "entity_group_id": 1}
    second = {**entity, "entity_id": 1, "status": status} | (
        {"warnings": [warning]} if status == "Fail" else {}
    )
    results = [{**entity, "entity_id": 0, "status": "Pass"}, second]
    return document("DCGM Diagnostic", memory={"results": results, "test_summary": {"status": status}})


def version_3(**tests):
    return document("DCGM GPU Diagnostic", **{name: {"results": [each]} for name, each in tests.items()})


def judged(text, exit_status=0):
    [row] = judge_dcgm("a", 2, DcgmOutput(text, exit_status))
    return row


def test_a_pass_names_what_ran_and_what_was_skipped():
    assert judged(f"Error: no host engine {{yet}}\n{version_4()}\nbye").status == "pass"
    row = judged(version_3(Denylist={"status": "Pass"}, GPU_Memory={"gpu_id": "0", "status": "Skip"}))
    assert (row.status, row.reason) == ("pass", "`dcgmi diag -r 2` passed Denylist. It skipped GPU Memory.")


@pytest.mark.parametrize(
    ("text", "words", "drains"),
    [
        (version_4("Fail"), "test memory (GPU 1). It said: Bad memory.", True),
        (version_4("Fail", severity=5), "Bad memory.", False),
        (
            version_3(PCIe={"gpu_ids": "3", "status": "Fail", "warnings": "Slow."}),
            "(GPU 3). It said: Slow.",
            True,
        ),
        (
            version_3(PCIe={"gpu_id": "3", "status": "Fail", "warnings": [{"warning": "Slow."}]}),
            "Slow.",
            True,
        ),
        (version_3(Persistence_Mode={"status": "Fail", "warnings": {"warning": "Off."}}), "Off.", False),
        (document("DCGM Diagnostic", software={"test_summary": {"status": "Fail"}}), "test software.", True),
    ],
)
def test_a_failure_drains_unless_it_is_of_the_setup(text, words, drains):
    row = judged(text, 226)
    assert (row.status, row.drains) == ("fail", drains) and words in row.reason


@pytest.mark.parametrize(
    ("text", "exit_status"),
    [
        ('{"DCGM Diagnostic": {"runtime_error": "No entities.", "version": "4.4.2"}}', 226),
        ("dcgmi: error while loading shared libraries", 127),
        ("", 0),
        (version_4(), 1),
        (version_4("Unheard of"), 0),
        (version_3(PCIe={"status": "Skip"}), 0),
        ('{"DCGM Diagnostic": {"test_categories": [3]}}', 0),
        ("{" + '"a": {' * 5000, 0),
    ],
    ids=range(8),
)
def test_a_broken_diagnosis_is_not_tested(text, exit_status):
    assert judged(text, exit_status).status == "not_tested"


def test_a_damaged_failure_never_passes():
    generator, text = random.Random(0), version_4("Fail")
    for _ in range(300):
        start = generator.randrange(len(text))
        damaged = text[:start] + text[start + generator.randrange(1, 40) :]
        assert "pass" not in {row.status for row in judge_dcgm("a", 2, DcgmOutput(damaged, 226))}


@pytest.fixture
def dcgmi(tmp_path, monkeypatch):
    def install(script):
        (tmp_path / "dcgmi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "dcgmi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    return install


def test_it_runs_at_its_level_and_is_stopped_at_its_limit(dcgmi, monkeypatch):
    dcgmi('echo "$@"; exit 3')
    assert diagnose(2, 60) == DcgmOutput("diag -r 2 -j\n", 3)
    dcgmi("sleep 600")
    assert "did not end in time" in judge_dcgm("a", 1, diagnose(1, 0.1))[0].reason
    monkeypatch.setenv("PATH", "/nowhere")
    assert "not installed" in judge_dcgm("a", 1, diagnose(1, 60))[0].reason


def test_it_is_told_to_stop_when_the_agent_is_killed(dcgmi):
    dcgmi("trap 'touch stopped; exit' TERM; sleep 600 & echo $! > new; mv new pid; wait")
    agent = subprocess.Popen([sys.executable, "-c", "from trainmark.agent.dcgm import *; diagnose(3, 600)"])
    try:
        wait_for(Path("pid").exists)
        child = psutil.Process(int(Path("pid").read_text()))
    finally:
        agent.kill()
        agent.wait()
    wait_for(Path("stopped").exists)
    wait_for(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
