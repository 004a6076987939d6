"""Starting an agent on each host, and keeping them for as long as a command runs."""

import contextlib
import functools
import itertools
import json
import resource
import threading
import time
from collections.abc import Callable
from typing import Any

from trainmark.launch.cluster import launchers
from trainmark.launch.cluster.kubernetes.launcher import KubernetesLauncher
from trainmark.launch.cluster.launcher_process import LauncherProcess
from trainmark.launch.cluster.options import ClusterOptions
from trainmark.launch.cluster.remote_host import HostLost, RemoteHost
from trainmark.launch.cluster.rendezvous import AgentConnection, RendezvousServer, bootstrap_line
from trainmark.launch.processes import helper_command, raise_limit
from trainmark.spec.cluster import EXTERNAL, LOCAL, MPI, SLURM, SSH
from trainmark.util.errors import CheckFailure, UsageError
from trainmark.util.messages import msg
from trainmark.util.units import format_duration

# A container's first start pulls its image, and externally started hosts may come minutes apart.
RENDEZVOUS_TIMEOUT_S, LONG_RENDEZVOUS_TIMEOUT_S = 90.0, 900.0
_CONNECT_TIMEOUT_S = 30.0
_SHUTDOWN_TIMEOUT_S = 25.0
_LAUNCHER_GRACE_S = 8.0


