"""One rank's life, from a job to its last event."""

import os

from trainmark.data.decode import resizer_for
from trainmark.data.loaders.feed import Feed, FeedSettings, Tally
from trainmark.data.loaders.sampling import Sampler
from trainmark.spec.errors import RunFailure
from trainmark.spec.events import EventWriter
from trainmark.spec.job import Job
from trainmark.spec.outcome import OUT_OF_MEMORY
from trainmark.worker.backend import Backend, import_backend
from trainmark.worker.feeds import start_feed
from trainmark.worker.host import peak_memory_bytes
from trainmark.worker.loop import Loop
from trainmark.worker.monitor import monitored
from trainmark.worker.nvml import GpuSampler
from trainmark.worker.weights import initial_weights, weights_digest


def run_rank(job: Job, rank: int, events: EventWriter) -> None:
    loader = _start_loader(job, rank)
    framework = import_backend(job.case.framework)
    try:
        backend = framework.create(job, rank)
        _train(job, rank, backend, loader, events)
    except Exception as error:
        if framework.is_out_of_memory(error):
            raise RunFailure(OUT_OF_MEMORY, f"Batch {job.batch_size} does not fit in memory") from error
        if framework.is_lost_peer(error):
            raise RunFailure("lost_peer", "It lost its connection to another rank") from error
        raise
    if loader:
        loader.close()
    backend.close()


def _start_loader(job: Job, rank: int) -> Feed | None:
    case, data = job.case, job.case.data
    if case.loader is None:
        return None
    assert job.index_path and data.fingerprint and data.images and case.decoder
    settings = FeedSettings(
        index_path=job.index_path,
        fingerprint=data.fingerprint,
        image_size=case.image_size,
        decoder=case.decoder,
        workers=case.workers,
        prefetch=case.prefetch,
        skip_bad_images=case.skip_bad_images,
        gpu=int(os.environ.get("LOCAL_RANK", rank)),
    )
    sampler = Sampler(data.images, job.batch_size, rank, case.devices, case.seed, job.data_offset)
    return start_feed(case.loader, case.framework, settings, sampler)


def _train(job: Job, rank: int, backend: Backend, loader: Feed | None, events: EventWriter) -> None:
    case, device = job.case, backend.device
    backend.load_weights(initial_weights(case.workload, case.seed))
    loop = Loop(job, rank, backend, loader, events)
    gpu = GpuSampler.find(device.gpu_uuid) if device.gpu_uuid else None
    resizer = resizer_for(case.decoder) if case.decoder else None
    events.write("ready", device=device.name, threads=device.threads, decoder=case.decoder, resizer=resizer)
    with monitored(loop, events, gpu):
        loop.run()
    tally = loader.tally if loader else Tally()
    events.write(
        "end",
        peak_memory_bytes=backend.peak_device_memory_bytes() or peak_memory_bytes(),
        weights_digest=weights_digest(case.workload, backend.export_weights()),
        first_images=loop.first_images,
        decoder_fallbacks=tally.fallbacks,
        skipped_images=tally.skipped,
        skipped_files=tally.skipped_files,
    )
