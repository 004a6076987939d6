"""Steps of a model, and GEMMs, that give the same bits each time that they are given the same input."""

import random
import secrets
import sys
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from trainmark.backends.pytorch.external.building import build_for
from trainmark.backends.pytorch.external.built import seed_all
from trainmark.backends.pytorch.external.images import ExternalObjective
from trainmark.backends.pytorch.hardware_tests.hashing import Hasher, LayerHashes, digest, tensors_of
from trainmark.backends.pytorch.llama.task import llama_task
from trainmark.backends.pytorch.model import AUTOCAST_TYPES, Objective, build_network
from trainmark.backends.pytorch.tasks.building import build_task
from trainmark.backends.pytorch.tasks.sharding import parallelise
from trainmark.data.synthetic import synthetic_batch
from trainmark.spec.job import Job
from trainmark.spec.sdc import CERTAIN, DOUBTFUL, LIKELY, UNSEEDED_PYTHON, UNSEEDED_TORCH
from trainmark.workloads.llama import LlamaSpec

INPUTS = 4
_CPU_GEMM_SIZE, _GPU_GEMM_SIZE = 768, 8192


class Result(NamedTuple):
    hash: str
    is_finite: bool
    pieces: int  # how many were hashed, which tells whether the same layers ran


class Gemms:
    """Each transposition has its own kernel, and fp32 runs on other units than the tensor cores."""

    determinism = CERTAIN

    def __init__(self, job: Job, device: torch.device, hasher: Hasher) -> None:
        size = _CPU_GEMM_SIZE if device.type == "cpu" else _GPU_GEMM_SIZE
        dtype = AUTOCAST_TYPES.get(job.case.precision, torch.float32)
        generator = torch.Generator(device).manual_seed(job.seed)
        self._matrices = torch.randn(INPUTS, size, size, dtype=dtype, device=device, generator=generator)
        self._hasher, self.inputs = hasher, (job.seed, size, job.case.precision)

    def step(self, index: int) -> Result:
        left, right = self._matrices[index], self._matrices[index - 1]
        products = [left @ right, left @ right.T, left.T @ right]
        if left.dtype != torch.float32:
            products.append(left[: len(left) // 8].float() @ right.float())
        sums = self._hasher.sums(products)
        return Result(digest(sums), bool(products[0].isfinite().all()), len(sums))


class ModelSteps:
    """Forward and backward, with no update and no all-reduce. So a wrong step does not spoil the next."""

    def __init__(self, job: Job, layers: int | None, device: torch.device, hasher: Hasher) -> None:
        job = replace(job, case=replace(job.case, nodes=1, devices=1))
        case, self._job, self._device, self._hasher = job.case, job, device, hasher
        self._model, batches = _image_model(job) if case.family.takes_images else _task(job, layers, device)
        self._model.to(device)
        self._batches = tree_map_only(Tensor, lambda each: each.to(device), batches)
        self.determinism = LIKELY if case.external else CERTAIN
        self.drawn: set[str] = set()  # the generators, by their unseeded tests
        self.inputs: tuple[object, ...] = (
            *(case.workload_fingerprint, layers, case.size, job.batch_size, job.seed),
            *(case.precision, case.loss_scale),
        )
        if case.external:  # its code may give each rank its own weights or batches
            given = tensors_of([*self._model.parameters(), *self._model.buffers(), self._batches])
            self.inputs += (digest(hasher.sums(given)),)
        # Such as spectral norm's vectors, on which the next step depends. Counters go on.
        self._buffers = {
            name: each.clone()
            for name, each in self._model.named_buffers()
            if case.external and each.is_floating_point() and each.numel() > 1
        }
        self._layers = LayerHashes(self._model, hasher)
        # Only now, since the user's code may have its own settings. A mere warning would leave attention's
        # backward pass nondeterministic.
        torch.backends.cudnn.benchmark = False
        torch.set_deterministic_debug_mode("error")
        if "torch._dynamo" in sys.modules:  # the user's code may compile itself
            torch.compiler.set_stance("force_eager")

    def step(self, index: int, unseeded: str | None = None) -> Result:
        try:
            return self._step(index, unseeded)
        except RuntimeError as error:
            if "deterministic implementation" not in str(error) or self.determinism == DOUBTFUL:
                raise
        self.determinism = DOUBTFUL
        torch.set_deterministic_debug_mode("warn")
        self._layers.take()
        return self._step(index, unseeded)

    def _step(self, index: int, unseeded: str | None) -> Result:
        case, model = self._job.case, self._model
        self._restore()
        arguments = tree_map_only(Tensor, Tensor.clone, self._batches[index])  # the model may change them
        seed_all(self._job.seed, index)
        if unseeded == UNSEEDED_PYTHON:
            random.seed()
            np.random.seed()
        elif unseeded == UNSEEDED_TORCH:
            torch.manual_seed(secrets.randbits(63))
        before = self._generator_states()
        dtype = None if case.family.takes_images else AUTOCAST_TYPES.get(case.precision)
        # TorchScript would change its kernels after a few steps.
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            with torch.autocast(self._device.type, dtype, enabled=dtype is not None):
                loss = model(*arguments).float()
            (loss * (case.loss_scale or 1)).backward()
        self.drawn |= {name for name, state in self._generator_states().items() if state != before[name]}
        gradients = tensors_of([each.grad for each in model.parameters()])
        sums = self._layers.take() + self._hasher.sums([loss, *gradients])
        return Result(digest(sums), bool(loss.isfinite()), len(sums))

    def _generator_states(self) -> dict[str, object]:
        _, key, *position = np.random.get_state()
        states = [
            torch.get_rng_state(),
            *([torch.cuda.get_rng_state()] if self._device.type == "cuda" else []),
        ]
        return {
            UNSEEDED_PYTHON: (random.getstate(), np.asarray(key).tobytes(), position),
            UNSEEDED_TORCH: [each.numpy().tobytes() for each in states],
        }

    @torch.no_grad()
    def _restore(self) -> None:
        self._model.zero_grad()
        for name, buffer in self._model.named_buffers():
            if name in self._buffers and self._buffers[name].shape == buffer.shape:
                buffer.copy_(self._buffers[name])


def _image_model(job: Job) -> tuple[nn.Module, list[tuple[Any, ...]]]:
    case, smoothing = job.case, job.case.recipe.label_smoothing
    seed_all(job.seed)
    if case.external:
        model: Objective = ExternalObjective(
            build_for(job, 0), case.classes, case.precision, smoothing, channels_last=False
        )
    else:
        model = Objective(build_network(case), case.precision, smoothing, channels_last=False)
    batches = (synthetic_batch(job.batch_size, case.size, job.seed, n, case.classes) for n in range(INPUTS))
    return model, [(torch.from_numpy(each.pixels), torch.from_numpy(each.labels)) for each in batches]


def _task(job: Job, layers: int | None, device: torch.device) -> tuple[nn.Module, list[tuple[Any, ...]]]:
    spec = job.case.workload
    if layers and isinstance(spec, LlamaSpec):
        task = llama_task(replace(spec, layers=layers), job, 0)
    else:
        task = build_task(job, 0)
    return parallelise(task, job, device), [(next(task.batches),) for _ in range(INPUTS)]
