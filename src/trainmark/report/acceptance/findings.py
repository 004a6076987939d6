"""The rows of a verdict in words, and gathered so that a thousand hosts read like four."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar

from trainmark.analysis.accept.figures import format_figure
from trainmark.report.labels import format_time
from trainmark.report.pages.blocks import UNKNOWN, Headline, Highlight, Tone
from trainmark.report.pages.words import Words
from trainmark.results.acceptance import Acceptance
from trainmark.spec.acceptance import CRITERIA, EXACT, FAIL, FLEET, NOT_TESTED, PASS, REFERENCE, Row
from trainmark.util.messages import join, msg

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

BASES = {CRITERIA: msg("criteria"), REFERENCE: msg("reference"), FLEET: msg("fleet"), EXACT: msg("exact")}
STATUS_TITLES = {PASS: "passed", FAIL: "failed", NOT_TESTED: "not tested"}
MARKS = {PASS: "✓", FAIL: "✗", NOT_TESTED: "○"}
PARTLY = "◐"  # some passed, and the others were not tested
TONES: dict[str, Tone] = {PASS: "good", FAIL: "bad", NOT_TESTED: "warning"}

_NUMBERED = re.compile(r"(.*?)((?<![0-9])[0-9]{1,9})([^0-9]*)", re.S)
_MOST_NAMES = 8
_TALLIED = (FAIL, PASS, NOT_TESTED)


class Finding(NamedTuple):
    """Rows of one test that say the same. All are text for the reader."""

    test: str
    where: str
    basis: str
    reason: str


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    found: dict[K, list[T]] = {}
    for each in items:
        found.setdefault(key(each), []).append(each)
    return found


def counts(rows: Iterable[Row]) -> Counter[str]:
    return Counter(row.status for row in rows)


def by_check(verdict: Acceptance) -> dict[str, list[Row]]:
    return {name: [] for name in verdict.titles} | grouped(verdict.checks, lambda row: row.check)


def check_title(verdict: Acceptance, name: str, say: Words) -> str:
    return say.text(verdict.titles.get(name, name))


def row_title(verdict: Acceptance, name: str, say: Words) -> str:
    return say.text(verdict.row_titles.get(name, name))


def parse_time(text: str) -> datetime | None:
    try:
        return datetime.fromisoformat(text).astimezone(UTC)
    except (ValueError, OverflowError):
        return None


def time_text(text: str) -> str:
    return format_time(time) if (time := parse_time(text)) else text or UNKNOWN


def figure_text(value: float | None, unit: str | None, with_unit: bool = True) -> str:
    if value is None or not math.isfinite(value):
        return UNKNOWN
    text = format_figure(value, unit)
    return text if with_unit else text.partition(" ")[0]


def is_figure(row: Row) -> bool:
    """A row that says where a fault lies may repeat a figure, without its conditions."""
    return row.basis != EXACT and row.measured is not None and row.conditions is not None


def margin(row: Row) -> float:
    """Lower is worse."""
    return row.measured / row.limit if row.basis != EXACT and row.measured is not None and row.limit else 0.0


def host_list(hosts: Iterable[str], say: Words, most: int = _MOST_NAMES) -> str:
    """Three or more in a row are one range, as Slurm writes it: node[01-16]."""
    names, parts = list(dict.fromkeys(hosts)), list[tuple[str, int]]()

    def run_of(entry: tuple[int, str]) -> object:
        found = _NUMBERED.fullmatch(entry[1])
        return (found[1], found[3], len(found[2]), int(found[2]) - entry[0]) if found else entry

    for _, entries in itertools.groupby(enumerate(names), run_of):
        run = [name for _, name in entries]
        first, last = _NUMBERED.fullmatch(run[0]), _NUMBERED.fullmatch(run[-1])
        if first and last and len(run) > 2:
            parts.append((f"{first[1]}[{first[2]}-{last[2]}]{first[3]}", len(run)))
        else:
            parts += [(name, 1) for name in run]
    listed, more = join(", ", (text for text, _ in parts[:most])), sum(count for _, count in parts[most:])
    return say("{} and {:,} more", listed, more) if more else say.text(listed)


def place(row: Row, say: Words) -> str:
    if row.host is None:
        return say("the cluster")
    own = row.host if row.device is None else say("{}, device {}", row.host, row.device)
    return f"{own} ↔ {row.peer}" if row.peer else own


def places(verdict: Acceptance, rows: list[Row], say: Words) -> str:
    if len(spots := list(dict.fromkeys(place(row, say) for row in rows))) == 1:
        return spots[0]
    own = {row.host for row in rows}
    hosts = [host for host in verdict.hosts if host in own] or sorted(filter(None, own))
    if len(spots) <= 3 and any(row.device is not None or row.peer for row in rows):
        return say.text(join("; ", spots))
    is_all = len(hosts) == len(verdict.hosts) > 1
    named = say("all {:,} hosts", len(hosts)) if is_all else host_list(hosts, say)
    return named if all(row.host for row in rows) else say.text(join("; ", [say("the cluster"), named]))


def findings(verdict: Acceptance, rows: Iterable[Row], most: int, say: Words) -> list[Finding]:
    """The worst `most` of each test, and then a line for its others."""
    found = []
    for name, own in grouped(rows, lambda row: row.name).items():
        title, said = row_title(verdict, name, say), dict[tuple[str, str], list[Row]]()
        # A figure that is below two limits is one finding, told by the limit that is not the fleet's.
        for first, *others in grouped(sorted(own, key=lambda row: row.basis == FLEET), _subject).values():
            bases = join(", ", dict.fromkeys(BASES.get(row.basis, row.basis) for row in (first, *others)))
            said.setdefault((say.text(bases), say.text(first.reason)), []).append(first)
        worst = sorted(said, key=lambda key: margin(said[key][0]))
        shown = len(worst) if len(worst) == most + 1 else most
        found += [Finding(title, places(verdict, said[key], say), *key) for key in worst[:shown]]
        if left := [row for key in worst[shown:] for row in said[key]]:
            more = say("{:,} more, which the CSV and JSON files list.", len(left))
            found.append(Finding(title, places(verdict, left, say), "", more))
    return found


def _subject(row: Row) -> Hashable:
    return row.host, row.device, row.peer, row.conditions, None if is_figure(row) else row.reason


def untested(verdict: Acceptance, most: int, say: Words) -> list[Finding]:
    """Tests that were left out in the same places for the same reason share a line."""
    alike = grouped(findings(verdict, verdict.untested, most, say), lambda each: (each.where, each.reason))
    return [
        Finding(say.text(join("; ", dict.fromkeys(each.test for each in own))), where, "", reason)
        for (where, reason), own in alike.items()
    ]


def shared_causes(verdict: Acceptance, say: Words) -> list[str]:
    """A sentence on the tests that every host of several fails."""
    # The fleet's median cannot show what all share, and an untested criterion has no cause in the hosts.
    judged = (
        row
        for row in verdict.checks
        if row.basis == EXACT or (row.basis != FLEET and row.measured is not None)
    )
    tests = grouped(judged, lambda row: row.name).items()
    titles = [row_title(verdict, name, say) for name, rows in tests if _fails_everywhere(verdict, rows)]
    sentence = say(
        "Every host fails the same test ({}), so the cause is probably shared: a switch, a setting, the "
        "software, or a limit that does not fit. Look there before you drain a host for it.",
        join("; ", titles),
    )
    return [sentence] if titles and verdict.hosts[1:] else []


def _fails_everywhere(verdict: Acceptance, rows: list[Row]) -> bool:
    """One bad host spoils a pair with each of the others, so a host with a sound pair does not count."""
    failed = {end for row in rows if row.status == FAIL for end in (row.host, row.peer)}
    sound = {end for row in rows if row.peer and row.status == PASS for end in (row.host, row.peer)}
    pairs = [{row.host, row.peer} for row in rows if row.peer and row.status == FAIL]
    return (failed - sound).issuperset(verdict.hosts) and not (pairs and set.intersection(*pairs))


def headline(verdict: Acceptance, say: Words) -> Headline:
    found = counts(verdict.checks)
    tally = msg("{:,} test(s) failed, {:,} passed, and {:,} not tested.", *map(found.__getitem__, _TALLIED))
    tone: Tone = "bad"
    if not verdict.complete:
        title = msg("Incomplete")
        tally = join(" ", [msg("The test did not run to its end, so this is no acceptance."), tally])
    elif not verdict.passed:
        title = msg("Acceptance failed")
    elif found[NOT_TESTED]:
        tone, title = "warning", msg("Passed as far as tested")
    else:
        tone, title = "good", msg("Acceptance passed")
    earlier = len(verdict.earlier_failures)
    repair = msg("{:,} test(s) had failed in an earlier round.", earlier) if earlier else None
    warned = msg("It has {:,} warning(s).", len(verdict.warnings)) if verdict.warnings else None
    failing = len({row.check for row in verdict.failures})
    lacking = len({row.check for row in verdict.untested})

    def among(count: int) -> str:
        return say("in {} of {} checks", count, len(verdict.titles)) if count else ""

    highlights = [
        Highlight(
            f"{len(verdict.drain):,} / {len(verdict.hosts):,}",
            say("hosts to drain"),
            host_list(verdict.drain, say, 3),
        ),
        Highlight(f"{found[FAIL]:,}", say("failed tests"), among(failing)),
        Highlight(f"{found[NOT_TESTED]:,}", say("not tested"), among(lacking)),
        Highlight(f"{found[PASS]:,}", say("passed tests"), ""),
    ]
    return Headline(tone, say.text(title), say.text(join(" ", [tally, repair, warned])), highlights)
