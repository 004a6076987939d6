"""Units, MFU, published results, speed-ups and comparisons, for every family of models."""

import csv
import io
import json
from dataclasses import replace
from pathlib import Path

import pytest
from records import environment, plan, rank_events, replay

from trainmark.analysis.comparison import Rules, compare
from trainmark.analysis.cost import Pricing, cost_of
from trainmark.analysis.published import published_results, references_for
from trainmark.analysis.scaling import merge
from trainmark.cli.main import main
from trainmark.devices.data_sheets import data_sheet_flops
from trainmark.report.naming import rows_of
from trainmark.report.pages import drawing, formats, throughput_charts
from trainmark.report.pages.formats import PageOptions
from trainmark.report.pages.words import Words
from trainmark.report.terminal import render_report
from trainmark.results.model import CaseResult, RunResult
from trainmark.spec.dataset import DataSet
from trainmark.spec.machine import Gpu
from trainmark.workloads.external import ExternalModel, Sources

H100, V100 = "NVIDIA H100 80GB HBM3", "Tesla V100-SXM2-16GB"
PRICED = Pricing(price=3.6, power_w=360)


def host_of(name):
    host = environment(gpus=8)
    return replace(host, framework=replace(host.framework, gpus=[Gpu(name, 200 * 10**9, "9.0")] * 8))


def gemm(flops_per_second, way="PyTorch"):
    return {"event": "product", "way": way, "side": 512, "flops_per_second": flops_per_second}


def measured(folder, step_s=1.0, device=H100, changes=None, wait_s=0.0, **settings):
    """Three runs of each case. `changes` are to the planned cases."""
    usual = {"model": "llama-1b", "devices": 1, "batch_size": 2, "repeats": 3}
    planned = plan(host_of(device), **usual | settings)
    planned = replace(planned, cases=[replace(case, **changes or {}) for case in planned.cases])
    runs = [
        (index, [rank_events([step_s * noise] * 8, wait_s)] * case.devices)
        for index, case in enumerate(planned.cases)
        for noise in (0.999, 1, 1.001)
    ]
    return replay(Path(folder), planned, *runs)


def external(name, kind, parameters=1000, config=None):
    """The changes that make a Llama's case one of another's model."""
    sources = Sources("", {"config.json": json.dumps(config)} if config else {"m.py": "SECRET = 1"})
    counts = {"trainable_parameters": parameters, "flops": 10**9, "saved_activations": 1}
    model = ExternalModel(name=name, title=name, kind=kind, digest="d", sources=sources, **counts)
    sizes = {
        "image_size": 224 if kind == "image_model" else 0,
        "sequence_length": 128 if kind == "language_model" else None,
    }
    return {"model": name, "external": model, "workload_fingerprint": "d"} | sizes


def tokens(count, fingerprint="a"):
    return {"data": DataSet("tokens", "/data/t.npy", fingerprint=fingerprint, tokens=count)}


def codes(case):
    return [warning.code for warning in case.warnings]


def test_the_data_sheets_are_the_reference(real_data):
    columns = {
        "fp32": "fp32_tflops",
        "tf32": "tf32_tflops",
        "fp16": "fp16_bf16_tflops",
        "bf16": "fp16_bf16_tflops",
    }
    for row in csv.DictReader((real_data.parent / "reference/devices.csv").read_text().splitlines()):
        dies = 2 if row["device"] == "MI250X" else 1
        for precision, column in columns.items():
            is_known = row[column] and not (precision == "bf16" and "fp16 only" in row["note"])
            expected = pytest.approx(float(row[column]) * 1e12 / dies) if is_known else None
            assert data_sheet_flops(row["driver_name"], precision) == expected, (row["device"], precision)


@pytest.mark.parametrize(
    "name", ["NVIDIA L40", "NVIDIA A10G", "NVIDIA H200 NVL", f"{H100} MIG 1g.10gb", "H100", None]
)
def test_only_a_whole_name_has_a_data_sheet(name):
    assert data_sheet_flops(name, "bf16") is None


