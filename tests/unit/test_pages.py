import csv
import io
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from commands import trainmark
from hypothesis import given, strategies
from markdown_it import MarkdownIt
from records import environment, plan, rank_events, replay
from studies import case, stored, study, trained

from trainmark.analysis.cost import Pricing, cost_of
from trainmark.analysis.published import published_results, references_for
from trainmark.analysis.scaling import merge
from trainmark.cli.main import main
from trainmark.report.naming import rows_of
from trainmark.report.pages import drawing, formats, markdown
from trainmark.report.pages.formats import PageOptions, page_of
from trainmark.report.pages.run_charts import MAX_POINTS, thinned
from trainmark.report.pages.words import Words, catalogue
from trainmark.results.model import Evaluation, Result, RunResult, Unread
from trainmark.spec.cluster import ClusterRecord, HostDiagnostic, Transport
from trainmark.util.errors import UsageError
from trainmark.util.files import to_json
from trainmark.util.messages import Diagnostic
from trainmark.util.units import printable

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1"
ENGLISH, CHINESE = (PageOptions(language, None, Pricing(), ["trainmark"]) for language in ("en", "zh"))


@pytest.fixture
def report(capsys):
    def run(*arguments):
        assert main(["report", *map(str, arguments)]) == 0
        output = capsys.readouterr().out
        return json.loads(output)["cases"] if "--json" in arguments else output

    return run


def test_our_own_runs_have_their_figures_ranks_and_trace():
    summary = stored(Path("out"), [0.1, 0.125, 0.2], devices=[1, 4], gpu=[{"power_w": 300.0}])
    one, four = summary.cases
    assert (one.throughputs, four.speedup) == (pytest.approx([1000, 800, 500]), pytest.approx(4))
    assert (four.runs[0].power_w, len(four.runs[0].ranks)) == (1200, 4)
    assert list(one.runs[0].trace.step_s) == [1.0] + [0.1] * 8


def test_speedups_reach_across_results_and_warn_of_unlike_hosts():
    one = stored(Path("one"), [0.1] * 3)
    four = stored(Path("four"), [0.125] * 3, environment(gpus=4, cpu="Another"), devices=4, min_rate=9000)
    other = stored(Path("other"), [0.1] * 3, devices=4, batch_size=50)
    joined = merge([one, four, other])
    assert [each.speedup for each in joined.cases] == [1, pytest.approx(3.2), None]
    [warning] = joined.cases[1].warnings
    assert warning.code == "unlike_hosts" and "cpu, cores_per_device" in warning.cause
    assert [verdict.case_number for verdict in joined.acceptance] == [2]


def test_a_speedup_over_a_log_that_says_more_is_marked():
    _, bare, other = study(
        case(100), case(700, devices=8, data=None), case(9, devices=8, data="sample")
    ).cases
    assert (bare.speedup, [each.code for each in bare.warnings], other.speedup) == (
        7,
        ["unconfirmed_base"],
        None,
    )


def test_no_two_cases_share_a_name():
    cases = [case(1, settings={"xla": "on", "seed": "0"}), case(1, settings={"xla": "off", "seed": "0"})]
    cases += [case(1, precision="fp32", origin=origin) for origin in "ab"]
    labels = [row.label for row in rows_of(cases, Words())]
    assert len(set(labels)) == 4 and "xla on" in labels[0] and "seed" not in labels[0]


@pytest.mark.parametrize(
    ("cases", "verdict"),
    [
        ([case(1)], "Measured, with no warnings"),
        ([case(1, warnings=[Diagnostic("drift", "A.", "B.")])], "Measured, with 1 kind of warning"),
        ([case(1), case(status="failed")], "Incomplete"),
        ([case(status="out_of_memory")], "Nothing was measured"),
        (
            [case(runs=[RunResult("a", evaluations=[Evaluation(1, 1, 0.1)])], target=75.9)],
            "Target not reached",
        ),
    ],
)
def test_the_verdict(cases, verdict):
    assert page_of(study(*cases), ENGLISH, []).headline.verdict == verdict


