"""A launch on a cluster's agents. What their ranks write is copied into the run's folder as it grows."""

import functools
import itertools
import os
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from trainmark.launch import clock
from trainmark.launch.cluster import protocol
from trainmark.launch.cluster.agents import Cluster, ask_all
from trainmark.launch.cluster.channel import FileReceiver, file_chunks
from trainmark.launch.cluster.connectivity import find_broken_links
from trainmark.launch.cluster.remote_host import REPLY_TIMEOUT_S, RemoteHost
from trainmark.launch.interface import LAUNCHER_LOG, HostStatus, Launch
from trainmark.spec import checkpoint_files
from trainmark.spec.cluster import MPI
from trainmark.spec.job import Job
from trainmark.spec.outcome import Outcome, as_sentence
from trainmark.spec.variables import hide_assignments
from trainmark.util.errors import is_disk_full
from trainmark.util.messages import join, msg

_RANK_FILE = re.compile(r"rank-[0-9]+\.(log|events\.jsonl|trace\.json)")
_TENSOR_FILE = re.compile(r"[\w-]+\.safetensors")
# Failures that a broken network would also cause.
_NETWORK_SYMPTOMS = ("rank_hung", "lost_peer", "rank_died", "error", "launch_failed")


class RemoteLaunch(Launch):
    def __init__(self, job: Job, run_folder: Path, cluster: Cluster) -> None:
        hosts, port = cluster.named([host.name for host in job.hosts]), cluster.options.port
        pairs = zip(job.hosts, hosts, strict=True)
        job = replace(
            job, hosts=[replace(each, address=host.new_address or each.address) for each, host in pairs]
        )
        # mpirun kills all its agents when it loses one, even one that this job does not use.
        mpiruns = {host.launcher for host in hosts} if cluster.options.launcher == MPI else set()
        self._idle_hosts = [
            host for host in cluster.hosts if host.launcher in mpiruns and host not in hosts and host.channel
        ]
        self._job, self._folder, self._hosts = job, run_folder, hosts
        self._statuses = [HostStatus() for _ in hosts]
        self._running: set[RemoteHost] = set()
        self._is_stopping = False
        self._failure: Outcome | None = None
        self._checkpoints = FileReceiver(Path(job.checkpointing.folder)) if job.checkpointing else None
        commands = dict.fromkeys(host.launcher.command for host in hosts if host.launcher)
        lines = "".join(f"{hide_assignments(command)}\n" for command in commands)
        self._append(LAUNCHER_LOG, lines.encode(errors="replace"))
        if job.checkpointing:
            resumed_from = Path(job.checkpointing.resume_from) if job.checkpointing.resume_from else None
            checkpoint_files.prepare_folder(Path(job.checkpointing.folder), resumed_from)
        if (addresses := self._rank_addresses(port and port + 1)) is not None:
            for node in range(len(hosts)):
                self._start(node, addresses)

    def poll(self) -> list[HostStatus]:
        return list(self._statuses)

    def signal_ranks(self, number: int) -> None:
        for host in self._hosts:
            host.send(protocol.SignalRanks(number))

    def host_failure(self) -> Outcome | None:
        if self._failure is None and any(host.failure() for host in self._hosts):
            lost = filter(RemoteHost.failure, self._hosts + self._idle_hosts)
            host = min(lost, key=lambda each: each.lost_at)
            ranks = self._name_ranks([self._hosts.index(host)]) if host in self._hosts else msg("no rank")
            cause = msg("The host {}, with {}, was lost: {}", host.name, ranks, host.failure())
            self._fail("host_lost", cause)
        return self._failure

    def root_cause(self, outcome: Outcome) -> Outcome:
        if outcome.code not in _NETWORK_SYMPTOMS or len(self._hosts) == 1:
            return outcome
        faults = find_broken_links(self._hosts, [host.address for host in self._job.hosts])
        if self.host_failure() or not faults:
            return self._failure or outcome
        nodes = [node for node, host in enumerate(self._hosts) if host.name in faults[0].hosts]
        interface, ranks = self._job.hosts[nodes[0]].interface, self._name_ranks(nodes)
        cause = msg("{} is down on {}, which cut off {}", faults[0].subject, interface, ranks)
        return Outcome.failure("link_down", cause)

    def stop(self) -> None:
        """Waits for the hosts' last events and checkpoints. A lost host's agent kills its ranks by itself."""
        self._is_stopping = True
        for host in list(self._running):
            host.send(protocol.StopRun())
        began = clock.now()
        while waiting := [host for host in list(self._running) if not host.failure()]:
            for host in waiting:
                if clock.now() - max(began, host.last_run_message_at) > REPLY_TIMEOUT_S:
                    host.time_out(REPLY_TIMEOUT_S)
            time.sleep(0.02)
        if self._running:
            self.host_failure()
        for host in self._hosts:
            host.on_run_message = None
            if host.failure():
                host.disconnect()
        if self._checkpoints:
            self._checkpoints.abort()

    def _rank_addresses(self, first_port: int | None) -> list[str] | None:
        """A free `host:port` for each rank."""
        case = self._job.case
        count = case.devices_per_host if case.nodes > 1 else 0
        replies = ask_all(self._hosts, "ports", count=count, first=first_port)
        for host, reply in zip(self._hosts, replies, strict=True):
            if isinstance(reply, Exception):
                self.host_failure()
                self._fail("launch_failed", f"{host.name}: {reply}")
                return None
        pairs = zip(self._job.hosts, replies, strict=True)
        return [f"{host.address}:{port}" for host, ports in pairs for port in ports]

    def _start(self, node: int, addresses: list[str]) -> None:
        host, job = self._hosts[node], self._job
        if not host.channel:
            return
        host.on_run_message = functools.partial(self._handle, node)
        self._running.add(host)
        inputs: Iterator[protocol.Message] = iter([])
        if job.checkpointing and job.checkpointing.resume_from:
            inputs = file_chunks(Path(job.checkpointing.resume_from), protocol.CHECKPOINT_FILE)
        elif job.weights:
            inputs = file_chunks(Path(job.weights.path), protocol.WEIGHTS_FILE)
        messages = itertools.chain(inputs, [protocol.StartRun(_job_for(host, node, job), node, addresses)])
        host.channel.send_bulk(itertools.takewhile(lambda _: not self._is_stopping, messages))

    def _handle(self, node: int, message: protocol.Message) -> None:
        host = self._hosts[node]
        try:
            match message:
                case protocol.Append(name, data) if _RANK_FILE.fullmatch(name):
                    self._append(name, data)
                case protocol.Append(_, data):
                    prefix = f"[{host.name}] ".encode()
                    self._append(LAUNCHER_LOG, b"".join(prefix + line + b"\n" for line in data.splitlines()))
                case HostStatus():
                    self._statuses[node] = message
                case protocol.FileChunk(name) if self._checkpoints and _TENSOR_FILE.fullmatch(name):
                    if self._checkpoints.write(message):
                        checkpoint_files.drop_old_checkpoints(self._checkpoints.folder)
                case protocol.StartMpiDaemon(address):
                    addresses = [each.address for each in self._job.hosts]
                    self._hosts[addresses.index(address)].send(message)
                case protocol.RunError(code, text):
                    self._fail(code, msg("On {}: {}", host.name, as_sentence(text)))
                case protocol.StopRun():
                    self._running.discard(host)
        except OSError as error:
            if is_disk_full(error):
                self._fail("disk_full", msg("The disk that holds {} is full", self._folder))
            else:
                self._fail("error", msg("Cannot write to {}: {}", self._folder, error))

    def _fail(self, code: str, cause: str) -> None:
        self._failure = self._failure or Outcome.failure(code, cause)

    def _append(self, name: str, content: bytes) -> None:
        """With few system calls, since each one hands the GIL to another host's thread."""
        descriptor = os.open(self._folder / name, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            while content:
                content = content[os.write(descriptor, content) :]
        finally:
            os.close(descriptor)

    def _name_ranks(self, nodes: list[int]) -> str:
        spans = [self._job.case.ranks_on(node) for node in nodes]
        words = [msg("{} to {}", span[0], span[-1]) if len(span) > 1 else str(span[0]) for span in spans]
        return msg("ranks {}" if sum(map(len, spans)) > 1 else "rank {}", join(" and ", words))


def _job_for(host: RemoteHost, node: int, job: Job) -> Job:
    """The job with this host's paths, and with the cores of its ranks alone."""

    def own(path: str | None) -> str | None:
        return host.own_paths.get(path, path) if path else None

    case = replace(job.case, python=host.own_paths.get(job.case.runtime, job.case.python))
    validation = job.validation and replace(job.validation, index_path=own(job.validation.index_path) or "")
    # Sending every rank's cores to every host would take seconds on a large cluster.
    ranks = case.ranks_on(node)
    cores = [each if rank in ranks else [] for rank, each in enumerate(job.cores)]
    return replace(job, case=case, index_path=own(job.index_path), validation=validation, cores=cores)
