"""Reading a log of any format, in one pass and in bounded memory."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from trainmark.interop import registry
from trainmark.interop.log_parsing.library_output import add_library_output, last_error
from trainmark.interop.log_parsing.log import Log, Reader
from trainmark.interop.log_parsing.ranks import by_rank
from trainmark.interop.log_parsing.text import BLOCK_BYTES, NoFigure, Unreadable, blocks
from trainmark.util.messages import Diagnostic, msg

MAX_RUNS = 200
_MIXED_FORMATS_WITHIN = 2**23  # characters; looking for every format is a tenth of the work


class _Runs:
    """The runs of one format, which may have been appended to one file."""

    def __init__(self, kind: type[Reader], wanted_steps: Sequence[int]) -> None:
        self._kind, self._wanted_steps = kind, wanted_steps
        self._readers = [self._new_reader()]
        self._starting_rank: int | None = None  # the others may repeat its opening lines

    def _new_reader(self) -> Reader:
        reader = self._kind()
        reader.log.steps.wanted = self._wanted_steps
        return reader

    @property
    def is_usable(self) -> bool:
        return self._readers[0].has_figures

    @property
    def is_full(self) -> bool:
        return len(self._readers) > MAX_RUNS

    def parse(self, text: str, rank: int | None) -> None:
        pattern = self._kind.RUN_START if self._starting_rank in (None, rank) else None
        starts = (
            {text.rfind("\n", 0, each.start()) + 1 for each in pattern.finditer(text)} if pattern else set()
        )
        if starts:
            self._starting_rank = rank
        for start, end in itertools.pairwise(sorted({0, len(text), *starts})):
            piece, reader = text[start:end], self._readers[-1]
            if start in starts:
                line = piece.partition("\n")[0]
                if reader.has_figures and reader.starts_run(line):
                    self._readers.append(self._new_reader())
                elif not reader.has_figures and reader.starts_over(line):
                    self._readers[-1] = self._new_reader()
            if self.is_full:
                return
            self._readers[-1].parse(piece, rank)

    def finish(self) -> list[Log]:
        logs = [log for reader in self._readers for log in reader.finish() if log.is_usable]
        if self.is_full:
            cause = msg("Only the file's first {} runs were read.", MAX_RUNS)
            logs[0].warnings.append(Diagnostic("too_many_runs", cause, "Split the file."))
        return logs


def read_logs(path: Path, wanted_steps: Sequence[int] = ()) -> list[Log]:
    """One for each run in the file, or `Unreadable`."""
    kind, logs = parse_file(path, [registry.load(entry) for entry in registry.READERS], wanted_steps)
    return kind.with_neighbours(logs, path, wanted_steps)


def parse_file(
    path: Path, readers: list[type[Reader]], wanted_steps: Sequence[int]
) -> tuple[type[Reader], list[Log]]:
    """Its format among `readers`, and its runs without what other files say of them."""
    formats: dict[type[Reader], _Runs] = {}
    opening, ending, size, ranks = "", "", 0, set[int | None]()
    for rank, text in by_rank(blocks(path)):
        ranks.add(rank)
        opening += text[: BLOCK_BYTES - len(opening)]
        ending = ending[-10_000:] + text[-10_000:]
        size += len(text)
        is_settled = size > _MIXED_FORMATS_WITHIN and any(runs.is_usable for runs in formats.values())
        for kind in () if is_settled else readers:
            if kind not in formats and kind.recognises(text):
                formats[kind] = _Runs(kind, wanted_steps)
        for runs in formats.values():
            runs.parse(text, rank)
        if any(runs.is_full for runs in formats.values()):
            break
    parsed = [(kind, logs) for kind in readers if kind in formats and (logs := formats[kind].finish())]
    if not parsed:
        cause = msg("It has no line of a known log format.")
        if formats:
            tool = next(iter(formats)).TOOL
            cause = msg("It looks like a log of {}, but has no timed step, score or throughput.", tool)
        if error := last_error(ending):
            cause = msg("{} Its last error is: {}", cause, error)
        raise (NoFigure if formats or error else Unreadable)(cause)
    kind, logs = max(parsed, key=lambda each: any(log.scores for log in each[1]))
    for log in logs:
        add_library_output(log, opening)
        if log.setup.devices_per_node:  # only then is a launcher's rank known to be a device
            log.ranks_seen = len(ranks - {None})
    return kind, logs