def test_a_path_that_was_not_read_spoils_a_clean_verdict():
    headline = page_of(Result([case(1)], [Unread("out", "It is damaged.")]), ENGLISH, []).headline
    assert (headline.tone, headline.verdict) == ("warning", "Measured, with 1 path not read")
    lost = Unread("out", "It is damaged.", has_runs=True)
    assert page_of(Result([case(1)], [lost]), ENGLISH, []).headline.verdict == "Incomplete"


def test_the_page_says_where_accuracy_was_not_measured():
    scored = case(runs=[RunResult("a", evaluations=[Evaluation(1, 1, 76)])])
    benchmark, mixed, whole = (
        page_of(study(*cases), ENGLISH, []).headline.reason
        for cases in ([case(1)], [case(1), scored], [scored])
    )
    assert benchmark.endswith("Accuracy was not measured.") and "Accuracy" not in whole
    assert mixed.endswith("Accuracy was not measured in 1 case.")


@pytest.mark.parametrize("ending", ["interrupted", "host_lost"])
def test_a_training_that_was_cut_short_keeps_its_scores(ending, report):
    trained(Path("out"), (40, 60, ending))
    page = report("out", "--format", "markdown")
    assert (
        "**Incomplete**" in page and "**0:03:20** to 50% top-1" in page and "before it was cut short" in page
    )
    assert re.search(r"0/1 +2 +60.00% +90.00% +0:03:20", report("out"))
    [row] = report("out", "--json")
    for each in (row, *row["runs"]):
        assert (each["best_top1"], each["time_to_target_s"], each["images_per_second"]) == (60, 200, None)
    assert main(["report", "out", "--format", "ai-rank", "--out", "export"]) == 2


@pytest.mark.parametrize("scores", [(60, "non_finite_loss"), (None, "interrupted")])
def test_a_training_that_diverged_or_never_evaluated_has_no_scores(scores, report):
    trained(Path("out"), scores)
    assert "Nothing was measured" in report("out", "--format", "markdown")
    assert [(row["best_top1"], row["time_to_target_s"]) for row in report("out", "--json")] == [(None, None)]


def test_a_training_that_was_cut_short_has_not_missed_its_target(report):
    trained(Path("out"), (40, "interrupted"))
    assert "not reached" not in report("out", "--format", "markdown") + report("out")


def test_several_seeds_show_their_median_and_their_range(report):
    trained(Path("hit"), (55, 60, 70), (10, 60, 65), (10, 20, 30))
    trained(Path("miss"), (1, 2, 10), (1, 2, 20), (1, 2, 40))
    for text in (report("hit"), report("hit", "miss"), report("hit", "--format", "markdown")):
        assert "median" in text and "30.00% to 70.00%" in text and "0:01:40 to not reached" in text
    assert re.search(
        r"\*\*20.00%\*\* median best top-1: .* 3 runs, from 10.00% to 40.00%",
        report("miss", "--format", "md"),
    )
    for row in (report("hit", "--json")[0], report("hit", "miss", "--json")[0]):
        assert (row["best_top1"], row["best_top1_range"], row["time_to_target_range_s"]) == (
            65,
            [30, 70],
            [100, None],
        )


def test_the_speedup_in_time_reaches_across_results(report):
    trained(Path("one"), (10, 60, 70))
    trained(Path("four"), (10, 20, 70), devices=4, epoch_s=25.0)
    one, four = report("one", "four", "--json")
    assert (one["time_to_target_speedup"], four["speedup"]) == (1, 4)
    assert four["time_to_target_speedup"] == pytest.approx(200 / 75)
    assert "2.67x" in report("one", "four") and "2.67×" in report("one", "four", "--format", "markdown")


