"""The ranks' part of accept's checks `sdc` and `device`, in this process."""

import itertools
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import faulty_models
import pytest
import records
import torch
from fake_cuda import FakeCuda
from own_models import hf_folder

from trainmark.analysis.accept.sdc import judge_hashes
from trainmark.backends.pytorch.external.describing import describe
from trainmark.backends.pytorch.hardware_tests import device, replay, sdc
from trainmark.backends.pytorch.hardware_tests.hashing import Hasher, digest
from trainmark.plan.model_sources import find_sources
from trainmark.runners.accept.checks.sdc import fit_one_device
from trainmark.runners.preflight.host_jobs import GroupRun
from trainmark.spec.device_rates import DeviceRate, PcieLink
from trainmark.spec.events import EventWriter, events_path
from trainmark.spec.job import HardwareTest
from trainmark.spec.models import ModelQuery
from trainmark.spec.sdc import DeviceHashes
from trainmark.worker import nvml, user_code
from trainmark.worker.hardware_test import run_hardware_test

pytestmark = pytest.mark.filterwarnings("ignore:TF32 acceleration", "ignore:.*deterministic implementation")

OWN = f"{faulty_models.__file__}:"
IMAGES, TOKENS = {"model": "tiny", "image_size": 32}, {"model": "llama-tiny", "sequence_length": 16}


