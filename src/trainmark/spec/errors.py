"""Errors that reach the user as a message, without a traceback."""

import difflib
import errno
from collections.abc import Iterable


class UsageError(Exception):
    """Wrong usage or unreadable input. The message names the cause and the remedy."""


class CheckFailure(Exception):
    """A data set is broken. The message names the cause and the remedy."""


class RunFailure(Exception):
    """Ends a run for a known cause. `code` is a key of `spec.outcome.REMEDIES`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def nearest(word: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word.lower(), known, n=1)), None)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else all of them."""
    choices = list(known)
    match = nearest(word, choices)
    return f"Did you mean {match}?" if match else f"Choose from: {', '.join(choices)}."


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
