"""The commands with which OpenSSH, Open MPI and Slurm start one agent on each host."""

import math
import shlex
import shutil
import sys

from trainmark.launch.cluster import slurm_gpus
from trainmark.launch.cluster.options import ClusterOptions
from trainmark.launch.local.command import mpirun
from trainmark.util.errors import UsageError

# It holds the bootstrap line, whose secret would show in `ps` if it were an argument.
BOOTSTRAP_VARIABLE = "TRAINMARK_OPENING"
# srun takes these as options. They describe a task for each rank, and an agent stands for all of a host's.
_ALLOCATION_VARIABLES = (
    "SLURM_CPUS_PER_GPU",
    "SLURM_CPUS_PER_TASK",
    "SLURM_GPU_BIND",
    "SLURM_GPUS",
    "SLURM_GPUS_PER_NODE",
    "SLURM_GPUS_PER_SOCKET",
    "SLURM_GPUS_PER_TASK",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_NTASKS_PER_TRES",
    "SLURM_TRES_BIND",
    "SLURM_TRES_PER_TASK",
    "SRUN_CPUS_PER_TASK",
)
# Slurm sends SIGTERM this long before the time limit.
_WARNING_S = 60
_REMEDIES = {
    "ssh": "Install OpenSSH's client.",
    "kubectl": "Install it, and check that kubectl get pods reaches your cluster.",
    "mpirun": "Install Open MPI, or load its module.",
    **dict.fromkeys(("srun", "sbatch", "scontrol"), "Run this on a host of the Slurm cluster."),
}


def require_program(name: str) -> None:
    if not shutil.which(name):
        raise UsageError(f"{name[:200]} is not on the PATH. {_REMEDIES.get(name, 'Install it.')}")


def agent_command(options: ClusterOptions) -> list[str]:
    return [*options.container, options.python, "-c", "exec(input())"]


def ssh_command(options: ClusterOptions, host: str) -> list[str]:
    # With no terminal to ask on, an unknown host key is a refusal. The first value of an option counts.
    ours = ["-T", "-o", "BatchMode=yes", "-o", f"ConnectTimeout={math.ceil(options.host_timeout_s)}"]
    return ["ssh", *options.launcher_options, *ours, "--", host, shlex.join(agent_command(options))]


def mpirun_command(options: ClusterOptions, hosts: list[str]) -> list[str]:
    # Some releases of Open MPI 5 pass standard input to no rank but the first.
    script = f'exec "$@" "$OMPI_COMM_WORLD_RANK" <<END\n${BOOTSTRAP_VARIABLE}\nEND'
    return mpirun(
        *options.launcher_options,
        *("-np", str(len(hosts)), "--host", ",".join(hosts), "--map-by", "seq", "--wdir", "/"),
        *("-x", BOOTSTRAP_VARIABLE, "sh", "-c", script, "sh", *agent_command(options)),
    )


def srun_command(options: ClusterOptions, hosts: list[str]) -> list[str]:
    return [*_srun(options, hosts), *_task(options)]


def _srun(options: ClusterOptions, hosts: list[str]) -> list[str]:
    count = len(hosts) or options.count
    return [
        "env",
        *(word for name in _ALLOCATION_VARIABLES for word in ("-u", name)),
        *("srun", f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1", *_nodelist(hosts)),
        *("--whole", "--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--chdir=/"),
        # The harness decides what happens when a host is lost.
        *("--kill-on-bad-exit=0", "--wait=0", "--no-kill"),
        *([] if options.needs_allocation else options.launcher_options),
        *options.step_options,
    ]


def _task(options: ClusterOptions) -> list[str]:
    # As arguments, since a container does not inherit variables.
    return ["sh", "-c", 'exec "$@" "$SLURM_PROCID" "$SLURMD_NODENAME"', "sh", *agent_command(options)]


def sbatch_command(options: ClusterOptions, may_ask: bool = False) -> list[str]:
    """With `may_ask`, sinfo settles the number of GPUs where the options leave it open."""
    gpus = []
    if may_ask and leaves_gpus_open(options):
        installed = slurm_gpus.fewest_installed()
        if installed or options.needs_gpus:
            gpus = [gpus_option(max(options.gpus_per_host or 1, installed * options.takes_all_gpus))]
    return ["sbatch", "--parsable", *gpus, *options.launcher_options]


def leaves_gpus_open(options: ClusterOptions) -> bool:
    return _asks_for_gpus(options) and (options.takes_all_gpus or not options.needs_gpus)


def _asks_for_gpus(options: ClusterOptions) -> bool:
    return bool(options.gpus_per_host) and not slurm_gpus.are_named(options.launcher_options)


def gpus_option(count: int | str) -> str:
    return f"--gpus-per-node={count}"


def agents_script(options: ClusterOptions, bootstrap: str = BOOTSTRAP_VARIABLE) -> str:
    """A batch script whose agents connect to the harness. It needs no shared disk, even for its errors."""
    srun, task = shlex.join(_srun(options, options.hosts)), shlex.join(_task(options))
    lines = [
        *_directives(options),
        "#SBATCH --no-kill --chdir=/ --output=/dev/null",
        f"#SBATCH --signal=TERM@{_WARNING_S}",
        "gpus=" if options.names_gpus else f"gpus=$({slurm_gpus.FEWEST_HELD})",
        f"errors=$({srun} ${{gpus:+{gpus_option('$gpus')}}} {task} 2>&1 <<'END'",
        bootstrap,
        "END",
        ") && exit",
        # The tasks' own errors come first, though srun may have reported their exit before them.
        'errors=$(echo "$errors" | grep -v "^srun: "; echo "$errors" | grep "^srun: ")',
        'scontrol update JobId="$SLURM_JOB_ID" Comment="$(echo "$errors" | head -n 3 | tr "\\n" " ")"',
        "exit 1",
    ]
    return "\n".join(lines) + "\n"


def detached_script(options: ClusterOptions, arguments: list[str]) -> str:
    """A batch script that runs the harness too. Only that gets SIGTERM, and it has the ranks checkpoint."""
    lines = [
        *_directives(options),
        "#SBATCH --output=trainmark-%j.log",
        f"#SBATCH --signal=B:TERM@{_WARNING_S}",
        f"exec {shlex.join([sys.executable, '-m', 'trainmark', *arguments])}",
    ]
    return "\n".join(lines) + "\n"


def _directives(options: ClusterOptions) -> list[str]:
    is_settled = _asks_for_gpus(options) and not leaves_gpus_open(options)
    gpus = [gpus_option(options.gpus_per_host or 1)] if is_settled else []
    whole_hosts = [f"--nodes={options.count}", "--ntasks-per-node=1", "--exclusive", "--mem=0"]
    words = [*whole_hosts, *gpus, *_nodelist(options.hosts)]
    return ["#!/bin/sh", "#SBATCH --job-name=trainmark --no-requeue", f"#SBATCH {' '.join(words)}"]


def _nodelist(hosts: list[str]) -> list[str]:
    return [f"--nodelist={','.join(hosts)}"] if hosts else []
