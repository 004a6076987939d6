import bz2
import contextlib
import gzip
import json
import lzma
from datetime import datetime
from pathlib import Path

import log_samples as samples
import pytest
from commands import warning_codes
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from log_samples import RATE, case_of, report, save

from trainmark.interop import registry
from trainmark.interop.log_parsing import files, steps, text
from trainmark.util.errors import UsageError

SAMPLES = samples.SAMPLES | samples.SCRIPT_SAMPLES
in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)


def figures(path):
    [case] = report(path, devices=4, batch_size=50)["cases"]
    return case | {"origin": None, "runs": [run | {"source": None} for run in case["runs"]]}


def messages(case):
    return " ".join(warning["message"] for warning in case["warnings"])


@pytest.mark.parametrize("name", SAMPLES)
def test_each_format_is_known_by_its_content(name):
    case = case_of(SAMPLES[name](), "no-name")
    assert case["devices"] == (None if name in ("ai_rank", "examples") else 4)
    assert case["batch_size"] == (None if name in ("ai_rank", "mindspore", "examples") else 50)
    assert case["images_per_second"] == (None if name in ("mindspore", "examples") else pytest.approx(RATE))
    assert figures("no-name")["images_per_second"] == pytest.approx(RATE)


def prefixed(*prefixes):
    return lambda lines: "".join(f"{prefix}{line}\n" for line in lines for prefix in prefixes).encode()


