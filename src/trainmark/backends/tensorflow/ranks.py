"""Joining the other ranks, with tf.distribute."""

import json
import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from trainmark.spec.job import Case
from trainmark.worker.rendezvous import exchange_addresses

# Gradients travel in packs, so that the first go while the backward pass computes the others.
_PACK_BYTES = 25 * 2**20


class Alone:
    """One rank. A subclass joins others."""

    def __init__(self, case: Case, rank: int) -> None:
        pass

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def sums(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """Only within `run`."""
        return tensors


class Distributed(Alone):
    """Each process is one replica, so its variables are plain ones and BatchNorm's stay its own."""

    def __init__(self, case: Case, rank: int) -> None:
        cluster = {"worker": exchange_addresses(rank, case.devices)}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})
        kinds = tf.distribute.experimental.CommunicationImplementation
        self._options = tf.distribute.experimental.CommunicationOptions(
            bytes_per_pack=_PACK_BYTES, implementation=kinds.NCCL if case.device_type == "gpu" else kinds.RING
        )
        self._strategy = tf.distribute.MultiWorkerMirroredStrategy(
            tf.distribute.cluster_resolver.TFConfigClusterResolver(), self._options
        )

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._strategy.run(function, arguments)

    def sums(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        return list(tf.distribute.get_replica_context().all_reduce("SUM", tensors, self._options))
