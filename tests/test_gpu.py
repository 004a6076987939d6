import pytest
import records
import torch
from commands import bench, train, warning_codes
from reference import overall_difference, telling_weights, updates

from trainmark.backends.pytorch.backend import create
from trainmark.data.synthetic import synthetic_batch
from trainmark.spec.workload import WORKLOADS

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu_count")]

TINY, BATCH = WORKLOADS["tiny"], synthetic_batch(8, 64, seed=0, rank=0)
ON_GPU = ("--device-type", "gpu", "--warmup", 10, "--steps", 50)


def backend(**settings):
    return create(records.job(records.environment(gpus=1), model="tiny", batch_size=8, **settings), 0)


@pytest.mark.parametrize("profile", ["stock", "tuned"])
def test_the_gpu_takes_the_cpus_steps(profile):
    weights = telling_weights(TINY)
    expected_readings, expected = updates(backend(device_type="cpu"), weights, BATCH, steps=5)
    readings, moved = updates(backend(precision="fp32", profile=profile), weights, BATCH, steps=5)
    assert [step.loss for step in readings] == pytest.approx(
        [step.loss for step in expected_readings], rel=1e-3
    )
    assert overall_difference(moved, expected, [parameter.name for parameter in TINY.parameters()]) < 3e-2


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_only_tf32_uses_tf32(precision):
    backend(precision=precision, profile="stock")
    assert torch.backends.cudnn.allow_tf32 == torch.backends.cuda.matmul.allow_tf32 == (precision == "tf32")


def test_a_tuned_step_never_makes_the_host_wait():
    tuned = backend(precision="fp16")
    updates(tuned, telling_weights(TINY), BATCH, steps=5)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            tuned.step(BATCH)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    tuned.synchronise()
    assert len(tuned.readings()) == 3


def test_the_default_path_trains_on_jpegs_and_samples_the_gpu(class_folders):
    [case] = bench(*ON_GPU, "--devices", 1, "--data", class_folders, "--duration", 5)["cases"]
    [run] = case["runs"]
    assert case["switches"]["cuda_graphs"] and "recompiled" not in warning_codes(case)
    assert run["last_loss"] < run["first_loss"]
    assert run["ranks"][0]["gpu"]["sm_clock_mhz"] > 0


def test_running_out_of_gpu_memory_is_a_result():
    image_bytes = 4 * WORKLOADS["resnet50"].activations(224)
    batch = int(1.3 * torch.cuda.get_device_properties(0).total_memory / image_bytes)
    flags = ("--model", "resnet50", "--image-size", 224, "--precision", "fp32", "--profile", "stock")
    cases = bench(*ON_GPU, *flags, "--devices", 1, "--batch-size", f"{batch},8")["cases"]
    assert [case["status"] for case in cases] == ["out_of_memory", "ok"]


def test_two_gpus_end_with_identical_weights(gpu_count, class_folders):
    """A run whose ranks' weights differ does not succeed."""
    if gpu_count < 2:
        pytest.skip("there is only one GPU")
    assert bench(*ON_GPU, "--devices", 2, "--data", class_folders)["cases"][0]["status"] == "ok"


@pytest.mark.parametrize(
    "recipe",
    [
        ("--batch-size", 8),
        ("--mixup", 0.2),
        ("--optimizer", "lars", "--precision", "fp16", "--learning-rate", 8),
    ],
)
def test_the_tuned_path_trains_to_accuracy_with_and_without_accumulation(recipe):
    [case] = train("--data", "sample", "--device-type", "gpu", "--devices", 1, "--epochs", 4, *recipe)[
        "cases"
    ]
    assert case["best_top1"] > 30