@pytest.fixture(autouse=True)
def as_a_new_process(monkeypatch):
    for name in ("argv", "path", "meta_path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setattr(user_code, "_own_paths", [])
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", "")
    monkeypatch.setattr(replay, "_CPU_GEMM_SIZE", 64)
    monkeypatch.setattr(sdc, "_CODE_STEPS", 120)
    monkeypatch.setattr(sdc, "_LIBRARY_STEPS", 20)
    monkeypatch.setattr(sdc.gc, "collect", lambda: None)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    torch.set_deterministic_debug_mode("default")
    torch.compiler.set_stance("default")
    sys.modules.pop("trainmark_user_model", None)


def readings(job, name, kind, **arguments):
    folder = Path(f"run-{len(list(Path().iterdir()))}")
    folder.mkdir()
    job = replace(job, test=HardwareTest(name, {"seconds": 0.0} | arguments))
    run_hardware_test(job, 0, EventWriter(events_path(folder, 0)))
    return GroupRun([], folder, job, None).readings(kind, 0)


def sdc_job(model=None, like=IMAGES, **settings):
    job = records.job(batch_size=2, **like, **settings)
    case = job.case
    if model:
        found = describe(ModelQuery(model, find_sources(model), 1000, case.image_size, case.sequence_length))
        case = replace(case, model=model, external=found.model)
    return replace(job, case=fit_one_device(case, 10**12)[0])


def hashes(job, monkeypatch, ranks=(0, 1), **arguments):
    found = []
    for rank in ranks:
        monkeypatch.setenv("RANK", str(rank))
        last = readings(job, "sdc", DeviceHashes, **arguments)[-1]
        found.append(replace(last, host="node", device=rank, model="net"))
    return found


def statuses(found):
    return [row.status for row in judge_hashes(found, [])]


def hash_of(tensor):
    return digest(Hasher(tensor.device).sums([tensor]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_any_one_or_two_flips_and_any_swap_change_the_hash(dtype):
    hasher, values = Hasher(torch.device("cpu")), torch.arange(1, 5).to(dtype)
    bits = range(8 * values.nbytes)
    pairs = [pair for pair in itertools.combinations(bits, 2) if (pair[1] - pair[0]) % 8 == 0]
    changed = [values[list(order)] for order in itertools.permutations(range(4))]
    for flips in [*zip(bits), *pairs]:
        changed.append(values.clone())
        for bit in flips:
            changed[-1].view(torch.uint8)[bit // 8] ^= 1 << bit % 8
    distinct = {each.view(torch.uint8).numpy().tobytes() for each in changed}
    assert len({digest(hasher.sums([each])) for each in changed}) == len(distinct) > len(pairs)


def test_the_hash_takes_any_tensor():
    long = torch.randn(3, 2**16)
    assert hash_of(long) == hash_of(long.clone()) != hash_of(long.flip(0))
    assert hash_of(long.T) == hash_of(long.T.contiguous())
    assert hash_of(torch.tensor(0.0)) != hash_of(torch.tensor(-0.0))
    odd = [torch.ones(5).half()[1:], torch.ones(3).bool(), torch.ones(()).expand(1), torch.eye(2).to_sparse()]
    assert len({hash_of(each) for each in (*odd, torch.empty(0))}) == 5


@pytest.mark.parametrize(
    ("model", "like", "settings"),
    [
        (None, IMAGES, {}),
        (None, TOKENS, {"activation_checkpointing": True, "precision": "bf16"}),
        ("timm:test_vit", IMAGES, {}),
        ("torchvision:squeezenet1_1", IMAGES, {}),
        ("hf", TOKENS, {}),
        (f"{OWN}healthy", IMAGES, {}),
        (f"{OWN}task", TOKENS, {}),
        (f"{OWN}unpooling", TOKENS, {}),
    ],
    ids=lambda value: value.rpartition(":")[2] if isinstance(value, str) else "",
)
def test_healthy_devices_repeat_themselves_and_agree(model, like, settings, monkeypatch):
    job = sdc_job(hf_folder("bert") if model == "hf" else model, like, **settings)
    first, second = hashes(job, monkeypatch)
    seeded = [first.tests[0], first.tests[-1]]
    assert seeded == [second.tests[0], second.tests[-1]] and [each.test for each in seeded] == [
        "model",
        "gemm",
    ]
    assert all(len(set(each.hashes)) > 1 and not each.differing for each in seeded)
    assert all("1 like device agreed" in row.reason for row in judge_hashes([first, second], []))
    assert statuses([first]) == ["pass"]


@pytest.mark.parametrize("function", ["counted_flips", "random_flips", "gradient_flips"])
def test_a_flip_of_the_lowest_bit_is_found_beside_a_healthy_device_and_alone(function, monkeypatch):
    found = hashes(sdc_job(OWN + function), monkeypatch)
    assert statuses(found) == ["pass", "fail"] and statuses(found[1:]) == ["fail"]


def test_a_flip_by_pytorchs_generator_is_found_beside_a_healthy_device(monkeypatch):
    assert statuses(hashes(sdc_job(f"{OWN}torch_flips"), monkeypatch)) == ["pass", "fail"]


def test_a_nondeterministic_model_fails_no_device(monkeypatch):
    found = hashes(sdc_job(f"{OWN}noisy"), monkeypatch)
    assert statuses(found) == ["pass", "pass", "not_tested"]


def test_a_cut_llama_and_another_seed_are_other_inputs(monkeypatch):
    job = sdc_job(like=TOKENS)
    runs = [(job, {}), (job, {"layers": 1}), (replace(job, case=replace(job.case, seed=1)), {})]
    tests = [hashes(each, monkeypatch, [0], **arguments)[0].tests[0] for each, arguments in runs]
    assert len({each.inputs for each in tests}) == len({each.hashes[0] for each in tests}) == 3


def test_another_instruction_set_is_another_kind(monkeypatch):
    [usual] = hashes(sdc_job(like=TOKENS), monkeypatch, [0])
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert hashes(sdc_job(like=TOKENS), monkeypatch, [0])[0].kind != usual.kind


@pytest.mark.gpu_offline
def test_a_gpu_is_timed_with_its_host_copies_and_its_link(monkeypatch):
    cuda = FakeCuda(monkeypatch)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: 1)
    for name, size in {"_GPU_GEMM_SIZE": 64, "_GPU_COPY_BYTES": 2**14, "_PINNED_BYTES": 2**12}.items():
        monkeypatch.setattr(device, name, size)
    monkeypatch.setattr("trainmark.worker.monitor.GpuSampler", SimpleNamespace(find=lambda uuid: None))
    monkeypatch.setattr(nvml, "_handle", lambda uuid: uuid)
    answers = {"MaxPcieLinkGeneration": 5, "MaxPcieLinkWidth": 16, "CurrPcieLinkGeneration": 4}
    for name, value in (answers | {"CurrPcieLinkWidth": 8}).items():
        monkeypatch.setattr(nvml.pynvml, f"nvmlDeviceGet{name}", lambda gpu, value=value: value)
    job = records.job(records.environment(gpus=1), profile="stock", **IMAGES)
    rates = {each.metric: each for each in readings(job, "device", DeviceRate, seconds=0.05)}
    assert list(rates) == ["gemm", "memory_bandwidth", "device_to_host", "host_to_device", "host_link"]
    assert all(each.per_second > 0 for each in rates.values()) and "host copy of torch.uint8" in cuda.log
    assert (rates["host_link"].rated_link, rates["host_link"].link) == (PcieLink(5, 16), PcieLink(4, 8))


@pytest.mark.gpu
@pytest.mark.usefixtures("gpu_count")
@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp16"])
@pytest.mark.parametrize("like", [{"model": "resnet50"}, {"model": "llama-135m"}], ids=["resnet", "llama"])
def test_a_gpu_repeats_the_built_in_models(like, precision, monkeypatch):
    job = sdc_job(like=like, host=records.environment(gpus=1), precision=precision)
    found = hashes(job, monkeypatch, seconds=2.0)
    assert statuses(found) == ["pass", "pass"] and found[0].tests[0].determinism == "certain"
