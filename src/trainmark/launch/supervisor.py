"""Running one job to its end, whatever that end is."""

import contextlib
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from trainmark.launch.local import local_command
from trainmark.launch.processes import ProcessTree
from trainmark.launch.watch import Phase, RankState, find_hang, name_ranks
from trainmark.spec.errors import is_disk_full
from trainmark.spec.events import EventReader, events_path
from trainmark.spec.job import Job
from trainmark.spec.outcome import DISK_FULL_EXIT_STATUS, INTERRUPTED, OK, OUT_OF_MEMORY, Outcome
from trainmark.spec.units import format_bytes

_POLL_S = 0.1
# When one rank fails, the others fail of it. This long, the supervisor listens for the first cause.
_GRACE_S = 1.0
_EXIT_PATIENCE_S = 10.0
# Slurm and Kubernetes kill a job 30 s after their SIGTERM.
_CHECKPOINT_PATIENCE_S = 25.0
# A signal to a process group may arrive twice. A later one means that the user will not wait.
_ECHO_S = 1.0
_INTERRUPTION = Outcome.failure(INTERRUPTED, "The run was interrupted")
# Errors that may only follow from another rank's, the likeliest first cause first.
_SECOND_HAND_CODES = ("error", "rank_died", "lost_peer")


def run_job(job: Job, run_folder: Path, show: Callable[[list[RankState]], None]) -> Outcome:
    """The job file is already in `run_folder`. No process of the launch outlives this call."""
    scratch = Path(tempfile.mkdtemp(prefix="trainmark-"))
    with _noting_interruptions() as interruptions:
        tree = ProcessTree(local_command(job, run_folder, scratch), run_folder, scratch)
        try:
            outcome = _Supervisor(job, run_folder, tree, interruptions).watch(show)
        finally:
            tree.stop()
    if interruptions and outcome.status != INTERRUPTED:  # in its last moments, and the sweep must stop
        return _INTERRUPTION
    return outcome


@contextlib.contextmanager
def _noting_interruptions() -> Iterator[list[float]]:
    """The times of the signals that would have raised KeyboardInterrupt, which could strike anywhere."""
    times: list[float] = []
    numbers = [
        number for number in signal.valid_signals() if signal.getsignal(number) is signal.default_int_handler
    ]
    for number in numbers:
        signal.signal(number, lambda *_: times.append(time.monotonic()))
    try:
        yield times
    finally:
        for number in numbers:
            signal.signal(number, signal.default_int_handler)


