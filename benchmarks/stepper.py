"""`stepper.py JOB ours|own` takes a training step for each line of input, and prints its time."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

from own_resnets import own_step

from trainmark.data.synthetic import synthetic_batch
from trainmark.spec.files import read_record
from trainmark.spec.job import Job
from trainmark.worker.backend import import_backend
from trainmark.worker.weights import starting_weights


def our_step(job: Job) -> Callable[[], None]:
    backend = import_backend(job.case.framework).create(job, 0)
    backend.load_weights(starting_weights(job))
    return backend.resident(synthetic_batch(job.batch_size, job.case.image_size, job.seed, 0))


def main() -> None:
    job = read_record(Path(sys.argv[1]), Job)
    step = own_step(job.case.framework, job.batch_size) if sys.argv[2] == "own" else our_step(job)
    for _ in sys.stdin:
        began = time.perf_counter()
        step()
        print(f"\nstep_s {time.perf_counter() - began}", flush=True)


if __name__ == "__main__":
    main()
