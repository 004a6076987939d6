"""timm's output folder, where a log, summary.csv and args.yaml each hold a part of one run."""

import contextlib
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainmark.interop import registry
from trainmark.interop.log_parsing.files import parse_file
from trainmark.interop.log_parsing.log import Log, model_name
from trainmark.interop.log_parsing.text import Unreadable
from trainmark.interop.log_parsing.values import count
from trainmark.util.messages import Diagnostic, msg
from trainmark.util.text import decode_text
from trainmark.workloads.registry import REFERENCE_MODEL, REFERENCE_WORKLOAD

SUMMARY_FILE, ARGUMENTS_FILE = "summary.csv", "args.yaml"
_CHECKPOINT = re.compile(r"(?:checkpoint-\d+|last|model_best|recovery-[\d-]+)\.pth\.tar")
_MAX_ARGUMENTS_BYTES, _MAX_NEIGHBOURS = 2**16, 100
_SAME_SCORE = 0.0011  # a log has three decimals
_PARAMETERS_PER_CLASS = 2049
_PRECISIONS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
# Those that change the speed.
_SETTINGS = ("channels_last", "torchcompile", "torchscript", "grad_checkpointing", "sync_bn", "model_ema")


def is_companion(path: Path) -> bool:
    """Whether timm wrote it beside its summary, and it is no log."""
    is_named = path.name == ARGUMENTS_FILE or _CHECKPOINT.fullmatch(path.name)
    return bool(is_named) and path.with_name(SUMMARY_FILE).is_file()


def model_title(name: str, parameters: int | None = None) -> str:
    """Without the tag of its weights, which a log joins with an underscore."""
    is_tagged = re.fullmatch(r"resnet50[._](?!gn[._])\w+_in1k", name)
    name = REFERENCE_MODEL if is_tagged else model_name(name)
    if name == REFERENCE_MODEL and parameters:
        added = parameters - REFERENCE_WORKLOAD.parameter_count()
        if added % _PARAMETERS_PER_CLASS:  # --model-kwargs changed more than its classes
            return f"{name} with {parameters:,} parameters"
    return name


def complete_logs(logs: list[Log], path: Path) -> list[Log]:
    """The summary has all epochs of a resumed run. It and the arguments go only to a log that fits."""
    for summary in _parsed(path.with_name(SUMMARY_FILE), "timm.summary:SummaryReader", ()):
        if log := next((log for log in logs if _is_same_run(log, summary)), None):
            log.scores |= summary.scores
            log.has_diverged = summary.has_diverged
    for log in logs:
        _add_arguments(log, path)
    return logs


def complete_summary(summary: Log, path: Path, wanted_steps: Sequence[int]) -> Log:
    """The log beside it that has the same scores, or else itself."""
    with contextlib.suppress(OSError):
        files = (each for each in sorted(path.parent.iterdir()) if each != path and not is_companion(each))
        for file in itertools.islice(files, _MAX_NEIGHBOURS if path.name == SUMMARY_FILE else 0):
            logs = _parsed(file, "timm.reader:TimmReader", wanted_steps)
            if log := next((log for log in logs if _is_same_run(log, summary)), None):
                complete_logs([log], file)
                log.found_in = file
                return log
    _add_arguments(summary, path)
    return summary


def _parsed(path: Path, reader: str, wanted_steps: Sequence[int]) -> list[Log]:
    try:
        return parse_file(path, [registry.load(reader)], wanted_steps)[1] if path.is_file() else []
    except Unreadable:
        return []


def _is_same_run(log: Log, summary: Log) -> bool:
    shared = [
        (score, summary.scores[epoch]) for epoch, score in log.scores.items() if epoch in summary.scores
    ]
    return bool(shared) and all(
        abs(ours.top1 - theirs.top1) < _SAME_SCORE
        and (ours.top5 is None or theirs.top5 is None or abs(ours.top5 - theirs.top5) < _SAME_SCORE)
        for ours, theirs in shared
    )


def _add_arguments(log: Log, path: Path) -> None:
    if not (file := path.with_name(ARGUMENTS_FILE)).is_file():
        return
    given, setup = _read_arguments(file), log.setup
    accumulated = count(given.get("grad_accum_steps")) or 1
    batch = (count(given.get("batch_size")) or 0) * accumulated * (count(given.get("aug_splits")) or 1)
    name = given["model"][:99] if isinstance(given.get("model"), str) else ""
    if given.get("num_gpu", 1) != 1:  # the oldest versions' DataParallel shares one batch out
        batch = 0
    is_mixed = any(given.get(key) is True for key in ("amp", "native_amp", "apex_amp"))
    if not name or not _fits(log, name, batch) or log.is_mixed_precision not in (None, is_mixed):
        cause = msg("The {} beside it is damaged or of another run, and was not used.", ARGUMENTS_FILE)
        remedy = "Keep each run's files in a folder of their own."
        log.warnings.append(Diagnostic("conflicting_facts", cause, remedy))
        return
    title = model_title(name) + (" with --model-kwargs" if given.get("model_kwargs") else "")
    sizes = given["input_size"] if isinstance(given.get("input_size"), list) else []
    setup.model, setup.batch_size = setup.model or title, batch or None
    setup.image_size = setup.image_size or count(sizes[-1] if sizes else given.get("img_size"))
    dtype = given.get("amp_dtype", "float16") if is_mixed else given.get("model_dtype") or "float32"
    setup.precision = setup.precision or (_PRECISIONS.get(dtype) if isinstance(dtype, str) else None)
    log.settings |= {key: "on" for key in _SETTINGS if given.get(key)}
    if accumulated > 1:
        log.settings["grad_accum_steps"] = str(accumulated)
    if any(given.get(key) for key in ("pretrained", "initial_checkpoint", "resume")):
        log.is_from_scratch = False


def _fits(log: Log, name: str, batch: int) -> bool:
    setup = log.setup
    logged = (setup.model or "").partition(" ")[0]
    if logged and re.sub(r"[\W_]", "", logged) != re.sub(r"[\W_]", "", model_title(name)):
        return False
    if not (batch and setup.global_batch):
        return True
    return setup.global_batch == batch * (setup.devices or setup.global_batch // batch)


def _read_arguments(path: Path) -> dict[str, Any]:
    import yaml

    try:
        with path.open("rb") as file:
            content = file.read(_MAX_ARGUMENTS_BYTES + 1)
        given = yaml.safe_load(decode_text(content)) if len(content) <= _MAX_ARGUMENTS_BYTES else None
    except (OSError, ValueError, RecursionError, yaml.YAMLError):
        return {}
    return given if isinstance(given, dict) else {}
