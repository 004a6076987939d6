"""The harness's connection to a pod's listener. The harness calls, so it may be behind NAT."""

import contextlib
import os
import shlex
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

from trainmark.launch.cluster.kubernetes.kubectl import last_words
from trainmark.launch.cluster.rendezvous import GREETING, AgentConnection, bootstrap_line, shut_down

# For the cluster's DNS to learn of the pod, and the listener to start.
_DIRECT_TIMEOUT_S = 10.0
_EXIT_TIMEOUT_S = 2.0


class PodConnection:
    """Inside the cluster it goes to the pod's name in the Service, and else through `kubectl exec`."""

    def __init__(
        self,
        address: tuple[str, int],
        kubectl_exec: list[str],
        relay: list[str],
        token: str,
        attach: Callable[[AgentConnection], None],
        explain: Callable[[], str | None],
    ) -> None:
        """`explain` says how the pod has ended, if it has."""
        self.command = shlex.join(kubectl_exec)
        self._explain, self._error, self._is_stopped = explain, "", False
        self._socket: socket.socket | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (`stop` closes it)
        self._lock = threading.Lock()
        arguments = [address, [*kubectl_exec, "--", *relay], token.encode(), attach]
        self._thread = threading.Thread(target=self._connect, args=arguments, daemon=True)
        self._thread.start()

    @property
    def has_exited(self) -> bool:
        """Whether the attempt to connect is over."""
        return not self._thread.is_alive()

    def last_output(self) -> str:
        return self._explain() or self.complaint()

    def complaint(self) -> str:
        """That of kubectl, or of the handshake."""
        with self._lock:
            if self._process and not self._is_stopped:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(_EXIT_TIMEOUT_S)
                self._errors.seek(0)
                self._error = last_words(self._errors.read().decode(errors="replace")) or self._error
            return self._error

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            self._errors.close()
            if self._socket:
                shut_down(self._socket)
            if self._process:
                self._process.kill()
                self._process.wait()

    def _connect(
        self,
        address: tuple[str, int],
        command: list[str],
        token: bytes,
        attach: Callable[[AgentConnection], None],
    ) -> None:
        try:
            direct = _call(address) if "KUBERNETES_SERVICE_HOST" in os.environ else None
            with self._lock:
                if self._is_stopped:
                    return
                self._socket = link = direct or self._through(command)
            if direct:
                self.command = f"# connected to {address[0]}:{address[1]}"
            reader, writer = (Connection(os.dup(link.fileno())) for _ in range(2))
            _skip_greeting(link)
            answer_challenge(reader, token)
            deliver_challenge(reader, token)
            link.sendall(f"{bootstrap_line([])}\n".encode())
            _skip_greeting(link)
            attach(AgentConnection(reader, writer, self.stop))
        except (AuthenticationError, AssertionError, OSError, EOFError, ValueError) as error:
            self._error = str(error)

    def _through(self, command: list[str]) -> socket.socket:
        """kubectl ends when our end closes, so also when the harness is killed."""
        ours, its = socket.socketpair()
        with its:
            self._process = subprocess.Popen(
                command, stdin=its.fileno(), stdout=its.fileno(), stderr=self._errors, start_new_session=True
            )
        return ours


def _call(address: tuple[str, int]) -> socket.socket | None:
    deadline = time.monotonic() + _DIRECT_TIMEOUT_S
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            link = socket.create_connection(address, _DIRECT_TIMEOUT_S / 3)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.setblocking(True)
            return link
        time.sleep(0.25)
    return None


def _skip_greeting(link: socket.socket) -> None:
    received = b""
    while not received.endswith(GREETING):
        if not (byte := link.recv(1)):
            raise EOFError("the connection closed")
        received = received[-len(GREETING) :] + byte
