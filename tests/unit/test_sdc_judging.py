"""Which devices the hashes blame."""

import json
from dataclasses import replace

import pytest
import records

from trainmark.analysis.accept.sdc import judge_hashes
from trainmark.runners.accept.checks.sdc import fit_one_device
from trainmark.spec.sdc import (
    CERTAIN,
    DOUBTFUL,
    GEMM,
    LIKELY,
    MODEL,
    UNSEEDED_PYTHON,
    UNSEEDED_TORCH,
    DeviceHashes,
    Repeats,
)
from trainmark.util.files import to_json
from trainmark.workloads.external import ExternalModel

GOOD = Repeats(MODEL, LIKELY, "inputs", ["a" * 16, "b" * 16, "c" * 16, "d" * 16], 384, 0, 0)
RARE, NOISY = replace(GOOD, differing=9), replace(GOOD, hashes=list("wxyz"), differing=380)
WRONG, NAN = replace(GOOD, hashes=[*GOOD.hashes[:3], "x"]), replace(GOOD, hashes=["n"] * 4, non_finite=384)
SLOW = replace(GOOD, hashes=GOOD.hashes[:2], steps=4)
GEMMS = replace(GOOD, test=GEMM, determinism=CERTAIN)


def built_in(run):
    return replace(run, determinism=CERTAIN)


def doubtful(run, test=MODEL):
    return replace(run, test=test, determinism=DOUBTFUL)


def device(number, *runs, gemms=GEMMS, **changes):
    return replace(DeviceHashes(f"h{number}", 0, None, "kind", "net", [*runs, gemms], True), **changes)


def verdicts(current, before=()):
    """A word for each device, and `gap` for a row of no host."""
    words = {("pass", True): "pass", ("fail", True): "drain", ("fail", False): "fail"}
    rows = judge_hashes(current, list(before))
    assert all((row.name, row.basis) == ("sdc", "exact") and row.reason.endswith(".") for row in rows)
    return " ".join(words.get((row.status, row.drains), row.status) if row.host else "gap" for row in rows)


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([GOOD], "pass"),
        ([GOOD, SLOW, GOOD], "pass pass pass"),
        ([RARE], "drain"),
        ([replace(GOOD, differing=1)], "drain"),
        ([GOOD, RARE], "pass drain"),
        ([RARE, RARE, GOOD], "drain drain pass"),
        ([GOOD, NOISY], "pass drain"),
        ([NOISY, NOISY, GOOD], "drain drain pass"),
        ([GOOD, WRONG], "fail fail"),
        ([GOOD, GOOD, WRONG, WRONG], "fail fail fail fail"),
        ([GOOD, WRONG, GOOD], "pass drain pass"),
        ([GOOD, replace(WRONG, differing=3)], "pass drain"),
        ([NOISY], "pass gap"),
        ([NOISY, NOISY], "pass pass gap"),
        ([replace(GOOD, differing=180)], "pass gap"),
        ([NOISY, SLOW], "pass pass gap"),
        ([RARE, RARE], "fail fail"),
        ([RARE, RARE, RARE, GOOD], "fail fail fail pass"),
        ([built_in(NOISY)], "drain"),
        ([built_in(replace(SLOW, differing=1))], "drain"),
        ([built_in(RARE)] * 2, "drain drain"),
        ([built_in(NOISY)] * 2, "pass pass gap"),
        ([doubtful(RARE)], "pass gap"),
        ([doubtful(RARE), doubtful(GOOD)], "drain pass"),
        ([GOOD, NAN], "pass drain"),
        ([NAN, NAN], "pass pass gap"),
        ([NAN], "pass gap"),
        ([built_in(NAN)], "drain gap"),
        ([GOOD, replace(WRONG, inputs="its own")], "pass pass gap"),
        ([GOOD, replace(NOISY, inputs="its own")], "pass drain"),
        ([replace(GOOD, hashes=[name] * 4) for name in "xyz"], "pass pass pass gap"),
    ],
)
def test_the_verdict_on_each_device(runs, expected):
    assert verdicts([device(number, run) for number, run in enumerate(runs)]) == expected


def test_gemms_still_test_a_nondeterministic_model():
    flipping, noisy = replace(GEMMS, differing=1), replace(GEMMS, differing=380)
    assert verdicts([device(0, NOISY), device(1, NOISY, gemms=flipping)]) == "pass drain gap"
    assert verdicts([device(n, NOISY, gemms=noisy) for n in range(2)]) == "not_tested not_tested"


