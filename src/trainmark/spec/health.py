"""A host's error counters and states at one moment."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HealthSnapshot:
    host: str
