"""`python -m trainmark.worker RUN_FOLDER` trains as the rank that RANK, or Open MPI, names."""

import contextlib
import faulthandler
import os
import platform
import signal
import sys
import traceback
from pathlib import Path
from types import FrameType

from trainmark.spec.events import EventWriter, RankFailed, RankStarted, events_path, log_path
from trainmark.spec.frameworks import FRAMEWORKS, MPIRUN
from trainmark.spec.job import JOB_FILE, Job
from trainmark.spec.outcome import DISK_FULL_EXIT_STATUS
from trainmark.util.errors import RunFailure, is_disk_full
from trainmark.util.files import read_record
from trainmark.util.lifeline import die_with_parent
from trainmark.util.messages import msg
from trainmark.worker.binding import bind
from trainmark.worker.failures import describe_failure


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    # A launcher stops the other ranks when one dies. Saying so tells them apart from that one.
    raise RunFailure("rank_died", msg("It was stopped by SIGTERM"))


def _prepare_process(rank: int, folder: Path) -> None:
    with log_path(folder, rank).open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    with contextlib.suppress(OSError):  # should memory run out after all, the kernel takes this process first
        Path("/proc/self/oom_score_adj").write_text("1000")
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    signal.signal(signal.SIGTERM, _on_sigterm)


def _rank(job: Job) -> int:
    if FRAMEWORKS[job.case.framework].starter == MPIRUN and job.case.devices > 1:
        os.environ |= {name: os.environ[f"OMPI_COMM_WORLD_{name}"] for name in ("RANK", "LOCAL_RANK")}
    rank = int(os.environ["RANK"])
    node, device = divmod(rank, job.case.devices_per_host)
    if job.hosts and (first := job.hosts[node].first_device) is not None:
        os.environ["RANK"] = str(first + device)  # as the user's model is promised
    return rank


def _run(folder: Path) -> int:
    job = read_record(folder / JOB_FILE, Job)
    rank = _rank(job)
    _prepare_process(rank, folder)
    node, cpus = bind(job, rank), sorted(os.sched_getaffinity(0))
    events = EventWriter(events_path(folder, rank))
    events.write(RankStarted(rank=rank, host=platform.node(), pid=os.getpid(), memory_node=node, cpus=cpus))
    try:
        # Only now, since libraries size their thread pools by the cores that they find.
        from trainmark.worker.rank import run_rank

        run_rank(job, rank, events)
    except (Exception, SystemExit) as error:  # the user's code may exit
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        traceback.print_exc()
        events.write(RankFailed(*describe_failure(error)))
        return 1
    return 0


if __name__ == "__main__":
    die_with_parent()
    try:
        status = _run(Path(sys.argv[1]))
    except OSError as error:
        if not is_disk_full(error):
            raise
        status = DISK_FULL_EXIT_STATUS
    if status:
        os._exit(status)  # a framework's own clean-up may wait for ranks that are gone
