"""Each rank's append-only stream of JSON lines. docs/results.md lists the events."""

import contextlib
import functools
import io
import json
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from trainmark.spec.cluster import Transport
from trainmark.spec.history import Epoch, LogInterval, Score, TrainingState
from trainmark.spec.machine import CpuUse
from trainmark.spec.tuning import Choice
from trainmark.util.files import decoder, stored_as, to_json
from trainmark.util.messages import with_messages, with_templates

HEARTBEAT_S = 2.0
MAX_LINE_BYTES = 2**20
_BLOCK_BYTES = 2**16

# What a heartbeat says that its rank is doing.
WAITING_FOR_DATA = "waiting for data"
COMPUTING = "computing"
WAITING_FOR_PEERS = "waiting for other ranks"


@dataclass(kw_only=True)
class RankStarted:
    rank: int | None = None
    host: str = ""
    pid: int
    memory_node: int | None = None
    cpus: list[int] = field(default_factory=list)


@dataclass(kw_only=True)
class RankReady:
    device: str
    threads: int = 0
    decoder: str | None
    resizer: str | None


@dataclass(slots=True)
class Step:
    step: int  # from 1
    loss: float
    step_s: float
    wait_s: float
    compute_s: float
    skipped: bool


@dataclass
class WindowOpened:
    """The timed steps follow."""


@dataclass
class WindowClosed:
    steps: int
    seconds: float
    recompiles: int


@dataclass(frozen=True)
class ShardingWaits:
    """Under FSDP, how long the window's steps stood still for each collective, with its copies."""

    all_gather_s: float
    reduce_scatter_s: float  # under HSDP, with the all-reduce between hosts that follows it


@dataclass
class EvalProgress:
    done: int
    steps: int


@dataclass
class CheckpointStarted:
    step: int


@dataclass
class Heartbeat:
    activity: str


@dataclass
class Suspended:
    seconds: float


@dataclass(frozen=True)
class GpuSample:
    sm_clock_mhz: float | None
    memory_clock_mhz: float | None
    power_w: float | None
    temperature_c: float | None
    throttle_reasons: list[str]
    ecc_corrected: int | None
    ecc_uncorrected: int | None
    other_processes: int | None = None
    others_share: float | None = None  # of the GPU's time, if there are any and the driver tells it


@dataclass(frozen=True)
class GemmTiming:
    """The fastest of a few multiplications of square matrices."""

    method: str = field(metadata=stored_as("way"))
    size: int = field(metadata=stored_as("side"))
    flops_per_second: float


@dataclass
class CandidateStarted:
    """Autotuning runs this fast path next, so it is to blame if the rank then fails."""

    name: str
    compiles: bool


@dataclass
class CandidateTimed:
    seconds: float


@dataclass(frozen=True)
class HardwareReading:
    """Any record of a hardware test. It also shows that the rank is not hung."""

    kind: str
    values: dict[str, Any]

    @staticmethod
    def of(record: object) -> "HardwareReading":
        return HardwareReading(type(record).__name__, to_json(record))


@dataclass(kw_only=True)
class RankEnded:
    finished: bool  # false if it stopped at a checkpoint
    peak_memory_bytes: int
    weights_digest: str
    first_images: list[int] = field(default_factory=list)
    decoder_fallbacks: int
    skipped_images: int
    skipped_files: list[str]


@dataclass
class RankFailed:
    code: str
    message: str


