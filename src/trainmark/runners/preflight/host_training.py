"""Training on each host alone, for `accept` and `doctor --deep`."""

from trainmark.analysis import throughput
from trainmark.analysis.stragglers import HostSpeed
from trainmark.config.settings import Settings
from trainmark.results.record import RunRecord
from trainmark.spec.tuning import FAST_PATHS

# Hosts can be compared without the paths that must first be compiled or timed.
NO_FAST_PATHS = Settings(switches=dict.fromkeys((*FAST_PATHS, "onednn_linear"), False))


def short_window(given: Settings, steps: int, seconds: float) -> Settings:
    """At least so many steps and so long, unless the user gave the steps."""
    return Settings() if given.steps else Settings(steps=steps, duration=seconds)


def host_speed(run: RunRecord) -> HostSpeed:
    """Of a successful run on one host."""
    samples = run.job.global_batch / run.job.case.devices
    devices = [samples / seconds for seconds in throughput.own_step_s(run)]
    return HostSpeed(run.job.hosts[0].name, throughput.images_per_second(run), devices)
