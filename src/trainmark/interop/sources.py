"""Reading whatever the user names into one result: our results, other tools' logs, and folders of either."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from trainmark.analysis.scaling import merge
from trainmark.analysis.summary import summarise
from trainmark.interop.ai_rank.reader import SYSTEM_FILE
from trainmark.interop.log_analysis.cases import gather
from trainmark.interop.log_analysis.runs import LogOptions, case_of_log
from trainmark.interop.log_parsing.files import read_logs
from trainmark.interop.log_parsing.text import NoFigure, Unreadable
from trainmark.interop.timm.folder import is_companion
from trainmark.results.acceptance import is_acceptance
from trainmark.results.model import CaseResult, Result, Unread
from trainmark.results.reading import INVOCATION_FILE, INVOCATIONS, RESULT_FILE, read_result
from trainmark.results.record import ResultRecord
from trainmark.spec.job import Case
from trainmark.util.errors import UsageError
from trainmark.util.messages import msg

MAX_FILES = 20_000
_NAMED_IN_AN_ERROR = 10


def read_results(paths: Iterable[Path], options: LogOptions | None = None) -> Result:
    """A file with nothing usable goes into `unread`. If nothing at all is usable, that is an error."""
    options, paths = options or LogOptions(), list(paths)
    results, singles, unread, seen = [], [], list[Unread](), set[str]()
    for origin, path in [(named, each) for named in paths for each in find_sources(named, unread)]:
        if (real := os.path.realpath(path)) in seen:
            continue
        seen.add(real)
        if path.is_dir():
            try:
                if is_acceptance(path):
                    raise UsageError(
                        f"{path} is a result of accept, which cannot be compared or mixed with others. "
                        "Give it alone to trainmark report."
                    )
                record = read_result(path)
                results.append(summarise(_with_target(record, options.target) if options.target else record))
            except UsageError as error:
                if path == origin:
                    raise
                unread.append(Unread(str(path), str(error), has_runs=True))
        else:
            cases, unusable = read_log_file(path, options)
            singles += [replace(case, origin=str(origin)) for case in cases]
            unread += unusable
    if not results and not singles:
        raise UsageError(nothing_usable(paths, unread))
    return merge([*results, Result(gather(singles), unread)])


def read_log_file(path: Path, options: LogOptions) -> tuple[list[CaseResult], list[Unread]]:
    """A case for each run in it, and what cannot be used."""
    try:
        logs = read_logs(path, options.wanted_steps)
    except Unreadable as error:
        return [], [Unread(str(path), error.reason, has_runs=isinstance(error, NoFigure))]
    cases, unread = [], []
    for number, log in enumerate(logs, 1):
        try:
            cases.append(case_of_log(log, path, options))
        except Unreadable as error:
            source = f"{path}, run {number}" if logs[1:] else str(path)
            unread.append(Unread(source, error.reason, has_runs=not log.why_not_training))
    return cases, unread


def find_sources(origin: Path, unread: list[Unread]) -> list[Path]:
    """Our result folders, and the files outside them."""
    if not origin.exists():
        raise UsageError(f"{origin} does not exist. Name a result folder, a log, or a folder of them.")
    if not origin.is_dir():
        return [origin.parent if origin.name == RESULT_FILE and _is_result(origin.parent) else origin]
    sources: list[Path] = []
    for path in _walk(origin, unread):
        sources.append(path)
        if len(sources) > MAX_FILES:
            raise UsageError(f"{origin} holds over {MAX_FILES:,} files. Name the folders that have the logs.")
    if not sources:
        unread.append(Unread(str(origin), "It is not a result folder, and has no files."))
    return sorted(sources, key=_in_natural_order)


def _walk(origin: Path, unread: list[Unread]) -> Iterator[Path]:
    def note(error: OSError) -> None:
        unread.append(Unread(str(error.filename), msg("It cannot be read: {}.", error.strerror)))

    visited = set()
    for name, folders, files in os.walk(origin, onerror=note, followlinks=True):
        folder, is_new = Path(name), os.path.realpath(name) not in visited
        visited.add(os.path.realpath(name))
        is_result = _is_result(folder)
        folders[:] = sorted(each for each in folders if is_new and not is_result and each[0] != ".")
        if is_result:
            yield folder
        elif is_new:
            paths = (folder / each for each in files if each[0] != "." and each != SYSTEM_FILE)
            yield from (path for path in paths if path.is_file() and not is_companion(path))


def _is_result(folder: Path) -> bool:
    """Other tools have a result.json too, and one of ours may have lost it."""
    try:
        if is_acceptance(folder) or any((folder / INVOCATIONS).glob(f"*/{INVOCATION_FILE}")):
            return True
        if not (file := folder / RESULT_FILE).is_file():
            return False
        with file.open("rb") as opened:
            return b'"format_version"' in opened.read(200) or (folder / INVOCATIONS).is_dir()
    except OSError:  # reading it as logs names what is in the way
        return False


def _in_natural_order(path: Path) -> list[str]:
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in path.parts]


def _with_target(record: ResultRecord, target: float) -> ResultRecord:
    def aimed(case: Case) -> Case:
        return replace(case, training=replace(case.training, target=target)) if case.training else case

    runs = [replace(run, job=replace(run.job, case=aimed(run.job.case))) for run in record.runs]
    return replace(record, cases=list(map(aimed, record.cases)), runs=runs)


def nothing_usable(paths: list[Path], unread: list[Unread]) -> str:
    lines = [f"  {each.source}: {each.reason}" for each in unread[:_NAMED_IN_AN_ERROR]]
    if more := unread[_NAMED_IN_AN_ERROR:]:
        lines.append(f"  and {len(more):,} more")
    result = next((parent for path in paths for parent in path.parents if _is_result(parent)), None)
    remedy = f"Did you mean {result}?" if result else "docs/logs.md lists the formats that trainmark reads."
    return "\n".join(["Nothing usable was found.", *lines, remedy])
