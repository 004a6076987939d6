"""The log of NVIDIA's examples: `DLL` lines on the screen, and the same records in a JSON file.

`trainmark compat` writes it live, and `export.py` writes it afterwards. Epochs count from 0.
"""

import json
import time
from datetime import datetime
from pathlib import Path
from typing import Any

from trainmark.interop.commands.live_log import LiveLog, merged
from trainmark.interop.nvidia.checkpoints import export_checkpoints
from trainmark.spec.history import Epoch, LogInterval, Score, best_epoch, scored

Step = str | list[int]  # "PARAMETER", [epoch, iteration], [epoch], or [] for the summary

# By metric, its format and unit.
_METRICS = {
    "train.loss": (".5f", ""),
    "train.compute_ips": (".2f", "images/s"),
    "train.total_ips": (".2f", "images/s"),
    "train.lr": (".6g", ""),
    "val.top1": (".2f", "%"),
    "val.top5": (".2f", "%"),
    "val.loss": (".5f", ""),
    "val.total_ips": (".2f", "images/s"),
}


class DllLog(LiveLog):
    """What NVIDIA's DLLogger does. `args` are the script's flags."""

    def __init__(self, args: dict[str, Any], file: Path | None = None) -> None:
        self.file, self._args = file, args
        self.json_lines: list[str] = []  # if it has no file
        self._clock_s = 0.0  # of the last record
        self._unprinted: LogInterval | None = None
        self._window: LogInterval | None = None  # a benchmark's timed steps
        self._epochs: list[Epoch] = []

    def on_start(self) -> None:
        job, case = self.job, self.job.case
        as_run = {
            "data": case.data.path or case.data.kind,
            "arch": case.model,
            "batch_size": job.batch_size,
            "image_size": case.image_size,
            "amp": case.precision in ("fp16", "bf16"),
            "precision": case.precision,
            "framework": case.framework,
            "device_type": case.device_type,
            "warmup_steps": case.warmup,
            "resume": job.checkpointing and job.checkpointing.resume_from,
            "nodes": case.nodes,
            "distributed": case.devices > 1,
            "world_size": case.devices,
            **({"trainmark_max_side": case.data.max_side} if case.data.max_side else {}),
        }
        self.open(self._args | as_run)

    def on_evaluation(self, score: Score) -> None:
        self.started_at = time.time()
        self.open(self._args)
        self.write(0.0, [], self._accuracy(score))

    def open(self, parameters: dict[str, Any]) -> None:
        if self.file:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            self.file.write_text("")
        self.write(0.0, "PARAMETER", parameters)

    def write(self, clock_s: float, step: Step, data: dict[str, Any]) -> None:
        self._clock_s = clock_s
        self._write_json(type="LOG", step=step, data=data)
        self.show(self.line(self.started_at + clock_s, step, data))

    @classmethod
    def line(cls, moment: float, step: Step, data: dict[str, Any]) -> str:
        place = step if isinstance(step, str) else cls._format_step(step)
        return f"DLL {_date(moment)} - {place} {' '.join(_format_metric(*each) for each in data.items())}"

    def _write_json(self, **fields: Any) -> None:
        moment = self.started_at + self._clock_s
        times = {
            "timestamp": f"{moment:.6f}",
            "datetime": _date(moment),
            "elapsedtime": f"{self._clock_s:.6f}",
        }
        line = f"DLLL {json.dumps(times | fields)}"
        if self.file:
            with self.file.open("a") as file:
                print(line, file=file)
        else:
            self.json_lines.append(line)

    @staticmethod
    def _format_step(step: list[int]) -> str:
        names = zip(("Epoch", "Iteration"), step, strict=False)
        return "".join(f"{name}: {number} " for name, number in names) or "Summary:"

    @staticmethod
    def _accuracy(score: Score) -> dict[str, Any]:
        return {"val.top1": score.top1, "val.top5": score.top5, "val.loss": score.loss}


