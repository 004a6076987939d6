"""Running a job on one rank: starting its loaders and its backend, and choosing the loop."""

import signal
from dataclasses import replace
from typing import cast

from trainmark.data.decode import resizer_for
from trainmark.data.loaders.base import DataLoader, LoaderSettings, LoaderStats
from trainmark.data.loaders.sampling import Sampler, SequentialSampler
from trainmark.data.loaders.shared import SharedLoader
from trainmark.spec.events import EventWriter, RankEnded, RankReady
from trainmark.spec.job import ALL_REDUCE, CHECK, EVALUATE, LOAD, MULTIPLY, REDUCE_GRADIENTS, TRAIN, Job
from trainmark.spec.loaders import SHARED
from trainmark.spec.outcome import OUT_OF_MEMORY
from trainmark.util.errors import RunFailure
from trainmark.util.messages import msg
from trainmark.worker import microbenchmarks
from trainmark.worker.backend import Backend, TaskBackend, gc_paused, import_backend
from trainmark.worker.contention import Contention
from trainmark.worker.evaluation import evaluate
from trainmark.worker.failures import dead_loader, is_lost_peer, is_out_of_memory
from trainmark.worker.gemm import peak_memory_then_gemm
from trainmark.worker.hardware_test import run_hardware_test
from trainmark.worker.loaders import start_loader
from trainmark.worker.loop import Loop
from trainmark.worker.monitor import monitored
from trainmark.worker.rendezvous import local_rank
from trainmark.worker.tasks import run_task
from trainmark.worker.tuning.loader import check_loader
from trainmark.worker.tuning.model import check_model
from trainmark.worker.tuning.step import StepTuner, reference_job
from trainmark.worker.weights import starting_weights, weights_digest
from trainmark.worker.window import benchmark
from trainmark.workloads.registry import REFERENCE_WORKLOAD


def run_rank(job: Job, rank: int, events: EventWriter) -> None:
    run = run_hardware_test if job.test else _run_images if job.case.family.takes_images else run_task
    try:
        started = run(job, rank, events)
    except (RunFailure, ImportError):
        raise
    except Exception as error:
        if cause := dead_loader(error):
            raise RunFailure("loader_died", cause) from error
        if is_out_of_memory(error):
            # An unsupported convolution has the same words as one without room for its workspace.
            hint = msg(", or cuDNN has no kernel for it") if "find an engine" in str(error) else ""
            cause = msg("Batch {} does not fit in memory{}", job.batch_size, hint)
            raise RunFailure(OUT_OF_MEMORY, cause) from error
        if is_lost_peer(error):
            raise RunFailure("lost_peer", msg("It lost its connection to another rank")) from error
        raise
    for each in started:
        each.close()


def _run_images(job: Job, rank: int, events: EventWriter) -> list[DataLoader | Backend]:
    """Returns what is left to close."""
    on_sigterm = signal.getsignal(signal.SIGTERM)
    val_loader = _start_val_loader(job, rank)
    loader = start_training_loader(job, rank)
    framework = import_backend(job.case.framework)
    with gc_paused():  # frameworks import much of themselves only now
        backend = framework.create(reference_job(job) if job.check and not loader else job, rank)
    signal.signal(signal.SIGTERM, on_sigterm)  # some frameworks take it for themselves
    loader = loader and backend.prefetching(loader)
    _run_monitored(Loop(job, rank, backend, events), loader, val_loader)
    return [*filter(None, (loader, val_loader)), backend]


def _loader_settings(job: Job, rank: int, index_path: str, fingerprint: str) -> LoaderSettings:
    case = job.case
    assert case.decoder is not None
    return LoaderSettings(
        index_path=index_path,
        fingerprint=fingerprint,
        image_size=case.image_size,
        decoder=case.decoder,
        workers=case.workers,
        prefetch=case.prefetch,
        skip_bad_images=case.skip_bad_images,
        gpu=local_rank(rank),
        smallest_crop=case.recipe.smallest_crop,
    )


