"""The harness's handle on one host's agent."""

import itertools
import os
import re
import time
from collections.abc import Callable
from typing import Any, Protocol

from trainmark.launch import clock
from trainmark.launch.cluster import protocol
from trainmark.launch.cluster.channel import Channel
from trainmark.launch.cluster.rendezvous import AgentConnection, zipped_package
from trainmark.util.errors import CheckFailure, UsageError
from trainmark.util.messages import msg
from trainmark.util.units import format_duration

# Settings of libraries, and none that describe this host, such as its paths or its visible devices.
_FORWARDED = re.compile(
    r"(NCCL|GLOO|UCX|FI|HCCL|HOROVOD|OMPI_MCA|TORCH|TORCHINDUCTOR|PYTORCH|TF|XLA|JAX|MS|FLAGS|OMP|ONEDNN)_\w+"
    r"|TRAINMARK_(HOME|CACHE)"
)
_SECRET = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|_KEY|^TF_VAR_")
# An agent's first start compiles trainmark, and imports NumPy from what may be a slow network disk.
_START_TIMEOUT_S = 120.0
# Heartbeats go on while a driver or a mount blocks an agent's work, so replies have a timeout of their own.
REPLY_TIMEOUT_S = 90.0


class HostLost(Exception):
    """Its text is a clause that says how."""


class Launcher(Protocol):
    """What started a host's agent."""

    command: str

    @property
    def has_exited(self) -> bool: ...

    def last_output(self) -> str: ...


class RemoteHost:
    def __init__(self, name: str, timeout_s: float, announce: Callable[[str], None]) -> None:
        self.name, self._timeout_s, self._announce = name, timeout_s, announce
        self.launcher: Launcher | None = None
        self.channel: Channel | None = None
        self.error: str | None = msg("it was not started")  # why it cannot be used, as a clause
        self.is_at_fault = (
            True  # for not starting, as far as is known; a bad image or a quota is not its fault
        )
        # By the first host's path of an index, or its name of a runtime, this host's index or interpreter.
        self.own_paths: dict[str, str | None] = {}
        self.new_address: str | None = None  # of a restarted container, in place of the planned one
        self.on_run_message: Callable[[protocol.Message], None] | None = None
        self.last_run_message_at = 0.0
        self._close_connection: Callable[[], None] = lambda: None
        self._replies: dict[int, protocol.Reply] = {}  # by serial, until they are waited for
        self._serials, self._has_started = itertools.count(), False

    def attach(self, connection: AgentConnection) -> None:
        """Sends a new agent the package and its settings."""
        connection.writer.send_bytes(zipped_package())
        self._close_connection, self._has_started = connection.close, False
        channel = Channel(connection.reader, connection.writer, self._handle)
        variables = {
            name: value
            for name, value in os.environ.items()
            if _FORWARDED.fullmatch(name) and not _SECRET.search(name)
        }
        channel.send(protocol.Configure(variables, self._timeout_s))
        self.channel, self.error = channel, None

    def failure(self) -> str | None:
        """`error`, after a check for a closed channel and for missed heartbeats."""
        if (channel := self.channel) and not self.error:
            if channel.closed_at:
                output = self.launcher.last_output() if self.launcher else ""
                self.error = msg("its connection closed{}", msg(" ({})", output) if output else "")
            elif channel.silent_s() > (self._timeout_s if self._has_started else _START_TIMEOUT_S):
                self.error = msg("it was silent for {}", format_duration(channel.silent_s()))
        return self.error

    @property
    def lost_at(self) -> float:
        return (self.channel.closed_at or self.channel.heard_at) if self.channel else 0.0

    def send(self, message: protocol.Message) -> None:
        if self.channel:
            self.channel.send(message)

    def ask(
        self, method: str, timeout_s: float | None = REPLY_TIMEOUT_S, **arguments: Any
    ) -> Callable[[], Any]:
        """Calls a method of the agent's `Handlers`. Returns a function that waits for the reply, as JSON.

        That raises HostLost, or the handler's error. With no timeout it waits for ever, and says so at times.
        """
        serial, sent_at = next(self._serials), clock.now()
        self.send(protocol.Request(serial, method, arguments))

        def wait() -> Any:
            remind_at = clock.now() + REPLY_TIMEOUT_S
            while not (reply := self._replies.pop(serial, None)):
                if timeout_s and clock.now() - sent_at > timeout_s:
                    self.time_out(timeout_s)
                elif not timeout_s and clock.now() > remind_at:
                    remind_at += REPLY_TIMEOUT_S
                    self._announce(f"Still waiting for the {method} of {self.name}")
                if failure := self.failure():
                    raise HostLost(failure)
                time.sleep(0.02)
            if reply.error is not None:
                raise (UsageError if reply.is_usage_error else CheckFailure)(reply.error)
            return reply.value

        return wait

    def time_out(self, waited_s: float) -> None:
        self.error = self.error or msg(
            "it gave no answer in {}, as when a GPU's driver or a mount is stuck", format_duration(waited_s)
        )

    def shut_down(self, exit_status: int) -> None:
        if self.channel:
            self.channel.send(protocol.Shutdown(exit_status))
            self.channel.close()

    def disconnect(self, deadline: float = 0.0) -> None:
        """An agent that was told to shut down has until the deadline to exit by itself."""
        while self.channel and not (self.channel.closed_at or self.failure()) and time.monotonic() < deadline:
            time.sleep(0.02)
        self.error = self.error or msg("it was disconnected")
        if self.channel:
            self.channel.close()
            self._close_connection()
        self.channel = None

    def _handle(self, message: protocol.Message) -> None:
        self._has_started = True
        match message:
            case protocol.Reply(serial):
                self._replies[serial] = message
            case protocol.Progress(text):
                self._announce(f"{self.name}: {text}")
            case _ if not isinstance(message, protocol.Heartbeat) and (handle := self.on_run_message):
                self.last_run_message_at = clock.now()
                handle(message)
