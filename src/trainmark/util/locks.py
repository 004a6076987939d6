"""Keeping two commands from writing to one folder."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from trainmark.util.errors import UsageError

_POLL_S = 0.2


@contextlib.contextmanager
def locked(folder: Path, remedy: str) -> Iterator[int]:
    """Yields the folder's descriptor."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another trainmark is writing to {folder}. {remedy}") from None
        except OSError:
            pass  # NFS and some cluster file systems cannot lock a folder
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def waiting_for(lock: Path, on_wait: Callable[[], None]) -> Iterator[bool]:
    """Takes turns with other processes. Yields False where the file system cannot lock a file."""
    with lock.open("ab") as file:
        is_locked = None
        while is_locked is None:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_locked = True
            except BlockingIOError:
                on_wait()
                time.sleep(_POLL_S)
            except OSError:
                is_locked = False
        yield is_locked
