"""Training cases in the table and in the JSON document."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from trainmark.analysis.summary import CaseSummary
from trainmark.analysis.training import Course
from trainmark.results.record import training_folder
from trainmark.spec.history import Epoch
from trainmark.spec.job import Case
from trainmark.spec.units import counted, format_clock, format_rate

Document = dict[str, Any]


def _time(row: CaseSummary) -> str:
    if row.time_to_target_s:
        return format_clock(row.time_to_target_s)
    if not row.rates:
        return row.status.replace("_", " ")
    return "not valid" if row.case.training and row.case.training.weights_digest else "not reached"


def _median(figure: Callable[[Course], float], word: Callable[[float], str]) -> Callable[[CaseSummary], str]:
    return lambda row: "-" if (value := row.over_courses(figure)) is None else word(value)


# Titles have two lines.
FIGURES: dict[str, Callable[[CaseSummary], str]] = {
    "runs": lambda row: f"{len(row.successful_runs)}/{row.goal.repeats}",
    "epochs": _median(lambda course: len(course.epochs), "{:g}".format),
    "best\ntop-1": _median(lambda course: course.best.score.top1, "{:.2f}%".format),
    "its\ntop-5": _median(lambda course: course.best.score.top5, "{:.2f}%".format),
    "time to\ntarget": _time,
    "speed-up\nin time": lambda row: f"{row.time_speedup:.2f}x" if row.time_speedup else "-",
    "images/s\nin all": _median(lambda course: course.images_per_second, format_rate),
    "without\ndata wait": _median(lambda course: course.compute_images_per_second, format_rate),
}

_COURSE_FIGURES: dict[str, Callable[[Course], Any]] = {
    "images_per_second": lambda course: course.images_per_second,
    "compute_images_per_second": lambda course: course.compute_images_per_second,
    "data_wait_share": lambda course: course.data_wait_share,
    "time_to_target_s": lambda course: course.time_to_target_s,
    "epochs_to_target": lambda course: course.at_target and course.at_target.epoch,
    "best_top1": lambda course: course.best.score.top1,
    "best_top5": lambda course: course.best.score.top5,
    "best_epoch": lambda course: course.best.epoch,
    "total_s": lambda course: course.epochs[-1].clock_s,
    "steps": lambda course: len(course.epochs) * course.run.job.steps_per_epoch,
    "images": lambda course: course.images,
    "skipped_steps": lambda course: course.skipped_steps,
    "skipped_images": lambda course: course.skipped_images,
}


def describe_recipe(case: Case) -> str:
    if not (training := case.training):
        return ""
    changes = ", ".join(
        f"{each.setting} {each.value} (was {each.recipe_value})" for each in training.overrides
    )
    return (
        f"{training.recipe_name}, {counted(training.schedule.epochs, 'epoch')} at an optimiser's batch of "
        f"{training.optimizer_batch_size:,}, target {training.target:g}% top-1"
        + (f", with {changes}" if changes else "")
    )


def course_document(course: Course) -> Document:
    job = course.run.job
    return {
        **{
            name: figure(course) if course.run.succeeded else None for name, figure in _COURSE_FIGURES.items()
        },
        "seed": job.seed,
        "weights_folder": str(training_folder(course.run.folder.parents[1].absolute(), job)),
        "launches": [{"folder": run.folder.name, **asdict(run.outcome)} for run in course.launches],
        "resumed_at_steps": course.resumed_at_steps,
        "epochs": list(map(_epoch_document, course.epochs)),
    }


def _epoch_document(epoch: Epoch) -> Document:
    return {
        "epoch": epoch.epoch,
        "clock_s": epoch.clock_s,
        "learning_rate": epoch.learning_rate,
        "loss": epoch.effort.loss,
        "images_per_second": epoch.effort.images / epoch.effort.seconds,
        "evaluation_s": epoch.evaluation_s,
        "validation_images": epoch.score.images,
        "validation_loss": epoch.score.loss,
        "top1": epoch.score.top1,
        "top5": epoch.score.top5,
    }
