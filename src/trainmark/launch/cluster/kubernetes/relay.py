"""What `kubectl exec` runs in a pod. It joins standard input and output to the pod's listener."""

import os
import socket
import sys
import threading
import time


def copy(source: int, target: int) -> None:
    try:
        for block in iter(lambda: os.read(source, 2**18), b""):
            while block:
                block = block[os.write(target, block) :]
    finally:
        os._exit(0)


def main(port: int) -> None:
    for _ in range(300):
        listener = socket.socket()
        if not listener.connect_ex(("127.0.0.1", port)):
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=copy, args=[0, listener.fileno()]).start()
            copy(listener.fileno(), 1)
        time.sleep(0.1)
    sys.exit("trainmark: Nothing listens in this pod.")


if __name__ == "__main__":
    main(int(sys.argv[1]))
