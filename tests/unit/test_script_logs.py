"""The logs of timm, torchvision's references, pytorch/examples and Horovod's synthetic benchmarks.

The fixtures are of small runs on a CPU. torchvision.log is from the script of torchvision 0.14.1. The rest
is from one loop that prints timm's and pytorch/examples' lines, with timm's own model, loader and summary.
"""

import random
import shutil
from pathlib import Path

import log_samples as samples
import pytest
from commands import trainmark, warning_codes
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from log_samples import RATE, case_of, report, save

from trainmark.analysis.cost import Pricing
from trainmark.interop.log_analysis.runs import LogOptions
from trainmark.interop.log_parsing import epoch_timer, text
from trainmark.interop.log_parsing.log import Setup
from trainmark.interop.sources import read_results
from trainmark.report.document import report_document
from trainmark.util.errors import UsageError

FIXTURES = Path(__file__).parents[1] / "fixtures/script-logs"
FLAGS = {"devices": 4, "batch_size": 50}
SCRIPTS = {"timm": samples.timm, "torchvision": samples.torchvision, "examples": samples.examples}
HEADER = "epoch,train_loss,eval_loss,eval_top1,eval_top5,lr"
ARGUMENTS = [
    "model: resnet50.a1_in1k",
    "batch_size: 25",
    "grad_accum_steps: 2",
    "amp: true",
    "amp_dtype: bfloat16",
]


def replaced(lines, old, new):
    lines = list(lines)
    assert any(old in line for line in lines)
    return [line.replace(old, new) for line in lines]


def withheld(case, code):
    return case["images_per_second"] is None and code in warning_codes(case)


def gaps(case):
    return [gap["code"] for gap in case["runs"][0]["gaps"]]


# The seconds from the optimizer's step 10 to its step 80, by a hook that knew nothing of the scripts' timers.
@pytest.mark.parametrize(
    ("name", "flags", "seconds", "error", "top1"),
    [
        ("timm/train.log", {"warmup": 10}, 3.0328, 0.002, 25),
        ("examples.log", {"warmup": 11, "devices": 1, "batch_size": 4}, 3.0328, 0.016, 25),
        ("torchvision.log", {"warmup": 10}, 2.6717, 0.005, 10),
    ],
)
def test_a_real_runs_throughput_is_that_of_an_independent_clock(name, flags, seconds, error, top1):
    [case] = report(FIXTURES / name, **flags)["cases"]
    assert case["images_per_second"] == pytest.approx(70 * 4 / seconds, rel=error)
    assert (case["devices"], case["batch_size"], case["best_top1"]) == (1, 4, top1)
    assert {"nonstandard_workload", "partial_data"} <= set(warning_codes(case))
    assert "unfinished_log" not in warning_codes(case)


@settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture],
    max_examples=40,
    deadline=None,
    derandomize=True,
)
@given(
    st.sampled_from(list(SCRIPTS)), st.floats(0.02, 2), st.sampled_from([1, 7, 10, 100]), st.integers(0, 999)
)
def test_rounding_moves_a_throughput_no_further_than_is_said_and_makes_no_stall(name, step_s, every, seed):
    noise = random.Random(seed)
    times = [30.0] + [step_s * noise.uniform(0.9, 1.1) for _ in range(every * noise.randint(40, 60))]
    first = every * noise.randint(1, 20)
    case = case_of(SCRIPTS[name](times, every=every), warmup=first + (name == "examples"), **FLAGS)
    said = [each["message"] for each in case["warnings"] if each["code"] == "coarse_times"]
    error = float(said[0].partition("up to ")[2].partition("%")[0]) / 100 + 0.001 if said else 0.005
    if case["images_per_second"] is None:
        assert error > 0.1
    else:
        seconds = 200 * case["runs"][0]["steps"] / case["images_per_second"]
        assert sum(times[first + 1 :]) == pytest.approx(seconds, rel=error)
    assert "stall" not in warning_codes(case)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_stall_between_two_lines_counts_and_the_warmup_does_not(name):
    times = [60.0] + [0.5] * 1000
    times[505] += 100
    case = case_of(SCRIPTS[name](times), warmup=10, **FLAGS)
    assert case["images_per_second"] == pytest.approx(200 * 990 / 595, rel=1e-3)
    assert "stall" in warning_codes(case)


