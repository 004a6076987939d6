"""Which error counters may rise under load, by how much, and what their rise means."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

ECC, REMAPPING, PCIE_ERRORS, NVLINK_ERRORS, NETWORK_ERRORS, MEMORY_ERRORS = (
    "ecc",
    "row_remapping",
    "pcie_errors",
    "nvlink_errors",
    "network_errors",
    "memory_errors",
)


class Rule(NamedTuple):
    test: str
    per_minute: float = 0.0  # a faster rise fails
    must_be_zero: bool = False  # also before the load
    ceiling: int | None = None  # where it stops counting
    # "fabric": congestion or another host may cause it, so it drains none. "note": it never fails.
    blames: Literal["host", "fabric", "note"] = "host"


# The two rates are those of DCGM's health watch, and the ceilings are InfiniBand's counter widths.
RULES = {
    "ecc_uncorrected": Rule(ECC, must_be_zero=True),
    "ecc_corrected": Rule(ECC),
    "sram_threshold_exceeded": Rule(ECC, must_be_zero=True),
    "remapping_failed": Rule(REMAPPING, must_be_zero=True),
    "remapping_pending": Rule(REMAPPING, must_be_zero=True),
    "remapped_uncorrected": Rule(REMAPPING),
    "remapped_corrected": Rule(REMAPPING),
    "retirement_pending": Rule(REMAPPING, must_be_zero=True),
    "retired_uncorrected": Rule(REMAPPING),
    "retired_corrected": Rule(REMAPPING),
    "aer_dev_fatal": Rule(PCIE_ERRORS),
    "aer_dev_nonfatal": Rule(PCIE_ERRORS),
    "aer_dev_correctable": Rule(PCIE_ERRORS, 8),
    "pcie_replays": Rule(PCIE_ERRORS, 8),
    "nvlink_recoveries": Rule(NVLINK_ERRORS),
    "nvlink_replays": Rule(NVLINK_ERRORS),
    "nvlink_crc_errors": Rule(NVLINK_ERRORS, 6000),
    "nvlink_recovery_events": Rule(NVLINK_ERRORS),
    "nvlink_integrity_errors": Rule(NVLINK_ERRORS),
    "nvlink_receive_errors": Rule(NVLINK_ERRORS),
    "link_downed": Rule(NETWORK_ERRORS, ceiling=255),
    "link_error_recovery": Rule(NETWORK_ERRORS, ceiling=255),
    "symbol_error": Rule(NETWORK_ERRORS, ceiling=65535),
    "port_rcv_errors": Rule(NETWORK_ERRORS, ceiling=65535),
    "local_link_integrity_errors": Rule(NETWORK_ERRORS, ceiling=15),
    "excessive_buffer_overrun_errors": Rule(NETWORK_ERRORS, ceiling=15),
    "rx_icrc_encapsulated": Rule(NETWORK_ERRORS),
    "rx_crc_errors": Rule(NETWORK_ERRORS),
    "carrier_down_count": Rule(NETWORK_ERRORS),
    "port_xmit_discards": Rule(NETWORK_ERRORS, ceiling=65535, blames="fabric"),
    "roce_adp_retrans": Rule(NETWORK_ERRORS, blames="note"),
    "packet_seq_err": Rule(NETWORK_ERRORS, blames="note"),
    "local_ack_timeout_err": Rule(NETWORK_ERRORS, blames="note"),
    "ue_count": Rule(MEMORY_ERRORS, must_be_zero=True),
    "ce_count": Rule(MEMORY_ERRORS),
}


class Reading(NamedTuple):
    """One part's counters in one snapshot."""

    boot_id: str
    uptime_s: float
    counters: Mapping[str, int]


@dataclass
class Change:
    """Of one counter, over all snapshots."""

    highest: int = 0
    rise: int = 0
    too_fast: tuple[int, float] | None = None  # the first rise that broke its rule, with its seconds
    has_gap: bool = False  # it was reset, or could not be read, so errors may have gone uncounted
    is_saturated: bool = False


def change_of(name: str, rule: Rule, readings: Sequence[Reading]) -> Change:
    """A rate is judged between neighbouring snapshots, so that a long soak does not dilute a burst."""
    change = Change(max(each.counters.get(name, 0) for each in readings))
    for before, after in pairwise(readings):
        old, new = before.counters.get(name), after.counters.get(name)
        # Links count errors while they train at a boot.
        if old is None or new is None or before.boot_id != after.boot_id:
            change.has_gap = True
            continue
        change.has_gap |= new < old
        change.is_saturated |= old == new == rule.ceiling
        rise, seconds = new - old if new >= old else new, after.uptime_s - before.uptime_s
        change.rise += rise
        if not change.too_fast and rise > rule.per_minute * max(1.0, seconds / 60):
            change.too_fast = rise, seconds
    return change
