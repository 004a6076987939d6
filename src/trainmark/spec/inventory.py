"""A host's hardware and software, as `trainmark accept` lists them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HostInventory:
    host: str
