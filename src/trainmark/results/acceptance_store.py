"""Adding to the folder of `trainmark accept`, and finding the measurements that count.

A round is the invocations up to one that ends with a complete verdict. A repair begins the next.
"""

import contextlib
import functools
import itertools
import re
from dataclasses import dataclass, replace
from pathlib import Path

from trainmark.results.acceptance import (
    ACCEPTANCE_FILE,
    MAX_RECORD_BYTES,
    VERDICT_FILE,
    Acceptance,
    invocation_folders,
    is_acceptance,
    read_acceptance,
)
from trainmark.results.reading import INVOCATION_FILE, INVOCATIONS, RUNS, serial_number
from trainmark.results.store import add_numbered, require_empty, writable_folder
from trainmark.spec.acceptance import Measurement
from trainmark.spec.switches import flag_of
from trainmark.spec.variables import hide_assignments
from trainmark.util.errors import DamagedFile, UsageError
from trainmark.util.files import read_record, write_record
from trainmark.util.messages import msg

_MEASUREMENTS = "measurements"
_MEASUREMENT_FILE = re.compile(r"([0-9]+)-\w+\.json")


@dataclass(frozen=True)
class Subject:
    """What every invocation on a folder must share."""

    settings: dict[str, str]


@dataclass(frozen=True)
class AcceptInvocation:
    started: str
    command: list[str]
    round: int
    hosts: list[str]
    retested: list[str]  # those whose own checks this round runs anew

    def __post_init__(self) -> None:
        object.__setattr__(self, "command", list(map(hide_assignments, self.command)))


class AcceptanceStore:
    def __init__(self, folder: Path, subject: Subject) -> None:
        self.folder, self._runs = folder, itertools.count(1)
        require_usable(folder, subject)
        if not is_acceptance(folder):
            write_record(folder / ACCEPTANCE_FILE, subject)
        self.invocations: dict[int, AcceptInvocation] = {}
        self.measurements: list[Measurement] = []
        for place in invocation_folders(folder):
            self.invocations[serial_number(place)] = read_record(place / INVOCATION_FILE, AcceptInvocation)
            self.measurements += _read_measurements(place)
        self.last_verdict: Acceptance | None = None
        with contextlib.suppress(UsageError):  # the round then goes on, and keeps its failures
            self.last_verdict = read_acceptance(folder)
        # The last ones leave no gap in the numbers.
        if self.last_verdict and len(self.measurements) < self.last_verdict.measurement_count:
            cause = msg("{} lacks a measurement that its verdict was made from", folder / INVOCATIONS)
            raise DamagedFile(cause, "Restore it from a copy, or measure again.")

    @property
    def current(self) -> AcceptInvocation:
        return self.invocations[max(self.invocations)]

    def begin(self, invocation: AcceptInvocation) -> None:
        self._place, self._count = add_numbered(self.folder / INVOCATIONS), itertools.count(1)
        write_record(self._place / INVOCATION_FILE, invocation)
        self.invocations[serial_number(self._place)] = invocation
        (self._place / _MEASUREMENTS).mkdir()

    def add(self, measurement: Measurement) -> None:
        measurement = replace(measurement, invocation=serial_number(self._place))
        name = f"{next(self._count):03}-{measurement.check}.json"
        write_record(self._place / _MEASUREMENTS / name, measurement)
        self.measurements.append(measurement)

    def new_run_folder(self, name: str) -> Path:
        (folder := self._place / RUNS / f"{next(self._runs):03}-{name}").mkdir(parents=True)
        return folder

    def save(self, verdict: Acceptance) -> None:
        write_record(self._place / VERDICT_FILE, verdict)

    def round_of(self, measurement: Measurement) -> int:
        return self.invocations[measurement.invocation].round

    def split(
        self, check: str, hosts: list[str], by_host: bool
    ) -> tuple[list[Measurement], list[Measurement]]:
        """The check's measurements that count, and those that a later round has replaced."""
        own = [(self.round_of(each), each) for each in self.measurements if each.check == check]
        passes = [(number, each) for number, each in own if not each.is_retry]
        last = max((number for number, _ in passes), default=0)
        latest = {name: number for number, each in passes for name in each.hosts} if by_host else {}
        counted, replaced = [], []
        for number, each in own:
            kept = {name for name in hosts if number >= latest.get(name, last)}
            if kept.intersection(each.hosts) or (number >= last and not each.hosts):
                part = each.of_hosts(kept)
                # What is of no host belongs to its round.
                counted.append(
                    part if number >= last else replace(part, rows=[r for r in part.rows if r.host])
                )
            if gone := set(each.hosts) - kept:
                replaced.append(each.of_hosts(gone))
        return counted, replaced

    @functools.cached_property
    def verdicts_before_repairs(self) -> list[Acceptance]:
        """The last of each earlier round."""
        places = {serial_number(each): each for each in invocation_folders(self.folder)}
        last = {each.round: places[serial] for serial, each in self.invocations.items()}
        earlier = [place for number, place in last.items() if number < self.current.round]
        return [read_record(place / VERDICT_FILE, Acceptance, MAX_RECORD_BYTES) for place in earlier]


def _read_measurements(place: Path) -> list[Measurement]:
    names = (_MEASUREMENT_FILE.fullmatch(each.name) for each in (place / _MEASUREMENTS).glob("*"))
    found = {int(name[1]): place / _MEASUREMENTS / name[0] for name in names if name}
    if missing := set(range(1, len(found) + 1)) - found.keys():  # it may have held a failure
        cause = msg("{} is missing", place / _MEASUREMENTS / f"{min(missing):03}-*.json")
        raise DamagedFile(cause, "Restore it from a copy, or measure again.")
    read = (read_record(found[number], Measurement, MAX_RECORD_BYTES) for number in sorted(found))
    return [replace(each, invocation=serial_number(place)) for each in read]


def require_usable(folder: Path, subject: Subject) -> None:
    if not is_acceptance(folder):
        require_empty(folder)
        return
    stored, given = read_record(folder / ACCEPTANCE_FILE, Subject).settings, subject.settings
    if unlike := sorted(name for name in stored | given if stored.get(name) != given.get(name)):
        flag, old = flag_of(unlike[0]), stored.get(unlike[0])
        raise UsageError(
            f"{folder} was tested {f'with {flag} {old}' if old else f'without {flag}'}. "
            "Repeat its settings, or give another --out."
        )


def open_acceptance(out: Path | None, subject: Subject) -> contextlib.AbstractContextManager[AcceptanceStore]:
    return writable_folder(out, lambda folder: AcceptanceStore(folder, subject))
