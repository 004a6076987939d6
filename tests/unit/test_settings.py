import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
from commands import trainmark
from hypothesis import given
from hypothesis import strategies as st

from trainmark.config import values
from trainmark.config.matrix import expand
from trainmark.config.settings import SETTINGS, Settings, settings_of
from trainmark.config.suitefile import read_suite
from trainmark.util.errors import UsageError
from trainmark.util.files import to_json

SUITE = """\
# Größe
devices = [1, 2]
batch_size = "max"

[[case]]
precision = ["fp32", "bf16"]

[[case]]
precision = "fp16"
loss_scale = [128, "dynamic"]
compile = false
"""


def suite(content):
    Path("suite.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_suite(Path("suite.toml"))


def test_a_suite_expands_with_devices_varying_fastest():
    requests = expand(suite(SUITE), {})
    assert [(request.precision, request.loss_scale, request.devices) for request in requests] == [
        (precision, scale, devices)
        for precision, scale in [("fp32", None), ("bf16", None), ("fp16", 128), ("fp16", "dynamic")]
        for devices in (1, 2)
    ]
    assert [request.switches.get("compile") for request in requests] == [None] * 4 + [False] * 4


def test_settings_merge_as_dictionaries_do_and_zero_and_off_count_as_given():
    base = Settings(seed=3, warmup=5, switches={"compile": True, "xla": True}, slots=8)
    merged = base | Settings(seed=0, switches={"compile": False})
    assert merged.given() == {"seed": 0, "warmup": 5, "compile": False, "xla": True}
    assert merged.without("seed", "xla") == Settings(warmup=5, switches={"compile": False}, slots=8)


def test_each_command_takes_its_own_settings():
    bench, train, diagnose, evaluate = (
        {each.name for each in settings_of(command)} for command in ("bench", "train", "diagnose", "eval")
    )
    assert bench | train == SETTINGS.keys()
    for_tasks = {"sequence_length", "sharding", "activation_checkpointing", "accumulation_steps"}
    assert bench - train == {"warmup", "steps", "duration", *for_tasks}
    assert {"momentum", "min_rate"} <= bench - diagnose and "epochs" not in bench
    assert evaluate < diagnose < bench and "require_rdma" not in evaluate


def test_flags_override_a_suite():
    assert {request.precision for request in expand(suite(SUITE), {"precision": ["tf32"]})} == {"tf32"}


@pytest.mark.parametrize(
    "saved",
    [
        SUITE.replace("\n", "\r\n"),
        SUITE.replace("\n", "\r"),
        SUITE.encode("utf-8-sig"),
        SUITE.replace("\n", "\r\n").encode("utf-16"),
        SUITE.encode("cp1252"),
        "\n\n" + SUITE.replace("\n", "  \n\n"),
        SUITE.upper().replace("FALSE", "false"),
        SUITE.replace("_", "-").replace("[1, 2]", '"1, 2"').replace("false", '"Off"'),
    ],
    ids=["crlf", "cr", "bom", "utf-16", "cp1252", "blank lines", "capitals", "as flags"],
)
def test_a_suite_as_people_save_it_reads_like_a_clean_one(saved):
    assert suite(saved) == suite(SUITE)


def test_a_suites_data_path_starts_from_the_file(tmp_path):
    (tmp_path / "study" / "a, b").mkdir(parents=True)
    (tmp_path / "study" / "s.toml").write_text('data = ["a, b", "Sample", "/abs", "~/mine", "later"]')
    [axes] = read_suite(Path("study/s.toml"))
    assert axes["data"] == ["study/a, b", "sample", "/abs", "~/mine", "study/later"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("batchsize = 8", "Did you mean batch_size"),
        ("[[cases]]\nsteps = 1", "Did you mean case"),
        ("precision = fp32", "not valid TOML"),
        ('precision = "fp61"', "Did you mean fp16"),
        ("devices = []", "no value"),
        ("devices = 1.5", "whole number"),
        ("devices = true", "whole number"),
        ("repeats = [1, 2]", "one value"),
        ("steps = 1\nSteps = 2", "twice"),
        ("case = 3", "no table"),
        ("format_version = 2", "upgrade trainmark"),
        pytest.param("#" * 2**20 + "\n", "1 MiB", id="huge"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="nested"),
        (b"\xff\xd8\xff\x81\x00", "not valid TOML"),
    ],
)
def test_a_bad_suite_is_refused_with_its_cause(content, message):
    with pytest.raises(UsageError, match=message):
        suite(content)


def test_a_huge_matrix_is_refused_before_it_is_built():
    with pytest.raises(UsageError, match="limit of 1,000"):
        expand([], {name: list(range(1000)) for name in ("seed", "steps", "warmup", "workers")})


@pytest.mark.parametrize(
    ("read", "text", "value"),
    [
        (values.duration, "90", 90),
        (values.duration, "1.5 H", 5400),
        (values.duration, "10min", 600),
        (values.size, "8GB", 8 * 10**9),
        (values.size, "512 MiB", 2**29),
        (values.share, "0.9", 0.9),
        (values.share, "90%", 0.9),
        (values.share, "90", 0.9),
        (values.share, "1.5", 1.5),
        (values.share, "1%", 0.01),
        (values.batch_size, "MAX", "max"),
        (values.positive_number, "1e9", 1e9),
    ],
)
def test_values_are_read_with_their_units(read, text, value):
    assert read(text) == pytest.approx(value)


@given(st.sampled_from(list(SETTINGS.values())), st.text() | st.floats().map(str) | st.integers().map(str))
def test_any_text_is_refused_or_read_as_finite_values(setting, text):
    with contextlib.suppress(UsageError):
        parsed = setting.parse([text], setting.flag)
        assert parsed
        assert json.loads(json.dumps(parsed, allow_nan=False)) == to_json(parsed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Name a command"),
        ("bnech", "Did you mean bench?"),
        ("bench --batchsize 8", "Did you mean --batch-size?"),
        ("bench --batch_size=8", "Did you mean --batch-size?"),
        ("bench --profile tunned", "Did you mean tuned?"),
        ("bench --steps 0", "window would be empty"),
        ("bench --warmup -1", "whole number from 0"),
        ("bench --duration 0", "above 0"),
        ("bench --steps", "expected one argument"),
        ("bench --data nowhere", "does not exist"),
        ("bench --data synthetc", "Did you mean synthetic?"),
        ("bench --data .", "no images"),
        ("bench .", "--data"),
        ("bench missing.toml", "Cannot read the suite file"),
        ("report nowhere", "does not exist"),
        ("report .", "not a result folder"),
    ],
)
def test_wrong_usage_is_refused_before_anything_starts(arguments, message, tmp_path):
    refused = trainmark(*arguments.split(), status=2)
    assert message in refused.stderr
    assert refused.stdout == ""
    assert list(tmp_path.iterdir()) == []


def test_an_error_is_a_json_document_on_request():
    assert "empty" in json.loads(trainmark("bench", "--json", "--steps", "0", status=2).stdout)["error"]


@pytest.mark.parametrize("command", [[], ["bench"], ["report"]])
def test_help_imports_nothing_heavy(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "trainmark", *command, "--help"]
    finished = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert finished.stdout.startswith("usage: trainmark")
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "PIL", "rich", "psutil"}
