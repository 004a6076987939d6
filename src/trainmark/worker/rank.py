"""One rank's life, from a job to its last event."""

from pathlib import Path

from trainmark.data.decode import resizer_for
from trainmark.data.index import Index
from trainmark.data.loader import Loader
from trainmark.data.sampling import Sampler
from trainmark.spec.errors import RunFailure
from trainmark.spec.events import EventWriter
from trainmark.spec.job import Job
from trainmark.spec.outcome import OUT_OF_MEMORY
from trainmark.worker.backend import Backend, import_backend
from trainmark.worker.host import peak_memory_bytes
from trainmark.worker.loop import Loop
from trainmark.worker.monitor import monitored
from trainmark.worker.nvml import GpuSampler
from trainmark.worker.weights import initial_weights, weights_digest


def run_rank(job: Job, rank: int, events: EventWriter) -> None:
    # Before the framework, which may bind this thread, and so the loader's workers, to one core.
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


def _start_loader(job: Job, rank: int) -> Loader | None:
    case = job.case
    if job.index_path is None or case.data.path is None or case.decoder is None:
        return None
    index = Index(Path(job.index_path), Path(case.data.path))
    sampler = Sampler(len(index), job.batch_size, rank, case.devices, case.seed, job.data_offset)
    return Loader(index, sampler, case.image_size, case.decoder, case.workers, case.prefetch)


def _train(job: Job, rank: int, backend: Backend, loader: Loader | None, events: EventWriter) -> None:
    case, device = job.case, backend.device
    backend.load_weights(initial_weights(case.workload, case.seed))
    loop = Loop(job, rank, backend, loader, events)
    gpu = GpuSampler.find(device.gpu_uuid) if device.gpu_uuid else None
    resizer = resizer_for(case.decoder) if case.decoder else None
    events.write("ready", device=device.name, threads=device.threads, decoder=case.decoder, resizer=resizer)
    with monitored(loop, events, gpu):
        loop.run()
    events.write(
        "end",
        peak_memory_bytes=backend.peak_device_memory_bytes() or peak_memory_bytes(),
        weights_digest=weights_digest(case.workload, backend.export_weights()),
        first_images=loop.first_images,
        decoder_fallbacks=loader.fallbacks if loader else 0,
    )
