import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from records import environment, job, plan, plan_requests

from trainmark.config.settings import Settings
from trainmark.launch.local.command import local_command
from trainmark.launch.local.variables import process_variables
from trainmark.plan.forecast import run_seconds
from trainmark.plan.planning import with_stored_choices
from trainmark.results.reading import read_result
from trainmark.runners.batch_search import largest_fitting, next_trial
from trainmark.util.errors import UsageError


def switched_on(case):
    return {name for name, on in case.switches.items() if on}


def test_a_gpu_host_gets_a_tuned_scaling_study_by_default():
    planned = plan(environment(cores=96, gpus=8), data="sample")
    one, eight = planned.cases
    assert (one.devices, eight.devices, planned.goals[0].repeats) == (1, 8, 5)
    assert (one.precision, one.requested_precision, one.batch_size) == ("bf16", "amp", 256)
    assert (one.steps, one.min_seconds, one.cores_per_device, one.workers) == (100, 30, 12, 11)
    assert one.warmup > one.prefetch
    assert (
        switched_on(one)
        == switched_on(eight)
        == {
            *("channels_last", "fused_optimizer", "bucket_views", "cudnn_autotune", "async_copy"),
            *("fused_norm", "padded_stem", "cuda_graphs", "pinned_buffers"),
        }
    )
    assert one.scales_with(eight)


def test_an_older_gpu_gets_fp16_and_a_batch_that_suits_its_memory():
    host = environment(gpus=1, gpu_gb=16, gpu_precisions=["fp32", "fp16"])
    amp, full = plan(host, precision=["amp", "fp32"]).cases
    assert (amp.precision, amp.loss_scale_mode, amp.batch_size) == ("fp16", "dynamic", 256)
    assert (full.loss_scale, full.batch_size) == (None, 128)


def test_two_cores_get_a_sweep_of_under_five_minutes():
    planned = plan(environment(cores=2), data="sample")
    [case] = planned.cases
    assert (case.device_type, case.precision, case.cores_per_device) == ("cpu", "fp32", 2)
    assert planned.goals[0].repeats * run_seconds(case, planned.environment) < 300


def test_a_cpu_device_is_a_share_of_the_cores():
    assert [case.cores_per_device for case in plan(devices=[1, 2, 4]).cases] == [2, 2, 2]
    launched = job(devices=4)
    assert [launched.cpus(rank) for rank in range(4)] == [[0, 1], [2, 3], [4, 5], [6, 7]]


def test_requests_that_come_to_one_case_run_once():
    planned = plan(environment(cpu_bf16=True), precision=["amp", "bf16", "fp16"], loss_scale=[8.0, "dynamic"])
    assert [(case.precision, case.loss_scale_mode) for case in planned.cases] == [
        ("bf16", None),
        ("fp16", "static"),
        ("fp16", "dynamic"),
    ]


def test_each_switch_can_be_set_alone():
    assert switched_on(job(profile="stock").case) == set()
    assert switched_on(job(profile="stock", keep_pages=True).case) == {"keep_pages"}
    assert {"fused_norm", "cuda_graphs"} & switched_on(job(environment(gpus=1), compile=True).case) == {
        "cuda_graphs"
    }
    assert "cuda_graphs" in switched_on(job(environment(gpus=2), devices=2, cuda_graphs=True).case)


