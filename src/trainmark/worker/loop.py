"""The one training loop: warm-up, then the timed window."""

import math
import time
from collections.abc import Callable

from trainmark.data.loaders.feed import Feed
from trainmark.data.synthetic import synthetic_batch
from trainmark.spec.errors import RunFailure
from trainmark.spec.events import COMPUTING, WAITING_FOR_DATA, WAITING_FOR_PEERS, EventWriter
from trainmark.spec.job import Job
from trainmark.worker.backend import Backend

# How much of its data order a rank records, so that anyone can check that ranks do not overlap.
RECORDED_IMAGES = 256
# Ranks agree on a timed window's length piece by piece, so that a slowdown cannot stretch it much.
_LONGEST_PIECE_S = 5.0


class Loop:
    def __init__(
        self, job: Job, rank: int, backend: Backend, loader: Feed | None, events: EventWriter
    ) -> None:
        self._window, self._backend, self._loader, self._events = job.window, backend, loader, events
        self._activity = COMPUTING
        self.finished_steps = 0
        self.first_images: list[int] = []
        self._step: Callable[[], None] = self._step_on_loaded_batch
        if loader is None:
            batch = synthetic_batch(job.batch_size, job.case.image_size, job.case.seed, rank)
            self._step = backend.resident(batch)

    def activity(self) -> str:
        if self._activity == COMPUTING and self._backend.awaits_peers():
            return WAITING_FOR_PEERS
        return self._activity

    def run(self) -> None:
        backend = self._backend
        backend.restart_meters()
        self._advance(self._window.warmup)
        self._finish_steps()
        compilations = backend.compilations()

        self._agree(0)  # a barrier
        self._events.write("window_open")
        backend.restart_meters()
        opened = time.perf_counter()
        steps, more = 0, self._window.steps
        while more:
            self._advance(more)
            steps += more
            more = self._steps_to_add(steps, time.perf_counter() - opened)
        backend.synchronise()
        seconds = time.perf_counter() - opened

        self._finish_steps()
        recompiles = backend.compilations() - compilations
        self._events.write("window_close", steps=steps, seconds=seconds, recompiles=recompiles)

    def _advance(self, steps: int) -> None:
        for _ in range(steps):
            self._step()
            self._record_readings()

    def _step_on_loaded_batch(self) -> None:
        assert self._loader is not None
        self._activity = WAITING_FOR_DATA
        batch = next(self._loader)
        self._activity = COMPUTING
        self.first_images += batch.images[: RECORDED_IMAGES - len(self.first_images)].tolist()
        self._backend.step(batch)

    def _steps_to_add(self, steps: int, elapsed_s: float) -> int:
        """The same on every rank: ranks that stopped by their own clocks would hang each other."""
        if not self._window.min_seconds:
            return 0
        missing_s = min(self._window.min_seconds - elapsed_s, _LONGEST_PIECE_S)
        return self._agree(max(0, math.ceil(missing_s * steps / elapsed_s)))

    def _agree(self, value: int) -> int:
        self._activity = WAITING_FOR_PEERS
        largest = self._backend.largest(value)
        self._activity = COMPUTING
        return largest

    def _finish_steps(self) -> None:
        self._backend.synchronise()
        self._record_readings()

    def _record_readings(self) -> None:
        for reading in self._backend.readings():
            self.finished_steps += 1
            if not math.isfinite(reading.loss):
                cause = f"The loss became non-finite ({reading.loss}) at step {self.finished_steps}"
                raise RunFailure("non_finite_loss", cause)
            self._events.write(
                "step",
                step=self.finished_steps,
                loss=round(reading.loss, 6),
                step_s=round(reading.step_s, 6),
                wait_s=round(reading.wait_s, 6),
                compute_s=round(reading.compute_s, 6),
                skipped=reading.skipped,
            )
