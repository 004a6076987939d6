"""The training checks."""

from trainmark.runners.accept.check import Check

HOST_CHECKS: tuple[Check, ...] = ()
SCALING_CHECKS: tuple[Check, ...] = ()