def test_only_the_tuned_profile_changes_the_allocator_and_the_threads(monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    tuned, stock = (process_variables(job(profile=profile)) for profile in ("tuned", "stock"))
    assert tuned.keys() - stock.keys() == {"GLIBC_TUNABLES", "OMP_PROC_BIND", "OMP_PLACES"}
    assert tuned["GLIBC_TUNABLES"].startswith("glibc.malloc.hugetlb=1:")
    assert stock["OMP_NUM_THREADS"] == "8"


def test_a_printed_command_keeps_a_path_as_text():
    folder = Path('/out/it\'s $(here); a "b"')
    assert shlex.split(str(local_command(job(devices=2), folder, Path("s"))))[-1] == str(folder)


@pytest.mark.parametrize(
    ("host", "settings", "message"),
    [
        ({"gpus": 4}, {"devices": [1, 8]}, "needs 8 GPUs, and this host has 4"),
        ({"installed_gpus": ["A GPU"]}, {}, "framework can use none"),
        ({"cores": 2}, {"devices": 64}, "Lower --devices"),
        ({}, {"cores_per_device": 9}, "host with 8"),
        ({}, {"precision": "tf32"}, "CPU has no tf32"),
        ({}, {"precision": "amp"}, "no bf16"),
        ({"gpus": 1, "gpu_precisions": ["fp32", "fp16"]}, {"precision": "bf16"}, "GPU has no bf16"),
        ({}, {"loss_scale": 128.0}, "only to fp16"),
        ({}, {"cuda_graphs": True}, "does not exist on a CPU"),
        ({"gpus": 1}, {"pinned_buffers": True, "async_copy": False}, "needs --async-copy on"),
        ({}, {"fused_norm": True, "channels_last": False}, "needs --channels-last on"),
        ({}, {"winograd": True, "precision": "bf16"}, "needs --precision fp32"),
        ({}, {"batch_size": 1, "image_size": 32}, "BatchNorm"),
        ({}, {"memory_budget": 10**12}, "could take this host down"),
        ({}, {"min_efficiency": 0.9}, "--devices 1,2"),
        ({}, {"min_efficiency": 0.9, "devices": 2, "batch_size": [2, 4]}, "--devices 1,2"),
    ],
)
def test_what_cannot_run_is_refused(host, settings, message):
    with pytest.raises(UsageError, match=message):
        plan(environment(**host), **settings)


def search(memory_for, limit, fits):
    trials = {}
    while (batch := next_trial(trials, limit)) is not None:
        assert batch % 32 == 0 and batch not in trials
        trials[batch] = memory_for(batch) if batch <= fits else None
    return trials


@given(st.integers(0, 70_000), st.integers(0, 10**8), st.integers(0, 10**10), st.integers(1, 10**12))
def test_the_batch_search_is_right_however_memory_misleads(fits, per_image, overhead, limit):
    trials = search(lambda batch: overhead + per_image * batch, limit, fits)
    assert largest_fitting(trials) == (min(fits, 65_536) // 32 * 32 or None)
    assert len(trials) < 28


def test_the_batch_search_needs_few_trials_when_memory_grows_in_a_line():
    assert list(search(lambda batch: 1000 + 45 * batch, 80_000, fits=1755)) == [32, 64, 512, 1728, 1760]


@pytest.mark.parametrize(
    ("compiler", "settings", "expected"),
    [
        ("gcc", {}, {"fused_norm", "direct_convolutions", "winograd"}),
        ("gcc", {"direct_convolutions": False}, {"fused_norm"}),
        ("gcc", {"precision": "bf16"}, {"fused_norm", "direct_convolutions"}),
        ("gcc", {"precision": "fp16"}, set()),
        ("gcc", {"compile": True}, set()),
        ("gcc", {"matmul_gradients": True}, {"matmul_gradients"}),
        (None, {}, set()),
    ],
)
def test_our_kernels_are_planned_wherever_they_have_what_they_need(compiler, settings, expected):
    host = environment()
    host = replace(host, framework=replace(host.framework, kernel_compiler=compiler))
    own = {"fused_norm", "direct_convolutions", "winograd", "matmul_gradients"}
    assert switched_on(job(host, **settings).case) & own == expected


def test_a_sweep_from_before_a_switch_existed_goes_on_without_it():
    stored = Path(__file__).parents[1] / "fixtures/format-1/result"
    old = read_result(stored)
    cases = [replace(case, switches=case.switches | {"fused_norm": True}) for case in old.cases]
    today = replace(plan(), cases=cases, requests=[Settings()] * len(cases))
    assert with_stored_choices(today, stored).cases == old.cases


def test_in_a_suite_that_also_trains_the_recipes_keys_leave_the_benchmark_alone():
    shared = Settings(data="imagenet", momentum=0.5, mixup=0.2)
    both = plan_requests([shared, replace(shared, recipe="nvidia-90")])
    alone = plan(data="imagenet", momentum=0.5)
    assert [case.recipe.momentum for case in (*both.cases, *alone.cases)] == [0.875, 0.5, 0.5]
    assert [case.recipe.mixup for case in both.cases] == [0, 0.2]
