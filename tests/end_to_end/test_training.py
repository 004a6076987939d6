import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import torchvision
from commands import evaluate, train, trainmark, warning_codes
from data_sets import data
from reference import overall_difference

from trainmark.config.settings import Settings
from trainmark.plan.datasets import find_data
from trainmark.plan.training_inputs import find_inputs
from trainmark.spec.job import Job
from trainmark.util.files import read_record
from trainmark.worker.weights import starting_weights
from trainmark.workloads.registry import WORKLOADS


def weights_of(run, name="last"):
    return safetensors.numpy.load_file(f"{run['weights_folder']}/{name}.safetensors")


@pytest.fixture(scope="module")
def study(two_splits, tmp_path_factory):
    """One recipe with mixup, on one device with accumulation and on two without."""
    out = tmp_path_factory.mktemp("study")
    flags = ["--epochs", 3, "--target", 20, "--mixup", 0.2, "--devices", "1,2", "--learning-rate", 0.1]
    return train("--data", two_splits, *flags, "--out", out, "--logs", "tensorboard,dll,ai-rank,mlperf")


@pytest.fixture
def first_run(study):
    return study["cases"][0]["runs"][0]


def test_every_epoch_is_scored_and_the_clock_stops_at_the_target(study):
    for case in study["cases"]:
        [run] = case["runs"]
        assert [(each["epoch"], each["validation_images"]) for each in run["epochs"]] == [
            (1, 13),
            (2, 13),
            (3, 13),
        ]
        assert (run["steps"], run["images"]) == (18, 144)
        assert run["best_top1"] == case["best_top1"] == max(each["top1"] for each in run["epochs"])
        assert run["time_to_target_s"] == next(
            each["clock_s"] for each in run["epochs"] if each["top1"] >= 20
        )
        assert run["images"] / run["total_s"] < run["images_per_second"] < run["compute_images_per_second"]
    one, two = study["cases"]
    assert two["time_to_target_speedup"] == one["time_to_target_s"] / two["time_to_target_s"]


def test_accumulating_on_one_device_trains_as_two_devices_do(study):
    one, two = (case["runs"][0] for case in study["cases"])
    assert [each["loss"] for each in one["epochs"]] == pytest.approx(
        [each["loss"] for each in two["epochs"]], rel=1e-3
    )
    names = [
        parameter.name
        for parameter in WORKLOADS["tiny"].parameters()
        if parameter.name.endswith("bn3.weight")
    ]
    assert overall_difference(weights_of(one), weights_of(two), names) < 0.02  # they start at 0


def test_the_report_is_rebuilt_with_the_overrides(study):
    assert json.loads(trainmark("report", study["folder"], "--json").stdout) == study
    text = trainmark("report", study["folder"]).stdout
    assert "mixup 0.2 (was 0)" in text and "time to" in text and "training/case2-seed0" in text


def test_the_best_and_the_last_weights_score_as_their_epochs_did(study, two_splits):
    run = study["cases"][1]["runs"][0]
    folder = Path(run["weights_folder"])
    checkpoints = sorted(folder.glob("checkpoint-*"))
    assert [path.name for path in checkpoints] == [
        "checkpoint-000000012.safetensors",
        "checkpoint-000000018.safetensors",
    ]
    for file, epoch in [(folder, run["best_epoch"]), (checkpoints[0], 2)]:
        score, expected = evaluate(two_splits, file), run["epochs"][epoch - 1]
        assert (score["top1"], score["loss"]) == (
            expected["top1"],
            pytest.approx(expected["validation_loss"], rel=1e-4),
        )
    np.testing.assert_equal(
        weights_of(run)["fc.weight"], safetensors.numpy.load_file(checkpoints[1])["fc.weight"]
    )


def test_repeats_take_the_next_seeds_and_may_stop_at_the_target(two_splits):
    flags = ("--repeats", 2, "--seed", 5, "--target", 0, "--stop-at-target", "--loader", "framework")
    first, second = train("--data", two_splits / "train", "--val-data", two_splits / "val", *flags)["cases"][
        0
    ]["runs"]
    assert [(run["seed"], len(run["epochs"]), run["epochs_to_target"]) for run in (first, second)] == [
        (5, 1, 1),
        (6, 1, 1),
    ]
    assert first["epochs"][0]["loss"] != second["epochs"][0]["loss"]


def test_a_run_from_given_weights_has_no_time_to_train(first_run, two_splits):
    flags = (
        "--weights",
        f"{first_run['weights_folder']}/last.safetensors",
        "--learning-rate",
        "1e-30",
        "--epochs",
        1,
    )
    [case] = train("--data", two_splits, *flags, "--target", 0)["cases"]
    [run] = case["runs"]
    assert (run["time_to_target_s"], run["epochs_to_target"]) == (
        None,
        1,
    ) and "not_from_scratch" in warning_codes(case)
    np.testing.assert_equal(weights_of(run)["fc.weight"], weights_of(first_run)["fc.weight"])


