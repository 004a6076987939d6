"""The work of `trainmark history`, and of `history` in Python."""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, date, datetime
from pathlib import Path

from trainmark.analysis.history.series import ALLOWABLE, Point, groups_of
from trainmark.analysis.history.verdict import Gap, Rules, judge
from trainmark.analysis.summary import outline, summarise
from trainmark.config import values
from trainmark.data.parallel import map_cpu_bound
from trainmark.interop.log_analysis.cases import gather
from trainmark.interop.log_analysis.runs import LogOptions
from trainmark.interop.sources import find_sources, nothing_usable, read_log_file
from trainmark.report import history_page
from trainmark.report.history import history_document, history_rows
from trainmark.report.pages import markdown, plain, spreadsheet
from trainmark.report.pages.words import Words
from trainmark.report.public import History
from trainmark.results.acceptance import is_acceptance
from trainmark.results.model import CaseResult, Unread
from trainmark.results.reading import first_invocation, read_result
from trainmark.runners.reporting import read_allowed, read_share, refuse_sources, write_text
from trainmark.util.errors import UsageError
from trainmark.util.messages import msg
from trainmark.util.units import printable

# So many of the newest results are read whole, and so is each series' latest. The others are skimmed.
_READ_WHOLE = 20

_Reading = tuple[list[Point], list[Gap]]


def read_rules(
    threshold: str = "2",
    recent: str = str(Rules.recent),
    since: str | None = None,
    by: str = "",
    allow: str = "",
    fail_on_inconclusive: bool = False,
) -> Rules:
    """From the values of the flags of `trainmark history`, or of the same keywords."""
    try:
        count = values.whole_number(1, 100_000)(recent.strip())
    except ValueError as error:
        raise UsageError(f"--recent cannot be {recent!r:.40}. {error}") from None
    if since is not None and _time(since) is None:
        raise UsageError(
            f"--since cannot be {since!r:.40}. Give a date such as 2026-03-01 or 2026-03-01T14:00."
        )
    return Rules(
        read_share("--threshold", threshold, 0.01, 50),
        count,
        _time(since or ""),
        tuple(filter(None, map(str.strip, by.split(",")))),
        read_allowed(allow, ALLOWABLE),
        fail_on_inconclusive,
    )


def _time(text: str) -> datetime | None:
    try:
        time = datetime.fromisoformat(text.strip())
        return time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        return None


def read_history(paths: list[Path], rules: Rules, options: LogOptions | None = None) -> History:
    folders, logs, passed_over = _find(paths)
    readings = _read_folders(folders, skim=True)
    of_logs = _read_logs(logs, options or LogOptions())

    def is_wanted(started: datetime | None) -> bool:
        return not (rules.since and started and started < rules.since)

    def points() -> list[Point]:
        return [
            each for found, _ in (*readings.values(), of_logs) for each in found if is_wanted(each.started)
        ]

    newest = dict.fromkeys(each.folder for each in sorted(points(), key=lambda each: each.started)[::-1])
    latest = (
        [group.points[-1].folder for group in groups_of(points(), rules.by, rules.allowed)] if newest else []
    )
    readings |= _read_folders(
        [*map(Path, readings.keys() & {*list(newest)[:_READ_WHOLE], *latest})], skim=False
    )
    gaps = [gap for _, found in (*readings.values(), of_logs) for gap in found if is_wanted(gap.started)]
    gaps += (Gap(replace(each, has_runs=_is_locked(Path(each.source)))) for each in passed_over)
    if not points():
        if rules.since and any(found for found, _ in (*readings.values(), of_logs)):
            raise UsageError(f"No result is from {rules.since:%Y-%m-%d %H:%M} UTC or later. Lower --since.")
        raise UsageError(nothing_usable(paths, [gap.unread for gap in gaps]))
    return History(rules, judge(groups_of(points(), rules.by, rules.allowed), rules), gaps)


def _find(paths: Iterable[Path]) -> tuple[list[Path], list[Path], list[Unread]]:
    """Our result folders, other files, and what is passed over."""
    unread: list[Unread] = []
    sources = {os.path.realpath(path): path for named in paths for path in find_sources(named, unread)}
    folders, files = [], []
    for path in sources.values():
        if not path.is_dir():
            files.append(path)
        elif is_acceptance(path):
            unread.append(Unread(str(path), msg("It is an acceptance test, which has no series.")))
        else:
            folders.append(path)
    return folders, files, unread


def _is_locked(folder: Path) -> bool:
    """It may hold the latest result, as one does that a container wrote as root."""
    try:
        os.scandir(folder).close()
    except OSError:
        return folder.name != "lost+found"
    return False


def _read_folders(folders: list[Path], skim: bool) -> dict[str, _Reading]:
    read = functools.partial(_read_folder, skim=skim)
    found = map_cpu_bound(read, folders) if sys.platform == "linux" else map(read, folders)
    return dict(zip(map(str, folders), found, strict=True))


def _read_folder(folder: Path, skim: bool) -> _Reading:
    try:
        record = read_result(folder, skim)
    except (UsageError, OSError) as error:
        started = None
        with contextlib.suppress(UsageError, OSError):
            started = _time(first.started) if (first := first_invocation(folder)) else None
        return [], [Gap(Unread(str(folder), str(error), has_runs=True), started)]
    cases = outline(record) if skim else summarise(record).cases
    if not (cases and (started := cases[0].started)):
        cause = record.damage[0] if record.damage else msg("It has no case or no date")
        return [], [Gap(Unread(str(folder), msg("{}. Restore it, or move it away.", cause), has_runs=True))]
    missing = [
        Gap(Unread(str(folder), each.message, has_runs=True), started)
        for each in record.invocations[-1].missing
    ]
    return [Point.of(case, str(folder), started) for case in cases], missing


def _read_logs(files: list[Path], options: LogOptions) -> _Reading:
    """A case's logs of one day in one folder are the runs of one result."""
    by_day: dict[date, list[CaseResult]] = {}
    gaps: list[Gap] = []
    for file in files:
        cases, unread = read_log_file(file, options)
        gaps += map(Gap, unread)
        for case in cases:
            if case.started:
                by_day.setdefault(case.started.date(), []).append(case)
            else:
                gaps.append(Gap(Unread(str(file), msg("The log has no date."), has_runs=True)))
    gathered = (case for singles in by_day.values() for case in gather(singles))
    points = [Point.of(case, case.runs[0].source, case.started) for case in gathered if case.started]
    return points, list(dict.fromkeys(gaps))


def write_history(history: History, form: str, out: Path | None, say: Words, title: str | None) -> None:
    if out and out.is_file():
        _refuse_sources(history, out)
    write_text(_text(history, form, say, title), out)


def _refuse_sources(history: History, out: Path) -> None:
    points = [point for series in history.series for point in series.results]
    sources = {Path(run.source) for point in points if not point.case.spec for run in point.case.runs}
    folders = {Path(point.folder) for point in points if point.case.spec}
    refuse_sources(out, folders, sources, "history")


def _text(history: History, form: str, say: Words, title: str | None) -> str:
    if form == "json":
        return json.dumps(history_document(history), indent=2) + "\n"
    if form == "csv":
        return spreadsheet.render_rows(history_rows(history))
    if form == "junit":
        return history_page.history_junit(history)
    if form == "terminal":
        return printable(plain.render_page(history_page.page_of(history, Words(), title, []))) + "\n"
    if form == "markdown":
        return markdown.render(history_page.page_of(history, say, title, []))
    from trainmark.report.pages import html, trend_charts  # Matplotlib is slow to import

    return html.render(history_page.page_of(history, say, title, trend_charts.charts(history, say)), say)
