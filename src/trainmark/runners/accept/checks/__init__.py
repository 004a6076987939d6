"""The checks of `trainmark accept`, in the order in which they run."""

from trainmark.runners.accept.check import Check
from trainmark.runners.accept.checks import collectives, device, health, sdc, storage, training

CHECKS: tuple[Check, ...] = (
    *health.CHECKS,
    *device.CHECKS,
    *sdc.CHECKS,
    *training.HOST_CHECKS,
    *collectives.CHECKS,
    *training.SCALING_CHECKS,
    *storage.CHECKS,
)
METRICS = {metric.name: metric for check in CHECKS for metric in check.metrics}