def test_a_suite_may_hold_both_kinds_of_case(two_splits):
    Path("study").mkdir()
    Path("study/mine.toml").write_text(
        "epochs = 1\nimage_size = 32\nbatch_size = 8\noptimizer_batch_size = 16"
    )
    shared = f'data = "{two_splits}"\nmodel = "tiny"\nrepeats = 1\ndevice_type = "cpu"\n'
    cases = '[[case]]\nsteps = 2\nimage_size = 32\n[[case]]\nrecipe = "mine.toml"\ntarget = 100'
    Path("study/suite.toml").write_text(shared + cases)
    text = trainmark("bench", "study/suite.toml", "--out", "out").stdout
    assert "FLOP/s" in text and "not reached" in text and "[target_not_reached]" in text


def test_the_docs_snippet_scores_exported_weights_in_torchvision_and_timm_agrees(two_splits, capsys):
    [run] = train("--data", two_splits, "--model", "resnet50", "--epochs", 1)["cases"][0]["runs"]
    file = f"{run['weights_folder']}/best.safetensors"
    Path("best.safetensors").symlink_to(file)
    shutil.copy(next(two_splits.glob("val/*/*")), "photo.jpg")
    page = (Path(__file__).parents[2] / "docs/training.md").read_text()
    [snippet] = [code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "torchvision" in code]
    exec(snippet, made := {})
    assert re.fullmatch(r"class [0-3]\n", capsys.readouterr().out)
    model, steps = made["model"], made["preprocess"]
    assert made["state"].keys() == model.state_dict().keys()

    images, labels = zip(*torchvision.datasets.ImageFolder(two_splits / "val", steps), strict=True)
    with torch.no_grad():
        logits = model(torch.stack(images))
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels))
        assert run["epochs"][0]["validation_loss"] == pytest.approx(loss.item(), rel=1e-3)
        theirs = (
            pytest.importorskip("timm").create_model("resnet50", num_classes=4, checkpoint_path=file).eval()
        )
        assert torch.allclose(theirs(torch.stack(images)), logits, rtol=1e-4, atol=1e-4)


def test_the_small_recipe_learns_real_photos(real_data):
    """A short form of the run in docs/performance.md.

    It scores about 20 %, by the processor's rounding. 15 % is five deviations above guessing, but a
    classifier on an untrained network may reach that too, so every layer must also have learnt.
    """
    flags = ("--data", real_data / "imagenette160", "--epochs", 2, "--image-size", 32, "--target", 15)
    [case] = json.loads(trainmark("train", *flags, "--device-type", "cpu", "--json").stdout)["cases"]
    assert (case["model"], case["training"]["recipe_name"]) == ("resnet50", "small")
    assert case["best_top1"] > 15 and case["time_to_target_s"] > 0
    [run] = case["runs"]
    first, last = run["epochs"]
    assert last["loss"] < first["loss"] and last["top5"] > 58  # five deviations above guessing

    job = read_record(Path(run["weights_folder"]).parents[1] / "runs/001-case1/job.json", Job)
    after = weights_of(run)
    for name, before in starting_weights(job).items():
        if before.ndim == 1:
            continue
        # Weight decay alone only scales a tensor, so the part that is no multiple of the start is learnt.
        start, end = before.ravel().astype(np.float64), after[name].ravel()
        learnt = end - start * (start @ end) / (start @ start)
        assert np.linalg.norm(learnt) > 2e-6 * np.linalg.norm(end), name  # rounding gives 4e-7


def test_tensorboard_reads_our_events(first_run):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    board = reader.EventAccumulator(f"{first_run['weights_folder']}/tensorboard").Reload()
    expected = [(6 * each["epoch"], pytest.approx(each["top1"])) for each in first_run["epochs"]]
    assert [(point.step, point.value) for point in board.Scalars("val/top1")] == expected
    assert board.Scalars("train/loss")[-1].step == 18


def test_ngcs_lines_and_raport_tell_the_same_run(first_run):
    folder = Path(first_run["weights_folder"])
    lines = (folder / "dll.log").read_text().splitlines()
    start = r"DLL \d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6} - "
    start += r"(PARAMETER|Summary:|Epoch: \d+ (Iteration: \d+ )?) \S+ : "
    assert all(re.match(start, line) for line in lines) and " batch_size : 4 " in lines[0]
    assert any("Epoch: 2 Iteration: 12  train.loss : " in line for line in lines)
    scores = [f"{each['top1']:.2f}" for each in first_run["epochs"]] + [f"{first_run['best_top1']:.2f}"]
    assert re.findall(r"val\.top1 : (\S+) %", "\n".join(lines)) == scores

    entries = [
        json.loads(line.removeprefix("DLLL ")) for line in (folder / "raport.json").read_text().splitlines()
    ]
    logged = [entry for entry in entries if entry["type"] == "LOG"]
    assert len(logged) == len(lines) and (logged[0]["step"], logged[-2]["step"], logged[-1]["step"]) == (
        "PARAMETER",
        [2],
        [],
    )
    assert logged[-1]["data"]["train.total_ips"] == pytest.approx(first_run["images_per_second"])


