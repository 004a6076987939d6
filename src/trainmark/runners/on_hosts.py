"""Doing a command's work on this host alone, or with an agent on each host of a cluster."""

import contextlib
import subprocess
import sys
from collections.abc import Callable

from trainmark.config.settings import Settings
from trainmark.launch.cluster import launchers
from trainmark.launch.cluster.agents import LONG_RENDEZVOUS_TIMEOUT_S, Cluster
from trainmark.launch.cluster.options import ClusterOptions
from trainmark.launch.cluster.rendezvous import bootstrap_line, missing_token, shared_secret
from trainmark.launch.cluster.slurm_job import submit
from trainmark.plan.cluster_options import refuse_copies, resolve_cluster, with_allocated_gpus
from trainmark.plan.planning import check_before_connecting
from trainmark.plan.pod_options import selects_all_nodes, with_selected_nodes
from trainmark.runners.command import Command, Output
from trainmark.runners.launch_preview import preview
from trainmark.runners.launch_result import LaunchResult
from trainmark.spec.cluster import EXTERNAL
from trainmark.util.errors import UsageError
from trainmark.util.lifeline import die_with_parent
from trainmark.util.output import EXIT_FAILED, EXIT_OK, EXIT_USAGE, print_note

Work = Callable[[list[Settings], Cluster | None], Output]


def require_linux(work: str = "Training is measured") -> None:
    if sys.platform != "linux":
        raise UsageError(f"{work} on Linux only. trainmark report works anywhere.")


def on_hosts(requests: list[Settings], command: Command, work: Work) -> Output:
    """Nothing is measured where the command only previews a launch, goes to Slurm or serves another host."""
    if (selects := selects_all_nodes(requests)) and not command.dry_run:
        selected = resolve_cluster(requests)[1]
        assert selected and selected.pod, "or the selector would be refused"
        requests = with_selected_nodes(requests, selected.pod, print_note)
    requests, options = resolve_cluster(requests)
    if options or command.name != "doctor":  # which alone measures nothing
        refuse_copies(options, print_note)
    if options is None:
        return work(requests, None)
    if command.name not in ("eval", "doctor", "accept"):
        check_before_connecting(requests, None if options.node_rank or options.detaches else command.out)
    if warning := missing_token(options):
        print_note(f"Warning [{warning.code}] {warning.message}")
    if command.dry_run:
        checks = work(requests, None) if command.name == "accept" else None  # which then only lists them
        return preview([] if checks else requests, options, command.line, selects, checks)
    if options.detaches:
        return _detach(options, command)
    if options.node_rank:
        return _serve(options)
    if options.launcher == EXTERNAL and options.count > 1:
        print_note(f"Waiting on port {options.port} for the other hosts.")
    cluster, status = Cluster(with_allocated_gpus(options, print_note), print_note), EXIT_FAILED
    try:
        output = work(requests, cluster)
        status = output.status
    except UsageError:
        status = EXIT_USAGE
        raise
    finally:
        cluster.close(status)
    return output


def _detach(options: ClusterOptions, command: Command) -> Output:
    launchers.require_program("sbatch")
    script = launchers.detached_script(options, command.line[1:])
    job = submit(launchers.sbatch_command(options, may_ask=True), script)
    text = f"Submitted Slurm job {job}. It writes trainmark-{job}.log and its results on its first host."
    document = {"slurm_job": job}
    return Output(text, document, result=LaunchResult([], _document=document, slurm_job=job))


def _serve(options: ClusterOptions) -> Output:
    """Runs this host's agent for node rank 0, and takes its exit status."""
    assert options.master_address and options.port
    command = [*launchers.agent_command(options), str(options.node_rank)]
    launchers.require_program(command[0])
    print_note(
        f"Node rank {options.node_rank} serves {options.master_address}:{options.port}, which has the result"
    )
    line = bootstrap_line([options.master_address], options.port, shared_secret(), LONG_RENDEZVOUS_TIMEOUT_S)
    was_interrupted = False
    # Standard error by its descriptor, which a notebook's sys.stderr may lack.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2, preexec_fn=die_with_parent) as agent:
        assert agent.stdin
        with contextlib.suppress(BrokenPipeError), agent.stdin:  # its exit status tells
            agent.stdin.write(line.encode() + b"\n")
        while agent.returncode is None:
            try:
                agent.wait()
            except KeyboardInterrupt:  # its ranks still get the time to save a checkpoint
                was_interrupted = True
                agent.terminate()
    status = agent.returncode if agent.returncode in (EXIT_OK, EXIT_USAGE) else EXIT_FAILED
    document = {"node_rank": options.node_rank, "succeeded": status == EXIT_OK}
    result = LaunchResult([], _document=document, node_rank=options.node_rank)
    return Output(None, document, status, result=result, was_interrupted=was_interrupted)
