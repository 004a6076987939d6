"""The logs of NVIDIA's PyTorch, TensorFlow and MXNet examples: `DLL` lines, or `raport.json`."""

import math
import re
from collections.abc import Sequence
from typing import Any

from trainmark.interop.log_parsing.log import (
    PRECISIONS,
    RECIPE_SETTINGS,
    Log,
    Reader,
    Reported,
    Score,
    model_name,
)
from trainmark.interop.log_parsing.steps import Steps
from trainmark.interop.log_parsing.text import json_objects
from trainmark.interop.log_parsing.values import (
    columns,
    count,
    found,
    number,
    numbers,
    per_cent,
    positive,
    unix_times,
)
from trainmark.spec.dataset import RESIZED
from trainmark.util.messages import msg
from trainmark.workloads.registry import REFERENCE_MODEL

_IPS_KEYS = ("train.total_ips", "train.ips", "total_ips", "imgs_per_sec")
_LOSS_KEYS = ("train.loss", "total_loss", "cross_entropy")

_TOOLS = {"pytorch": "NGC PyTorch", "tensorflow": "NGC TensorFlow", "mxnet": "NGC MXNet"}
_SETTINGS = {
    "data_backend": "loader",
    "memory_format": "memory_format",
    "dali": "dali",
    "xla": "xla",
    "use_xla": "xla",
}
_GIVEN_WEIGHTS = ("resume", "pretrained_weights", "model.pretrained_from_file", "finetune_checkpoint", "load")
_UNSET = ("", "None")
# TensorFlow's and MXNet's. TensorFlow's prints the same lines in these as in training.
_UNTRAINED_MODES = ("inference_benchmark", "evaluate", "predict", "val", "pred")

_HEAD = r"DLL (\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d{1,9})?) - "
_STEP = re.compile(
    _HEAD + r"(?:Epoch: |\()(\d{1,6})(?: Iteration: |, )(\d{1,9})\)? ++(?!Val|val\.|eval)"
    r"(?:train\.loss : (\S+) )?(?:(?:.{0,99}?total_ips|.{0,9}train\.ips|imgs_per_sec) : (\S+)\s)?"
)
_LATE_LOSS = re.compile(r" - \((\d{1,6}), (\d{1,9})\).{0,200}(?:total_loss|cross_entropy) : (\S+)\s")
_OTHER = re.compile(_HEAD + r"(PARAMETER|Summary:|\(\)|Epoch: \d{1,6}(?= +[a-z])|\(\d{1,6},\))( .*\s)")
_PAIR = re.compile(r"(?<= )([\w.]+) : ")


