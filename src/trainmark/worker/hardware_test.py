"""Running one of `trainmark accept`'s hardware tests on a rank."""

import importlib

from trainmark.spec.events import EventWriter, RankEnded, RankReady
from trainmark.spec.job import Job
from trainmark.worker.backend import CommonBackend, import_model_free
from trainmark.worker.host import peak_memory_bytes
from trainmark.worker.loop import CommonLoop
from trainmark.worker.monitor import monitored


def run_hardware_test(job: Job, rank: int, events: EventWriter) -> list[CommonBackend]:
    """Returns what is left to close."""
    assert job.test is not None
    backend = import_model_free().create_rank(job, rank)
    test = importlib.import_module(f"trainmark.backends.pytorch.hardware_tests.{job.test.name}")
    loop, device = CommonLoop(job, rank, backend, events), backend.device
    events.write(RankReady(device=device.name, threads=device.threads, decoder=None, resizer=None))
    with monitored(loop):
        test.run(loop, job.test.arguments)
    events.write(
        RankEnded(
            finished=True,
            peak_memory_bytes=backend.peak_device_memory_bytes() or peak_memory_bytes(),
            weights_digest="",
            decoder_fallbacks=0,
            skipped_images=0,
            skipped_files=[],
        )
    )
    return [backend]
