"""Adding to a result folder. Nothing in it is ever rewritten."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from trainmark.results import reading
from trainmark.results.record import Invocation, ResultRecord, RunRecord, Sweep
from trainmark.results.resuming import check_resumable
from trainmark.spec.job import FIT, JOB_FILE, Case, Job
from trainmark.spec.machine import Environment
from trainmark.spec.outcome import Outcome
from trainmark.util.errors import UsageError, is_disk_full
from trainmark.util.files import write_record, write_whole
from trainmark.util.locks import locked

T = TypeVar("T")

DEFAULT_PARENT = Path("trainmark-results")


class Store:
    def __init__(self, folder: Path, cases: list[Case], invocation: Invocation) -> None:
        stored = read_resumable(folder, cases, invocation.environment, invocation.environments)
        if stored is None:
            write_record(folder / reading.RESULT_FILE, Sweep(cases))
        self.result = stored or ResultRecord(folder, cases, [], [])
        self._invocation_folder = add_numbered(folder / reading.INVOCATIONS)
        write_record(self._invocation_folder / reading.INVOCATION_FILE, invocation)
        self.result.invocations.append(invocation)

    def begin_run(self, job: Job) -> Path:
        trial = f"-fit{job.batch_size}" if job.purpose == FIT else ""
        folder = add_numbered(self.result.folder / reading.RUNS, f"-case{job.case_index + 1}{trial}")
        write_record(folder / JOB_FILE, job)
        return folder

    def end_run(self, folder: Path, job: Job, outcome: Outcome) -> RunRecord:
        try:
            write_record(folder / reading.OUTCOME_FILE, outcome)
            run = reading.read_run(folder)
        except OSError as error:
            if not is_disk_full(error):
                raise
            run = RunRecord(folder, job, Outcome.disk_full(folder), [])
        self.result.runs.append(run)
        return run

    def save_summary(self, document: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # it can be derived again, and the table must still be shown
            content = json.dumps(document, indent=2) + "\n"
            write_whole(self._invocation_folder / reading.SUMMARY_FILE, content.encode())


def read_resumable(
    folder: Path,
    cases: list[Case],
    environment: Environment,
    environments: dict[str, Environment] | None = None,
) -> ResultRecord | None:
    """What `folder` already holds of this sweep. Raises if it holds anything else."""
    if (folder / reading.RESULT_FILE).exists():
        stored = reading.read_result(folder)
        check_resumable(stored, cases, environment, environments)
        return stored
    require_empty(folder)
    return None


def require_empty(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file. Give --out a new or empty folder.")
    if any(not entry.name.startswith((".", "lost+found")) for entry in folder.glob("*")):
        raise UsageError(f"{folder} holds other files and no result. Give --out a new or empty folder.")


def open_store(out: Path | None, cases: list[Case], invocation: Invocation) -> AbstractContextManager[Store]:
    return writable_folder(out, lambda folder: Store(folder, cases, invocation))


@contextlib.contextmanager
def writable_folder(out: Path | None, make_store: Callable[[Path], T]) -> Iterator[T]:
    """A store in that folder or in a new one, which is locked meanwhile."""
    with contextlib.ExitStack() as stack:
        try:
            folder = out or _new_default_folder()
            if not folder.exists():
                folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder, "Wait for it, or change --out."))
            store = make_store(folder)
        except OSError as error:
            if is_disk_full(error):
                raise
            raise UsageError(
                f"Cannot write results to {out or DEFAULT_PARENT}: {error.strerror}. "
                "Give --out a writable folder."
            ) from error
        yield store


def _new_default_folder() -> Path:
    stamp = datetime.now().strftime("%Y-%m-%d-%H%M%S")
    DEFAULT_PARENT.mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        folder = DEFAULT_PARENT / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def add_numbered(parent: Path, suffix: str = "") -> Path:
    parent.mkdir(exist_ok=True)
    number = 1 + max(map(reading.serial_number, parent.iterdir()), default=0)
    folder = parent / f"{number:03}{suffix}"
    folder.mkdir()
    return folder
