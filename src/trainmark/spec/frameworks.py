"""The registry of backends. It holds names only, so that the harness imports no framework."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Framework:
    module: str  # a `worker.backend.BackendModule`
    install_command: str


FRAMEWORKS = {
    "pytorch": Framework("trainmark.backends.pytorch.backend", 'pip install "torch>=2.11"'),
}
