"""Reading a result folder, whether it is finished or not. docs/results.md has the layout."""

import contextlib
import re
from dataclasses import replace
from pathlib import Path

from trainmark.results.ranks import check_alike, check_history, read_rank
from trainmark.results.record import Invocation, RankRecord, ResultRecord, RunRecord, Sweep
from trainmark.results.skimming import skim_rank
from trainmark.spec.events import EventReader, events_path
from trainmark.spec.history import History
from trainmark.spec.job import FIT, JOB_FILE, TRAIN, Case, Job
from trainmark.spec.outcome import INTERRUPTED, OK, Outcome
from trainmark.util.errors import DamagedFile, UsageError
from trainmark.util.files import read_record
from trainmark.util.messages import msg
from trainmark.workloads.registry import WORKLOADS

RESULT_FILE = "result.json"
INVOCATION_FILE = "invocation.json"
SUMMARY_FILE = "summary.json"
OUTCOME_FILE = "outcome.json"
INVOCATIONS = "invocations"
RUNS = "runs"

_DAMAGE = (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError)
_NUMBERED = re.compile(r"(?P<serial>[0-9]+)(-case(?P<case>[0-9]+)(-fit(?P<batch>[0-9]+))?)?")


def serial_number(folder: Path) -> int:
    """What a run's or an invocation's name starts with, or 0 for another name, such as a copy's."""
    name = _NUMBERED.fullmatch(folder.name)
    return int(name["serial"]) if name else 0


def read_result(folder: Path, skim: bool = False) -> ResultRecord:
    """Skimming is many times as fast, and gives a benchmark's throughput but not its single steps."""
    if not (folder / RESULT_FILE).exists():
        raise UsageError(_not_a_result(folder))
    cases = read_record(folder / RESULT_FILE, Sweep).cases
    invocations, damage = _read_invocations(folder, cases)
    runs = _read_runs(folder, cases, skim)
    if runs and not (invocations or damage):
        damage.append(f"{folder / INVOCATIONS} is missing or empty")
    if unknown := {case.model for case in cases if not case.external} - WORKLOADS.keys():
        raise UsageError(f"{folder} was measured with the unknown model {min(unknown)}. Upgrade trainmark.")
    return ResultRecord(folder, cases, invocations, runs, damage)


def stored_cases(folder: Path) -> list[Case]:
    return read_record(folder / RESULT_FILE, Sweep).cases if (folder / RESULT_FILE).exists() else []


def first_invocation(folder: Path) -> Invocation | None:
    places = _numbered(folder / INVOCATIONS)
    return read_record(places[0] / INVOCATION_FILE, Invocation) if places else None


def read_run(folder: Path, skim: bool = False) -> RunRecord:
    job = read_record(folder / JOB_FILE, Job)
    history, is_training = _read_history(folder, job), job.purpose == TRAIN
    if not (folder / OUTCOME_FILE).exists():
        return RunRecord(
            folder, job, Outcome.failure(INTERRUPTED, msg("The run did not finish")), [], history
        )
    try:
        outcome = read_record(folder / OUTCOME_FILE, Outcome)
    except DamagedFile as error:
        return RunRecord(folder, job, Outcome.failure("damaged_record", error.cause), [], history)
    ranks: list[RankRecord] = []
    for rank in range(job.case.devices if outcome.status == OK else 0):
        file = events_path(folder, rank)
        try:
            skimmed = skim_rank(rank, file) if skim and not is_training else None
            ranks.append(skimmed or read_rank(rank, EventReader(file).read(), is_training))
            check_alike(ranks[-1], ranks[0], is_training)
            if is_training:
                check_history(job, history)
        except _DAMAGE as error:
            return RunRecord(
                folder, job, Outcome.failure("damaged_events", msg("{} is damaged: {}", file, error)), []
            )
    return RunRecord(folder, job, outcome, ranks, history)


def _read_history(folder: Path, job: Job) -> History:
    history = History()
    with contextlib.suppress(*_DAMAGE):  # in a run that succeeded, reading its ranks names the damage
        for _, event in EventReader(events_path(folder, 0)).read() if job.purpose == TRAIN else ():
            history.take(event)
    return history


def _read_invocations(folder: Path, cases: list[Case]) -> tuple[list[Invocation], list[str]]:
    """Those that can be read, and what is wrong with the others."""
    invocations, damage = [], []
    for place in _numbered(folder / INVOCATIONS):
        try:
            invocations.append(read_record(place / INVOCATION_FILE, Invocation))
        except DamagedFile as error:
            damage.append(error.cause)
        else:
            if len(invocations[-1].goals) != len(cases):
                raise _stray(place / INVOCATION_FILE, folder)
    return invocations, damage


def _read_runs(folder: Path, cases: list[Case], skim: bool) -> list[RunRecord]:
    runs: list[RunRecord] = []
    for place in _numbered(folder / RUNS):
        try:
            run = read_run(place, skim)
        except DamagedFile as error:
            if not (job := _guess_job(place, cases, runs)):
                raise
            run = RunRecord(
                place, job, Outcome.failure("damaged_record", error.cause), [], _read_history(place, job)
            )
        if not _belongs(run.job, cases):
            raise _stray(place, folder)
        runs.append(run)
    return runs


def _guess_job(run_folder: Path, cases: list[Case], earlier: list[RunRecord]) -> Job | None:
    """Enough of a lost job to count its run as a failed one of the right case and seed."""
    name = _NUMBERED.fullmatch(run_folder.name)
    if not name or (index := int(name["case"] or 0) - 1) not in range(len(cases)):
        return None
    case = cases[index]
    job = Job(case, index, case.purpose, case.batch_size or 0, [], None, 0, 0, None)
    if name["batch"]:
        return replace(job, purpose=FIT, batch_size=int(name["batch"]))
    before = [run for run in earlier if (run.job.case_index, run.job.purpose) == (index, case.purpose)]
    ended = {run.job.repeat for run in before if case.training and (run.succeeded or run.has_diverged)}
    repeat = min(set(range(len(ended) + 1)) - ended)
    return replace(job, repeat=repeat, batch_size=before[-1].job.batch_size if before else job.batch_size)


def _numbered(parent: Path) -> list[Path]:
    """A harness that is killed just after making a folder leaves it empty."""
    folders = [each for each in parent.glob("*") if serial_number(each) and any(each.glob("[!.]*"))]
    return sorted(folders, key=serial_number)


def _stray(path: Path, folder: Path) -> UsageError:
    return UsageError(f"{path} does not match the cases in {RESULT_FILE}. Move it out of {folder}.")


def _belongs(job: Job, cases: list[Case]) -> bool:
    return (
        job.case_index in range(len(cases))
        and job.case.resume_identity() == cases[job.case_index].resume_identity()
    )


def _not_a_result(folder: Path) -> str:
    if not folder.exists():
        return f"{folder} does not exist. Name the folder that trainmark bench printed."
    near = [parent for parent in folder.parents if (parent / RESULT_FILE).exists()]
    near += sorted((file.parent for file in folder.glob(f"*/{RESULT_FILE}")), reverse=True)
    remedy = f"Did you mean {near[0]}?" if near else "Name the folder that trainmark bench printed."
    return f"{folder} is not a result folder: it has no {RESULT_FILE}. {remedy}"
