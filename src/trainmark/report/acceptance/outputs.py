"""What `trainmark accept` prints and writes."""

from pathlib import Path
from typing import Any

from trainmark.results.acceptance import Acceptance
from trainmark.spec.acceptance import PASS
from trainmark.util.files import to_json


def document(verdict: Acceptance, folder: Path) -> dict[str, Any]:
    return {**to_json(verdict), "folder": str(folder)}


def terminal_text(verdict: Acceptance, folder: Path) -> str:
    rows = sorted(verdict.checks, key=lambda row: row.status == PASS, reverse=True)
    lines = [f"{row.status} {row.name} {row.host} {row.device}: {row.reason}" for row in rows]
    return "\n".join([*lines, "PASSED" if verdict.passed else "FAILED"])


def write_files(verdict: Acceptance, folder: Path) -> None:
    """The page and the other formats, into the result folder."""
