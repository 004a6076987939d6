"""`trainmark data bench`: timing data loaders alone, over a range of worker counts, and their storage."""

import json
import math
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from trainmark.config.settings import Axes
from trainmark.data.check import Split, check_data
from trainmark.data.index import Index
from trainmark.data.loaders.base import LoaderSettings
from trainmark.data.loaders.trial import Trial
from trainmark.data.sample import ensure_sample
from trainmark.launch.interpreters import import_variables, interpreter_for
from trainmark.launch.probing import probe_environment
from trainmark.plan.datasets import images_path
from trainmark.plan.loaders import decoder_for, prefetch_for, require_loader
from trainmark.report.layout import table
from trainmark.runners.command import Command, Output
from trainmark.runners.data import storage_bench
from trainmark.runners.data.reports import Document, location, split_document
from trainmark.runners.progress import task_progress
from trainmark.spec import loaders
from trainmark.spec.frameworks import FRAMEWORKS, REFERENCE
from trainmark.util.errors import CheckFailure, UsageError
from trainmark.util.files import to_json
from trainmark.util.output import print_note
from trainmark.util.units import counted, format_bytes, format_throughput
from trainmark.worker import nvml
from trainmark.worker.host import memory_bytes, usable_cores

# A pass takes a second or two, and fits the page cache.
_IMAGES_PER_WORKER = 1024
_PREFETCH = 2
_MAX_DEFAULT_WORKERS = 64
_WORKER_BYTES = 50 * 10**6


@dataclass(frozen=True)
class BenchOptions:
    """The flags."""

    path: str
    loader: list[str]
    framework: str
    python: str | None
    workers: list[int] | None
    rate: float  # the throughput of one device
    batch_size: int | None
    image_size: int
    decoder: str | None
    duration: float
    skip_bad_images: bool


def bench(options: BenchOptions, hosts: Axes | None = None, command: Command | None = None) -> Output:
    """`hosts` has the host flags that were given."""
    most = max(options.workers) if options.workers else None
    reading = storage_bench.Reading(
        most, options.batch_size, options.duration, options.rate, options.skip_bad_images
    )
    if hosts and command:
        if options.loader != [loaders.SHARED] or options.decoder or options.python:
            raise UsageError("On hosts, data bench times only the storage. Remove the loader's flags.")
        return storage_bench.on_cluster(options.path, reading, hosts, command)
    if options.decoder and loaders.SHARED not in options.loader:
        raise UsageError("--decoder applies only to --loader trainmark. Remove it.")
    path = ensure_sample(print_note) if options.path.lower() == "sample" else images_path(options.path)
    with task_progress() as progress:
        split = check_data(path, progress).main
    split.require_usable(options.skip_bad_images, needs_labels=False)
    trials, rows = _plan_trials(options, split.index), []
    best: dict[str, Document] = {}  # by loader, its fastest row
    # First, since the loaders leave their images in a file server's cache.
    workers = max(trial.settings.workers for trial in trials)
    storage = storage_bench.on_this_host(split.index, reading, workers)
    for number, trial in enumerate(trials, 1):
        print_note(f"{number} of {len(trials)}: {trial.loader}, {counted(trial.settings.workers, 'worker')}")
        row = _measure(trial, options.rate)
        rows.append(row)
        best[trial.loader] = max(best.get(trial.loader, row), row, key=itemgetter("images_per_second"))
    document = best[options.loader[0]] | {
        "rate": options.rate,
        "data": split_document(split, is_deep=False),
        "loaders": list(best.values()),
        "measurements": rows,
        "storage": storage,
    }
    return Output(_text(split, document), document)


def _plan_trials(options: BenchOptions, index: Index) -> list[Trial]:
    counts = options.workers or _default_workers()
    batch = options.batch_size or max(32, 4 * max(counts))
    framework, python = options.framework, interpreter_for(options.framework, options.python)
    # Only the framework's own loader needs the framework, and only another interpreter has other decoders.
    is_probed = python or (framework != REFERENCE and loaders.FRAMEWORK in options.loader)
    modules = probe_environment(framework, python).host.modules if is_probed else None
    trials = []
    for loader in options.loader:
        require_loader(loader, loader in loaders.ON_GPU and bool(nvml.installed_gpus()), framework, modules)
        for workers in counts:
            settings = LoaderSettings(
                index_path=str(index.path),
                fingerprint=index.header.fingerprint,
                image_size=options.image_size,
                decoder=decoder_for(loader, options.decoder, framework, modules),
                workers=workers,
                prefetch=prefetch_for(loader, workers, None, _PREFETCH, framework),
                skip_bad_images=options.skip_bad_images,
            )
            _require_memory(settings, batch)
            images = _IMAGES_PER_WORKER * workers
            trials.append(Trial(loader, framework, settings, batch, images, options.duration, python))
    return trials