def test_several_results_keep_the_columns_that_tell_them_apart(report):
    stored(Path("a"), [0.1] * 3, profile="stock", steps=8)
    stored(Path("b"), [0.1] * 3, profile="tuned", steps=7)
    _, titles, _, first, second = report("a", "b").splitlines()[:5]
    assert "profile" in titles and titles.split().count("steps") == 2
    assert "stock" in first and "tuned" in second


def test_a_global_batch_shows_where_it_is_all_that_a_log_gives():
    cases = [case(1, devices=None, batch_size=None, global_batch=1000), case(1, devices=2)]
    assert [row.varying["global batch"] for row in rows_of(cases, Words())] == ["1,000", "512"]
    assert [rows_of([each], Words())[0].varying for each in cases] == [{"global batch": "1,000"}, {}]


def test_the_preflights_warnings_and_the_transport_are_on_the_page(report):
    findings = [
        HostDiagnostic(
            "small_shared_memory", "node: /dev/shm has only 64 MB free.", "Use --shm-size.", ["node"]
        ),
        HostDiagnostic("degraded_rdma", "node: a port is down.", "Check the cables.", ["node"]),
    ]
    transport = {"event": "transport", **to_json(Transport("NCCL", "IB", True, True, ["mlx5_0"]))}
    planned = plan(environment(gpus=4), devices=2, repeats=3)
    replay(Path("out"), planned, *[(0, [[transport, *rank_events([0.1] * 8)]] * 2)] * 3)
    file = Path("out/invocations/001/invocation.json")
    cluster = to_json(ClusterRecord("ssh", [], findings))
    file.write_text(json.dumps(json.loads(file.read_text()) | {"cluster": cluster}))
    page = report("out", "--format", "markdown")
    assert "Measured, with 1 kind of warning" in page and "a port is down" not in page  # on one host
    assert "**transport**: NCCL over IB (mlx5_0, GPUDirect)" in page
    assert all("/dev/shm has only 64 MB free" in text for text in (page, report("out")))
    assert catalogue("zh")["codes"]["small_shared_memory"] in report("out", "--format", "md", "--lang", "zh")


@pytest.mark.parametrize("facts", [{"model": "tiny"}, {"image_size": 32}])
def test_only_an_imagenet_workload_is_projected(facts):
    made = study(case(1000, **facts))
    assert "projected" not in formats.text(made, "markdown", ENGLISH).lower()
    priced = formats.text(made, "markdown", replace(ENGLISH, pricing=Pricing(price=3.6)))
    assert "| 1.00 |" in priced and "90 epochs" not in priced
    assert cost_of(made.cases[0], Pricing(3.6, power_w=1)).projected_90_epochs_cost is None


def test_cost_energy_and_the_projection():
    measured = case(runs=[RunResult("a", images_per_second=1e6 / 1800, power_w=500)], devices=2)
    cost = cost_of(measured, Pricing(price=3))
    assert (cost.cost_per_million_images, cost.kwh_per_million_images) == pytest.approx((3, 0.25))
    assert cost.projected_90_epochs_s == pytest.approx(115.30503 * 1800)
    assert cost.projected_90_epochs_cost == pytest.approx(115.30503 * 3)
    told = cost_of(measured, Pricing(power_w=400))
    assert (told.power_w, told.power_source, told.cost_per_million_images) == (800, "given", None)
    assert cost_of(case(1, devices=None), Pricing(price=3)).cost_per_million_images is None


def test_published_results_are_the_nearest_on_the_same_chip():
    [reference] = references_for(
        case(14_000, devices=4, device_name="NVIDIA A100-SXM4-40GB", precision="bf16")
    )
    assert (reference.published.images_per_second, reference.ratio) == (
        6070,
        pytest.approx(14_000 / 6070),
    )
    assert [each.name for each in reference.differences] == ["device_name", "precision", "batch_size", "data"]
    for facts in (
        {"device_name": "RTX A1000"},
        {"device_name": "GH200"},
        {"device_name": "V100", "model": "tiny"},
    ):
        assert references_for(case(100, **facts)) == []


