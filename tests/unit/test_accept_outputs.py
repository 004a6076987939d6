"""The page, the terminal's summary and the files of `trainmark accept`."""

import csv
import json
import math
import random
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from commands import trainmark
from prometheus_client.parser import text_string_to_metric_families
from verdicts import GPU, repaired, stored, verdict

from trainmark.launch.cluster.hostlist import parse_hosts
from trainmark.report.acceptance import charts, findings, outputs
from trainmark.report.acceptance.page import page_of
from trainmark.report.pages.words import Words
from trainmark.spec.acceptance import CRITERIA, FAIL, NOT_TESTED, PASS, REFERENCE, Curve, Link, Row

FAILED, SOUND = verdict(), verdict(faults=False)
WHOLE = replace(SOUND, checks=[row for row in SOUND.checks if row.status == PASS])
CUT_SHORT = replace(WHOLE, passed=False, complete=False)
say = Words()


def text(made, form="markdown", language="en"):
    return outputs.text(made, Path("out"), form, language)


def lines(made, section, block=0):
    """Of a table."""
    [own] = (each for each in page_of(made, None, say).sections if each.name == section)
    return list(zip(*(column.cells for column in own.blocks[block].columns), strict=True))


def gauges(made):
    families = text_string_to_metric_families(text(made, "prometheus"))
    return [sample for family in families for sample in family.samples]


@pytest.mark.parametrize(
    ("made", "tone", "words"),
    [
        (FAILED, "bad", "Acceptance failed. 6 tests failed, 121 passed, and 8 not tested."),
        (SOUND, "warning", "Passed as far as tested. 0 tests failed, 127 passed, and 8 not tested."),
        (WHOLE, "good", "Acceptance passed. 0 tests failed, 127 passed, and 0 not tested."),
        (CUT_SHORT, "bad", "Incomplete. The test did not run to its end, so this is no acceptance."),
        (repaired(), "warning", "8 not tested. 6 tests had failed in an earlier round."),
    ],
)
def test_the_headline_counts_what_failed_and_what_was_not_tested(made, tone, words):
    assert findings.headline(made, say).tone == tone
    assert words in text(made, "terminal").splitlines()[-1]


def test_the_heat_map_has_a_mark_for_each_host_and_check():
    marks = {name: "".join(cells) for name, *cells in lines(FAILED, "heat-map")}
    assert marks["node02"].startswith("✓✓◐✗✓✓") and marks["node04"].startswith("✓✓◐✓✗✓")
    assert marks["node03"] == "✓✓◐✓✓✓✗-○" and marks["the cluster"] == "------✗✓-"


def test_the_heat_map_blames_no_host_for_a_pair_and_shows_a_gap_that_all_share():
    sound = [Row("", host, None, PASS, "") for host in FAILED.hosts]
    rows = {
        "health": [*sound, Row("", None, None, NOT_TESTED, "No GPU.")],
        "device": [*sound, replace(*pairs((2, 1)), drains=False)],
        "sdc": [*sound, *pairs((2, 1))],
    }
    made = with_rows([replace(row, check=name) for name, own in rows.items() for row in own])
    marks = ["".join(each[3:6]) for each in lines(made, "heat-map")]
    assert marks == ["◐↔✓", "◐↔✗", "◐✓✓", "◐✓✓", "○✗-"]
    assert "neither host to blame" in text(made) and "neither host to blame" not in text(SOUND)


def test_the_signatures_repeat_what_is_signed():
    signed = outputs.text(FAILED, Path(), "markdown", title="Lot 7").partition("## Notes and signatures")[2]
    for words in ("Lot 7 · 2026-03-02", r"node\[01-04\]", "Acceptance failed", "It has 1 warning."):
        assert words in signed


def test_the_curves_say_how_many_hosts_took_part_and_round_their_sizes():
    curve = Curve("all_reduce", "cluster", FAILED.hosts[:3], 3, [], [], [])
    assert charts._scope_title(FAILED, [curve], say) == "Over 3 of the 4 hosts"
    assert list(map(charts._size, [4080, 2**20 - 16, 3 * 2**20])) == ["4 KiB", "1 MiB", "3 MiB"]


def test_a_test_that_ran_in_part_shows_how_many_passed():
    rows = [Row("xid", "node01", None, status, "") for status in (PASS, NOT_TESTED)]
    assert lines(with_rows(rows), "exact")[0][1] == "◐ 1 passed, 1 not tested"


def test_a_figure_is_shown_with_both_tries_and_each_limit():
    assert lines(FAILED, "figures")[:2] == [
        (
            "GEMM (TFLOP/s)",
            "468",
            "656",
            "495",
            "✗ 1 of 32 failed",
            "reference: 50% of the data sheet's 989 TFLOP/s",
        ),
        (
            "GEMM (TFLOP/s)",
            "468",
            "656",
            "591",
            "✗ 1 of 32 failed",
            "fleet: 10% below 656 TFLOP/s, the median of 32",
        ),
    ]
    assert f"| GEMM (TFLOP/s) · {GPU}, bf16 | 468 |" in text(FAILED)
    host, _, second, *_, reference, fleet = lines(FAILED, "every-figure", 2)[1]
    assert (host, second, reference, fleet) == ("node02", "✗ 463 → 468", "495", "591")
    assert lines(FAILED, "failures")[0][:3] == ("GEMM", "node02, device 1", "reference, fleet")
    assert lines(FAILED, "criteria") == [
        ("Training throughput", "15,000 samples/s", "✓ 4 passed", "min_throughput in contract.toml")
    ]


