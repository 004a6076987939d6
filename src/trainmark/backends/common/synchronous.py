"""The `Backend` protocol on top of a few primitives, for every framework but PyTorch.

A subclass supplies its tensors, its step and one all-reduce.
"""

import time
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainmark.backends.common import cuda
from trainmark.backends.common.base import BaseBackend
from trainmark.backends.common.clocks import BlockingClock, Clock, Wait, WatchingClock
from trainmark.backends.common.functional import Floats
from trainmark.backends.common.loss_scale import LossScale
from trainmark.backends.common.prefetch import DeviceBatch, Prefetcher
from trainmark.backends.common.step_timer import StepResult
from trainmark.data.loaders.base import Batch, DataLoader
from trainmark.spec.frameworks import FRAMEWORKS
from trainmark.spec.job import Case, Job
from trainmark.util.errors import RunFailure
from trainmark.util.messages import msg
from trainmark.worker.backend import MOMENTUM_BUFFER, Device, State, Weights
from trainmark.worker.host import cpu_name
from trainmark.worker.rendezvous import local_rank

_BACK_TO_BACK_ALL_REDUCES = 10


class SynchronousBackend(BaseBackend):
    _label_type: type[np.integer[Any]] = np.int32

    def __init__(self, job: Job, rank: int) -> None:
        case, self._rank, self._accumulation = job.case, rank, job.accumulation
        self._parameter_names = [parameter.name for parameter in case.portable_model.parameters()]
        self._statistic_names = [name for name, _ in case.portable_model.buffers()]
        self._lr, self._loss_scale = case.recipe.learning_rate(job.optimizer_batch), LossScale(case)
        self.device = Device(cpu_name(), case.cores_per_device, None)
        if case.device_kind.is_cuda:
            gpu = local_rank(rank)
            if case.precision == "tf32":
                cuda.permit_tf32()
            self.device = self.device._replace(name=cuda.describe(gpu).name, gpu_uuid=cuda.uuid(gpu))
        super().__init__(case, self._make_clock(case))

    @abstractmethod
    def _read(self, name: str) -> Floats:
        """A copy of one tensor of the state, in PyTorch's layout."""

    @abstractmethod
    def _write(self, name: str, values: Floats) -> None: ...

    @abstractmethod
    def _upload(self, values: Any) -> Any:
        """From NumPy or DLPack, into memory of its own."""

    @abstractmethod
    def _train(self, pixels: Any, labels: Any, mix: float, updates: bool) -> StepResult:
        """Launches a step and reads nothing back. Unless the clock has events, the result waits for it."""

    @abstractmethod
    def _all_reduce_on_hosts(self, values: Floats) -> Floats:
        """A sum between the hosts' CPUs, so that it does not wait for the steps in flight."""

    @abstractmethod
    def _all_reduce_on_device(self, tensor: Any, times: int = 1) -> None:
        """Of what `_upload` gave. It waits only for the last one, and does not fetch it."""

    @abstractmethod
    def _matmul(self, matrix: Any) -> Callable[[], object]:
        """Of what `_upload` gave, in the case's precision. Each call squares it, and waits."""

    @abstractmethod
    def logits(self, batch: Batch) -> Floats: ...

    def load_weights(self, weights: Weights) -> None:
        for name, values in weights.items():
            self._write(name, values)

    def export_weights(self) -> Weights:
        return {name: self._read(name) for name in self._parameter_names + self._statistic_names}

    def export_state(self) -> State:
        momenta = {
            MOMENTUM_BUFFER + name: self._read(MOMENTUM_BUFFER + name) for name in self._parameter_names
        }
        return self.export_weights() | momenta | self._loss_scale.export_state(self._read)

    def load_state(self, state: State) -> None:
        self.load_weights(
            {name: state[name] for name in state if "/" not in name.removeprefix(MOMENTUM_BUFFER)}
        )
        self.load_weights(self._loss_scale.tensors_from(state))

    def set_learning_rate(self, lr: float) -> None:
        self._lr = lr

    def prefetching(self, loader: DataLoader) -> DataLoader:
        stays_ahead = isinstance(self._clock, WatchingClock)
        return (
            Prefetcher(loader, self._send_batch, stays_ahead) if self._case.switches["async_copy"] else loader
        )

    def resident(self, batch: Batch) -> Callable[[], None]:
        uploaded = self._on_device(batch)
        return lambda: self.step(uploaded)

    def resident_all_reduce(self, length: int) -> Callable[[], float | None]:
        zeros = self._upload(np.zeros(length, np.float32))

        def back_to_back() -> float:
            self._all_reduce_on_device(zeros)  # absorbs the skew that the hosts' barrier leaves
            began = time.perf_counter()
            self._all_reduce_on_device(zeros, _BACK_TO_BACK_ALL_REDUCES)
            return (time.perf_counter() - began) / _BACK_TO_BACK_ALL_REDUCES

        return back_to_back if self._on_accelerator else lambda: self._all_reduce_on_device(zeros)

    def resident_matmuls(self, matrix: Floats) -> dict[str, Callable[[], object]]:
        return {FRAMEWORKS[self._case.framework].title: self._matmul(self._upload(matrix))}

    def tracing(self, path: Path) -> AbstractContextManager[None]:
        raise RunFailure("error", msg("Only PyTorch writes a trace"))

    def fetch_pixels(self, batch: Batch) -> NDArray[np.uint8]:
        return self._download(self._on_device(batch).pixels).copy()

    def step(self, batch: Batch, mix: float = 1.0, updates: bool = True) -> None:
        pixels, labels, _ = self._on_device(batch)
        self._timer.begin((pixels, labels), self._upload_waiter(pixels))
        self._timer.end(self._train(pixels, labels, mix, updates))

    def broadcast_buffers(self) -> None:
        if self._case.devices > 1:
            own = [self._read(name) for name in self._statistic_names]
            joined = np.concatenate(own)
            shared = self._all_reduce_on_hosts(joined if self._rank == 0 else np.zeros_like(joined))
            parts = np.split(shared, np.cumsum([len(values) for values in own])[:-1])
            self.load_weights(dict(zip(self._statistic_names, parts, strict=True)))

    def all_reduce_max(self, value: int) -> int:
        return int(self._gather([value]).max())

    def all_reduce_sum(self, values: list[float]) -> list[float]:
        sums: list[float] = self._gather(values).sum(axis=0).tolist()
        return sums

    def close(self) -> None:
        # A barrier, or a rank that hosts the others' connection would leave before they have ended.
        self.all_reduce_max(0)

    def _make_clock(self, case: Case) -> Clock:
        return WatchingClock() if case.device_kind.is_accelerator else BlockingClock()

    def _download(self, tensor: Any) -> NDArray[Any]:
        """This rank's part, once the device has computed it. The result may share the tensor's memory."""
        return np.asarray(tensor)

    def _send(self, values: Any) -> Any:
        """`_upload` for a batch, perhaps in the prefetching thread. It may return a future."""
        return self._upload(values)

    def _upload_waiter(self, tensor: Any) -> Wait | None:
        """What waits for a tensor's copy, if that may still be under way."""
        return None

    def _send_batch(self, batch: Batch) -> DeviceBatch:
        return DeviceBatch(
            self._send(batch.pixels), self._send(batch.labels.astype(self._label_type)), batch.images
        )

    def _on_device(self, batch: Batch) -> DeviceBatch:
        uploaded = batch if isinstance(batch, DeviceBatch) else self._send_batch(batch)
        return DeviceBatch(_resolved(uploaded.pixels), _resolved(uploaded.labels), uploaded.images)

    def _gather(self, values: list[Any]) -> NDArray[np.float64]:
        """Every rank's numbers. They travel as bytes, since some collectives add only float32."""
        own = np.array([values], np.float64)
        if self._case.devices == 1:
            return own
        table = np.zeros((self._case.devices, own.nbytes), np.float32)
        table[self._rank] = own.view(np.uint8)
        return (
            self._all_reduce_on_hosts(table.ravel()).astype(np.uint8).view(np.float64).reshape(len(table), -1)
        )


def _resolved(sent: Any) -> Any:
    return sent.result() if isinstance(sent, Future) else sent