def test_the_shipped_figures_are_the_published_ones(real_data):
    names = ("device", "precision", "batch_size", "nodes", "devices")
    rows = [
        (*map(row.get, names), float(row["images_per_second"]))
        for name in ("published.csv", "reference/resnet50.csv")
        for row in csv.DictReader((real_data.parent / name).read_text().splitlines())
    ]
    shipped = [
        (*(str(getattr(each, name) or "") for name in names), each.images_per_second)
        for each in published_results()
        if each.model == "ResNet-50 v1.5"
    ]
    assert sorted(shipped) == sorted(rows)


def test_csv_has_exact_figures_and_no_formulas():
    made = study(case(100.125, hosts=["=1+1"], origin='@a,"b"\nc'), case(700, devices=8, precision=None))
    first, second = csv.DictReader(io.StringIO(formats.text(made, "csv", ENGLISH)))
    assert (first["images_per_second"], first["hosts"], first["origin"]) == (
        "100.125",
        "'=1+1",
        '\'@a,"b"\nc',
    )
    assert (second["precision"], second["speedup"], second["images_per_second_per_device"]) == (
        "",
        "",
        "87.5",
    )


@given(strategies.text("ab_*`[]()<>&|\\~!#$ \n\x1b;:/名", max_size=30))
def test_any_text_stays_text_in_a_markdown_table(text):
    tokens = MarkdownIt("js-default", {"html": True}).parse(f"| a |\n|-|\n| x {markdown.escaped(text)} x |")
    [_, cell] = [token for token in tokens if token.type == "inline"]
    assert [(each.type, each.content) for each in cell.children] == [
        ("text", f"x {printable(text)} x".replace("\n", " "))
    ]


def test_markdown_comes_in_both_languages():
    english, chinese = (
        trainmark("report", FIXTURES / "result", "--format", "markdown", "--language", language).stdout
        for language in ("en", "zh")
    )
    assert english.index("## Warnings") < english.index("## Throughput")
    assert (
        "The device waited for data 16% of the time." in english and "设备有 16% 的时间在等待数据" in chinese
    )
    assert all("trainmark bench suite.toml --out result" in each for each in (english, chinese))


def test_a_price_shows_in_the_terminal_and_in_json():
    stored(Path("out"), [0.1] * 3, gpu=[{"power_w": 360.0}])
    assert "Projected, not measured" in trainmark("report", "out", "--price", "3.6").stdout
    [row] = json.loads(trainmark("report", "out", "--price", "3.6", "--json").stdout)["cases"]
    assert [row["cost"][f"{name}_per_million_images"] for name in ("cost", "kwh")] == pytest.approx([1, 0.1])


def test_a_long_line_is_thinned_and_keeps_its_stall():
    seconds = np.full(1_000_003, 0.1)
    seconds[[7, 777_777]] = np.nan, 9
    steps, kept = thinned(np.arange(len(seconds)), seconds, keep_extremes=True)
    assert len(steps) <= MAX_POINTS and (steps[kept.argmax()], kept.max()) == (777_777, 9)


def test_charts_that_cannot_be_made_are_refused(monkeypatch):
    assert "--out FOLDER" in trainmark("report", FIXTURES / "result", "--format", "png", status=2).stderr
    with pytest.raises(UsageError, match="nothing to chart"):
        formats.pictures(study(case(1)), "svg", Path("charts"), ENGLISH)  # it would have one bar
    two = study(case(1), case(2, precision="fp16"))
    with pytest.raises(UsageError, match="is a file"):
        formats.pictures(two, "svg", Path(__file__), ENGLISH)
    monkeypatch.setattr(drawing, "chinese_fonts", list)
    with pytest.raises(UsageError, match="Chinese font"):
        formats.pictures(two, "png", Path("charts"), CHINESE)
