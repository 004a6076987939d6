"""An AI-Rank submission."""

import json
import math
import shlex
from pathlib import Path
from typing import Any

from trainmark.devices import device_kind
from trainmark.interop.ai_rank.reader import SYSTEM_FILE, AiRankReader
from trainmark.interop.ai_rank.writer import log_lines
from trainmark.interop.exporting import Export, model_label, series_of
from trainmark.results.model import CaseResult, Result, RunResult
from trainmark.util.units import format_bytes, format_clock, format_throughput

_TOLERANCE = 1.01


def submission(result: Result, submitter: str) -> Export:
    root, files, all_cases = Path(submitter, "Linux"), {}, []
    for name, cases in series_of(result, ("devices",)).items():
        model = root / model_label(cases[0], "ResNet50V1.5", name)
        runs = [(case, _median_run(case)) for case in cases]
        for case, run in runs:
            files[model / "log" / f"GPUx{case.devices}.log"] = _log(case, run)
        files[model / "code" / "README.md"] = _readme(runs)
        files[model / "data" / "README.md"] = _data_readme(cases[0])
        all_cases += cases
    largest = max(all_cases, key=lambda case: case.devices or 0)
    files[root / SYSTEM_FILE] = json.dumps(system_information(largest, submitter), indent=2) + "\n"
    notes = [f"Fill in the nulls in {SYSTEM_FILE} before you submit it."]
    if not any(case.time_to_target_s for case in result.cases):
        notes.append("No run reached a target, so the submission has no time to train.")
    return Export(files, notes)


def _median_run(case: CaseResult) -> RunResult:
    """The layout has one log for a case. Of two middle runs, the slower is taken."""
    runs = case.successful_runs
    runs.sort(key=lambda run: (run.time_to_target_s or math.inf, -(run.images_per_second or 0)))
    return runs[len(runs) // 2]


def _log(case: CaseResult, run: RunResult) -> str:
    ending = run.time_to_target_s, _total_s(run), _average_throughput(case, run)
    return "\n".join([*log_lines(run.started_at or 1.0, _checksum(case), run.evaluations, *ending), ""])


def _total_s(run: RunResult) -> float:
    moments = [*run.trace.clock_s[-1:], *(each.clock_s for each in run.evaluations), run.time_to_target_s]
    return run.total_s or max(filter(None, moments), default=0.0)


def _average_throughput(case: CaseResult, run: RunResult) -> float | None:
    """AI-Rank divides the images by all the time, evaluation included. None if a log does not count them."""
    if not run.images_per_second or not run.evaluations or case.tool == AiRankReader.TOOL:
        return run.images_per_second
    if not (run.window_s and run.steps):
        return None
    images, seconds = run.images_per_second * run.window_s, _total_s(run)
    if not case.spec:  # another tool's window is part of its run, which counts from its first line
        steps = run.trace.step
        if len(steps) < 2:
            return None
        images, seconds = images * (steps[-1] - steps[0]) / run.steps, seconds - run.trace.clock_s[0]
    # Evaluation only slows a run, so a higher throughput means a faulty clock.
    return images / seconds if 0 < images < _TOLERANCE * run.images_per_second * seconds else None


def _checksum(case: CaseResult) -> str:
    return (case.spec and case.spec.data.fingerprint) or "unknown"


def _readme(runs: list[tuple[CaseResult, RunResult]]) -> str:
    """AI-Rank's speed-up is of times to train."""
    base_s = next((run.time_to_target_s for case, run in runs if case.devices == 1), None)
    lines = [
        "# Results",
        "",
        "| Devices | Target | Time to train | Images/s | Best top-1 | Speed-up |",
        "|---|---|---|---|---|---|",
    ]
    for case, run in runs:
        seconds = run.time_to_target_s
        cells = (
            case.devices,
            case.target and f"{case.target:g}%",
            seconds and f"{seconds:,.0f} s ({format_clock(seconds)})",
            (ips := _average_throughput(case, run)) and format_throughput(ips),
            run.best_top1 and f"{run.best_top1:.2f}%",
            base_s and seconds and f"{base_s / seconds:.2f}",
        )
        lines.append(f"| {' | '.join(str(cell or '-') for cell in cells)} |")
    commands = dict.fromkeys(shlex.join(case.command) for case, _ in runs if case.command)
    code = [f"    {line}" for command in commands for line in command.splitlines()]
    lines += ["", "# Reproducing them", "", *(code or [f"The runs are from the logs of {runs[0][0].tool}."])]
    return "\n".join(lines) + "\n"


def _data_readme(case: CaseResult) -> str:
    resized = "".join(f"\n{each.cause}\n" for each in case.warnings if each.code == "resized_images")
    return (
        f"# Data\n\nThe images are not included. Their checksum in the logs is {_checksum(case)}.\n{resized}"
    )


def system_information(case: CaseResult, submitter: str) -> dict[str, Any]:
    """Null stands for what the submitter must fill in."""
    environment = case.machine
    host = environment.host if environment else None
    gpus = environment.framework.gpus if environment and device_kind(case.device_type).is_accelerator else []
    versions = environment.framework.versions if environment else case.environment
    software = [f"{name} {version}" for name, version in versions.items()]
    return {
        "accelerator_memory_capacity": format_bytes(gpus[0].memory_bytes) if gpus else None,
        "accelerator_name": case.device_name,
        "accelerators_per_node": case.devices and case.nodes and case.devices // case.nodes,
        "host_memory_capacity": host and format_bytes(host.memory_bytes),
        "host_processor_core_count": host and len(host.cores),
        "host_processor_name": host and host.cpu,
        "host_processors_per_node": None,
        "host_storage_capacity": None,
        "host_storage_type": None,
        "number_of_nodes": case.nodes,
        "operating_system": host and host.os,
        "software_stack": ", ".join(software) or case.framework,
        "submitter": submitter,
        "hardware_name": case.device_name,
        "hardware_type": case.device_type and case.device_type.upper(),
    }
