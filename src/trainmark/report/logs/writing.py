"""Keeping the requested logs up to date while a run trains."""

import importlib.util
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from trainmark.analysis.training import Course
from trainmark.report.logs.ai_rank import ai_rank_lines
from trainmark.report.logs.mlperf import mlperf_lines
from trainmark.report.logs.ngc import dll_lines, raport_lines
from trainmark.report.logs.story import Story
from trainmark.report.logs.tensorboard import Board
from trainmark.spec.errors import UsageError
from trainmark.spec.files import write_whole
from trainmark.spec.machine import Environment

_FILES: dict[str, dict[str, Callable[[Story], Iterable[str]]]] = {
    "dll": {"dll.log": dll_lines, "raport.json": raport_lines},
    "ai-rank": {"ai-rank.log": ai_rank_lines},
    "mlperf": {"mlperf.log": mlperf_lines},
}
_PACKAGES = {"tensorboard": ("tensorboardX", "tensorboardX"), "mlperf": ("mlperf_logging", "mlperf-logging")}
# Text logs are written whole, so that a resume leaves no lost steps in them. That takes time from training.
_INTERVAL_S = 60.0


def require_packages(kinds: Iterable[str]) -> None:
    for kind in _PACKAGES.keys() & kinds:
        module, package = _PACKAGES[kind]
        if not importlib.util.find_spec(module):
            raise UsageError(f"--logs {kind} needs a package. Install it with: pip install {package}")


class Logs:
    def __init__(
        self, kinds: list[str], folder: Path, environment: Environment, warn: Callable[[str], None]
    ) -> None:
        self._kinds, self._folder, self._environment = kinds, folder, environment
        self._board: Board | None = None
        self._due, self._epochs = 0.0, 0
        self._warn, self._failed = warn, set[str]()

    def is_due(self, epochs: int) -> bool:
        return bool(self._kinds) and (epochs != self._epochs or time.monotonic() >= self._due)

    def write(self, course: Course) -> None:
        start = next((run.history.start for run in reversed(course.launches) if run.history.start), None)
        if not start or not self._kinds:
            return
        story = Story(
            job=course.run.job,
            training=course.training,
            environment=self._environment,
            started_at=start.started_at,
            epochs=course.epochs,
            stretches=course.stretches,
            interruptions=len(course.resumed_at_steps),
            has_finished=course.run.succeeded,
        )
        for kind in self._kinds:
            try:
                self._write(kind, story)
            except Exception as error:  # a log must not cost the run, whatever its package raises
                if kind not in self._failed:
                    self._warn(f"The {kind} log cannot be written ({error}). Training goes on.")
                self._failed.add(kind)
        self._due, self._epochs = time.monotonic() + _INTERVAL_S, len(story.epochs)

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _write(self, kind: str, story: Story) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        for name, lines in _FILES.get(kind, {}).items():
            text = "".join(f"{line}\n" for line in lines(story))
            write_whole(self._folder / name, text.encode(errors="backslashreplace"))
        if kind == "tensorboard":
            self._board = self._board or Board(self._folder / "tensorboard")
            self._board.update(story)
