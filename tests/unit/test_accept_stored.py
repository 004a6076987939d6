"""A folder that an earlier release of `accept` wrote."""

import json
import shutil
from pathlib import Path

from trainmark.cli.main import main
from trainmark.results.acceptance import read_acceptance
from trainmark.results.acceptance_store import AcceptanceStore, Subject
from trainmark.runners.accept.checks import CHECKS
from trainmark.runners.accept.preflight import PREFLIGHT
from trainmark.runners.accept.verdict import Judge
from trainmark.util.files import read_record

STORED = Path(__file__).parents[1] / "fixtures/format-1/accepted"


def test_its_report_shows_the_verdict_that_was_signed(capsys):
    assert main(["report", str(STORED), "--format", "json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["passed"], shown["complete"], shown["drain"]) == (False, True, ["node1"])
    assert shown["counts"] == {"pass": 3, "fail": 1, "not_tested": 12}
    stored = json.loads((STORED / "invocations/001/verdict.json").read_text())
    for old, new in zip(stored["checks"], shown["checks"], strict=True):
        assert old.items() <= new.items()


def test_its_measurements_give_the_same_verdict_when_it_is_resumed():
    folder, signed = Path(shutil.copytree(STORED, "out")), read_acceptance(STORED)
    store = AcceptanceStore(folder, read_record(folder / "acceptance.json", Subject))
    chosen = {"health", "device", "sdc"}
    checks = [PREFLIGHT, *(each for each in CHECKS if each.name in signed.titles)]
    judged = Judge(store, checks, signed.hosts, signed.criteria, signed.level, signed.launcher, chosen)

    def outline(verdict):
        return verdict.drain, {
            (row.name, row.host, row.device, row.status, row.measured) for row in verdict.checks
        }

    assert outline(judged.verdict(is_complete=True)) == outline(signed)