def test_only_like_devices_vote():
    assert verdicts([device(0, GOOD), device(1, GOOD), device(2, WRONG, kind="other")]) == "pass pass pass"


def test_unseeded_steps_blame_only_a_device_that_stands_out():
    rare, noisy = doubtful(RARE, UNSEEDED_PYTHON), doubtful(NOISY, UNSEEDED_PYTHON)
    assert verdicts([device(0, GOOD), device(1, WRONG, noisy)]) == "pass drain"
    assert verdicts([device(0, GOOD, rare)]) == "drain"
    assert verdicts([device(0, GOOD, noisy)]) == "pass"
    assert verdicts([device(0, GOOD, doubtful(RARE, UNSEEDED_TORCH))]) == "pass"
    assert verdicts([device(0, GOOD, rare), device(1, GOOD, rare)]) == "pass pass"


def test_the_models_own_randomness_blames_no_unlucky_device():
    rare, noisy = doubtful(RARE, UNSEEDED_TORCH), doubtful(NOISY, UNSEEDED_TORCH)
    withdrawn, few = replace(rare, hashes=[], steps=0, differing=0), replace(rare, steps=30, differing=0)
    assert verdicts([device(0, GOOD, withdrawn), device(1, GOOD, noisy)]) == "pass pass"
    assert verdicts([device(0, GOOD, few), device(1, GOOD, replace(few, differing=3))]) == "pass pass"
    assert verdicts([device(0, GOOD, few), device(1, GOOD, noisy)]) == "pass drain"


def test_a_second_try_never_clears_a_device():
    assert verdicts([device(0, RARE), device(1, GOOD), device(0, GOOD)]) == "drain pass"
    assert (
        verdicts([device(0, WRONG), device(1, GOOD), device(2, GOOD), device(0, GOOD)]) == "drain pass pass"
    )


def test_a_crash_keeps_a_wrong_result_and_passes_nothing():
    assert verdicts([device(0, RARE, is_complete=False), device(1, GOOD, is_complete=False)]) == "drain"


@pytest.mark.parametrize("fault", [RARE, WRONG])
def test_after_a_repair_a_failure_follows_its_gpu(fault):
    others, before = [device(n, GOOD, uuid=f"GPU-{n}") for n in (1, 2)], [device(0, fault, uuid="GPU-0")]
    assert verdicts([device(0, GOOD, uuid="GPU-new"), *others], before) == "pass pass pass"
    assert verdicts([device(0, GOOD), *others], [device(0, fault)]) == "pass pass pass"
    moved = [device(0, GOOD, uuid="GPU-new"), *others, device(3, GOOD, uuid="GPU-0")]
    assert verdicts(moved, before) == "pass pass pass drain"
    assert "before the repair" in judge_hashes(moved, before)[-1].reason


def test_one_wrong_step_in_a_soak_of_1024_devices_is_found_in_little_space():
    soak = [
        device(number // 8, replace(GOOD, inputs=str(cycle)), device=number % 8)
        for cycle in range(8)
        for number in range(1024)
    ]
    soak[5000] = replace(soak[5000], tests=[replace(soak[5000].tests[0], differing=1), GEMMS])
    rows = judge_hashes(soak, [])
    assert len(rows) == 1024
    assert [(row.host, row.device) for row in rows if row.status != "pass"] == [("h113", 0)]
    assert len(json.dumps(to_json(soak[0]))) < 700


def test_a_model_is_made_to_fit_one_device():
    host = records.environment(gpus=8)
    large = records.plan(host, model="llama-8b", sharding="fsdp", devices=8, data="synthetic").cases[0]
    case, layers = fit_one_device(large, 85 * 10**9)
    assert (case.sharding, case.batch_size, layers) == ("ddp", 1, 8)
    assert {name for name, on in case.switches.items() if on} == {"fused_attention", "chunked_loss"}
    assert fit_one_device(large, 400 * 10**9)[1] is None
    counts = {"trainable_parameters": 8 * 10**9, "flops": 1, "saved_activations": 1}
    other = ExternalModel("hf:x", "x", 1000, default_size=8, kind="language_model", digest="", **counts)
    assert fit_one_device(replace(large, external=other), 60 * 10**9) is None
