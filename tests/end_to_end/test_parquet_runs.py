"""Real runs on Parquet files, and on the resized shards that are made from them."""

import shutil
from pathlib import Path

import pytest
from commands import QUICK_TRAINING, train, trainmark, warning_codes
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


def test_eval_repeats_a_trainings_score_and_names_a_missing_file(study, two_splits, tmp_path):
    _, _, case, _ = study
    assert (case["data"]["format"], case["data"]["images"], case["data"]["max_side"]) == ("parquet", 50, None)
    [run], data = case["runs"], as_parquet(two_splits, tmp_path) / "data"
    (data / "validation-00000-of-00001.parquet").rename(data / "validation-00000-of-00002.parquet")
    flags = ("--data", tmp_path, "--weights", run["weights_folder"], "--device-type", "cpu")
    text = trainmark("eval", *flags).stdout
    assert "(13 images in 4 classes)" in text and f"{run['best_top1']:.2f}%" in text
    assert "validation-00001-of-00002" in text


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
