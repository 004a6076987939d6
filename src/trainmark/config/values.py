"""Reading settings' values from text. Each reader raises a ValueError that says what it expects."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Final, Literal, NamedTuple

from trainmark.util.errors import suggest

MAX_BATCH = 65_536
MAX_EPOCHS = 2000
MAX_TAG_LENGTH = 1000
Largest = Literal["max"]
Dynamic = Literal["dynamic"]
LARGEST_BATCH: Final = "max"
DYNAMIC_SCALE: Final = "dynamic"
_MAX_DURATION_S = 30 * 86_400

_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_BYTES = {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
} | {"": 1, "b": 1}
_ON, _OFF = ("on", "true", "yes", "1"), ("off", "false", "no", "0")


class Topology(NamedTuple):
    nodes: int
    devices: int  # on each


def as_text(value: object) -> str:
    """A setting's value as a flag would give it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def topology(text: str) -> Topology:
    found = re.fullmatch(r"([0-9]{1,4}) ?[nx] ?([0-9]{1,4})[gc]?", text.lower())
    if not found or not (0 < int(found[1]) <= 4096 and 0 < int(found[2]) <= 1024):
        raise ValueError("Give the hosts and the devices on each, as in 4n8g.")
    return Topology(int(found[1]), int(found[2]))


def host_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,252}", text, re.ASCII):
        raise ValueError("Give a host's name or its IPv4 address. The port goes in --port.")
    return text


def whole_number(lowest: int, highest: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        found = re.fullmatch(r"([+-]?[0-9]{1,20})(\.0*)?", text)
        if not found or not lowest <= int(found[1]) <= highest:
            raise ValueError(f"Give a whole number from {lowest} to {highest:,}.")
        return int(found[1])

    return read


def one_of(choices: Iterable[str]) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(suggest(text, choices))
        return text.lower()

    return read


def on_or_off(text: str) -> bool:
    if text.lower() not in _ON + _OFF:
        raise ValueError("Give on or off.")
    return text.lower() in _ON


def positive_number(text: str) -> float:
    return _quantity(text, {"": 1}, "Give a number above 0.")


def number_from(lowest: float, highest: float) -> Callable[[str], float]:
    def read(text: str) -> float:
        expectation = f"Give a number from {lowest:g} to {highest:g}."
        value = 0.0 if re.fullmatch(r"0+(\.0*)?", text) else _quantity(text, {"": 1}, expectation, highest)
        if value < lowest:
            raise ValueError(expectation)
        return value

    return read


def percentage(text: str) -> float:
    return number_from(0, 100)(text.removesuffix("%").strip())


class BareFraction(float):
    """A target below 1 without a per cent sign. Only a run that began with it may have it."""


def target(text: str) -> float:
    value = percentage(text)
    return BareFraction(value) if 0 < value < 1 and not text.endswith("%") else value


def kept_epochs(text: str) -> int:
    try:
        return MAX_EPOCHS if text.lower() == "all" else whole_number(0, MAX_EPOCHS)(text)
    except ValueError:
        raise ValueError(f"Give a whole number from 0 to {MAX_EPOCHS:,}, or all.") from None


def path(text: str) -> str:
    if "\0" in text:
        raise ValueError("Give a path.")
    return text


def tag(text: str) -> str:
    key, _, value = map(str.strip, text.partition("="))
    if not re.fullmatch(r"\w[\w./-]{0,63}", key) or "=" not in text:
        raise ValueError("Give KEY=VALUE, such as commit=1a2b3c. A key has letters, digits and _ . / -")
    if not (0 < len(value) <= MAX_TAG_LENGTH and value.isprintable()):
        raise ValueError(f"Give it a value of 1 to {MAX_TAG_LENGTH:,} characters, on one line.")
    return f"{key}={value}"


def window_steps(text: str) -> int:
    if re.fullmatch(r"0+|-[0-9]+", text):
        raise ValueError("That window would be empty. Give 1 step or more.")
    return whole_number(1, 100_000_000)(text)


def batch_size(text: str) -> int | Largest:
    try:
        return LARGEST_BATCH if text.lower() == LARGEST_BATCH else whole_number(1, MAX_BATCH)(text)
    except ValueError:
        raise ValueError(f"Give a whole number from 1 to {MAX_BATCH:,}, or max.") from None


def loss_scale(text: str) -> float | Dynamic:
    if text.lower() == DYNAMIC_SCALE:
        return DYNAMIC_SCALE
    return _quantity(text, {"": 1}, "Give dynamic, or a static scale such as 128.", highest=2.0**64)


def duration(text: str) -> float:
    return _quantity(
        text, _SECONDS, "Give a time above 0 and up to 30 days, such as 90, 10m or 8h.", _MAX_DURATION_S
    )


def host_timeout(text: str) -> float:
    if (seconds := duration(text)) < 3:
        raise ValueError("Hosts speak once a second. Give 3 s or more.")
    return seconds


def size(text: str) -> int:
    return math.ceil(_quantity(text, _BYTES, "Give a size such as 8GB or 512MiB.", highest=1e18))


def link_rate(text: str) -> float:
    """In bytes a second, from bits a second."""
    prefixes = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
    units = {prefix + unit: bits for prefix, bits in prefixes.items() for unit in ("", "b", "bit", "bps")}
    if re.search(r"[kKMGT]B", text):
        raise ValueError("Give bits a second, such as 100gbit, and not bytes.")
    return (
        _quantity(text.lower().removesuffix("/s"), units, "Give a rate such as 100gbit or 25Gb/s.", 1e16) / 8
    )


def share(text: str) -> float:
    """Superlinear scaling exists, so a bare number is a fraction up to 2 and a percentage above that."""
    value = _quantity(text, {"": 1, "%": 1}, "Give a fraction or a percentage, such as 0.9 or 90%.")
    return value / 100 if value > 2 or text.endswith("%") else value


def _quantity(text: str, units: dict[str, int], expectation: str, highest: float = 1e38) -> float:
    found = re.fullmatch(r"\+?((?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?) *([a-z%]*)", text[:100].lower())
    if not found or len(text) > 100 or found[2] not in units:
        raise ValueError(expectation)
    value = float(found[1]) * units[found[2]]
    if not 0 < value <= highest:
        raise ValueError(expectation)
    return value
