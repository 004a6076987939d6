"""A pod's command. It waits for a caller who knows the token, and then becomes the agent."""

import contextlib
import os
import queue
import socket
import sys
import threading
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge


def main(port: int, wait_s: float) -> None:
    token = os.environ.pop("TRAINMARK_TOKEN", "").encode()
    if not token:
        sys.exit("trainmark: The token is empty.")
    proven: queue.Queue[Connection] = queue.Queue()
    server = socket.socket()
    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    server.bind(("", port))
    server.listen()

    def check(client: socket.socket) -> None:
        with contextlib.suppress(AuthenticationError, AssertionError, OSError, EOFError):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client.sendall(b"\0trainmark agent\0")
            connection = Connection(client.detach())
            deliver_challenge(connection, token)
            answer_challenge(connection, token)
            proven.put(connection)

    def accept() -> None:
        while True:  # a thread each, so that a silent caller holds up no other
            threading.Thread(target=check, args=[server.accept()[0]], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    try:
        harness = proven.get(timeout=wait_s)
    except queue.Empty:
        sys.exit("trainmark: The harness did not call this pod.")
    os.dup2(harness.fileno(), 0)
    os.dup2(harness.fileno(), 1)
    os.execv(sys.executable, [sys.executable, "-c", "exec(input())"])


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
