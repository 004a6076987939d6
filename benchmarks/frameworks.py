"""Each framework's two profiles, beside its own ResNet-50 in a plain loop: fp32, synthetic data, a CPU.

Each contender has a process of its own, and they take turns step by step. A ratio is the median of the
rounds' own ratios, so that a slow spell of the machine cancels out. Exits 1 if a target is missed.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from trainmark.launch.interpreters import import_variables
from trainmark.launch.variables import process_variables
from trainmark.spec.files import write_record
from trainmark.spec.frameworks import FRAMEWORKS
from trainmark.spec.job import MEASURE, Job
from trainmark.spec.workload import WORKLOADS
from trainmark.suite.jobs import make_job
from trainmark.suite.planning import make_plan
from trainmark.worker.host import cpu_name

# For the frameworks that ship a ResNet-50: the variables of its best simple switches.
OWN_VARIABLES = {
    "pytorch": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)},
    "tensorflow": {"TF_ENABLE_ONEDNN_OPTS": "1"},
    "horovod": {"TF_ENABLE_ONEDNN_OPTS": "1"},
    "paddle": {"FLAGS_use_onednn": "1"},
}
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "FLAGS_paddle_num_threads")
TARGETS = {"stock": 1.0, "own": 0.95}
WARMUP_STEPS = 2
# So that the threads of the contender before have stopped spinning.
PAUSE_S = 0.3


def share_of_v1() -> float:
    """Keras's network strides in a block's first convolution, which then has a quarter of the positions."""
    workload = WORKLOADS["resnet50"]
    sides = dict(workload.layers())
    early = [block.reduce for stage in workload.stages for block in stage if block.spatial.stride == 2]
    saved = sum(6 * 0.75 * layer.inputs * layer.outputs * sides[layer] ** 2 for layer in early)
    return 1 - saved / workload.training_flops(224)


@contextlib.contextmanager
def contender(job: Job, is_own: bool) -> Iterator[Callable[[], float]]:
    """Each call takes a step, and returns its images/s."""
    case, variables, work = job.case, process_variables(job), 1.0
    if is_own:
        threads = dict.fromkeys(THREAD_VARIABLES, str(case.cores_per_device))
        variables = import_variables(case.python) | threads | OWN_VARIABLES[case.framework]
        work = share_of_v1() if FRAMEWORKS[case.framework].backend == "tensorflow" else 1.0
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        write_record(Path(folder, "job.json"), job)
        script = Path(__file__).with_name("stepper.py")
        with subprocess.Popen(
            [case.python or sys.executable, script, Path(folder, "job.json"), "own" if is_own else "ours"],
            env=os.environ | variables | {"CUDA_VISIBLE_DEVICES": "", "PYTHONSAFEPATH": ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process:

            def step() -> float:
                time.sleep(PAUSE_S)
                print(file=process.stdin, flush=True)
                seconds = next(
                    (line.split()[1] for line in process.stdout if line.startswith("step_s ")), None
                )
                if seconds is None:
                    sys.exit(Path(log.name).read_text())
                return work * job.batch_size / float(seconds)

            for _ in range(WARMUP_STEPS):
                step()
            yield step


def job_for(framework: str, batch_size: int, **settings: object) -> Job:
    request = {"framework": framework, "device_type": "cpu", "data": "synthetic", "batch_size": batch_size}
    return make_job(make_plan([request | settings], True, print), 0, MEASURE, batch_size, [])


def take_turns(jobs: dict[str, Job], rounds: int) -> list[dict[str, float]]:
    with contextlib.ExitStack() as stack:
        steps = [(name, stack.enter_context(contender(job, name == "own"))) for name, job in jobs.items()]
        return [{name: step() for name, step in steps[:: -1 if turn % 2 else 1]} for turn in range(rounds)]


def compare(framework: str, batch_size: int, rounds: int) -> bool:
    """Whether it meets the targets."""
    jobs = {profile: job_for(framework, batch_size, profile=profile) for profile in ("stock", "tuned")}
    turns = take_turns(jobs | ({"own": jobs["stock"]} if framework in OWN_VARIABLES else {}), rounds)
    rates = (f"{name} {statistics.median(turn[name] for turn in turns):.2f}" for name in turns[0])
    print(f"{framework}: {', '.join(rates)} images/s")
    verdicts = []
    for rival in (name for name in turns[0] if name in TARGETS):
        low, median, high = statistics.quantiles(turn["tuned"] / turn[rival] for turn in turns)
        verdicts.append(median >= TARGETS[rival])
        print(
            f"  tuned / {rival}: {median:.2f}, quartiles {low:.2f} and {high:.2f} "
            f"(target {TARGETS[rival]}: {'met' if verdicts[-1] else 'MISSED'})",
            flush=True,
        )
    return all(verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, default=list(FRAMEWORKS))
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()

    print(f"{cpu_name()}, {len(os.sched_getaffinity(0))} CPUs, batch {options.batch_size}")
    print(f"Keras's rate is multiplied by {share_of_v1():.3f}, its share of our FLOPs", flush=True)
    verdicts = [compare(framework, options.batch_size, options.rounds) for framework in options.frameworks]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