def test_torchtitans_throughput_gives_its_mfu_and_stands_beside_it():
    [case] = measured("r", 2 * 8192 / 6667, model="llama-8b", devices=8, sharding="fsdp").cases
    assert (case.tokens_per_second, case.samples_per_second) == pytest.approx((8 * 6667, 8 * 6667 / 8192))
    assert (round(case.mfu, 3), case.mfu_basis, codes(case)) == (0.390, "data_sheet", [])
    ratios = {each.published.tokens_per_second / 8: each.ratio for each in references_for(case)}
    assert ratios == pytest.approx({5762: 6667 / 5762, 6667: 1})


def test_resnet_has_an_mfu_in_each_precision_and_an_impossible_one_is_a_warning():
    fp32, bf16 = measured("r", 0.1, model="resnet50", batch_size=400, precision=["fp32", "bf16"]).cases
    assert (fp32.mfu, bf16.mfu) == pytest.approx((4000 * 24.3e9 / 67e12, 4000 * 24.3e9 / 989e12), rel=0.002)
    assert (codes(fp32), codes(bf16), bf16.tokens_per_second) == (["implausible_mfu"], [], None)


def test_a_measured_peak_adds_each_ranks_best_method_in_the_best_run():
    planned = plan(host_of("NVIDIA A10G"), model="llama-1b", devices=2, batch_size=[1, 2], repeats=3)

    def run(*by_rank):
        return [[*rank_events([1.0] * 8), *rank] for rank in by_rank]

    result = replay(
        Path("r"),
        planned,
        (0, run([gemm(1e13), gemm(5e13, "other")], [gemm(4e13)])),
        (0, run([gemm(6e13)], [gemm(1e13)])),
        (0, run([gemm(99e13)], [])),
        (1, run([gemm(5e13)], [gemm(0)])),
    )
    whole, lacking = result.cases
    assert (whole.peak_flops_per_second, whole.mfu_basis) == (9e13, "measured_gemm")
    assert whole.mfu == pytest.approx(whole.flops_per_second / 9e13)
    assert (lacking.mfu, lacking.mfu_basis) == (None, None)
    [disturbed, _] = replay(Path("slow"), planned, (0, run([gemm(1e12)], [gemm(1e12)]))).cases
    assert "implausible_mfu" in set(codes(disturbed)) - set(codes(whole))
    text = render_report(result, Pricing())
    assert f"{whole.mfu:.1%}*" in text and "* This MFU is of the measured GEMM rate" in text


def test_ranks_on_different_devices_each_have_their_own_data_sheet():
    planned = plan(host_of(H100), model="llama-1b", devices=2, batch_size=[1, 2], repeats=1)

    def on(*names):
        ranks = [rank_events([1.0] * 8) for _ in names]
        for rank, name in zip(ranks, names, strict=True):
            rank[1]["device"] = name
        return ranks

    known, unknown = replay(Path("r"), planned, (0, on(H100, "NVIDIA L4")), (1, on(H100, "NVIDIA L40"))).cases
    assert (known.peak_flops_per_second, unknown.mfu) == (pytest.approx(989e12 + 121e12), None)


@pytest.mark.parametrize(
    ("changes", "unit", "per_million"),
    [({}, "tokens", "0.244"), (external("m.py:build", "task"), "samples", "500")],
)
def test_a_model_without_images_is_never_said_to_have_any(changes, unit, per_million, capsys):
    result = measured("r", devices=[1, 2], changes=changes, min_rate=1, duration=60)
    pages = [formats.text(result, form, PageOptions("en", None, PRICED, [])) for form in ("markdown", "html")]
    for text in (render_report(result, PRICED), *pages):
        shown = text.partition("Every setting")[0]
        assert f"{unit}/s" in shown and per_million in shown and "2.00 samples/s, for a minimum" in shown
        assert [word for word in ("images", " px", "90 epochs") if word in shown] == []
    assert "张" not in formats.text(result, "markdown", PageOptions("zh", None, PRICED, []))
    assert main(["report", "r", "--json"]) == 0 and "SECRET" not in capsys.readouterr().out


