"""Joining the other processes in one mesh, with a device from each."""

import os

import jax
import numpy as np
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax
from jax.sharding import Mesh

from trainmark.spec.job import Case
from trainmark.worker.rendezvous import exchange_addresses, local_rank

AXIS = "ranks"
# The supervisor finds hangs.
_NO_TIMEOUT_S = 86_400


def join_mesh(case: Case, rank: int) -> Mesh:
    if case.devices > 1:
        coordinator = exchange_addresses(rank, case.devices)[0]
        jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
        jax.distributed.initialize(
            coordinator_address=coordinator,
            coordinator_bind_address=coordinator,
            num_processes=case.devices,
            process_id=rank,
            local_device_ids=[local_rank(rank)] if case.device_type == "gpu" else None,
            cluster_detection_method="deactivate",
            initialization_timeout=_NO_TIMEOUT_S,
            heartbeat_timeout_seconds=_NO_TIMEOUT_S,
        )
        _hold_gloo_to(os.environ["GLOO_SOCKET_IFNAME"])
    devices = sorted(jax.devices(case.device_type), key=lambda device: device.process_index)
    return Mesh(np.array(devices[: case.devices]), (AXIS,))


def _hold_gloo_to(interface: str) -> None:
    """JAX has no setting for it, and Gloo would advertise whatever the host's name resolves to."""

    def client() -> object:
        gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, interface=interface)
        return xla_bridge.make_cpu_client(gloo)

    xla_bridge.register_backend_factory("cpu", client, priority=0, fail_quietly=False)