class Cluster:
    def __init__(self, options: ClusterOptions, announce: Callable[[str], None]) -> None:
        self.options, self._announce = options, announce
        names = options.hosts or [f"node rank {node_rank}" for node_rank in range(options.count)]
        self.hosts = [RemoteHost(name, options.host_timeout_s, announce) for name in names]
        self._launchers: list[LauncherProcess] = []
        self._registering = threading.Lock()
        self._kubernetes = options.pod and KubernetesLauncher(options, options.pod, announce)
        # They prepare a host whose container is new, and so has lost its files and perhaps its address.
        self.on_new_container: list[Callable[[RemoteHost], None]] = []

    def connect(self) -> None:
        """A host that cannot be reached is left with its `error`."""
        raise_limit(resource.RLIMIT_NOFILE)
        if self._kubernetes:
            return self._kubernetes.start(self.hosts)
        self._start(self.hosts)
        # A jump host drops logins at random while many are pending. Retry as long as some get through.
        dropped = self._dropped_logins()
        while dropped:
            self._start(dropped)
            dropped = still if len(still := self._dropped_logins()) < len(dropped) else []
        if self.options.needs_allocation and (error := self.hosts[0].error or "").startswith("sbatch:"):
            raise UsageError(f"{error}.")

    def restart_lost(self, names: list[str]) -> None:
        """Starts the lost agents of these hosts again, where the launcher allows it."""
        if self._kubernetes:
            self._kubernetes.notice_endings(self.named(names))
        lost = [host for host in self.named(names) if host.failure()]
        if lost and self.options.launcher != EXTERNAL and not self.options.needs_allocation:
            for host in lost:
                host.disconnect()
            (self._kubernetes.restart if self._kubernetes else self._start)(lost)
            for host, prepare in itertools.product(lost, self.on_new_container):
                try:
                    if self.options.is_contained and not host.error:
                        prepare(host)
                except (HostLost, UsageError, CheckFailure) as error:
                    host.error = msg("after its restart, {}", error.args[0])

    def named(self, names: list[str]) -> list[RemoteHost]:
        by_name = {host.name: host for host in self.hosts}
        return [by_name[name] for name in names]

    def close(self, status: int) -> None:
        """Externally started agents exit with `status`."""
        for host in self.hosts:
            host.shut_down(status if self.options.launcher == EXTERNAL else 0)
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_S
        try:
            for host in self.hosts:
                host.disconnect(deadline)
        finally:
            if self._kubernetes:
                self._kubernetes.close()
        for launcher in self._launchers:
            launcher.stdin.close()
        deadline = time.monotonic() + _LAUNCHER_GRACE_S
        for launcher in self._launchers:
            launcher.stop(max(0.0, deadline - time.monotonic()))

    def _dropped_logins(self) -> list[RemoteHost]:
        is_ssh = self.options.launcher == SSH
        return [host for host in self.hosts if is_ssh and "exchange_identification" in (host.error or "")]

    def _start(self, hosts: list[RemoteHost]) -> None:
        options = self.options
        for host in hosts:
            host.error, host.launcher = None, None
        with contextlib.ExitStack() as stack:
            if options.launcher in (MPI, SLURM, EXTERNAL):
                names = [host.name for host in hosts] if options.hosts else []
                server = RendezvousServer(options, names, functools.partial(self._register, hosts))
                stack.callback(server.close)
            if options.launcher in (MPI, SLURM):
                self._start_together(hosts, names, server)
            elif options.launcher in (LOCAL, EXTERNAL):
                self._start_piped(hosts[0], launchers.agent_command(options))
            else:
                for host in hosts:
                    self._start_piped(host, launchers.ssh_command(options, host.name))
            self._wait_for(hosts)

    def _start_piped(self, host: RemoteHost, command: list[str]) -> None:
        """One agent, whose channel is the command's standard input and output."""
        launchers.require_program(command[0])
        register = functools.partial(self._register, [host])
        host.launcher = LauncherProcess(command, bootstrap_line([]), self._announce, register)
        self._launchers.append(host.launcher)

    def _start_together(self, hosts: list[RemoteHost], names: list[str], server: RendezvousServer) -> None:
        """All agents with one command. They connect to the server."""
        options = self.options
        line = bootstrap_line(server.addresses, server.port, server.secret, _CONNECT_TIMEOUT_S)
        if options.launcher == MPI:
            program, command = "mpirun", launchers.mpirun_command(options, names)
        elif options.needs_allocation:
            sbatch = launchers.sbatch_command(options, may_ask=True)
            program, command = "sbatch", helper_command("cluster.slurm_job", *sbatch)
            line = json.dumps(launchers.agents_script(options, line))
        else:
            program, command = "srun", launchers.srun_command(options, names)
        launchers.require_program(program)
        self._launchers.append(LauncherProcess(command, line, self._announce))
        for host in hosts:
            host.launcher = self._launchers[-1]

    def _register(self, hosts: list[RemoteHost], agent: AgentConnection) -> None:
        """Gives a new agent to its host, unless it has none or that host is taken."""
        with self._registering:
            if self.options.launcher == SLURM and self.options.hosts:  # which numbers them its own way
                host = next((host for host in hosts if host.name == agent.name), None)
            else:
                host = {str(node_rank): host for node_rank, host in enumerate(hosts)}.get(agent.node_rank)
            if host is None or host.channel or host.error:
                agent.close()
                return
            if not self.options.hosts:
                is_taken = any(other.name == agent.name for other in self.hosts)
                host.name = f"{agent.name}#{agent.node_rank}" if is_taken else agent.name
            host.error = msg("it is still connecting")
        host.attach(agent)

    def _wait_for(self, hosts: list[RemoteHost]) -> None:
        is_slow = self.options.is_contained or self.options.launcher == EXTERNAL
        timeout_s = LONG_RENDEZVOUS_TIMEOUT_S if is_slow else RENDEZVOUS_TIMEOUT_S
        waiting, began = hosts, time.monotonic()
        while waiting := [host for host in waiting if not host.channel]:
            if self.options.needs_allocation and len(waiting) == len(hosts):  # the job is in the queue
                began = time.monotonic()
            is_late = time.monotonic() - began > timeout_s
            for host in [each for each in waiting if is_late or (each.launcher and each.launcher.has_exited)]:
                output = host.launcher.last_output() if host.launcher else ""
                host.error = output or msg("it did not connect within {}", format_duration(timeout_s))
                waiting.remove(host)
            time.sleep(0.02)


def ask_all(hosts: list[RemoteHost], method: str, **arguments: Any) -> list[Any]:
    """`RemoteHost.ask` on all hosts in parallel."""
    return gather([host.ask(method, **arguments) for host in hosts])


def gather(waits: list[Callable[[], Any]]) -> list[Any]:
    """The replies, with the exception in place of each one that failed."""
    replies = []
    for wait in waits:
        try:
            replies.append(wait())
        except (HostLost, UsageError, CheckFailure) as error:
            replies.append(error)
    return replies
