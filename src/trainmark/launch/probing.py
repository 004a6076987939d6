"""Asking a framework about this host, without importing it."""

import json
import subprocess
import sys

from trainmark.spec.errors import UsageError
from trainmark.spec.files import from_json
from trainmark.spec.frameworks import FRAMEWORKS
from trainmark.spec.machine import Environment

# A first import from a network file system takes minutes. A broken driver takes for ever.
_PATIENCE_S = 600


def probe_environment(framework: str) -> Environment:
    command = [sys.executable, "-P", "-m", "trainmark.worker.probe", framework]
    try:
        probe = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_PATIENCE_S
        )
    except subprocess.TimeoutExpired:
        raise UsageError(
            f"{framework} did not load within {_PATIENCE_S} s. Check the GPU driver and the file system."
        ) from None
    # Libraries print their own lines around ours.
    answers = [line for line in probe.stdout.splitlines() if line.startswith('{"host"')]
    if not answers:
        reason = probe.stderr.strip().rpartition("\n")[2] or f"exit status {probe.returncode}"
        raise UsageError(
            f"{framework} does not load ({reason}). Install it with: {FRAMEWORKS[framework].install_command}"
        )
    environment: Environment = from_json(Environment, json.loads(answers[-1]))
    return environment
