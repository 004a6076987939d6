"""Where generated data and indexes are kept between invocations."""

import os
from pathlib import Path

from trainmark.spec.errors import UsageError


def cache_folder() -> Path:
    if chosen := os.environ.get("TRAINMARK_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "trainmark"


def cache_error(error: OSError) -> UsageError:
    return UsageError(
        f"Cannot write to the cache in {cache_folder()}: {error.strerror}. "
        "Set TRAINMARK_CACHE to a writable folder with 200 MB free."
    )
