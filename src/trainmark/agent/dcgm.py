"""Running NVIDIA's own diagnosis."""

import shutil
import signal
import subprocess
import tempfile
import time

from trainmark.spec.health import DcgmOutput
from trainmark.util.lifeline import die_with_parent

_MAX_OUTPUT_BYTES = 2**20
_GRACE_S = 10


def diagnose(level: int, limit_s: float) -> DcgmOutput:
    if not (dcgmi := shutil.which("dcgmi")):
        return DcgmOutput()
    # The tests run in DCGM's daemon, where dcgmi stops them at a SIGTERM and not at a SIGKILL. `timeout`
    # passes one on when the time is up or the agent is gone, and kills what then stays.
    command = ["timeout", "-k", str(_GRACE_S), f"{limit_s:g}", dcgmi, "diag", "-r", str(level), "-j"]
    began = time.monotonic()
    with tempfile.TemporaryFile() as output:
        status = subprocess.call(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            preexec_fn=lambda: die_with_parent(signal.SIGTERM),
        )
        output.seek(0)
        text = output.read(_MAX_OUTPUT_BYTES).decode(errors="replace")
    return DcgmOutput(text, status, timed_out=status != 0 and time.monotonic() - began >= limit_s)