# By the value of a line's "event" key.
EVENT_TYPES: dict[str, type] = {
    "start": RankStarted,
    "ready": RankReady,
    "transport": Transport,
    "step": Step,
    "window_open": WindowOpened,
    "window_close": WindowClosed,
    "sharding_waits": ShardingWaits,
    "training": TrainingState,
    "stretch": LogInterval,
    "evaluating": EvalProgress,
    "score": Score,
    "epoch": Epoch,
    "checkpoint": CheckpointStarted,
    "heartbeat": Heartbeat,
    "suspended": Suspended,
    "gpu": GpuSample,
    "cpu_use": CpuUse,
    "product": GemmTiming,
    "trying": CandidateStarted,
    "turn": CandidateTimed,
    "choice": Choice,
    "reading": HardwareReading,
    "end": RankEnded,
    "error": RankFailed,
}
Event = object  # an instance of one of those types, which readers tell apart with `match`
_NAMES = {kind: name for name, kind in EVENT_TYPES.items()}
_DECODERS = {name: decoder(kind) for name, kind in EVENT_TYPES.items()}
_DECODERS["error"] = lambda document, name: decoder(RankFailed)(with_messages(document), name)
_decode_time = decoder(float | None)


def events_path(run_folder: Path, rank: int) -> Path:
    return run_folder / f"rank-{rank}.events.jsonl"


def log_path(run_folder: Path, rank: int) -> Path:
    return run_folder / f"rank-{rank}.log"


def trace_path(run_folder: Path, rank: int) -> Path:
    return run_folder / f"rank-{rank}.trace.json"


class EventWriter:
    """Stamps events with the rank's own monotonic clock. Any thread may write."""

    def __init__(self, path: Path) -> None:
        self.folder = path.parent
        self._file = path.open("xb", buffering=0)
        self._lock = threading.Lock()
        self._opened = time.perf_counter()

    def write(self, event: Event) -> None:
        stamp = {"event": _NAMES[type(event)], "t": round(time.perf_counter() - self._opened, 6)}
        fields = with_templates(to_json(event)) if isinstance(event, RankFailed) else to_json(event)
        line = (json.dumps(stamp | fields, allow_nan=False) + "\n").encode()
        with self._lock:
            while line:  # a disk that is filling takes part of a line before it refuses
                line = line[self._file.write(line) :]


class EventReader:
    """Follows a stream that may be growing, absent, or cut off in its last line."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._position = 0

    def read(self) -> Iterator[tuple[float | None, Event]]:
        """The new events, each with its time stamp. Skips unknown kinds, and raises ValueError at damage."""
        for document in self.read_json():
            name, time_s = document["event"], document.get("t")
            if type(name) is str and (decode := _DECODERS.get(name)):
                yield time_s if type(time_s) is float else _decode_time(time_s, "t"), decode(document, name)

    def read_json(self) -> Iterator[dict[str, Any]]:
        """The new lines, undecoded. Raises ValueError at a whole line that is not an event."""
        if not self._path.exists() or self._path.stat().st_size <= self._position:
            return
        with self._path.open("rb") as file:
            file.seek(self._position)
            while block := file.read(_BLOCK_BYTES):
                lines = io.BytesIO(block + file.readline(MAX_LINE_BYTES)).readlines()
                if len(lines[-1]) >= MAX_LINE_BYTES:
                    raise ValueError(f"a line is over the limit of {MAX_LINE_BYTES >> 20} MiB")
                for line, event in zip(lines, _parse(lines), strict=False):
                    self._position += len(line)
                    if isinstance(event, dict) and "event" in event:
                        yield event
                    elif event is not None:
                        raise ValueError(f"{line[:40]!r} is not an event")
                if not lines[-1].endswith(b"\n"):
                    return


def _refuse_constant(word: str) -> NoReturn:
    raise ValueError(f"it has {word} in place of a number")


# Ranks write only finite numbers.
_loads = functools.partial(json.loads, parse_constant=_refuse_constant)


def _parse(lines: list[bytes]) -> Iterator[Any]:
    """None for a blank line, and nothing for a cut-off last one. Parsing them at once is twice as fast."""
    with contextlib.suppress(ValueError):
        values: list[Any] = _loads(b"[%b]" % b",".join(lines))
        if len(values) == len(lines):
            return iter(values)
    return _parse_each(lines)


def _parse_each(lines: list[bytes]) -> Iterator[Any]:
    for line in lines:
        try:
            yield _loads(line) if line.strip() else None
        except ValueError:
            if line.endswith(b"\n"):
                raise
