"""What a check of `trainmark accept` is. `checks/__init__.py` lists them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from trainmark.spec.acceptance import Criteria, Measurement, Metric, Row

if TYPE_CHECKING:
    from trainmark.runners.accept.fleet import Fleet


@dataclass(frozen=True)
class Evidence:
    """All that one check has measured."""

    measurements: list[Measurement]  # those that count, in their order
    before_repair: list[Measurement]  # those that a later test has replaced
    criteria: Criteria


@dataclass(frozen=True)
class Check:
    name: str
    title: str
    # Measures these hosts, all at once. What cannot be tested gets a row that says why.
    measure: Callable[["Fleet", list[str]], Measurement]
    # "host": a host's result stands alone, so only suspects are measured again.
    # "fleet": it always takes every host. "healthy": every host that is not yet to be drained.
    scope: Literal["host", "fleet", "healthy"]
    metrics: tuple[Metric, ...] = ()
    row_titles: Mapping[str, str] = field(default_factory=dict)  # of the rows that are of no metric
    # For what only shows across measurements. Their own figures and rows are judged besides.
    judge: Callable[[Evidence], list[Row]] | None = None
    # The second try, given the rows of the figures that fell short. By default, `measure` runs again.
    measure_again: Callable[["Fleet", list[Row]], Measurement] | None = None
    runs_ranks: bool = True  # if not, it also takes hosts that failed the preflight
    is_in_soak: bool = False
    surrounds_load: bool = False  # it runs in its place, and again after each cycle
