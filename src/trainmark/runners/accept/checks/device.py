"""The device checks."""

from trainmark.runners.accept.check import Check

CHECKS: tuple[Check, ...] = ()