def _default_workers() -> list[int]:
    """Powers of two, and all the CPUs."""
    cpus = min(sum(map(len, usable_cores(os.sched_getaffinity(0)))), _MAX_DEFAULT_WORKERS)
    return sorted({cpus, *(2**power for power in range(cpus.bit_length()))})


def _require_memory(settings: LoaderSettings, batch: int) -> None:
    needed = (settings.prefetch + 1) * batch * 3 * settings.image_size**2 + settings.workers * _WORKER_BYTES
    if needed > 0.8 * (available := memory_bytes()[1]):
        raise UsageError(
            f"The loader would take {format_bytes(needed)} of the {format_bytes(available)} that is free. "
            "Lower --workers, --batch-size or --image-size."
        )


def _measure(trial: Trial, device_throughput: float) -> Document:
    """One row of the report, timed in a process of its own."""
    python, module = trial.python or sys.executable, "trainmark.worker.loader_trial"
    finished = subprocess.run(
        [python, "-m", module, json.dumps(to_json(trial))],
        env=os.environ | import_variables(trial.python),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    # Libraries print their own lines around ours.
    answers = [
        json.loads(line)["trial"] for line in finished.stdout.splitlines() if line.startswith('{"trial"')
    ]
    if not answers:
        reason = finished.stderr.strip().rpartition("\n")[2] or f"exit status {finished.returncode}"
        raise CheckFailure(
            f"The loader {trial.loader} failed ({reason}). Check its installation and the memory."
        )
    if "outcome" in answers[-1]:
        raise CheckFailure(answers[-1]["outcome"]["message"])
    timing = answers[-1]["timing"]
    return {
        "loader": trial.loader,
        "framework": trial.framework,
        "decoder": trial.settings.decoder,
        "workers": trial.settings.workers,
        "batch_size": trial.batch_size,
        "image_size": trial.settings.image_size,
        **timing,
        "cores_needed": math.ceil(device_throughput / timing["images_per_cpu_second"]),
    }


def _text(split: Split, document: Document) -> str:
    def column(key: str, show: Callable[[Any], str] = str) -> list[str]:
        return ["-" if row[key] is None else show(row[key]) for row in document["measurements"]]

    columns = {
        "loader": column("loader"),
        "decoder": column("decoder"),
        "workers": column("workers"),
        "images in\na pass": column("images", "{:,}".format),
        "images/s\nfirst pass": column("first_pass_images_per_second", format_throughput),
        "images/s\npage cache": column("images_per_second", format_throughput),
        "images/s\nper core": column("images_per_cpu_second", format_throughput),
    }
    if any(row["skipped_images"] for row in document["measurements"]):
        columns["skipped"] = column("skipped_images", "{:,}".format)
    verdicts = [
        f"{best['loader']}: {format_throughput(best['images_per_second'])} images/s with "
        f"{counted(best['workers'], 'worker')}. "
        f"A device that takes {document['rate']:,g} images/s needs {counted(best['cores_needed'], 'core')}."
        for best in document["loaders"]
    ]
    size_kb = split.index.size_bytes / len(split.index) / 1000
    heading = [
        f"Data      {location(split)} ({counted(len(split.index), 'image')} of {size_kb:,.0f} KB on average)",
        f"Batches   {document['batch_size']} random crops of {document['image_size']} px",
    ]
    storage = storage_bench.summary_lines(document["storage"], document["rate"])
    known = FRAMEWORKS[document["framework"]]
    if known.own_loader and loaders.FRAMEWORK in columns["loader"]:
        heading.append(f"Framework {known.title}, whose loader is {known.own_loader.name}")
    return "\n".join([*heading, "", *table(columns), "", *verdicts, "", *storage])
