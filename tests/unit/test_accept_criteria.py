"""The criteria file, and the flags of `accept`."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainmark.cli.main import main
from trainmark.config.criteria import read_criteria
from trainmark.spec.acceptance import Metric
from trainmark.util.errors import UsageError

UNITS = {"gemm": "TFLOP/s", "all_reduce": "GB/s", "throughput": "samples/s", "efficiency": ""}
METRICS = {name: Metric(name, name, unit, "cluster") for name, unit in UNITS.items()}


def read(text, encoding="utf-8"):
    Path("terms.toml").write_bytes(text.encode(encoding))
    return read_criteria(Path("terms.toml"), METRICS)


@pytest.mark.parametrize(
    ("line", "minimum"),
    [
        ("min_gemm = 600", 600),
        ('min_gemm = "600 TFLOPS"', 600),
        ('min_gemm = "1.2 PFLOP/s"', 1200),
        ('min_gemm = "50GFLOP/s"', 0.05),
        ('min_all_reduce = "400 Gb/s"', 50),
        ('min_all_reduce = "400 Gbps"', 50),
        ('min_all_reduce = "400 gbit/s"', 50),
        ('min_all_reduce = "1 GiB/s"', 1.073741824),
        ('MIN-ALL-REDUCE = "2,500 MB/s"', 2.5),
        ('min_rate = "20,000 images/s"', 20_000),
        ('min_efficiency = "90 %"', 0.9),
        ("min_efficiency = 0.9", 0.9),
    ],
)
def test_a_minimum_is_converted_to_its_metrics_unit(line, minimum):
    [limit] = read(line).minimums.values()
    assert limit.minimum == pytest.approx(minimum) and limit.source.endswith(" in terms.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_reads_as_windows_saves_it(encoding):
    criteria = read('# 合同\r\n\r\nMin_Gemm = 600\r\ntolerance = "5%"\r\n', encoding)
    assert (criteria.minimums["gemm"].minimum, criteria.tolerance) == (600, 0.05)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("min_gem = 1", "Did you mean min_gemm"),
        ("gemm = 1", "Did you mean min_gemm"),
        ("[device]\nmin_gemm = 1", "unknown criterion 'device'"),
        ("min_rate = 1\nmin_throughput = 2", "twice"),
        ('min_all_reduce = "400 gb/s"', "bits or bytes"),
        ('min_gemm = "5 GB/s"', "in TFLOP/s"),
        ('min_gemm = "1,5"', "in TFLOP/s"),
        *((f"min_gemm = {value}", "above 0") for value in ("0", "-1", "nan", "inf", "true", "[1]")),
        ('min_efficiency = "high"', "min_efficiency cannot be"),
        ("tolerance = 0", "tolerance cannot be"),
        ("", "no criterion"),
        ("min_gemm = 600 TFLOP/s", "not valid TOML"),
        ("min_efficiency = 90%", 'such as .* min_efficiency = "90%"'),
        ('min_throughput = "20.000 images/s"', "Write 20000 or 20,"),
        ('min_gemm = "0,600 PFLOP/s"', "in TFLOP/s"),
    ],
)
def test_what_is_unclear_is_refused(text, words):
    with pytest.raises(UsageError, match=words):
        read(text)


@given(st.sampled_from(list(UNITS)), st.text("0123456789.,e-_ %GgBbMkis/pFLOP", max_size=12))
def test_any_value_is_a_positive_number_or_a_message(name, value):
    try:
        assert 0 < read(f'min_{name} = "{value}"').minimums[name].minimum < float("inf")
    except UsageError as error:
        assert "terms.toml" in str(error)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--level long", "quick"),
        ("--checks sdk", "There is no check 'sdk'"),
        ("--devices 1,2", "--devices takes one value"),
        ("--tolerance 1%,2%", "takes one value"),
        ("--topology 1n1g,2n8g", "differ only in their hosts"),
        ("--batch-size max", "does not search"),
        ("absent.toml", "Cannot read the criteria file"),
        (". ", "is a folder"),
        ("--out ..", "holds other files"),
    ],
)
def test_wrong_usage_is_refused_before_anything_starts(flags, words, capsys):
    assert main(["accept", *flags.split()]) == 2
    assert words in capsys.readouterr().err
