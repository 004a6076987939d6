"""MLPerf's `:::MLLOG` lines, and the `:::MLL` of version 0.6."""

import itertools
import math
import re
import statistics
from typing import Any

from trainmark.interop.log_parsing.log import MAX_EVALUATIONS, Log, Reader, Reported, Score, model_name
from trainmark.interop.log_parsing.text import Unreadable, json_objects
from trainmark.interop.log_parsing.values import count, found, number, per_cent, positive
from trainmark.interop.mlperf.timeline import EVENTS, ClockSetBack, Timeline, Timing
from trainmark.results.model import CaseResult
from trainmark.spec.imagenet import TRAIN_IMAGES
from trainmark.util.messages import Diagnostic, msg
from trainmark.workloads.registry import REFERENCE_MODEL

_RECORD = re.compile(r':::MLLOG (\{(?!.{0,200}"weights_initialization").*)')
_OLD_RECORD = re.compile(r":::MLL ([\d.]+) (\w+): (\{.*)")
_OPENING = "(?:submission_benchmark|cache_clear|init_start)"
_KEPT = {
    *("submission_benchmark", "submission_platform", "submission_org", "submission_division", "opt_name"),
    *("global_batch_size", "d_batch_size", "gradient_accumulation_steps", "trainmark_workload"),
    *("train_samples", "num_train_examples"),
}
_SCORED_RUNS = 5
# Submitters round an epoch to whole batches.
_EPOCH_ROUNDING = 0.1
# A platform's number counts hosts, unless it stands before one of these, as in "8xA100".
_DEVICE = re.compile(r"(?:(?:NVIDIA|Tesla|AMD)[ _-])*(?:[ABHLPTV]\d|MI\d|RTX|Gaudi|TPU)", re.IGNORECASE)


