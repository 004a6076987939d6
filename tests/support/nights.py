"""Nightly results that tests make up."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

from records import environment, plan, rank_events

from trainmark.plan.jobs import make_job
from trainmark.results import reading
from trainmark.results.record import Invocation, Sweep
from trainmark.spec.events import events_path
from trainmark.spec.job import JOB_FILE, MEASURE
from trainmark.spec.outcome import OK, Outcome
from trainmark.util.files import FORMAT_VERSION, to_json
from trainmark.util.messages import with_templates

FIRST = datetime(2026, 1, 1, 2, tzinfo=UTC)


def _write(path, record):
    """As the store does, without its wait for the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        json.dumps(with_templates({"format_version": FORMAT_VERSION, **to_json(record)}), indent=2)
    )


def planned(host=None, **settings):
    return plan(host or environment(gpus=2), **{"devices": 1, "batch_size": 100, "repeats": 1} | settings)


def night(day, speed=1.0, sweep=None, folder=None, tags=None, outcome=None, events=None):
    """At a speed of 1, a step takes 0.1 s. `events` makes a rank's, from its step's time and its rank."""
    sweep, folder = sweep or planned(), Path(folder or f"nightly/n{day}")
    started = (FIRST + timedelta(days=day)).isoformat()
    _write(folder / reading.RESULT_FILE, Sweep(sweep.cases))
    invocation = Invocation(
        started, ["trainmark"], sweep.environment, sweep.goals, missing=sweep.missing, tags=tags or {}
    )
    _write(folder / reading.INVOCATIONS / "001" / reading.INVOCATION_FILE, invocation)
    runs = [(index, repeat) for index, goal in enumerate(sweep.goals) for repeat in range(goal.repeats)]
    for number, (index, repeat) in enumerate(runs, 1):
        case, run = sweep.cases[index], folder / reading.RUNS / f"{number:03}-case{index + 1}"
        _write(run / JOB_FILE, make_job(sweep, index, MEASURE, case.batch_size or 100, []))
        _write(run / reading.OUTCOME_FILE, outcome or Outcome(OK))
        step_s = 0.1 / speed * (1 + 0.001 * repeat)
        for rank in range(case.devices):
            stream = events(step_s, rank) if events else rank_events([step_s] * 8)
            events_path(run, rank).write_text("".join(json.dumps(each) + "\n" for each in stream))
    return folder