class _Supervisor:
    def __init__(self, job: Job, run_folder: Path, tree: ProcessTree, interruptions: list[float]) -> None:
        self._job, self._folder, self._tree = job, run_folder, tree
        now = time.monotonic()
        self._states = [RankState(rank, now, now) for rank in range(job.case.devices)]
        self._readers = [EventReader(events_path(run_folder, state.rank)) for state in self._states]
        # In the order of their deaths, each with its exit status where that could be seen.
        self._dead: dict[int, int | None] = {}
        self._interruptions, self._has_asked_to_stop = interruptions, False

    def watch(self, show: Callable[[list[RankState]], None]) -> Outcome:
        while True:
            launcher_ended = self._tree.launcher_status() is not None
            self._look()
            show(self._states)
            if all(state.phase is Phase.DONE for state in self._states):
                return self._success()
            if launcher_ended or self._dead or any(state.error for state in self._states):
                return self._failure()
            if self._interruptions and not self._awaits_checkpoint():
                return _INTERRUPTION
            if outcome := self._over_budget() or self._hang():
                return outcome
            time.sleep(_POLL_S)

    def _awaits_checkpoint(self) -> bool:
        first, *_ = self._interruptions
        is_training = self._job.keeping and all(state.phase >= Phase.MEASURING for state in self._states)
        if not is_training or self._interruptions[-1] - first > _ECHO_S:
            return False
        if not self._has_asked_to_stop:
            self._has_asked_to_stop = True
            for state in self._states:
                self._tree.ask_to_stop(state.pid or 0)
        return time.monotonic() - first < _CHECKPOINT_PATIENCE_S

    def _look(self) -> None:
        # Deaths first, so that a dead rank's last events are read before it is judged.
        gone = [state for state in self._states if state.pid and not self._tree.is_alive(state.pid)]
        phases = [min(state.phase, Phase.WARMING_UP) for state in self._states]
        for state, reader in zip(self._states, self._readers, strict=True):
            for event in reader.new_events():
                state.take(event, time.monotonic())
        if phases != [min(state.phase, Phase.WARMING_UP) for state in self._states]:
            self._tree.find_members()
        for state in gone:
            if state.pid and state.phase < Phase.DONE and not state.error and not self._dead.get(state.rank):
                self._dead[state.rank] = self._tree.zombie_status(state.pid)

    def _success(self) -> Outcome:
        deadline = time.monotonic() + _EXIT_PATIENCE_S
        while time.monotonic() < deadline and any(
            self._tree.is_alive(rank.pid or 0) for rank in self._states
        ):
            time.sleep(_POLL_S / 2)
        if strays := [
            state for state in self._states if state.weights_digest != self._states[0].weights_digest
        ]:
            return Outcome.failure(
                "ranks_diverged", f"{name_ranks(strays)} ended with other weights than rank 0"
            )
        if not self._states[0].has_finished:
            return Outcome.failure(INTERRUPTED, "The run was stopped, and has saved a checkpoint")
        return Outcome(OK)

    def _over_budget(self) -> Outcome | None:
        job = self._job
        if job.case.device_type != "cpu" or self._tree.memory_bytes() <= job.memory_budget_bytes:
            return None
        budget = format_bytes(job.memory_budget_bytes)
        return Outcome.failure(
            OUT_OF_MEMORY, f"Batch {job.batch_size} needs more than the memory budget of {budget}"
        )

    def _hang(self) -> Outcome | None:
        outcome = find_hang(self._job, self._states, time.monotonic())
        if outcome:
            for state in self._states:
                self._tree.ask_for_stack(state.pid or 0)
            time.sleep(_GRACE_S / 2)
        return outcome

    def _failure(self) -> Outcome:
        deadline = time.monotonic() + _GRACE_S
        while not (outcome := self._reported_cause()) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
            self._look()
        return outcome or self._inferred_cause()

    def _reported_cause(self) -> Outcome | None:
        for state in self._states:
            if state.error and state.error[0] not in _SECOND_HAND_CODES:
                code, message = state.error
                return Outcome.failure(code, f"Rank {state.rank}: {message}" if self._states[1:] else message)
        return None

    def _inferred_cause(self) -> Outcome:
        launcher_status = self._tree.launcher_status()
        first_dead, status = next(iter(self._dead.items()), (None, None))
        if len(self._states) == 1:  # the rank is the launcher
            status = status or launcher_status
        if status == DISK_FULL_EXIT_STATUS or _refuses_writes(self._folder):
            return Outcome.failure("disk_full", f"The disk that holds {self._folder} is full")
        if first_dead is not None:
            if status in (None, 128 + signal.SIGKILL) and self._tree.kernel_killed_for_memory():
                return Outcome.failure(
                    OUT_OF_MEMORY, f"The kernel killed rank {first_dead} for lack of memory"
                )
            return Outcome.failure("rank_died", f"Rank {first_dead} died{_describe_status(status)}")
        if reported := [(state.rank, *state.error) for state in self._states if state.error]:
            rank, code, message = min(reported, key=lambda error: _SECOND_HAND_CODES.index(error[1]))
            return Outcome.failure(code, f"Rank {rank} failed. {message}")
        return Outcome.failure("launch_failed", f"The launcher ended{_describe_status(launcher_status)}")


def _refuses_writes(folder: Path) -> bool:
    try:
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(bytes(2**16))
    except OSError as error:
        return is_disk_full(error)
    return False


def _describe_status(status: int | None) -> str:
    if status is None:
        return ""
    with contextlib.suppress(ValueError):
        return f" of {signal.Signals(status - 128 if status >= 0 else -status).name}"
    return f" with exit status {status}"
