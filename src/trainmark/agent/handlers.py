"""The requests that an agent answers. The harness sends them with `RemoteHost.ask`."""

import contextlib
import itertools
import random
import socket
import threading
import time
import traceback
import typing
from collections.abc import Callable
from typing import Any

from trainmark.agent.dcgm import diagnose
from trainmark.agent.facts import find_facts
from trainmark.agent.hardware import Hardware
from trainmark.data.cold_reads import ColdReader, ColdReads, ReadTrial
from trainmark.launch.cluster.protocol import Message, Progress, Reply, Request
from trainmark.launch.cluster.rendezvous import shut_down
from trainmark.launch.interpreters import interpreter_for
from trainmark.launch.probing import describe_model, probe_environment
from trainmark.plan.host_data import DataQuery, query_data
from trainmark.spec.cluster import Facts
from trainmark.spec.health import DcgmOutput, HealthSnapshot
from trainmark.spec.inventory import HostInventory
from trainmark.spec.models import Description, ModelQuery
from trainmark.util.errors import CheckFailure, UsageError
from trainmark.util.files import from_json, to_json
from trainmark.util.messages import with_templates

# Below the ephemeral range, where an outgoing connection could take a rank's port before the rank binds it.
_RANK_PORTS = range(20_000, 32_768)
_CONNECT_TIMEOUT_S = 4.0
_DRAIN_TIMEOUT_S = 60.0
_BLOCK = bytes(2**20)


class Handlers:
    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send
        self._server: socket.socket | None = None
        self._hardware = Hardware()
        self._reader: ColdReader | None = None

    def reply_to(self, request: Request) -> None:
        """Calls the method that the request names, with arguments of its annotated types."""
        try:
            method = getattr(self, request.method)
            types = typing.get_type_hints(method)
            arguments = {name: from_json(types[name], value) for name, value in request.arguments.items()}
            reply = Reply(request.serial, method(**arguments))
        except (UsageError, CheckFailure, OSError) as error:
            reply = Reply(request.serial, error=str(error), is_usage_error=isinstance(error, UsageError))
        except Exception as error:
            traceback.print_exc()
            reply = Reply(request.serial, error=f"{type(error).__name__}: {error}")
        self._send(reply)

    def facts(self) -> Facts:
        return find_facts()

    def inventory(self) -> HostInventory:
        return self._hardware.inventory()

    def health(self) -> HealthSnapshot:
        return self._hardware.health()

    def dcgm(self, level: int, limit_s: float) -> DcgmOutput:
        return diagnose(level, limit_s)

    def probe(self, framework: str, named: str | None) -> dict[str, Any]:
        python = interpreter_for(framework, named)
        return {"python": python, "environment": probe_environment(framework, python)}

    def model(self, asked: ModelQuery) -> Description:
        return describe_model(asked)

    def data(self, asked: DataQuery, tells: bool) -> dict[str, Any]:
        found = query_data(asked, lambda text: self._send(Progress(text)) if tells else None)
        return with_templates(to_json(found))  # so that its warnings can be translated

    def prepare_reads(self, trial: ReadTrial) -> None:
        if self._reader:
            self._reader.close()
        self._reader = ColdReader(trial)

    def cold_reads(self) -> ColdReads:
        assert self._reader
        return self._reader.read()

    def spin(self, seconds: float) -> float:
        """Iterations of a busy loop per second, which a CPU quota, contention or a low clock all reduce."""
        began, iterations = time.perf_counter(), 0
        while (elapsed_s := time.perf_counter() - began) < seconds:
            iterations += 1
        return iterations / elapsed_s

    def ports(self, count: int, first: int | None) -> list[int]:
        """Free TCP ports: consecutive ones from `first`, or else random ones."""
        if not first:
            shuffled = random.sample(_RANK_PORTS, len(_RANK_PORTS))
            return list(itertools.islice(filter(_is_free, shuffled), count))
        ports = list(range(first, first + count))
        if taken := next(itertools.filterfalse(_is_free, ports), None):
            raise CheckFailure(f"Port {taken} is not free. Give another --port")
        return ports

    def listen(self, address: str | None) -> int:
        """Accepts other hosts' `stream` until the next call. Returns the port."""
        if self._server:
            shut_down(self._server)
        self._server = socket.create_server((address, 0)) if address else None
        if self._server is None:
            return 0
        threading.Thread(target=_discard_streams, args=[self._server], daemon=True).start()
        return int(self._server.getsockname()[1])

    def stream(self, address: str, port: int, seconds: float) -> float:
        """The bandwidth of one TCP stream in bytes/s, timed until the other end has received it all."""
        with socket.create_connection((address, port), _CONNECT_TIMEOUT_S) as connection:
            if not seconds:
                return 0.0
            connection.settimeout(_DRAIN_TIMEOUT_S)
            began, sent = time.perf_counter(), 0
            while time.perf_counter() - began < seconds:
                sent += connection.send(_BLOCK)
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)
            return sent / (time.perf_counter() - began)


def _discard_streams(server: socket.socket) -> None:
    block = bytearray(len(_BLOCK))
    while server.fileno() >= 0:
        with contextlib.suppress(OSError), server.accept()[0] as connection:
            connection.settimeout(_CONNECT_TIMEOUT_S)
            while connection.recv_into(block):
                pass


def _is_free(port: int) -> bool:
    with contextlib.suppress(OSError, OverflowError), socket.socket() as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as the frameworks' servers do
        trial.bind(("", port))
        return True
    return False
