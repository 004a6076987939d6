"""Following a run through its ranks' events, and telling when it hangs."""

from dataclasses import dataclass, field
from enum import IntEnum

from trainmark.spec import events
from trainmark.spec.cluster import name_some
from trainmark.spec.events import COMPUTING, HEARTBEAT_S, WAITING_FOR_DATA, WAITING_FOR_PEERS, Event
from trainmark.spec.history import History, LogInterval, TrainingState
from trainmark.spec.job import Job
from trainmark.spec.outcome import Outcome, as_sentence
from trainmark.spec.tuning import Choice
from trainmark.util.messages import msg
from trainmark.util.units import format_duration

DEFAULT_HANG_S = 30.0
HANG_STEPS = 10
# How many times longer a rank may take to start (or evaluate, or save), and to compile.
STARTING_FACTOR = 20
COMPILING_FACTOR = 60
SHORTEST_START_S = 60.0
# CUDA graphs are recorded in the steps after the first.
_COMPILING_STEPS = 3
_SILENT = "not responding"
_MOST_SUSPECT_FIRST = (_SILENT, WAITING_FOR_DATA, COMPUTING, WAITING_FOR_PEERS)


class Phase(IntEnum):
    LAUNCHING = 0
    STARTING = 1
    WARMING_UP = 2
    MEASURING = 3
    FINISHING = 4
    DONE = 5


@dataclass
class RankState:
    rank: int
    progressed_at: float  # by the harness's clock, as is heard_at
    heard_at: float
    phase: Phase = Phase.LAUNCHING
    activity: str = COMPUTING
    steps: int = 0
    last_step_s: float = 0.0
    loss: float | None = None
    window_steps: int = 0
    window_s: float = 0.0
    error: tuple[str, str] | None = None  # code and message
    weights_digest: str | None = None
    has_finished: bool = True  # unless it ended at a checkpoint
    history: History = field(default_factory=History)  # rank 0's
    is_saving: bool = False
    evaluated: float | None = None  # the share, while it evaluates
    tried: list[str] = field(default_factory=list)  # the fast paths of a check so far
    is_compiling: bool = False  # whether the last of them may be
    choice: Choice | None = None
    stopped_at: float | None = None  # since when a signal holds it, or one of its children

    def take(self, event: Event, now: float) -> None:
        self.heard_at = now
        if self.rank == 0:
            self.history.take(event)
        match event:
            case events.Heartbeat():
                self.activity = event.activity
            case events.RankFailed():
                self.error = event.code, as_sentence(event.message)
            case Choice():
                self.choice = event
            case _ if self._advance(event):
                self.progressed_at = now

    def _advance(self, event: Event) -> bool:
        """Whether the event shows progress. A hung rank still sends others, such as GPU samples."""
        match event:
            case events.Step():
                self.steps, self.last_step_s, self.loss = event.step, event.step_s, event.loss
                if self.phase is Phase.MEASURING:
                    self.window_steps += 1
                    self.window_s += event.step_s
            case LogInterval():
                self.steps, self.last_step_s = event.batch, event.step_s / event.batches
                self.loss, self.evaluated, self.is_saving = event.loss, None, False
            case events.RankStarted():
                self.phase = Phase.STARTING
            case events.RankReady():
                self.phase = Phase.WARMING_UP
            case events.WindowOpened() | TrainingState():
                self.phase = Phase.MEASURING
            case events.WindowClosed():
                self.phase = Phase.FINISHING
            case events.RankEnded():
                self.phase = Phase.DONE
                self.weights_digest, self.has_finished = event.weights_digest, event.finished
            case events.EvalProgress():
                self.evaluated, self.is_saving = event.done / event.steps, False
            case events.CheckpointStarted():
                self.evaluated, self.is_saving = None, True
            case events.CandidateStarted():
                self.tried.append(event.name)
                self.is_compiling = event.compiles
            case events.CandidateTimed():
                self.last_step_s = max(self.last_step_s, event.seconds)
            case events.HardwareReading():
                self.steps += 1
            case _:
                return False
        return True


def timeout_s(job: Job, state: RankState) -> float:
    """How long a rank may go without progress."""
    base = job.hang_timeout_s or DEFAULT_HANG_S
    if job.test and state.steps:  # it has no step's time to go by
        return job.hang_timeout_s or STARTING_FACTOR * base
    if state.tried:  # no shorter than the default, since a fast path may first have to be built
        base = max(base, DEFAULT_HANG_S)
        return STARTING_FACTOR * base if state.is_compiling else max(base, HANG_STEPS * state.last_step_s)
    if job.case.compiles and state.phase >= Phase.WARMING_UP and state.steps < _COMPILING_STEPS:
        return COMPILING_FACTOR * max(base, SHORTEST_START_S / STARTING_FACTOR)
    if state.steps == 0 or state.is_saving or state.evaluated is not None:
        return max(STARTING_FACTOR * base, SHORTEST_START_S)
    return job.hang_timeout_s or max(DEFAULT_HANG_S, HANG_STEPS * state.last_step_s)


def find_hang(job: Job, states: list[RankState], now: float) -> Outcome | None:
    """One stuck rank stalls them all, so the blame goes to those that are not merely waiting."""
    running = [state for state in states if state.phase < Phase.DONE]
    # Starting and evaluating may take long, but not for a process that is stopped.
    stopped = [
        state
        for state in running
        if state.stopped_at is not None
        and now - max(state.stopped_at, state.progressed_at) > (job.hang_timeout_s or DEFAULT_HANG_S)
    ]
    stalled = stopped or [state for state in running if now - state.progressed_at > timeout_s(job, state)]
    if not stalled:
        return None
    stalled_s = now - min(state.progressed_at for state in stalled)

    def doing(state: RankState) -> str:
        is_silent = now - state.heard_at > min(stalled_s * 0.9, 3 * HEARTBEAT_S)
        return _SILENT if is_silent or state.phase < Phase.WARMING_UP else state.activity

    running = [state for state in running if state.stopped_at is not None] or running
    worst = min(map(doing, running), key=_MOST_SUSPECT_FIRST.index)
    suspects = [state for state in running if doing(state) == worst]
    earliest = min(state.phase for state in suspects)
    suspects = [state for state in suspects if state.phase == earliest]
    duration = format_duration(stalled_s)
    if suspects[0].tried:
        where = msg("in the check")
    elif earliest < Phase.WARMING_UP:
        where = msg("while starting")
    else:
        where = msg("after step {}, {}", suspects[0].steps, msg(worst))
    cause = msg("{} hung {}: no progress for {}", name_ranks(suspects, job), where, duration)
    if suspects[0].stopped_at is not None:
        cause = msg("{}. One of its processes was stopped, as by SIGSTOP or a debugger", cause)
    return Outcome.failure("rank_hung", cause)


def name_ranks(states: list[RankState], job: Job) -> str:
    names = [job.name_rank(state.rank) for state in states]
    return msg("Rank {}" if len(states) == 1 else "Ranks {}", name_some(names))
