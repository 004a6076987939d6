"""The verdict of `trainmark accept`, and the folder that holds it. docs/results.md has the layout."""

from dataclasses import dataclass, field
from pathlib import Path

from trainmark.results.reading import INVOCATIONS, serial_number
from trainmark.spec.acceptance import FAIL, NOT_TESTED, Criteria, Curve, Link, Row
from trainmark.spec.inventory import HostInventory
from trainmark.util.errors import DamagedFile, UsageError
from trainmark.util.files import read_record
from trainmark.util.messages import Diagnostic, msg

ACCEPTANCE_FILE, VERDICT_FILE = "acceptance.json", "verdict.json"
# A verdict takes some 10 KB for each device.
MAX_RECORD_BYTES = 2**31


@dataclass(frozen=True)
class EarlierFailure:
    """A failure before a repair. The verdict is of the test after it."""

    found: str  # the time, in ISO 8601
    row: Row


@dataclass(frozen=True)
class Acceptance:
    """Every output is made from it. It is stored, so that a later release cannot change what was signed."""

    passed: bool  # nothing failed, and it is complete
    complete: bool  # false while it runs, or if it was interrupted
    drain: list[str]
    drain_reasons: dict[str, str]
    drain_commands: list[str]  # for the user to run
    checks: list[Row]
    started: str  # the first invocation's time, in ISO 8601
    ended: str
    level: str
    hosts: list[str]
    launcher: str
    command: list[str]
    version: str  # trainmark's
    criteria: Criteria
    titles: dict[str, str]  # of the checks, in their order
    row_titles: dict[str, str]  # by a row's name
    units: dict[str, str] = field(default_factory=dict)  # by metric, those of the criteria
    versions: dict[str, str] = field(default_factory=dict)  # of the framework and the driver
    tags: dict[str, str] = field(default_factory=dict)
    soak_cycles: int = 0
    retested: list[str] = field(default_factory=list)  # the hosts that were tested anew after a repair
    earlier_failures: list[EarlierFailure] = field(default_factory=list)
    warnings: list[Diagnostic] = field(default_factory=list)
    inventories: list[HostInventory] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    measurement_count: int = 0  # of the folder's files, so that a lost one is noticed

    def __post_init__(self) -> None:
        if self.passed and (self.failures or not self.complete or not self.checks):
            raise ValueError("it says that it passed, and its checks do not")

    @property
    def failures(self) -> list[Row]:
        return [row for row in self.checks if row.status == FAIL]

    @property
    def untested(self) -> list[Row]:
        return [row for row in self.checks if row.status == NOT_TESTED]


def is_acceptance(folder: Path) -> bool:
    return (folder / ACCEPTANCE_FILE).is_file()


def invocation_folders(folder: Path) -> list[Path]:
    """A harness that is killed just after making one leaves it empty."""
    found = (each for each in (folder / INVOCATIONS).glob("*") if serial_number(each))
    return sorted((each for each in found if any(each.glob("[!.]*"))), key=serial_number)


def read_acceptance(folder: Path) -> Acceptance:
    """The last invocation's verdict. An earlier one never stands in for it."""
    if not (invocations := invocation_folders(folder)):
        raise UsageError(f"{folder} has no verdict yet. Repeat trainmark accept with --out {folder}.")
    if not (file := invocations[-1] / VERDICT_FILE).exists():
        raise DamagedFile(msg("{} is missing", file), f"Repeat trainmark accept with --out {folder}.")
    return read_record(file, Acceptance, MAX_RECORD_BYTES)
