"""Weights in a form that no framework owns."""

import hashlib

import numpy as np

from trainmark.spec.workload import Workload, initial_distribution
from trainmark.worker.backend import Weights


def initial_weights(workload: Workload, seed: int) -> Weights:
    draws = np.random.default_rng(seed)
    weights = {}
    for parameter in workload.parameters():
        mean, deviation = map(np.float32, initial_distribution(parameter))
        weights[parameter.name] = mean + deviation * draws.standard_normal(parameter.shape, np.float32)
    return weights


def weights_digest(workload: Workload, weights: Weights) -> str:
    """Covers the parameters only, since BatchNorm's statistics are each device's own."""
    digest = hashlib.sha256()
    for parameter in workload.parameters():
        digest.update(weights[parameter.name].tobytes())
    return digest.hexdigest()[:16]