class MlperfReader(Reader):
    TOOL = "MLPerf"
    MARKERS = (":::MLL",)
    RUN_START = re.compile(rf'"key": "{_OPENING}"|:::MLL [\d.]+ {_OPENING}:')

    def __init__(self) -> None:
        super().__init__()
        self._given: dict[str, Any] = {}
        self._timeline = Timeline()
        self._reported_ips: dict[object, float] = {}

    def parse(self, text: str, rank: int | None) -> None:
        for record in json_objects(_RECORD.findall(text)):
            self._parse_record(number(record.get("time_ms")) / 1000, str(record.get("key")), record)
        for clock, key, rest in _OLD_RECORD.findall(text):
            for record in json_objects([rest]):
                self._parse_record(number(clock), key, record)
        if max(len(self._reported_ips), *map(len, self._timeline.clocks.values())) > MAX_EVALUATIONS:
            raise Unreadable(msg("It has over {:,} epochs, which is the limit.", MAX_EVALUATIONS))

    def _parse_record(self, clock: float, key: str, record: dict[str, Any]) -> None:
        log, value, about = self.log, record.get("value"), record.get("metadata")
        about = about if isinstance(about, dict) else {}
        if key in _KEPT:  # some of these are stamped with 0
            if "PLACEHOLDER" not in str(value) or key == "submission_platform":
                self._given[key] = value
        elif not positive(clock):
            return
        elif key == "run_start":
            log.started = log.started or clock
        elif key == "run_stop" and not log.ended:
            log.ended = clock
            log.reached_target = clock if about.get("status") == "success" else None
        elif key in EVENTS:
            self._parse_event(clock, key, value, about)
        elif key in ("tracked_stats", "throughput"):
            stats = value if isinstance(value, dict) else {key: value}
            if ips := positive(stats.get("throughput", stats.get("imgs_sec"))):
                self._reported_ips.setdefault(count(about.get("step")) or clock, ips)

    def _parse_event(self, clock: float, key: str, value: Any, about: dict[str, Any]) -> None:
        timeline, given = self._timeline, about.get("first_epoch_num" if "block" in key else "epoch_num")
        epoch = round(number(given)) if 0 <= number(given) < 1e6 else None
        if key == "eval_accuracy":
            if (top1 := per_cent(value, 100)) is None:
                return
            if epoch is None:
                epoch, timeline.has_numbered_scores = len(self.log.scores) + 1, False
            self.log.add_score(epoch, Score(clock, top1))
        if epoch is not None:
            timeline.clocks[key].setdefault(epoch, clock)
            if key == "block_start" and (epochs := count(about.get("epoch_count"))):
                timeline.epoch_counts.setdefault(epoch, epochs)

    def finish(self) -> list[Log]:
        log, timeline = self.log, self._timeline
        benchmark = str(self._given.get("submission_benchmark", "resnet"))
        if benchmark != "resnet" and model_name(benchmark) != REFERENCE_MODEL:
            raise Unreadable(msg("It is of MLPerf's benchmark {:.40}, not of resnet.", benchmark))
        self._describe_run()
        timing, ended, shift = Timing([]), log.ended, timeline.renumber()
        if "trainmark_workload" in self._given:  # we log an epoch's end once its work is done
            ended = ended or max(timeline.clocks["epoch_stop"].values(), default=None)
        try:
            if (timing := timeline.timing(ended)).intervals and (samples := self._samples()):
                self._add_steps(timing, samples)
            elif timeline.clocks["epoch_stop"] and not timing.intervals:
                log.why_no_throughput = msg("No evaluation or run_stop shows that its epochs finished.")
        except ClockSetBack as error:
            log.why_no_throughput = log.why_no_time_to_train = error.reason
        except Unreadable as error:
            log.why_no_throughput = error.reason
        if self._reported_ips:
            ips = statistics.fmean(self._reported_ips.values())
            log.reported = Reported(ips, is_mean_of_ips=True, counts_warmup=True, is_queued=timing.is_queued)
        if timeline.has_numbered_scores:
            log.scores = {epoch + shift: score for epoch, score in log.scores.items() if epoch + shift}
        log.is_cut_short = not log.ended
        return [log]

    def _add_steps(self, timing: Timing, samples: int) -> None:
        """One line for each interval, on a clock that stands still during evaluation."""
        log = self.log
        steps = math.ceil(samples / (log.setup.global_batch or samples))
        epochs = itertools.accumulate((each.epochs for each in timing.intervals), initial=0)
        clocks = itertools.accumulate((each.seconds for each in timing.intervals), initial=log.started or 0.0)
        log.steps.add(None, 0, [steps * each for each in epochs], list(clocks))
        log.images_per_step = samples / steps
        if timing.counts_evaluation:
            cause = "The log does not say when its evaluations start, so the throughput counts their time."
            log.warnings.append(Diagnostic("evaluation_counted", cause, "Compare it by its time to train."))

    def _samples(self) -> int | None:
        """In an epoch. MLPerf's rules prescribe all of ImageNet."""
        given = self._given
        samples = count(given.get("train_samples", given.get("num_train_examples")))
        is_submission = "submission_benchmark" in given and "trainmark_workload" not in given
        if samples and "trainmark_workload" in given and (batch := count(given.get("global_batch_size"))):
            return samples - samples % batch  # our epochs leave out what fills no batch
        if not samples and is_submission:
            cause = msg("It has no train_samples, so an epoch is taken as {:,} images.", TRAIN_IMAGES)
            remedy = "Check that it trained on all of ImageNet."
            self.log.warnings.append(Diagnostic("assumed_imagenet", cause, remedy))
            return TRAIN_IMAGES
        is_closed = is_submission and given.get("submission_division") == "closed"
        if samples and is_closed and abs(samples / TRAIN_IMAGES - 1) > _EPOCH_ROUNDING:
            raise Unreadable(
                msg("Its train_samples is {:,}, but the closed division has {:,}.", samples, TRAIN_IMAGES)
            )
        return samples

    def _describe_run(self) -> None:
        log, setup, given = self.log, self.log.setup, self._given
        platform = str(given.get("submission_platform") or "")
        systems = count(found(r"^(\d+) ?x", platform))
        if "PLACEHOLDER" not in platform:
            setup.device_name = re.sub(r"^\d+ ?x ?", "", platform) or None
        accumulation = count(given.get("gradient_accumulation_steps")) or 1
        setup.global_batch = count(number(given.get("global_batch_size")) / accumulation)
        setup.batch_size = count(given.get("d_batch_size"))
        setup.model, setup.data, setup.nodes = REFERENCE_MODEL, "folder", systems
        if isinstance(ours := given.get("trainmark_workload"), dict):  # our platform counts devices
            setup.model, setup.image_size = str(ours.get("model")), count(ours.get("image_size"))
            setup.nodes, setup.devices, log.target = None, systems, per_cent(ours.get("target"))
            if ours.get("max_side"):
                log.mark_resized()
        elif systems and (
            _DEVICE.match(setup.device_name or "") or setup.global_batch == systems * (setup.batch_size or 0)
        ):
            setup.nodes = None
        if not ours and given.get("submission_division") == "open":
            cause = "It is of MLPerf's open division, which may change the model and the images."
            log.warnings.append(Diagnostic("nonstandard_workload", cause, "Compare it by its time to train."))
        names = {"submission_org": "submitter", "opt_name": "optimizer"}
        log.settings = {name: str(given[key]) for key, name in names.items() if key in given}


def mlperf_score_s(case: CaseResult) -> float | None:
    """The mean of five runs without the fastest and the slowest, which may have missed the target."""
    times = sorted(run.time_to_target_s for run in case.runs if run.time_to_target_s)
    if case.tool != MlperfReader.TOOL or len(case.runs) != _SCORED_RUNS or len(times) < _SCORED_RUNS - 1:
        return None
    return statistics.fmean(times[1 : _SCORED_RUNS - 1])
