"""Reading only the ends of a rank's events, for a history of very many results."""

import json
from array import array
from pathlib import Path
from typing import Any

from trainmark.results.record import RankRecord
from trainmark.spec.cluster import Transport
from trainmark.spec.events import RankEnded, Step, WindowClosed
from trainmark.util.files import from_json

_MAX_BYTES = 64 * 2**20  # a longer file is read as a stream
_STEP = b'\n{"event": "step"'


def skim_rank(rank: int, file: Path) -> RankRecord | None:
    """Each step gets the window's mean time. None for anything unusual, which needs a full reading."""
    try:
        with file.open("rb") as opened:
            content = opened.read() if file.stat().st_size <= _MAX_BYTES else b""
        closed = from_json(WindowClosed, _event(content, content.rindex(b'\n{"event": "window_close"')))
        ended = from_json(RankEnded, _event(content, content.rindex(b'\n{"event": "end"')))
        last = from_json(Step, _event(content, content.rindex(_STEP)))
        warmup = content.count(_STEP, 0, content.index(b'\n{"event": "window_open"'))
        place = content.find(b'\n{"event": "transport"')
        transport = from_json(Transport, _event(content, place)) if place >= 0 else None
    except (OSError, ValueError, RecursionError):
        return None
    is_whole = content.count(_STEP) == last.step == warmup + closed.steps and b"\0" not in content
    if not (is_whole and closed.steps > 0 and 0 < closed.seconds < 1e9):
        return None
    return RankRecord(
        rank,
        window_s=float(closed.seconds),
        step_s=array("d", [closed.seconds / closed.steps]) * closed.steps,
        peak_memory_bytes=ended.peak_memory_bytes,
        transport=transport,
        weights_digest=ended.weights_digest,
    )


def _event(content: bytes, line_break: int) -> Any:
    return json.loads(content[line_break : content.index(b"\n", line_break + 1)])