def start_training_loader(job: Job, rank: int) -> DataLoader | None:
    case, data = job.case, job.case.data
    if case.loader is None or job.purpose in (EVALUATE, REDUCE_GRADIENTS):
        return None
    assert job.index_path and data.fingerprint and data.images
    sampler = Sampler(data.images, job.batch_size, rank, case.devices, job.seed, job.data_offset)
    if job.checkpointing:
        sampler.epoch_images = job.steps_per_epoch * job.optimizer_batch
        sampler.first_step = job.checkpointing.resume_step * job.accumulation
    settings = _loader_settings(job, rank, job.index_path, data.fingerprint)
    return start_loader(case.loader, case.framework, settings, sampler)


def _start_val_loader(job: Job, rank: int) -> DataLoader | None:
    """Always our own loader with Pillow's pixels, so that accuracy means the same whatever trains."""
    if (validation := job.validation) is None:
        return None
    settings = _loader_settings(job, rank, validation.index_path, validation.fingerprint)
    sampler = SequentialSampler(validation.images, job.batch_size, rank, job.case.devices)
    return SharedLoader(replace(settings, decoder="pillow", is_central=True), sampler)


def _run_monitored(loop: Loop, loader: DataLoader | None, val_loader: DataLoader | None) -> None:
    case, backend, events = loop.job.case, loop.backend, loop.events
    backend.load_weights(starting_weights(loop.job))
    device, resizer = backend.device, resizer_for(case.decoder) if case.decoder else None
    events.write(RankReady(device=device.name, threads=device.threads, decoder=case.decoder, resizer=resizer))
    with monitored(loop):
        has_finished = _run_loop(loop, loader, val_loader)
        peak_bytes = peak_memory_then_gemm(loop, has_finished)
    stats = loader.stats if loader else LoaderStats()
    events.write(
        RankEnded(
            finished=has_finished,
            peak_memory_bytes=peak_bytes,
            weights_digest=_weights_digest(loop),
            first_images=loop.first_images,
            decoder_fallbacks=stats.fallbacks,
            skipped_images=stats.skipped,
            skipped_files=stats.skipped_files + (val_loader.stats.skipped_files if val_loader else []),
        )
    )


def _weights_digest(loop: Loop) -> str:
    if loop.job.case.external:  # as with a task, only its backend knows which tensors are parameters
        return cast(TaskBackend, loop.backend).weights_digest()
    return weights_digest(loop.job.case.portable_model, loop.backend.export_weights())


def _run_loop(loop: Loop, loader: DataLoader | None, val_loader: DataLoader | None) -> bool:
    """False if training stopped at a checkpoint before its end."""
    job = loop.job
    if job.purpose == TRAIN and loader and val_loader:
        from trainmark.worker.training import Trainer  # it needs safetensors, which a benchmark does not

        contention = Contention(loop)
        has_finished = Trainer(loop, loader, val_loader).run()
        loop.events.write(contention.cpu_use())
        return has_finished
    if val_loader:
        loop.events.write(evaluate(loop, val_loader))
    elif job.purpose == CHECK and loader:
        with_pillow = replace(job, case=replace(job.case, loader=SHARED, decoder="pillow"))
        reference = start_training_loader(with_pillow, loop.rank)
        assert reference is not None
        check_loader(loop, loader, reference)
    elif job.purpose == CHECK and job.case.external:
        check_model(loop)
    elif job.purpose == CHECK:
        StepTuner(loop).run()
    elif job.purpose == ALL_REDUCE:
        microbenchmarks.time_all_reduce(loop, REFERENCE_WORKLOAD.parameter_count())
    elif job.purpose == REDUCE_GRADIENTS:
        microbenchmarks.time_collective(loop)
    elif job.purpose == MULTIPLY:
        microbenchmarks.time_matmuls(loop)
    elif job.purpose == LOAD and loader:
        microbenchmarks.time_loader(loop, loader)
    else:
        benchmark(loop, loader)
    return True