class NgcReader(Reader):
    """What DLLogger's records mean. A subclass parses one form of them."""

    TOOL = "NGC"

    def __init__(self) -> None:
        super().__init__()
        self.parameters: dict[str, str] = {}
        self.ips_key = ""  # it tells the frameworks apart
        self.has_trained = False  # TensorFlow's evaluation then prints lines like its training's
        self._ips: float | None = None
        self._first_epoch = math.inf

    def _on_parameters(self, clock: float, parameters: dict[str, Any]) -> None:
        self.log.started = self.log.started or positive(clock)
        if len(self.parameters) < 10_000:
            self.parameters |= {name: str(value).strip() for name, value in parameters.items()}

    def _on_epoch(self, clock: float, epoch: int, metrics: dict[str, Any]) -> None:
        self._first_epoch = min(self._first_epoch, epoch)
        self._on_score(clock, epoch + 1, metrics)

    def _on_summary(self, clock: float, metrics: dict[str, Any]) -> None:
        log = self.log
        log.ended = positive(clock)
        log.compute_ips = positive(metrics.get("train.compute_ips")) or log.compute_ips
        for name in (*_IPS_KEYS, "train_throughput"):
            if ips := positive(metrics.get(name)):
                self._ips, self.ips_key = ips, name
        self.has_trained = self.has_trained or "train_throughput" in metrics
        if "top1_accuracy" in metrics:  # TensorFlow's scores belong to no epoch
            epochs = log.steps.lines["epoch"]
            self._on_score(clock, int(epochs[-1]) + 1 if len(epochs) else 1, metrics)

    def _on_score(self, clock: float, epoch: int, metrics: dict[str, Any]) -> None:
        is_fraction = "top1_accuracy" in metrics or "train.ips" in metrics or "kv_store" in self.parameters
        scale = 100 if is_fraction else 1
        top1 = per_cent(_first_of(metrics, ("val.top1", "val.accuracy", "top1_accuracy")), scale)
        if top1 is not None and math.isfinite(clock):
            top5 = per_cent(_first_of(metrics, ("val.top5", "val.top_k_accuracy_5", "top5_accuracy")), scale)
            loss, ips = positive(_first_of(metrics, _LOSS_KEYS)), positive(_first_of(metrics, _IPS_KEYS))
            self.log.add_score(epoch, Score(clock, top1, top5, loss, ips))

    def finish(self) -> list[Log]:
        log, given = self.log, self.parameters
        is_ours = "interruptions" in given or "framework" in given
        dialect = self._dialect()
        log.tool = "trainmark's DLL log" if is_ours else _TOOLS.get(dialect or "", self.TOOL)
        log.setup.framework = _text(given.get("framework")) if is_ours else dialect
        _describe_run(log, given, dialect)
        if self._ips:
            counts_warmup = log.warmup is None
            log.reported = Reported(self._ips, is_mean_of_ips=not is_ours, counts_warmup=counts_warmup)
        # PyTorch's line has the mean of its steps' throughputs, and TensorFlow's has its last step's.
        log.has_exact_ips = dialect == "mxnet"
        log.is_cut_short = log.ended is None
        is_resumed = 0 < self._first_epoch < math.inf
        log.is_from_scratch = not is_resumed and not any(_text(given.get(name)) for name in _GIVEN_WEIGHTS)
        if given.get("mode") in _UNTRAINED_MODES or given.get("evaluate") == "True":
            if not log.scores:
                log.why_not_training = msg(
                    "Its mode is {:.40}, so it did not train.", given.get("mode", "evaluate")
                )
            log.steps, log.reported, log.is_from_scratch = Steps(), None, False
        return [log]

    def _dialect(self) -> str | None:
        if "kv_store" in self.parameters or self.ips_key == "train.ips":
            return "mxnet"
        if "iter_unit" in self.parameters or self.ips_key in (*_IPS_KEYS[2:], "train_throughput"):
            return "tensorflow"
        return "pytorch" if "world_size" in self.parameters or self.ips_key else None


class DllReader(NgcReader):
    MARKERS = ("DLL ",)
    RUN_START = re.compile(r" - PARAMETER +(?!model\.)")

    def parse(self, text: str, rank: int | None) -> None:
        end = text.find("\n", summary) if (summary := text.find(" train_throughput : ")) >= 0 else -1
        for part in (text[: end + 1], text[end + 1 :]):
            self._parse_lines(part, rank)

    def _parse_lines(self, text: str, rank: int | None) -> None:
        (dates, epochs, steps, losses, throughputs), others = columns(_STEP, text)
        if dates and not self.has_trained:
            if any(name in others for name in _LOSS_KEYS[1:]):  # TensorFlow's may have a line of its own
                late = {(epoch, step): value for epoch, step, value in _LATE_LOSS.findall(text)}
                losses = [late.get(place, "") for place in zip(epochs, steps, strict=True)]
            self.log.steps.add(rank, numbers(epochs), numbers(steps), unix_times(dates), losses, throughputs)
            self.ips_key = self.ips_key or next((name for name in _IPS_KEYS if f" {name} : " in text), "")
        for date, place, rest in _OTHER.findall(others):
            clock, words = unix_times([date])[0].item(), _PAIR.split(rest)
            pairs = dict(zip(words[1::2], words[2::2], strict=True))
            metrics = {name: value.strip().partition(" ")[0] for name, value in pairs.items()}
            if place == "PARAMETER":
                self._on_parameters(clock, pairs)
            elif epoch := found(r"(\d+)", place):
                self._on_epoch(clock, int(epoch), metrics)
            else:
                self._on_summary(clock, metrics)
        self.log.setup.find_counts(others, devices=r"Num GPUs:? (\d+)\s")
        self.log.setup.find_counts(others, batch_size=r"Per-GPU Batch Size:? (\d+)\s")