clean = prefixed("")
SAVINGS = {
    "crlf": lambda lines: "\r\n".join(lines).encode() + b"\r\n",
    "no last newline": lambda lines: "\n".join(lines).encode(),
    "bom": lambda lines: clean(lines).decode().encode("utf-8-sig"),
    "utf-16": lambda lines: "\r\n".join([*lines, ""]).encode("utf-16"),
    "utf-16 without bom": lambda lines: clean(lines).decode().encode("utf-16-be"),
    "other bytes": lambda lines: "训练 é\n".encode("gbk") + clean(lines),
    "pasted": lambda lines: clean(line.rstrip().replace(" ", "\xa0") for line in lines),
    "gzip": lambda lines: gzip.compress(clean(lines)),
    "gzip without its end": lambda lines: gzip.compress(clean(lines))[:-8],
    "bzip2": lambda lines: bz2.compress(clean(lines)),
    "bzip2 -1": lambda lines: bz2.compress(clean(lines), 1),
    "xz": lambda lines: lzma.compress(clean(lines)),
    "colour": lambda lines: clean(f"\x1b[32m{line}\x1b[0m".replace(" ", "\x1b[1m ", 2) for line in lines),
    "container": prefixed("2023-08-04T05:47:54.577920123Z "),
    "docker": lambda lines: clean(json.dumps({"log": f"{line}\n", "stream": "stdout"}) for line in lines),
    "mpirun": prefixed("Fri Apr  9 16:49:13 2021[1,0]<stdout>:", "Fri Apr  9 16:49:13 2021[1,1]<stdout>:"),
    "mpirun within lines": lambda lines: clean(
        f"[1,0]<stdout>:{line[:40]}[1,1]<stderr>:noise\n[1,0]<stdout>:{line[40:]}" for line in lines
    ),
    "slurm": prefixed(" 0: ", "11: "),
    "slurm in a container": prefixed("2023-08-04T05:47:54Z stdout F 0: "),
    "torchrun": prefixed("[default0]:", "[default1]:"),
    "unlabelled ranks": prefixed("", ""),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_log_reads_the_same_however_it_was_saved(name):
    lines = list(SAMPLES[name]())
    expected = figures(save("run.log", lines))
    for saving, encode in SAVINGS.items():
        Path("run.log").write_bytes(encode(lines))
        assert figures("run.log") == expected, saving


@pytest.mark.parametrize(
    "name",
    [
        "pytorch",
        "raport",
        "time_history",
        "mindspore",
        "mlperf",
        "ai_rank",
        "timm",
        "torchvision",
        "examples",
    ],
)
def test_the_blocks_edges_change_nothing(name, monkeypatch):
    expected = figures(save("run.log", SAMPLES[name]()))
    monkeypatch.setattr(text, "BLOCK_BYTES", 101)
    for saving in ("utf-16", "mpirun", "slurm"):
        Path("run.log").write_bytes(SAVINGS[saving](list(SAMPLES[name]())))
        assert figures("run.log") == expected, saving


@pytest.mark.parametrize("name", SAMPLES)
def test_a_cut_off_line_gives_no_wrong_number(name):
    whole = save("run.log", SAMPLES[name]()).read_text()
    own = figures("run.log")["own_images_per_second"]
    for cut in range(1, 130, 3):
        Path("run.log").write_text(whole[:-cut])
        case = figures("run.log")
        assert case["images_per_second"] in (None, pytest.approx(RATE))
        assert case["own_images_per_second"] in (None, own)
        assert case["best_top1"] in (None, 75.9, 76.15, 50.0)


@in_one_folder
@given(st.sampled_from(list(SAMPLES)), st.data())
def test_a_garbled_log_is_read_or_refused(name, data):
    words = "\n".join(SAMPLES[name]()).split(" ")
    junk = st.sampled_from(
        ["", "0", "-1", "nan", "1e999,", "9" * 400, ".", "null,", "[]", "\n", "2023-13-45"]
    )
    for place, word in data.draw(st.lists(st.tuples(st.integers(0, len(words) - 1), junk), max_size=12)):
        words[place] = word
    with contextlib.suppress(UsageError):
        for case in report(save("run.log", [" ".join(words)]))["cases"]:
            assert case["images_per_second"] is None or case["images_per_second"] > 0


@in_one_folder
@given(st.lists(st.integers(10, 5000), min_size=3, max_size=40), st.data())
def test_throughput_is_images_over_the_windows_time(milliseconds, data):
    warmup = data.draw(st.integers(1, len(milliseconds) - 1))
    count = data.draw(st.integers(1, len(milliseconds) - warmup))
    case = case_of(samples.pytorch([each / 1000 for each in milliseconds]), warmup=warmup, steps=count)
    assert case["images_per_second"] == pytest.approx(
        2e5 * count / sum(milliseconds[warmup:][:count]), rel=1e-3
    )


@pytest.mark.parametrize("start", [datetime(2023, 2, 28, 23, 59, 30), datetime(2024, 2, 28, 23, 59, 30)])
def test_stamps_without_a_year_pass_midnight(start):
    assert case_of(samples.time_history(start))["images_per_second"] == pytest.approx(RATE)


def test_a_garbled_step_number_hides_no_lines():
    lines = [line.replace("Iteration: 30 ", "Iteration: 3031 ") for line in samples.pytorch()]
    [run] = case_of(lines)["runs"]
    assert (run["steps"], run["images_per_second"]) == (59, pytest.approx(RATE))


def test_one_ranks_clock_is_used():
    behind = [line.replace("DLL 202", "DLL 201") for line in samples.pytorch()]
    pairs = [(f"0: {first}", f"1: {second}") for first, second in zip(samples.pytorch(), behind, strict=True)]
    lines = [line for number, pair in enumerate(pairs) for line in (pair[::-1] if number % 2 else pair)]
    assert case_of(lines)["images_per_second"] == pytest.approx(RATE)


def test_the_default_window_skips_the_warmup_that_the_log_shows():
    def window(lines):
        [run] = case_of(lines)["runs"]
        return run["warmup"], run["steps"]

    assert window(samples.pytorch([20, 3, 0.5, 2] + [0.5] * 56)) == (4, 56)
    assert window(samples.tensorflow()) == (20, 40)
    assert window(samples.time_history()) == window(samples.mindspore()) == (10, 50)
    assert window(samples.tf_cnn()) == (0, 60)


def test_a_gap_from_the_logs_own_figure_is_explained():
    def gaps(case):
        return [gap["code"] for gap in case["runs"][0]["gaps"]]

    assert gaps(case_of(samples.pytorch())) == ["warmup_counted"]
    stalled = case_of(samples.pytorch([0.5] * 59 + [9]))
    assert gaps(stalled) == ["stall_hidden", "mean_of_rates"]
    assert "Step 60 took 9.0 s, where 0.50 s is usual" in messages(stalled)
    assert {"stall", "own_figure_differs"} <= warning_codes(stalled)


def test_a_window_is_moved_to_the_lines_or_refused():
    moved = case_of(samples.mxnet(), warmup=10, steps=40)
    assert (moved["runs"][0]["warmup"], moved["runs"][0]["steps"]) == (19, 30)
    assert "window_moved" in warning_codes(moved)
    for window, cause in (({"warmup": 60}, "is empty"), ({"warmup": 20, "steps": 500}, "short of")):
        with pytest.raises(UsageError, match=f"run.log: .* from step 1 to 60.*{cause}.*--warmup"):
            case_of(samples.pytorch(), **window)


def test_facts_come_from_the_log_then_the_path_then_the_flags():
    def facts(case):
        return case["nodes"], case["devices"], case["batch_size"], case["precision"]

    bare = list(samples.pytorch())[1:]
    unknown = case_of(bare)
    assert facts(unknown) == (None,) * 4 and unknown["images_per_second"] is None
    assert "--devices-per-node, --devices, --batch-size and --precision" in messages(unknown)
    assert facts(case_of(bare, devices=4, devices_per_node=2, batch_size=50)) == (2, 4, 50, None)
    assert facts(case_of(bare, "2n2g/rn50_b50_amp_1.log", batch_size=9)) == (2, 4, 50, "fp16")
    assert facts(case_of(bare, "tf_gpu4_pure_fp16_bs50.txt")) == (None, 4, 50, "fp16")
    assert facts(case_of(bare, "PaddleClas_ResNet50_bs50_fp32_DP_N2C4_log")) == (2, 4, 50, "fp32")
    assert facts(case_of(samples.mxnet(), "2n4g/rn50_b25_fp16_1.log")) == (2, 8, 25, "fp16")
    misnamed = case_of(samples.pytorch(), "pytorch_gpu8_fp32_bs50.txt")
    assert facts(misnamed) == (None, 4, 50, "fp16") and "conflicting_facts" in warning_codes(misnamed)
    assert "about 200 images a step, not 400" in messages(case_of(bare, devices=8, batch_size=50))


def test_time_to_train_stops_at_the_first_epoch_on_target():
    lines = list(samples.pytorch_training([50, 75.9, 75.8, 76.5]))
    assert [case_of(lines, target=each)["time_to_target_s"] for each in (None, 50, 76.1)] == [200, 100, 400]
    missed = case_of(lines, target=80)
    assert (missed["time_to_target_s"], missed["best_top1"]) == (None, 76.5)
    assert "target_not_reached" in warning_codes(missed)
    for other, code in (
        (samples.pytorch_training([80], "a.pth"), "not_from_scratch"),
        (lines[1:], "no_start"),
    ):
        case = case_of(other)
        assert case["time_to_target_s"] is None and code in warning_codes(case)


def test_a_tools_own_mark_ends_its_official_time():
    assert [case_of(samples.ai_rank(), target=each)["time_to_target_s"] for each in (None, 50, 77)] == [
        201,
        100,
        None,
    ]
    assert [case_of(samples.mlperf(), target=each)["time_to_target_s"] for each in (None, 20)] == [36.5, 12]


def test_mlperfs_score_counts_a_failed_run_as_the_slowest():
    for number in range(5):
        save(
            f"runs/result_{number}.txt",
            samples.mlperf("success" if number else "aborted", epoch_s=number + 4),
        )
    [case] = report("runs")["cases"]
    assert case["mlperf_score_s"] == pytest.approx((42.5 + 48.5 + 54.5) / 3)


@pytest.mark.parametrize(
    "lines", [samples.pytorch(loss="nan"), (each.replace("6.906126", "nan") for each in samples.mindspore())]
)
def test_a_loss_that_is_not_a_number_makes_the_run_invalid(lines):
    case = case_of(lines, batch_size=50)
    assert (case["status"], case["runs"][0]["code"], case["images_per_second"]) == (
        "failed",
        "non_finite_loss",
        None,
    )


def test_runs_appended_to_one_file_are_told_apart(monkeypatch):
    lines = [*samples.pytorch(), *samples.pytorch([1.0] * 9), *samples.pytorch([2.0] * 9)]
    assert [run["images_per_second"] for run in case_of(lines)["runs"]] == pytest.approx([400, 200, 100])
    monkeypatch.setattr(files, "MAX_RUNS", 2)
    case = case_of(lines)
    assert len(case["runs"]) == 2 and "too_many_runs" in warning_codes(case)


def test_repeats_are_gathered_and_other_studies_are_not():
    for name in ("a/run1/x.log", "a/run2/x.log", "b/x.log"):
        save(name, samples.pytorch())
    save("b/one.log", samples.pytorch(devices=1))
    save("b/raport.json", samples.raport())
    save("c/dll.log", list(samples.pytorch_training([76])))
    cases = report("a", "b", "b/x.log")["cases"]
    assert sorted((case["origin"], case["devices"], len(case["runs"])) for case in cases)[:2] == [
        ("a", 4, 2),
        ("b", 1, 1),
    ]
    assert {round(case["speedup"]) for case in cases if case["devices"] == 4} == {4}


def test_a_long_log_is_thinned_but_keeps_its_window_and_its_stall(monkeypatch):
    monkeypatch.setattr(steps, "KEPT_LINES", 400)
    monkeypatch.setattr(text, "BLOCK_BYTES", 50_000)
    times = [0.5] * 6000
    times[3332] = 100.5
    case = case_of(samples.pytorch(times), warmup=1237, steps=4000)
    assert case["images_per_second"] == pytest.approx(200 * 4000 / 2100)
    assert "Step 3333 took 100.5 s" in messages(case)
    [log] = files.read_logs(Path("run.log"))
    assert len(log.steps.lines) < 1100 and set(log.steps.lines["loss"]) == {6.9}


def test_a_file_with_nothing_usable_is_named_with_the_reason(monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_BYTES", 10_000)
    save("logs/good.log", samples.pytorch())
    contents = {
        "empty": b"",
        "not text": b"\x89PNG" + bytes(range(256)) * 9,
        "no line of a known": b"hello\n",
        "a line of over": b"x" * 20_000,
        "cannot be read": gzip.compress(b"")[:10] + b"\xff" * 50,
        "CUDA out of memory": clean([next(samples.pytorch()), "RuntimeError: CUDA out of memory."]),
        "benchmark bert": clean(samples.mlperf(benchmark="bert")),
    }
    for reason, content in contents.items():
        Path("logs", reason).write_bytes(content)
    Path("logs/loop").symlink_to(Path("logs").absolute())
    document = report("logs")
    assert len(document["cases"]) == 1 and len(document["unread"]) == len(contents)
    assert [each for each in document["unread"] if Path(each["source"]).name not in each["reason"]] == []


def test_libraries_lines_add_warnings():
    noise = ["+ python multiproc.py --nnodes 2 x", "read 886372 files from 698 directories"]
    case = case_of([*noise, "h:1:1 [0] NCCL INFO NET/Socket : Using [0]eth0", *samples.pytorch()])
    assert case["nodes"] == 2 and {"partial_data", "socket_transport"} <= warning_codes(case)


TOY_READER = r"""
import re

from trainmark.interop.log_parsing.log import Reader
from trainmark.interop.log_parsing.values import columns, numbers

_STEP = re.compile(r"toy step (\d+) time ([\d.]+) loss (\S+)\n")


class ToyReader(Reader):
    TOOL = "Toy"
    MARKERS = ("toy step ", "toy devices ")

    def parse(self, text: str, rank: int | None) -> None:
        (steps, times, losses), others = columns(_STEP, text)
        self.log.steps.add(rank, epoch=0, step=numbers(steps), clock=numbers(times), losses=losses)
        self.log.setup.find_counts(others, devices=r"toy devices (\d+)\s", batch_size=r" batch (\d+)\s")
"""


def test_a_new_format_is_one_file_and_one_line_in_the_registry(monkeypatch, tmp_path):
    (tmp_path / "toy.py").write_text(TOY_READER)
    monkeypatch.setattr("trainmark.interop.__path__", [str(Path(registry.__file__).parent), str(tmp_path)])
    monkeypatch.setattr(registry, "READERS", (*registry.READERS, "toy:ToyReader"))
    lines = [f"toy step {step} time {1.6e9 + step / 2} loss 6.9" for step in range(1, 31)]
    case = case_of(["toy devices 4 batch 50", *lines])
    assert (case["tool"], case["devices"], case["images_per_second"]) == ("Toy", 4, pytest.approx(RATE))