def test_mixed_models_share_samples_and_keep_their_own_columns_and_panels():
    result = merge([measured("a"), measured("b", 0.1, model="resnet50", batch_size=100)])
    titles, _, llama, resnet = render_report(result, PRICED).splitlines()[1:5]
    assert titles.split().count("samples/s") == 1 and "tokens/s" in titles and "images/s" not in titles
    assert {"4,096", "2.00"} <= set(llama.split()) and "1,000" in resnet.split()
    assert [bool(cost_of(case, PRICED).projected_90_epochs_s) for case in result.cases] == [False, True]
    rows = list(csv.DictReader(io.StringIO(formats.text(result, "csv", PageOptions("en", None, PRICED, [])))))
    assert [(row["tokens_per_second"], row["image_size"]) for row in rows] == [("4096.0", ""), ("", "224")]
    assert throughput_charts.side_by_side(rows_of(result.cases, Words()), Words()) == []  # one bar each
    others = [measured("c", batch_size=1), measured("d", 0.1, model="resnet50", batch_size=50)]
    rows = rows_of(merge([result, *others]).cases, Words())
    chart = drawing.picture(throughput_charts.side_by_side(rows, Words()), "svg")
    assert all(text in chart for text in (b"total tokens/s", b"4,096", b"total images/s", b"1,000"))


def test_warnings_speak_of_tokens():
    [case] = measured("r", changes=tokens(20_000), wait_s=0.2).cases
    assert codes(case) == ["input_bound", "data_cycled"]
    assert not any(
        word in each.message for each in case.warnings for word in ("image", "workers", "Decoding")
    )
    assert codes(measured("enough", changes=tokens(10**9)).cases[0]) == []


def test_a_llama_without_a_compiler_is_warned_of():
    host = environment()
    host = replace(host, framework=replace(host.framework, kernel_compiler=None))
    planned = plan(host, model="llama-135m", batch_size=1, profile=["tuned", "stock"])
    result = replay(Path("r"), planned, *((index, [rank_events([1.0] * 8)]) for index in (0, 1)))
    assert ["no_kernels" in codes(case) for case in result.cases] == [True, False]


def test_exports_leave_out_other_models(capsys):
    measured("llama"), measured("resnet", model="resnet50")
    assert main(["report", "llama", "--format", "ai-rank", "--out", "made"]) == 2
    assert "only for ResNet" in capsys.readouterr().err and not Path("made").exists()
    assert main(["report", "llama", "resnet", "--format", "dlperf"]) == 0
    output = capsys.readouterr()
    assert list(json.loads(output.out)) == ["rn50"] and "Left out" in output.err and "llama-1b" in output.err


def test_the_shipped_transformers_are_the_published_ones(real_data):
    rows = csv.DictReader((real_data.parent / "reference/transformers.csv").read_text().splitlines())
    theirs = [(row["framework"], row["device"], row["devices"], float(row["rate"])) for row in rows]
    ours = [
        (each.software, each.device, str(each.devices or ""), round(rate, 2))
        for each in published_results()
        if not each.model.startswith("ResNet")
        for is_per_device in [each.model.startswith(("Llama", "GPT"))]
        for rate in [
            each.tokens_per_second / (each.devices or 1) if is_per_device else each.images_per_second
        ]
    ]
    assert sorted(ours) == sorted(theirs)


BERT, BERT_SIZE = {"model_type": "bert", "num_attention_heads": 12}, 109_514_298
VIT = "timm:vit_base_patch16_224"