def test_a_host_of_more_than_eight_devices_takes_two_lines():
    first, second = lines(verdict(1, devices=10, faults=False), "every-figure", 2)
    assert (first[0], second[0]) == ("node01", "node01 (+8)") and second[2] and not second[3]


def test_the_pair_matrix_marks_slow_pairs_from_both_ends():
    assert lines(FAILED, "communication", 1)[2:] == [
        ("node03", "✗ 94.9", "✗ 97.1", "", "✗ 94.8"),
        ("node04", "-", "364", "✗ 94.8", ""),
    ]


def test_a_direction_that_was_not_measured_stays_empty():
    links = [Link("tcp", f"node0{a}", f"node0{b}", 10 * a + b, "Gb/s") for a, b in ((1, 2), (2, 1), (1, 3))]
    first, second, third, _ = lines(replace(SOUND, links=links), "communication", 1)
    assert (first[1:4], second[1], third[1]) == (("", "12.0", "13.0"), "21.0", "-")


def test_drained_hosts_have_their_reasons_and_whole_commands():
    for form in ("markdown", "terminal"):
        assert set(FAILED.drain_commands) <= set(map(str.strip, text(FAILED, form).splitlines()))
    assert "**node04**: Silent data corruption: Its gradients differ" in text(FAILED)


def test_failures_before_a_repair_stay_on_the_page():
    assert lines(repaired(), "earlier", 1) == lines(FAILED, "failures")
    assert "ended 2026-03-01 17:00 UTC" in text(repaired())


def with_rows(rows, count=4):
    return verdict(count, checks=rows, passed=False, drain=[])


def pairs(*ends):
    return [
        Row("pair", f"node0{a}", None, FAIL, "Slow.", REFERENCE, 1, "GB/s", 2, peer=f"node0{b}")
        for a, b in ends
    ]


@pytest.mark.parametrize(
    ("made", "is_shared"),
    [
        (verdict(gemm=400), True),
        (with_rows(pairs((1, 2), (3, 4))), True),
        (FAILED, False),  # one bad host is in a slow pair with each other host
        (with_rows(pairs((1, 2), (1, 3), (1, 4))), False),
        (with_rows(pairs((1, 2)), 2), False),
        (verdict(1, gemm=400), False),
        (
            with_rows(
                [Row("gemm", host, None, FAIL, "It was not measured.", CRITERIA) for host in FAILED.hosts]
            ),
            False,
        ),
    ],
)
def test_a_failure_of_every_host_is_said_to_be_shared(made, is_shared):
    for form in ("markdown", "terminal"):
        assert " ".join(text(made, form).split()).count("the cause is probably shared") == is_shared


def test_untested_rows_are_grouped_by_their_reason():
    rows = [
        Row(name, host, None, NOT_TESTED, "No GPU.") for name in ("gemm", "sdc") for host in FAILED.hosts[1:]
    ]
    assert lines(with_rows(rows), "not-tested") == [
        ("GEMM; Silent data corruption", "node[02-04]", "No GPU.")
    ]
    assert "What this test never covers" in text(WHOLE)


def test_a_list_of_hosts_expands_to_the_same_names():
    for seed in range(200):
        chance = random.Random(seed)
        form = chance.choice(["n{}", "gpu{:02}", "r1n{:03}-ib", "10.0.0.{}"])
        names = [form.format(number) for number in range(5, 110) if chance.random() < 0.8]
        assert list(parse_hosts(findings.host_list(names, say, len(names)).replace(" ", ""))) == names
    assert findings.host_list(["a", "b1", "b2", "b3", "c"], say, 1) == "a and 4 more"


def test_only_the_lists_of_hosts_grow_with_the_fleet():
    few, many = (verdict(count, gemm=400, devices=2, inventories=[]) for count in (64, 1024))
    assert text(many).count("\n") - text(few).count("\n") == 1024 - 64  # their commands
    assert text(many, "terminal").count("\n") < 70
    assert [name for name, *_ in lines(many, "heat-map")][2] == "1,020 hosts: node[00004-01023]"
    assert lines(many, "every-figure", 2)[0][0] == "node00002"  # the worst is among those shown


def test_the_json_document_keeps_the_contract():
    document = json.loads(text(FAILED, "json"))
    assert (document["passed"], document["drain"]) == (False, ["node02", "node03", "node04"])
    assert document["counts"] == {"pass": 121, "fail": 6, "not_tested": 8}
    keys = {"name", "host", "device", "measured", "unit", "limit", "basis", "status", "reason"}
    assert len(document["checks"]) == 135 and all(keys <= each.keys() for each in document["checks"])


