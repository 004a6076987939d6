"""Reading a criteria file: the minimums of a contract, for `trainmark accept`."""

import re
from collections.abc import Mapping
from pathlib import Path

from trainmark.config import values
from trainmark.config.settings import TOLERANCE
from trainmark.config.suitefile import read_table
from trainmark.spec.acceptance import Criteria, Limit, Metric
from trainmark.util.errors import UsageError, suggest
from trainmark.util.messages import msg

_ALIASES = {"min_rate": "min_throughput"}  # as bench has it
_PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15}
_PREFIXES |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_UNIT = re.compile(r"([kmgtp]i?)?(b|bits?|bytes?|flop)(?:/s|ps|s)", re.I)
_AMOUNT = re.compile(r"([1-9][0-9]{0,2}(?:,[0-9]{3})+(?:\.[0-9]*)?|[0-9._]+(?:[eE][+-]?[0-9]+)?)\s*(.*)")


def read_criteria(path: Path, metrics: Mapping[str, Metric]) -> Criteria:
    table, minimums = read_table(path, "criteria"), dict[str, Limit]()
    known = {f"min_{name}": metric for name, metric in metrics.items()}
    tolerance = table.pop("tolerance", None)
    for key, value in table.items():
        if not (metric := known.get(_ALIASES.get(key, key))):
            remedy = suggest(key if key.startswith("min_") else f"min_{key}", [*known, "tolerance"])
            raise UsageError(f"{path} has the unknown criterion {key[:60]!r}. {remedy}")
        if metric.name in minimums:
            raise UsageError(f"{path} sets the minimum of {metric.name} twice. Remove one.")
        try:
            minimums[metric.name] = Limit(_amount(str(value), metric.unit), msg("{} in {}", key, path.name))
        except ValueError as error:
            raise UsageError(f"In {path}, {key} cannot be {str(value)[:60]!r}. {error}") from None
    if not minimums and tolerance is None:
        raise UsageError(f"{path} has no criterion. Write lines such as min_gemm = 600, or leave it out.")
    if tolerance is not None:
        [tolerance] = TOLERANCE.parse([str(tolerance)], f"In {path}, tolerance")
    return Criteria(minimums, tolerance)


def _amount(text: str, unit: str) -> float:
    """In `unit`. The text may name another of the same quantity."""
    if not unit:
        return values.share(text.strip())
    expectation = ValueError(f'Give a number above 0 in {unit}, or one with its unit, as in "10 {unit}".')
    if not (found := _AMOUNT.fullmatch(text.strip())):
        raise expectation
    try:
        number, given = values.positive_number(re.sub("[,_]", "", found[1])), found[2]
    except ValueError:
        raise expectation from None
    own, other = _scale(unit), _scale(given)
    if own and other and own[0] == other[0]:
        if re.fullmatch(r"[a-z]i?b/[sS]", given):
            raise ValueError("It may mean bits or bytes. Write Gb/s for bits, or GB/s for bytes.")
        return number * other[1] / own[1]
    is_sample = unit == "samples/s" and given.lower() in ("images/s", "img/s")
    if given.lower() not in ("", unit.lower()) and not is_sample:
        raise expectation
    # Read as 20, a German contract's 20.000 images/s would pass any host.
    if not own and given and re.fullmatch(r"[1-9][0-9]{0,2}\.[0-9]{3}", found[1]):
        raise ValueError(
            f"Its point may mark thousands. Write {found[1].replace('.', '')} or {number:g}, without a unit."
        )
    return number


def _scale(unit: str) -> tuple[str, float] | None:
    """The quantity, and how many of its base unit this is."""
    if not (found := _UNIT.fullmatch(unit)):
        return None
    prefix, base = _PREFIXES.get((found[1] or "").lower()), found[2]
    if not prefix or base.lower() == "flop":
        return ("flop", prefix) if prefix else None
    return "bit", prefix * (8 if base == "B" or base.lower().startswith("byte") else 1)
