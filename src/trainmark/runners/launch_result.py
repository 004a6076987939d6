"""What the Python interface returns where the measuring is left to other processes."""

import json
from dataclasses import dataclass, field
from typing import Any

from trainmark.report.public import Result
from trainmark.util.files import FORMAT_VERSION


@dataclass(frozen=True, kw_only=True)
class LaunchResult(Result):
    """A `Result` without runs or a folder: of a dry run on a cluster, a detached job, or a node rank above 0.

    Attributes:
        cases: Of a dry run, with None for what depends on the hosts.
        commands: Of a dry run, the shell commands that would reach the hosts.
        sbatch_script: Of a dry run, the script that would go to Slurm, if any.
        manifests: Of a dry run, what would go to Kubernetes, if anything.
        slurm_job: The number of the detached job.
        node_rank: That of this host, if it served node rank 0.
        succeeded: Whether node rank 0 reported success. A dry run and a detached job have measured nothing.
    """

    _document: dict[str, Any] = field(repr=False)
    commands: list[str] = field(default_factory=list)
    sbatch_script: str | None = None
    manifests: list[dict[str, Any]] = field(default_factory=list)
    slurm_job: str | None = None
    node_rank: int | None = None

    @property
    def succeeded(self) -> bool:
        return bool(self._document.get("succeeded"))

    def to_dict(self) -> dict[str, Any]:
        """The document that the command prints with --json."""
        return {"format_version": FORMAT_VERSION, **json.loads(json.dumps(self._document))}