def test_a_last_digit_that_flickers_is_no_stall():
    times = [0.1005 + (0.0001 if step // 10 % 2 else -0.0001) for step in range(6400)]
    case = case_of(samples.examples(times), **FLAGS)
    assert "stall" not in warning_codes(case) and "coarse_times" in warning_codes(case)
    assert case["images_per_second"] == pytest.approx(200 / 0.1005, rel=0.006)
    assert withheld(case_of(samples.examples(times), warmup=6001, steps=20, **FLAGS), "coarse_times")


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_long_log_reads_in_pieces_as_it_does_whole(name, monkeypatch):
    lines = list(SCRIPTS[name]([9.0] + [0.5] * 600, every=1))
    expected = case_of(lines, **FLAGS)
    monkeypatch.setattr(text, "BLOCK_BYTES", 4000)
    monkeypatch.setattr(epoch_timer, "_MAX_OPEN_LINES", 50)
    assert case_of(lines, **FLAGS)["images_per_second"] == pytest.approx(expected["images_per_second"])


@pytest.mark.parametrize("name", [*SCRIPTS, "horovod"])
def test_appended_runs_are_told_apart(name):
    write = samples.SCRIPT_SAMPLES[name]
    slower = write([50.0] * 10 if name == "horovod" else [1.0] * 61)
    runs = case_of([*write(), *slower], **FLAGS)["runs"]
    assert [run["images_per_second"] for run in runs] == pytest.approx([RATE, RATE / 2])


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_loss_that_is_no_number_fails_the_run(name):
    old = {"timm": "6.91 (", "torchvision": "6.9894 (", "examples": "7.1570e+00 ("}[name]
    assert case_of(replaced(SCRIPTS[name](), old, "nan ("), **FLAGS)["status"] == "failed"


def test_only_resnet50_v15_is_set_beside_its_published_results():
    def case(lines, **flags):
        setup = Setup(device_name="V100", precision="fp16", **FLAGS, **flags)
        result = read_results([save("run.log", lines)], LogOptions(setup=setup))
        return report_document(result, Pricing())["cases"][0]

    without_model = [line for line in samples.timm() if "created" not in line]
    for lines in (samples.timm(), samples.timm(model="resnet50_a1_in1k"), samples.horovod()):
        assert case(lines)["published"]
    assert case(without_model, model="resnet50")["published"]
    for lines in (
        samples.timm(model="resnet50d"),
        samples.timm(model="resnet50_gn_a1h_in1k"),
        replaced(samples.timm(), "25557032", "25576264"),
        replaced(samples.timm(), "224, 224", "176, 176"),
        replaced(samples.examples(), "resnet50", "resnet18"),
        samples.horovod(model="ResNet50"),  # Keras's is v1
    ):
        other = case(lines)
        assert not other["published"] and other["mfu"] is None
        assert "nonstandard_workload" in warning_codes(other)
    unknown = case(without_model)
    assert unknown["model"] is None and not unknown["published"]
    assert any("--model" in each["message"] for each in unknown["warnings"])


@pytest.mark.parametrize(
    "figures",
    [
        "Loss:  6.927876 (6.9180)  Time: {}",  # until 0.4
        "Loss: 6.928 (6.92)  Time: {}",
        "Loss:  6.927876 (6.9180)  Prec@1:  0.0000 ( 0.1000)  Time: {}",  # a fork's
    ],
)
def test_timms_lines_alone_give_the_throughput_but_not_the_devices(figures):
    times = {0: "20.000s,    6.40/s  (20.000s,    6.40/s)", 50: "0.400s,  320.00/s  (0.784s,  163.20/s)"}
    times[100] = "0.400s,  320.00/s  (0.594s,  215.47/s)"
    prefix = "2021-06-09 15:38:21,123 -   train: [    INFO] - Train: 0"
    case = case_of(
        f"{prefix} [{step:>4d}/10009 (  0%)]  {figures.format(each)}  LR: 1e-06"
        for step, each in times.items()
    )
    assert case["images_per_second"] == pytest.approx(320, rel=1e-3)
    assert (case["global_batch_size"], case["devices"], case["precision"]) == (128, None, None)
    assert case["own_images_per_second"] == 215.47 and gaps(case) == ["warmup_counted"]


def test_timms_score_is_an_evaluations_last_and_that_of_the_ema_weights():
    first, second = list(samples.timm(top1=50)), list(samples.timm(epoch=1, top1=60))
    assert case_of(first + second[:-1])["best_top1"] == 50
    ema = replaced(list(samples.timm(top1=55.5))[-2:], "Test:", "Test (EMA):")
    case = case_of(first + second + replaced(ema, "Acc@", "Prec@"), target=55)
    assert (case["best_top1"], case["time_to_target_s"]) == (55.5, None) and "no_start" in warning_codes(case)


def test_timms_first_step_alone_or_a_changing_batch_gives_no_throughput():
    assert withheld(case_of(samples.timm([20.0], top1=50)), "no_window")
    lines = [*list(samples.timm())[:-3], *list(samples.timm(batch=30, top1=50))[-5:]]
    assert withheld(case_of(lines), "conflicting_rates")


def test_a_summary_gives_accuracy_and_no_throughput():
    save("run/args.yaml", ARGUMENTS)
    rows = ["0,6.5,6.1,10.5,30.25,0.1", "1,5,4,90,95,0.1", HEADER, "1,5.5,4.1,20.5,40.5,0.1", "2,5,4,76.25,9"]
    case = case_of([HEADER, *rows], "run/summary.csv")
    assert (case["best_top1"], case["images_per_second"], case["time_to_target_s"]) == (20.5, None, None)
    assert (case["model"], case["batch_size"], case["precision"], case["devices"]) == (
        "resnet50",
        50,
        "bf16",
        None,
    )
    assert case_of([HEADER, "0,nan,nan,0.1,0.5,0.1"], "run/summary.csv")["status"] == "failed"


@pytest.mark.parametrize(
    "lines",
    [
        ["epoch,train_loss,eval_loss,eval_prec1,eval_prec5", "0,6.5,6.1,10.5,30.25"],
        ["\ufeffEpoch;Train_Loss;Eval_Loss;Eval_Top1;Eval_Top5\r", "\r", "0;6,5;6,1;10,5;30,25\r"],
        ["Eval Top1,Train Loss,Epoch", "10.5,6.5,0"],
        ["My run", '"epoch"\t"train_loss"\t"eval_top1"\t"eval_top5"', '"0"\t"6.5"\t"10.5"\t"30.25"'],
    ],
)
def test_a_summary_reads_as_spreadsheets_save_it(lines):
    assert case_of(lines, "summary.csv")["best_top1"] == 10.5


def test_timms_folder_is_one_run_whichever_file_is_named():
    shutil.copytree(FIXTURES / "timm", "run")
    Path("run/last.pth.tar").write_bytes(bytes(100))
    cases = [report(path)["cases"] for path in ("run", "run/summary.csv", "run/train.log")]
    [case], *others = ([each | {"origin": None} for each in named] for named in cases)
    assert others == [[case], [case]] and len(case["runs"]) == 1 and case["images_per_second"]
    assert report("run")["unread"] == []


def test_another_runs_files_are_not_mixed_in():
    save("run/train.log", samples.timm(top1=50))
    assert case_of([HEADER, "0,6.5,6.1,10.5,30.25,0.1"], "run/summary.csv")["images_per_second"] is None
    for arguments in (["model: vit_base"], ["model: resnet50", "batch_size: 64"], ["[" * 9999], ["a: *b"]):
        save("run/args.yaml", [*arguments, "amp: true"])
        [case] = report("run/train.log")["cases"]
        assert (case["best_top1"], case["precision"], case["batch_size"]) == (50, None, 50)
        assert "conflicting_facts" in warning_codes(case)
    save("run/args.yaml", ARGUMENTS)
    assert report("run/train.log")["cases"][0]["precision"] == "bf16"


def test_torchvisions_own_figure_leaves_out_the_wait_for_data():
    case = case_of(samples.torchvision(wait=0.3))
    assert (case["images_per_second"], case["own_images_per_second"]) == pytest.approx((RATE, 1000))
    assert "data_wait_skipped" in gaps(case) and case["precision"] == "fp16"
    headless = list(samples.torchvision(wait=0.3, total=500))[1:]
    assert case_of(headless, **FLAGS)["images_per_second"] == pytest.approx(RATE)
    assert withheld(case_of(headless, devices=4, batch_size=200), "batch_mismatch")
    with pytest.raises(UsageError, match="only one timed line"):
        case_of(samples.torchvision([0.5] * 5))


def test_torchvisions_rare_lines_are_timed_by_the_eta_and_the_epochs_total():
    times = [30.0] + [0.2 if step % 100 > 80 or step % 100 == 0 else 0.6 for step in range(1, 5005)]
    case = case_of(samples.torchvision(times, every=100, total=5005), warmup=100)
    assert case["images_per_second"] == pytest.approx(200 * 4904 / sum(times[101:]), rel=1e-3)
    assert not {"stall", "coarse_times"} & set(warning_codes(case))


def test_the_examples_batch_comes_from_flags_and_is_checked_against_the_epoch():
    lines = list(samples.examples(total=5005, first=0))
    unknown = case_of(lines)
    assert withheld(unknown, "unknown_facts") and unknown["devices"] is unknown["global_batch_size"] is None
    assert case_of(lines, devices=8, batch_size=32)["images_per_second"] == pytest.approx(512)
    assert withheld(case_of(lines, devices=8, batch_size=256), "batch_mismatch")  # its -b is of a host
    assert "partial_data" in warning_codes(case_of(lines, devices=1, batch_size=32))
    dummy = ["=> Dummy data is used!", *lines]
    assert case_of(dummy)["images_per_second"] == pytest.approx(512)
    assert case_of(replaced(dummy, "/5005", "/313"))["images_per_second"] is None  # several batches fit


def test_the_examples_ranks_may_write_in_buffered_pieces():
    def rank(gpu):
        epochs = (samples.examples([9.0 + gpu] + [0.5] * 200, gpu, epoch=n, top1=50 + n) for n in range(2))
        return [line for epoch in epochs for line in epoch]

    ranks = [rank(gpu) for gpu in range(4)]
    lines = [line for start in range(0, 50, 15) for each in ranks for line in each[start : start + 15]]
    case = case_of(lines, **FLAGS)
    assert len(case["runs"]) == 1 and case["images_per_second"] == pytest.approx(RATE, rel=2e-3)
    assert case["best_top1"] == 51 and "stall" not in warning_codes(case)


def test_runs_without_opening_lines_are_not_averaged_into_one():
    lines = [*samples.examples(), *list(samples.examples([1.0] * 61))[2:]]
    assert withheld(case_of(lines, **FLAGS), "coarse_times")


def test_an_evaluation_alone_is_refused_and_a_forks_lines_are_not_called_one():
    opening, score = "=> using pre-trained model 'resnet50'", " * Prec@1 76.130 Prec@5 92.862"
    with pytest.raises(UsageError, match="only evaluated"):
        case_of([opening, score])
    with pytest.raises(UsageError, match="has no timed step"):
        case_of([opening, "Epoch: [0][10/5005]\tTime 0.2 (0.2)\tSpeed 1280 (1280)\tLoss 6.9 (6.9)", score])


def test_horovods_throughput_is_images_over_time_and_not_a_mean_of_rates():
    case = case_of(samples.horovod([100.0] * 9 + [10.0]))
    assert case["images_per_second"] == pytest.approx(4 * 10 / (9 / 100 + 1 / 10))
    assert case["own_images_per_second"] == 364 and "mean_of_rates" in gaps(case)
    assert (case["framework"], case["precision"], case["runs"][0]["window_s"]) == ("pytorch", None, None)
    keras = case_of(samples.horovod([5.0] + [100.0] * 9, "ResNet50", warms_up=False))
    assert (keras["images_per_second"], keras["framework"]) == (pytest.approx(RATE), "tensorflow")
    assert "coarse_times" in warning_codes(case_of(samples.horovod([2.1] * 10)))


def test_a_part_of_horovods_log_gives_only_what_it_shows():
    lines = list(samples.horovod())
    assert "unfinished_log" in warning_codes(case_of(lines[:-3]))
    closing = case_of(lines[-2:])
    assert closing["images_per_second"] == RATE and "not_recomputed" in warning_codes(closing)
    for broken in (lines[:7] + lines[8:], replaced(lines, "on 4 GPU", "on 2 GPU")):
        with pytest.raises(UsageError, match=r"are missing|devices changed"):
            case_of(broken)


def test_the_commands_take_these_logs():
    for name, step_s in (("base", 0.5), ("new", 0.6)):
        for run in range(3):
            save(f"{name}/{run}.log", list(samples.timm([step_s + run / 1000] * 61))[5:])
    flags = ("--model", "ResNet-50", "--devices", "4")
    assert "slower" in trainmark("compare", "base", "new", *flags, status=1).stdout
    save("horovod.log", samples.horovod())
    page = trainmark("report", FIXTURES, "horovod.log", "--format", "markdown", "--language", "zh").stdout
    assert all(tool in page for tool in ("timm", "torchvision", "pytorch/examples", "Horovod"))


@pytest.mark.parametrize(
    ("name", "attempt"),
    [
        ("timm", replaced(samples.timm([], devices=8), "224, 224", "176, 176")),
        ("torchvision", replaced(samples.torchvision([], devices=8), "resume=''", "sync_bn=True")),
        ("examples", [*samples.examples([]), "=> Dummy data is used!"]),
        ("horovod", ["Model: resnet50", "Batch size: 512", "Number of GPUs: 8", "Running warmup..."]),
    ],
)
def test_an_attempt_that_failed_before_its_first_step_leaves_nothing_to_the_next(name, attempt):
    lines, flags = list(samples.SCRIPT_SAMPLES[name]()), FLAGS if name == "examples" else {}
    assert case_of([*attempt, "CUDA out of memory.", *lines], **flags) == case_of(lines, **flags)


def test_arguments_with_another_precision_are_of_another_run():
    save("args.yaml", ["model: resnet50", "batch_size: 50", "amp: false"])
    case = case_of(samples.timm())
    assert case["precision"] is None and "conflicting_facts" in warning_codes(case)


def test_flags_cannot_give_fewer_devices_than_the_examples_log_names():
    lines = [*(f"Use GPU: {gpu} for training" for gpu in range(1, 8)), *samples.examples(total=5005)]
    case = case_of(lines, devices=1, batch_size=256)
    assert withheld(case, "conflicting_facts") and case["devices"] is None
    assert case_of(lines, devices=16, batch_size=16)["images_per_second"] == pytest.approx(512)


def test_each_of_horovods_totals_is_a_run():
    totals = [f"Total img/sec on {devices} GPU(s): {100 * devices}.0 +-1.0" for devices in (1, 8)]
    cases = report(save("run.log", totals))["cases"]
    assert [(each["devices"], each["images_per_second"]) for each in cases] == [(1, 100), (8, 800)]