class PyTorchLog(DllLog):
    """Its iterations count from 1 in each epoch."""

    epoch_steps: int | None = None  # for a benchmark, which has no epochs of its own
    _timed_in_epoch: LogInterval | None = None

    def on_start(self) -> None:
        super().on_start()
        self.write_metadata()

    def write_metadata(self) -> None:
        for metric, (form, unit) in _METRICS.items():
            metadata = {"format": f":{form}"} | ({"unit": unit} if unit else {})
            self._write_json(type="METADATA", metric=metric, metadata=metadata)

    def on_steps(self, rank: int, interval: LogInterval) -> None:
        case, length = self.job.case, self.epoch_steps or self.job.steps_per_epoch * self.job.accumulation
        epoch, before = divmod(interval.batch - 1, length)
        ends_epoch = before + 1 == length or interval.batch == case.warmup + case.steps
        self._unprinted = merged(self._unprinted, interval)
        if ends_epoch or (before + 1) % self._args["print_freq"] < interval.batches:
            self.write(interval.clock_s, [epoch, before + 1], self._step_metrics(self._unprinted))
            self._unprinted = None
        if not case.training and interval.batch > case.warmup:
            self._window = merged(self._window, interval)
            self._timed_in_epoch = merged(self._timed_in_epoch, interval)
            if ends_epoch:
                self.write(interval.clock_s, [epoch], self._step_metrics(self._timed_in_epoch))
                self._timed_in_epoch = None

    def on_epoch(self, epoch: Epoch, with_lr: bool = True) -> None:
        self._epochs.append(epoch)
        metrics = _epoch_metrics([epoch]) | ({"train.lr": epoch.learning_rate} if with_lr else {})
        self.write(epoch.clock_s, [epoch.epoch - 1], metrics | self._validation_metrics(epoch))

    def on_success(self) -> None:
        if self._window:
            self.write(self._clock_s, [], self._step_metrics(self._window))
        elif self._epochs:
            best = self._validation_metrics(best_epoch(self._epochs)) if scored(self._epochs) else {}
            self.write(self._clock_s, [], _epoch_metrics(self._epochs) | best)

    def export_weights(self, result: Path) -> None:
        if self._epochs:
            export_checkpoints(result, self.job, self._epochs, self._args)

    def _step_metrics(self, steps: LogInterval) -> dict[str, Any]:
        metrics = _training_metrics(
            steps.loss, steps.batches * self.job.global_batch, steps.step_s, steps.wait_s
        )
        return metrics | {"train.lr": steps.learning_rate}

    def _validation_metrics(self, epoch: Epoch) -> dict[str, Any]:
        if not (score := epoch.score):
            return {}
        return self._accuracy(score) | {"val.total_ips": score.images / epoch.evaluation_s}


class TensorFlowLog(DllLog):
    """Its steps count from 0 over the whole run, and a benchmark's warm-up has no lines."""

    def on_start(self) -> None:
        super().on_start()
        self.show(f"Num GPUs {self.job.case.devices}")
        self.show(f"Per-GPU Batch Size {self.job.batch_size}")

    def on_steps(self, rank: int, interval: LogInterval) -> None:
        job, step = self.job, interval.batch - 1
        if step >= job.case.warmup:
            self._window = merged(self._window, interval)
        if step < min(job.case.warmup, self._args["warmup_steps"]):
            return
        self._unprinted = merged(self._unprinted, interval)
        if step % self._args["display_every"] >= interval.batches:
            return
        steps, self._unprinted = self._unprinted, None
        if self._args["mode"] == "training_benchmark":
            self.write(steps.clock_s, [0, step], {"total_ips": self._throughput(steps)})
        else:
            metrics = {"cross_entropy": steps.loss, "learning_rate": steps.learning_rate}
            place = [step // job.steps_per_epoch if job.case.training else 0, step]
            self.write(steps.clock_s, place, {"imgs_per_sec": self._throughput(steps)} | metrics)

    def on_epoch(self, epoch: Epoch) -> None:
        self._epochs.append(epoch)
        metrics = {"cross_entropy": epoch.stats.loss, "learning_rate": epoch.learning_rate}
        self.write(
            epoch.clock_s, [epoch.epoch - 1], metrics | (self._accuracy(epoch.score) if epoch.score else {})
        )

    def on_success(self) -> None:
        if self._epochs:
            self.write(
                self._clock_s, [], {"train_throughput": _epoch_metrics(self._epochs)["train.total_ips"]}
            )
            for last in scored(self._epochs)[-1:]:  # a paused run may have none
                throughput = last.score.images / last.evaluation_s
                self.write(self._clock_s, [], self._accuracy(last.score) | {"eval_throughput": throughput})
        elif self._window:
            self.write(self._window.clock_s, [], {"train_throughput": self._throughput(self._window)})

    def _throughput(self, interval: LogInterval) -> float:
        return interval.batches * self.job.global_batch / interval.step_s

    @staticmethod
    def _format_step(step: list[int]) -> str:
        return str(tuple(step))

    @staticmethod
    def _accuracy(score: Score) -> dict[str, Any]:
        return {"top1_accuracy": score.top1 / 100, "top5_accuracy": score.top5 / 100}


def _epoch_metrics(epochs: list[Epoch]) -> dict[str, Any]:
    """Over all of them, with the last one's loss."""
    stats = [each.stats for each in epochs]
    sums = (sum(getattr(each, name) for each in stats) for name in ("images", "seconds", "wait_s"))
    return _training_metrics(stats[-1].loss, *sums)


def _training_metrics(loss: float, images: float, seconds: float, wait_s: float) -> dict[str, Any]:
    return {
        "train.loss": loss,
        "train.compute_ips": images / (seconds - wait_s),
        "train.total_ips": images / seconds,
    }


def _format_metric(name: str, value: Any) -> str:
    form, unit = _METRICS.get(name, ("", ""))
    text = "None" if value is None else format(value, form)
    return f"{name} : {' '.join(text.splitlines())} {unit}"


def _date(moment: float) -> str:
    return datetime.fromtimestamp(moment).isoformat(" ", "microseconds")
