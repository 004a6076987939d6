"""Starting a loader by its name."""

import os

from trainmark.data.loaders.feed import Feed, FeedSettings
from trainmark.data.loaders.sampling import Sampler
from trainmark.data.loaders.shared import SharedLoader
from trainmark.spec import loaders
from trainmark.worker.backend import import_backend


def start_feed(loader: str, framework: str, settings: FeedSettings, sampler: Sampler) -> Feed:
    """Call it before importing a framework, which may bind this thread, and so its workers, to one core."""
    if loader == loaders.SHARED:
        return SharedLoader(settings, sampler)
    if loader == loaders.FRAMEWORK:
        cpus = os.sched_getaffinity(0)
        return import_backend(framework).create_loader(settings, sampler, cpus)

    from trainmark.data.loaders.dali import DaliLoader

    return DaliLoader(settings, sampler, on_gpu=loader == loaders.DALI_GPU)