class RaportReader(NgcReader):
    """The same records, each as JSON behind `DLLL`."""

    MARKERS = ("DLLL {",)
    RUN_START = re.compile(r'"step": ?"PARAMETER", ?"data": ?\{"(?!model\.)')

    def parse(self, text: str, rank: int | None) -> None:
        rows = []
        for record in json_objects(re.findall(r"DLLL (\{.*)", text)):
            place, data = record.get("step"), record.get("data")
            if not isinstance(data, dict):
                continue
            clock = number(record.get("timestamp"))
            match place:
                case [int(epoch), int(step)] if 0 <= epoch < 1e6 and 0 <= step < 1e9:
                    if (ips := _first_of(data, _IPS_KEYS)) is not None and not self.has_trained:
                        rows.append((epoch, step, clock, _first_of(data, _LOSS_KEYS), ips))
                        self.ips_key = self.ips_key or next(name for name in _IPS_KEYS if name in data)
                case [int(epoch)] if 0 <= epoch < 1e6:
                    self._on_epoch(clock, epoch, data)
                case []:
                    self._on_summary(clock, data)
                case "PARAMETER":
                    self._on_parameters(clock, data)
        if rows:
            self.log.steps.add(rank, *zip(*rows, strict=True))


def _first_of(metrics: dict[str, Any], names: Sequence[str]) -> Any:
    for name in names:
        if name in metrics:
            return metrics[name]
    return None


def _describe_run(log: Log, given: dict[str, str], dialect: str | None) -> None:
    setup = log.setup
    setup.nodes = count(given.get("nodes"))
    setup.devices = count(given.get("world_size")) or setup.devices
    setup.precision = _precision(given)
    setup.image_size = count(given.get("image_size"))
    setup.device_name = _text(given.get("device_name"))
    setup.device_type = _text(given.get("device_type"))
    if dialect == "mxnet":
        setup.global_batch = count(given.get("batch_size"))
        setup.devices_per_node = len(re.findall(r"\d+", given.get("gpus", ""))) or None
    else:
        setup.batch_size = count(given.get("batch_size")) or setup.batch_size
    if architecture := _text(given.get("arch")):
        is_standard = (architecture, given.get("num_layers")) == ("resnetv15", "50")
        setup.model = REFERENCE_MODEL if is_standard else model_name(architecture)
    if place := given.keys() & {"data", "data_dir", "data_train"}:
        is_synthetic = given.get("data_backend", "").startswith("synt") or given[min(place)] == "synthetic"
        setup.data = "synthetic" if is_synthetic or not _text(given[min(place)]) else "folder"
    if "trainmark_max_side" in given or given.get("data") == RESIZED:
        log.mark_resized()
    if 0 <= (warmup := number(given.get("warmup_steps"))) < 1e9:
        log.warmup = int(warmup)
    if workers := _text(given.get("workers")):  # people fit them to the devices, so they do not end a series
        log.environment["workers"] = workers
    log.target = per_cent(given.get("target"))
    log.settings = {name: given[key] for key, name in _SETTINGS.items() if _text(given.get(key))}
    log.settings |= {name: given[name] for name in RECIPE_SETTINGS if log.scores and name in given}


def _precision(given: dict[str, str]) -> str | None:
    if given.get("precision", "").lower() in PRECISIONS:
        return given["precision"].lower()
    switches = [given[name] for name in ("amp", "fp16", "use_tf_amp", "dtype") if name in given]
    if {"True", "float16"}.intersection(switches):
        return "fp16"
    return "fp32" if {"False", "float32"}.intersection(switches) else None


def _text(value: str | None) -> str | None:
    return None if value in _UNSET else value
