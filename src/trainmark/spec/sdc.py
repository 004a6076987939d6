"""What a device computed in the check for silent data corruption."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceHashes:
    host: str