@pytest.mark.parametrize(
    ("device", "changes", "model"),
    [
        (H100, {}, "Llama 3 8B"),
        (H100, {"sequence_length": 4096}, None),
        (H100, {"model": "llama-1b"}, None),
        (H100, {"workload_fingerprint": "another"}, None),
        (f"{H100} MIG 1g.10gb", {}, None),
        (V100, external("hf:/models/b", "language_model", BERT_SIZE, BERT), "BERT-Base"),
        (V100, external("hf:b", "language_model", BERT_SIZE, BERT) | {"sequence_length": 512}, None),
        (V100, external("hf:bert-base-uncased", "language_model", BERT_SIZE - 1, BERT), None),
        (
            V100,
            external("hf:bert-base-uncased", "language_model", BERT_SIZE, BERT | {"num_attention_heads": 6}),
            None,
        ),
        (V100, external("bert.py:base", "language_model", BERT_SIZE, BERT), None),
        ("NVIDIA GeForce RTX 3090", external(VIT, "image_model", 86_567_656), "ViT-B/16"),
        ("NVIDIA GeForce RTX 3090", external(VIT, "image_model", 86_567_656) | {"image_size": 384}, None),
        ("NVIDIA GeForce RTX 3090 Ti", external(VIT, "image_model", 86_567_656), None),
        ("NVIDIA GeForce RTX 4090", external(VIT, "image_model", 86_567_656), None),
        (H100, external("resnet50.py:build", "image_model", 25_557_032), None),
    ],
)
def test_a_figure_stands_only_beside_its_own_model(device, changes, model):
    [spec] = plan(host_of(H100), model="llama-8b", devices=8, sharding="fsdp", batch_size=1).cases
    runs = [RunResult("a", images_per_second=1.0)]
    case = replace(CaseResult.planned(replace(spec, **changes)), runs=runs, device_name=device)
    assert {each.published.model for each in references_for(case)} == ({model} if model else set())


def test_one_device_is_the_base_of_every_sharding():
    results = [
        measured("one"),
        *(measured(name, 1.25, devices=4, sharding=name) for name in ("fsdp", "hsdp")),
    ]
    cases = merge([*results, measured("longer", devices=4, sequence_length=4096)]).cases
    assert [case.speedup for case in cases] == [1, pytest.approx(3.2), pytest.approx(3.2), None]
    one, fsdp, hsdp, _ = (row.series for row in rows_of(cases, Words()))
    assert one == fsdp != hsdp


@pytest.mark.parametrize(
    ("new", "name"),
    [
        ({"model": "llama-135m", "sequence_length": 2048}, "model,workload_fingerprint"),
        ({"changes": tokens(10**9) | {"workload_fingerprint": "another"}}, "workload_fingerprint"),
        ({"accumulation_steps": 2}, "accumulation_steps"),
        ({"changes": tokens(10**9, "b")}, "data_set"),
        ({"sequence_length": 4096}, "sequence_length"),
    ],
)
def test_other_work_is_compared_only_if_allowed(new, name):
    base, other = measured("base", changes=tokens(10**9)), measured("new", **{"changes": tokens(10**9)} | new)
    [refused] = compare(base, other, Rules()).pairs
    assert refused.verdict == "not_comparable" and refused.reason.endswith(f"--allow {name}.")
    [pair] = compare(base, other, Rules(allowed=frozenset(name.split(",")))).pairs
    assert pair.ratio.value == pytest.approx(pair.new.tokens_per_second / pair.base.tokens_per_second)


def test_cases_pair_by_sharding_and_show_tokens_and_mfu(capsys):
    measured("base", devices=4, sharding=["ddp", "fsdp"])
    measured("new", 0.5, devices=4, sharding=["fsdp", "ddp"])
    assert main(["compare", "base", "new"]) == 0
    text = capsys.readouterr().out
    assert "Changed settings" not in text and "BASE tokens/s" in text
    assert text.count("3.4% to 6.8%") == text.count("32,768") == 2


def test_tokens_are_never_compared_with_images():
    everything = Rules(allowed=frozenset({"model", "workload_fingerprint"}))
    [pair] = compare(measured("base"), measured("new", model="resnet50"), everything).pairs
    assert (pair.ratio, pair.reason) == (None, "BASE is measured in tokens/s, and NEW in images/s.")