def test_ai_ranks_log_has_the_time_to_the_target(first_run):
    text = Path(first_run["weights_folder"], "ai-rank.log").read_text()
    keys = re.findall(r"^AI-Rank-log \d+\.\d{3} ([a-z_]+)", text, re.M)
    assert [key for key in keys if key != "target_quality_time"] == [
        "load_data", "test_begin", *["eval_accuracy"] * 3, "test_finish", "total_use_time", "avg_ips",
    ]  # fmt: skip
    assert f"target_quality_time:{first_run['time_to_target_s']:.3f}sec" in text


def test_ai_ranks_rate_counts_evaluation(study, first_run):
    trainmark("report", study["folder"], "--format", "ai-rank", "--out", "export")
    [exported] = Path("export").rglob("GPUx1.log")
    for log in (exported, Path(first_run["weights_folder"], "ai-rank.log")):
        [rate] = re.findall(r"avg_ips:([\d.]+)images/sec", log.read_text())
        assert float(rate) == pytest.approx(3 * 48 / first_run["total_s"], abs=0.006)


def test_ai_ranks_rate_from_a_real_log_counts_evaluation(real_data):
    log = real_data.parent / "logs/ai-rank/GPUx8_time2train_ips.log"
    trainmark("report", log, "--format", "ai-rank", "--out", "export")
    text = next(Path("export").rglob("GPUx8.log")).read_text()
    epochs, seconds, rate = (
        float(re.findall(rf"{key}:([\d.]+)", text)[-1])
        for key in ("total_epoch_cnt", "total_use_time", "avg_ips")
    )
    assert rate == pytest.approx(epochs * 1_281_167 / seconds, rel=0.01)


def mlperfs_objections(log):
    command = [sys.executable, "-m", "mlperf_logging.compliance_checker", "--ruleset", "4.0.0", log]
    finished = subprocess.run(command, capture_output=True, text=True)
    said = finished.stdout + finished.stderr
    assert "Running compliance on file" in said and "Traceback" not in said
    return [line for line in said.splitlines() if "WARNING" in line or "ERROR" in line]


@pytest.fixture(scope="module")
def mlperf_run(two_splits, tmp_path_factory):
    flags = ("--recipe", "mlperf", "--epochs", 8, "--target", 100, "--logs", "tensorboard,dll,ai-rank,mlperf")
    [case] = train("--data", two_splits, *flags, "--out", tmp_path_factory.mktemp("mlperf"))["cases"]
    return case["runs"][0]


def test_mlperfs_recipe_scores_every_fourth_epoch_in_every_log_and_report(mlperf_run):
    folder, epochs = Path(mlperf_run["weights_folder"]), mlperf_run["epochs"]
    assert [each["epoch"] for each in epochs if each["top1"] is not None] == [3, 7, 8]
    assert [each["epoch"] for each in epochs if each["evaluation_s"]] == [3, 7, 8]
    assert (len(epochs), mlperf_run["images"]) == (8, 8 * 48)
    for name, pattern, expected in [
        ("mlperf.log", r'"eval_accuracy".*"epoch_num": (\d)', "378"),
        ("mlperf.log", r'"epoch_stop".*"epoch_num": (\d)', "12345678"),
        ("ai-rank.log", r"total_epoch_cnt:(\d)", "378"),
        ("dll.log", r"Epoch: (\d) .*val\.top1", "267"),
    ]:
        assert re.findall(pattern, (folder / name).read_text()) == list(expected)
    trainmark("report", folder.parents[1], "--out", "page.html")
    assert f"{mlperf_run['best_top1']:.2f}" in Path("page.html").read_text()


def test_an_mlperf_log_claims_only_the_open_division(first_run, mlperf_run):
    for run in (first_run, mlperf_run):
        log = Path(run["weights_folder"], "mlperf.log")
        assert '"submission_division", "value": "open"' in log.read_text() and mlperfs_objections(log) == []

    # The recipe's values are the closed division's all the same.
    Path("closed.log").write_text(log.read_text().replace('"open"', '"closed"'))
    *objections, verdict = mlperfs_objections("closed.log")
    assert ["eval_accuracy" in line for line in objections] == [True] and "FAILED" in verdict


def test_validation_shards_with_fewer_classes_are_matched_by_name(two_splits):
    shutil.copytree(two_splits / "val/class 2", "part/class 2")
    shutil.copytree(two_splits / "train", "set/train")
    data("convert", "part", "set/val", "--to", "tfrecord")
    inputs = find_inputs(Settings(), find_data("set", False, False, print), False, print)
    assert (inputs.classes, inputs.validation.outputs) == (4, [2])


def test_a_seed_that_diverges_has_no_figures_and_the_next_seed_runs(two_splits):
    [case] = train("--data", two_splits, "--repeats", 2, "--learning-rate", "1e30", status=1)["cases"]
    assert [(run["seed"], run["code"], run["best_top1"]) for run in case["runs"]] == [
        (0, "non_finite_loss", None),
        (1, "non_finite_loss", None),
    ]
