"""Real runs on Parquet files, and on the resized shards that are made from them."""

import shutil
from pathlib import Path

import pytest
from commands import QUICK_TRAINING, evaluate, train, trainmark, warning_codes
from data_sets import converted
from parquet_sets import as_hub_cache, as_parquet

from trainmark.analysis.differences import Change
from trainmark.analysis.published import Published, _differences
from trainmark.analysis.scaling import scales_with
from trainmark.cli.main import main
from trainmark.interop.sources import read_results


@pytest.fixture(scope="module")
def study(two_splits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parquet")
    hub = as_hub_cache(as_parquet(two_splits, folder / "download"), folder)
    shards, _ = converted(hub, "tfrecord", "--max-side", 64, dest=folder / "shards")
    full = train("--data", hub, "--epochs", 1, "--out", folder / "full")
    small = train("--data", shards, "--epochs", 1, "--out", folder / "small", "--logs", "dll,mlperf")
    return folder, hub, full["cases"][0], small["cases"][0]


def test_weights_trained_on_parquet_score_alike_on_its_class_folders(study, two_splits):
    _, _, case, _ = study
    assert (case["data"]["format"], case["data"]["images"], case["data"]["max_side"]) == ("parquet", 50, None)
    [run] = case["runs"]
    score = evaluate(two_splits, f"{run['weights_folder']}/last.safetensors")
    assert (score["images"], score["top1"]) == (13, run["epochs"][0]["top1"])
    assert score["loss"] == pytest.approx(run["epochs"][0]["validation_loss"], rel=1e-4)


def test_a_score_names_the_files_that_it_lacks(study, two_splits, tmp_path):
    data = as_parquet(two_splits, tmp_path) / "data"
    (data / "validation-00000-of-00001.parquet").rename(data / "validation-00000-of-00002.parquet")
    weights = study[2]["runs"][0]["weights_folder"]
    text = trainmark("eval", "--data", tmp_path, "--weights", weights, "--device-type", "cpu").stdout
    assert "Parquet files" in text and "validation-00001-of-00002" in text


@pytest.mark.parametrize("kind", ["markdown", "html", "csv", "json", None])
def test_every_report_says_that_the_images_were_resized(study, kind, capsys):
    for name in ("small", "full"):
        assert main(["report", str(study[0] / name), *(["--format", kind] if kind else [])]) == 0
        assert ("resized" in capsys.readouterr().out) == (name == "small")


def test_its_logs_and_exports_say_so_too(study, capsys):
    folder, _, _, case = study
    assert case["data"]["max_side"] == 64 and "resized_images" in warning_codes(case)
    for layout in ("dlperf-logs", "ai-rank"):
        assert main(["report", str(folder / "small"), "--format", layout, "--out", layout]) == 0
        assert "resized images" in capsys.readouterr().err
    logs = Path(case["runs"][0]["weights_folder"])
    for log in (logs / "dll.log", logs / "mlperf.log", *Path("dlperf-logs").rglob("*.log")):
        [read] = read_results([log]).cases
        assert read.data == "resized" and "resized_images" in {each.code for each in read.warnings}


def test_resized_images_are_never_the_same_work(study, capsys):
    folder, hub, _, _ = study
    full, small = (read_results([folder / name]).cases[0] for name in ("full", "small"))
    assert scales_with(full, full) and not scales_with(full, small)
    silent = Published(source="a/b", software="PyTorch", device="A100", images_per_second=1)
    change = Change("data", "folder", "resized")
    assert change in _differences(silent, small) and change not in _differences(silent, full)
    assert main(["compare", str(folder / "full"), str(folder / "small")]) != 0
    assert "folder and resized" in " ".join("".join(capsys.readouterr()).split())
    shutil.copytree(folder / "small", "out")
    refused = trainmark("train", *QUICK_TRAINING, "--data", hub, "--epochs", 1, "--resume", status=2)
    assert "holds a different sweep" in refused.stderr
