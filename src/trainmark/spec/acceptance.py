"""What `trainmark accept` measures and stores. docs/accept.md explains the judging."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from trainmark.spec.health import HealthSnapshot
from trainmark.spec.inventory import HostInventory
from trainmark.spec.sdc import DeviceHashes
from trainmark.util.messages import Diagnostic

PASS, FAIL, NOT_TESTED = STATUSES = ("pass", "fail", "not_tested")
CRITERIA, REFERENCE, FLEET, EXACT = "criteria", "reference", "fleet", "exact"
_SWINGING = 0.5  # the least tolerance of sockets and of shared storage


class Metric(NamedTuple):
    """A kind of figure, of which more is better. `min_NAME` sets its minimum in a criteria file."""

    name: str
    title: str
    unit: str  # a figure may narrow it, as samples/s to images/s. A fraction has none
    of: Literal["device", "host", "cluster"]


@dataclass(frozen=True)
class Limit:
    minimum: float
    source: str  # where it comes from, as a phrase


@dataclass(frozen=True)
class Figure:
    name: str  # of its metric
    host: str | None  # None for the whole cluster
    device: int | None  # its index on the host
    value: float
    unit: str
    conditions: str  # such as the device's model and the message size. Only equal ones are compared
    tolerance: float | None  # how far below the fleet's median it may be. None leaves the fleet out
    reference: Limit | None = None
    peer: str | None = None  # the other end of a link
    drains: bool = True  # whether the host is to blame if it falls short


@dataclass(frozen=True)
class Row:
    """One line of the verdict."""

    name: str  # of a metric, or of an exact test such as sdc
    host: str | None
    device: int | None
    status: str
    reason: str
    basis: str = EXACT
    measured: float | None = None
    unit: str | None = None
    limit: float | None = None
    source: str | None = None  # of the limit
    tries: list[float] = field(default_factory=list)  # each figure, if it was measured again
    conditions: str | None = None
    peer: str | None = None
    drains: bool = True  # whether a failure puts the host on the drain list
    code: str | None = None  # of a run that failed, as `spec.outcome` has them
    check: str = ""  # that it belongs to. Judging fills it in

    def __post_init__(self) -> None:
        if self.status not in STATUSES:
            raise ValueError(f"there is no status {self.status!r:.40}")


@dataclass(frozen=True)
class Curve:
    """A collective's bus bandwidth over message sizes."""

    collective: str
    scope: str  # host, pair or cluster
    hosts: list[str]
    ranks: int
    message_bytes: list[int]
    seconds: list[float]
    bus_bytes_per_second: list[float]


@dataclass(frozen=True)
class Link:
    """A cell of the pair matrix."""

    name: str  # of its metric
    host: str
    peer: str
    value: float
    unit: str
    is_slow: bool = False


@dataclass(frozen=True)
class Measurement:
    """One pass of a check. Figures are judged later, and rows are settled already."""

    figures: list[Figure] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    warnings: list[Diagnostic] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    inventories: list[HostInventory] = field(default_factory=list)
    health: list[HealthSnapshot] = field(default_factory=list)
    hashes: list[DeviceHashes] = field(default_factory=list)
    # The runner fills in the rest.
    check: str = ""
    hosts: list[str] = field(default_factory=list)
    invocation: int = 0
    cycle: int = 0  # a soak has many
    is_retry: bool = False
    seconds: float = 0.0
    ended: str = ""  # in ISO 8601

    def of_hosts(self, names: set[str]) -> "Measurement":
        """Without what is about other hosts."""
        return replace(
            self,
            figures=[each for each in self.figures if each.host in names or not each.host],
            rows=[each for each in self.rows if each.host in names or not each.host],
            curves=[each for each in self.curves if names.issuperset(each.hosts)],
            links=[each for each in self.links if {each.host, each.peer} <= names],
            inventories=[each for each in self.inventories if each.host in names],
            health=[each for each in self.health if each.host in names],
            hashes=[each for each in self.hashes if each.host in names],
            hosts=[each for each in self.hosts if each in names],
        )


@dataclass(frozen=True)
class Criteria:
    """The user's terms."""

    minimums: dict[str, Limit] = field(default_factory=dict)  # by metric, in its unit
    tolerance: float | None = None

    def tolerance_for(self, own: float) -> float:
        """A tolerance that suits devices would drain healthy hosts for figures that swing this much."""
        given = self.tolerance or own
        return max(given, own) if own >= _SWINGING else given
