"""Running one command at a time within a part's limit, and recording what it found."""

import argparse
import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
PROJECT = HERE.parents[1]
_SIZES = {
    "gpu": {"batch-size": 256, "image-size": 224, "warmup": 30, "steps": 100},
    "cpu": {"batch-size": 4, "image-size": 64, "warmup": 3, "steps": 5},
}
_LLAMA_FLAGS = {
    "gpu": ["--model=llama-1b", "--batch-size=8", "--sequence-length=2048", "--warmup=10", "--steps=30"],
    "cpu": ["--model=llama-tiny", "--batch-size=4", "--sequence-length=64", "--warmup=3", "--steps=5"],
}
_KEPT_OUTPUT = 6000


class Runner:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.device_type, self.limit_s = "cpu" if options.rehearse else "gpu", 60 * options.minutes
        self.sizes = _SIZES[self.device_type] | (
            {"batch-size": options.batch_size} if options.batch_size else {}
        )
        self.jpegs = options.data.resolve() if options.data else "sample"
        self.scratch, self.problems = scratch, []
        self._out, self._paths = options.out, [PROJECT / "src"]

    def begin(self, part: str) -> None:
        self._part, self._began = part, time.monotonic()
        print(f"\n== {part}", flush=True)

    def record(self, name: str, text: str, **fields: object) -> None:
        with self._out.open("a") as results:
            print(json.dumps({"part": self._part, "name": name, "text": text, **fields}), file=results)
        print(f"{name:40}{text}", flush=True)

    def fail(self, name: str, problem: str, output: str = "") -> None:
        self.problems.append(f"{self._part}: {name}: {problem}")
        self.record(name, problem, failed=True, output=output)
        if output:
            print(output, flush=True)

    def python(
        self, name: str, *arguments: object, limit_s: float = math.inf, **variables: object
    ) -> tuple[str, bool]:
        """Its output, and whether it succeeded."""
        elapsed_s = time.monotonic() - self._began
        if (left_s := min(limit_s, self.limit_s - elapsed_s)) <= 0:
            self.fail(name, "no time was left")
            return "", False
        print(f"[{elapsed_s:3.0f} s] {name}", file=sys.stderr, flush=True)
        variables = {
            "PYTHONPATH": os.pathsep.join(
                filter(None, [*map(str, self._paths), os.environ.get("PYTHONPATH")])
            ),
            "HF_HUB_OFFLINE": 1,
            # An earlier cache may hold kernels that were tuned on a shared GPU.
            "TORCHINDUCTOR_CACHE_DIR": self.scratch / "inductor",
        } | variables
        with (
            tempfile.TemporaryFile("w+", errors="replace") as out,
            tempfile.TemporaryFile("w+", errors="replace") as log,
        ):
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=PROJECT,
                env=os.environ | {key: str(value) for key, value in variables.items()},
                stdout=out,
                stderr=log,
                start_new_session=True,
            )
            try:
                problem = "failed" if process.wait(left_s) else None
            except subprocess.TimeoutExpired:
                problem = "ran out of time"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            out.seek(0), log.seek(0)
            output = out.read()
            if problem:
                self.fail(name, problem, output[-_KEPT_OUTPUT:] + log.read()[-_KEPT_OUTPUT:])
        return output, not problem

    def install(self, wheels: Path) -> None:
        """Only what the image lacks, and outside it."""
        flags = ("--no-index", "--find-links", wheels.resolve(), "--prefix", self.scratch / "packages")
        self.python("installing", "-m", "pip", "install", *flags, "-r", HERE / "requirements.txt")
        self._paths += (self.scratch / "packages").glob("**/*-packages")

    def trainmark(self, name: str, data: object, *flags: str) -> dict | None:
        model = ["--model", "tiny"] if self.device_type == "cpu" else []
        return self._bench(name, *model, *self.size_flags(), "--data", data, *flags)

    def llama(self, name: str, *flags: str) -> dict | None:
        return self._bench(name, *_LLAMA_FLAGS[self.device_type], "--data", "synthetic", *flags)

    def accept(self, name: str) -> dict | None:
        """Its JSON, which it also prints when it exits 1."""
        flags = ["--device-type", self.device_type, "--data", self.jpegs, "--out", self.scratch / "accept"]
        if self.device_type == "cpu":
            flags += ["--model=tiny", "--image-size=64", "--batch-size=4", "--duration=5"]
        output, _ = self.python(name, "-m", "trainmark", "accept", "--level=quick", "--json", *flags)
        verdict = json.loads(output or "{}")
        return verdict if "checks" in verdict else None

    def _bench(self, name: str, *flags: object) -> dict | None:
        """The case of a benchmark's JSON."""
        out = Path(tempfile.mkdtemp(dir=self.scratch))
        fixed = ["--device-type", self.device_type, "--devices", 1, "--repeats", 1, "--json", "--out", out]
        output, has_succeeded = self.python(name, "-m", "trainmark", "bench", *fixed, *flags)
        case = json.loads(output)["cases"][0] if has_succeeded else None
        if case and case["samples_per_second"]:
            return case
        if case:  # running out of memory is a result to trainmark
            self.fail(name, case["status"])
        for log in out.glob("runs/*/rank-0.log"):  # the scratch folder will be gone
            self.record(
                f"{name}: log",
                "is in the results file",
                output=log.read_text(errors="replace")[-_KEPT_OUTPUT:],
            )
        return None

    def size_flags(self) -> list[str]:
        return [f"--{name}={value}" for name, value in self.sizes.items()]