def test_the_csv_has_every_row_and_no_formula():
    rows = list(csv.DictReader(text(verdict(names=["a", "=b", "c", "d"]), "csv").splitlines()))
    slow = next(row for row in rows if row["status"] == FAIL)
    assert len(rows) == 135 and (slow["host"], slow["device"], slow["drain"]) == ("'=b", "1", "True")
    assert max(map(float, slow["tries"].split())) == float(slow["measured"]) < float(slow["limit"])


@pytest.mark.parametrize(("made", "counts"), [(FAILED, "6 0 8"), (WHOLE, "0 0 0"), (CUT_SHORT, "0 1 0")])
def test_junit_counts_failures_and_an_incomplete_run_is_an_error(made, counts):
    root = ElementTree.fromstring(text(replace(made, checks=[*made.checks, made.checks[0]]), "junit"))
    assert [root.get(key) for key in ("failures", "errors", "skipped")] == counts.split()
    names = [(each.get("classname"), each.get("name")) for each in root.iter("testcase")]
    assert len(set(names)) == len(names) == len(made.checks) + 2


def test_prometheus_has_base_units_and_each_series_once():
    samples = gauges(FAILED)
    found = {
        (each.name.removeprefix("trainmark_accept_"), *each.labels.values()): each.value for each in samples
    }
    assert len(found) == len(samples) and {each.timestamp for each in samples} == {None}
    assert (found["passed",], found["complete",], found["end_timestamp_seconds",]) == (0, 1, 1772443870)
    assert [found["drain", host] for host in FAILED.hosts] == [0, 1, 1, 1]
    assert found["tests", "device", "node02", FAIL] == 2
    assert found["gemm_limit_flops_per_second", REFERENCE, f"{GPU}, bf16", "1", "node02", ""] == 495e12
    assert found["pair_bytes_per_second", "1 GiB", "", "node01", "node03"] == pytest.approx(94.9e9, 1e-3)
    assert found["efficiency_ratio", "ResNet-50", "", "", ""] == pytest.approx(0.93)
    [in_bits] = gauges(with_rows([Row("bus", None, None, PASS, "", REFERENCE, 8, "Gb/s", conditions="")]))[
        -1:
    ]
    assert (in_bits.name, in_bits.value) == ("trainmark_accept_bus_bytes_per_second", 1e9)


def test_odd_names_and_figures_give_every_format():
    names = ['a"\\\n{}', "<b>|\x1b[2J", "\udcff", "${x}$"]
    odd = verdict(names=names, devices=2, ended="soon")
    rows = [
        *odd.checks,
        Row("new", "gone", 3, FAIL, "No.", "other", math.nan, "x/s", 0.0, conditions="", check="later"),
    ]
    odd = replace(
        odd,
        checks=rows,
        curves=[Curve("all_reduce", "ring", [], 2, [0, 8], [0, 0], [math.inf, 0.0])],
        links=[Link("pair", "gone", name, 0.0, "GB/s") for name in [*names, *"abcdef"]],
    )
    made = {form: text(odd, form).encode() for form in outputs.FORMATS}
    assert not any(b"\x1b" in each for each in made.values())
    assert b"<b>" not in made["html"] and names[0] in {each.labels.get("host") for each in gauges(odd)}


def test_the_pages_own_words_are_all_in_chinese():
    titles = dict.fromkeys(FAILED.titles, "x")
    page = text(verdict(1, checks=[], passed=False, warnings=[], drain=[], titles=titles), language="zh")
    own = [line for line in page.splitlines() if "trainmark accept" not in line]
    assert "验收未通过" in page and re.findall(r"\b[a-z]+(?: [a-z]+)+", "\n".join(own)) == []
    assert "低于下限 495 TFLOP/s" in text(FAILED, language="zh")


def test_the_files_are_written_and_named():
    made = verdict(1, curves=[])
    outputs.write_files(made, Path())
    assert {each.name for each in Path().iterdir()} >= set(outputs.FILES)
    assert (
        "验收方" in Path("report.zh.html").read_text() and "For the vendor" in Path("report.html").read_text()
    )
    assert "The reports are in .: report.html, report.zh.html" in outputs.terminal_text(made, Path())


def test_report_gives_a_stored_verdict_again():
    folder = stored(Path("out"), FAILED)
    assert trainmark("report", folder).stdout == text(FAILED, "terminal")
    printed = trainmark(
        "report", folder, "--out", "a.md", "--language", "zh", "--title", "Lot 7", "--json"
    ).stdout
    assert printed == text(FAILED, "json")
    assert Path("a.md").read_text() == outputs.text(FAILED, folder, "markdown", "zh", "Lot 7")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("report out --format png --out a.png", "has no format png"),
        ("report out --out out/invocations/001/verdict.json", "the report is made from"),
        ("report out out/../out", "Give it alone"),
        ("compare out out", "cannot be compared"),
    ],
)
def test_what_a_verdict_cannot_give_is_refused(command, words):
    stored(Path("out"), WHOLE)
    assert words in trainmark(*command.split(), status=2).stderr
