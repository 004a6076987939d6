"""A thread that speaks for a rank while the loop is busy."""

import contextlib
import threading
from collections.abc import Iterator

from trainmark.spec.events import HEARTBEAT_S, EventWriter
from trainmark.worker.loop import Loop
from trainmark.worker.nvml import GpuSampler


@contextlib.contextmanager
def monitored(loop: Loop, events: EventWriter, gpu: GpuSampler | None) -> Iterator[None]:
    """Samples the GPU, and says what the rank is doing whenever a step takes long."""
    done = threading.Event()

    def sample_gpu() -> None:
        if gpu:
            events.write("gpu", **gpu.sample())

    def watch() -> None:
        steps = 0
        with contextlib.suppress(OSError):  # the loop meets a full disk too, and reports it
            while not done.wait(HEARTBEAT_S):
                if loop.finished_steps == steps:
                    events.write("heartbeat", activity=loop.activity())
                steps = loop.finished_steps
                sample_gpu()

    sample_gpu()
    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
    thread.join()
    sample_gpu()
