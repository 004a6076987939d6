"""Asking all hosts the same questions at once, and comparing their answers."""

import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from trainmark.analysis.hosts import grouped, judge_hosts
from trainmark.config.settings import Settings
from trainmark.devices import CPU
from trainmark.launch.cluster.agents import Cluster, ask_all, gather
from trainmark.launch.cluster.remote_host import REPLY_TIMEOUT_S, HostLost, RemoteHost
from trainmark.launch.cluster.rendezvous import missing_token
from trainmark.launch.probing import PROBE_TIMEOUT_S
from trainmark.plan.host_data import DataQuery, HostData
from trainmark.plan.preflight.network import choose_network
from trainmark.plan.runtimes import Runtimes
from trainmark.spec.cluster import MPI, SLURM, SSH, ClusterRecord, Facts, HostDiagnostic, HostRecord
from trainmark.spec.frameworks import runtime_name
from trainmark.spec.machine import Environment, Missing
from trainmark.spec.models import Description, ModelQuery
from trainmark.util.errors import CheckFailure, UsageError
from trainmark.util.files import from_json
from trainmark.util.messages import msg, with_messages
from trainmark.util.units import counted

# Errors that a run may survive, so that --preflight off can pass over them.
_PASSABLE = ("busy_devices", "low_memlock", "no_rdma")
_REFUSALS = (UsageError, CheckFailure)


@dataclass
class Survey:
    """Hosts that cannot be reached have a finding, and no record."""

    cluster: Cluster
    records: dict[str, HostRecord] = field(default_factory=dict)
    findings: list[HostDiagnostic] = field(default_factory=list)

    @property
    def hosts(self) -> list[RemoteHost]:
        return self.cluster.named(list(self.records))

    @property
    def record(self) -> ClusterRecord:
        return ClusterRecord(self.cluster.options.launcher, list(self.records.values()), self.findings)

    def log_in(self) -> None:
        self.cluster.connect()
        self.ask_facts()

    def ask_facts(self) -> None:
        self.findings += filter(None, [missing_token(self.cluster.options)])
        hosts = self.cluster.hosts
        for host, facts in self._answered(hosts, ask_all(hosts, "facts"), "no_login"):
            self.records[host.name] = HostRecord(host.name, from_json(Facts, facts), {})

    def load_frameworks(self, requests: list[Settings]) -> Runtimes:
        """One that no host has is missing, as it may be on one host. One that only some have is an error."""
        asked = list(dict.fromkeys(each.runtime for each in requests))
        hosts, missing = self.hosts, []
        pythons: dict[tuple[str, str | None], str | None] = {}  # as the first host has them
        found: dict[str, list[Environment]] = {}  # by runtime
        timeout_s = PROBE_TIMEOUT_S + REPLY_TIMEOUT_S
        pending = [
            [host.ask("probe", timeout_s, framework=name, named=python) for host in hosts]
            for name, python in asked
        ]
        for (framework, named), answers in zip(asked, map(gather, pending), strict=True):
            if all(isinstance(answer, UsageError) for answer in answers):
                missing.append(Missing(framework, named, f"{hosts[0].name}: {answers[0]}"))
                continue
            for host, answer in self._answered(hosts, answers, "missing_framework"):
                runtime = runtime_name(framework, pythons.setdefault((framework, named), answer["python"]))
                host.own_paths[runtime] = answer["python"]
                own = from_json(Environment, answer["environment"])
                if self.cluster.options.pod:  # whose own name is new each time
                    own = replace(own, host=replace(own.host, name=host.name))
                found.setdefault(runtime, []).append(own)
                self.records[host.name].environments[runtime] = found[runtime][-1]
        loading = [replace(one, python=pythons[one.runtime]) for one in requests if one.runtime in pythons]
        return Runtimes(loading, {runtime: _weakest(each) for runtime, each in found.items()}, missing)

    def find_data(self, question: DataQuery) -> HostData | None:
        """As most hosts have it. None if there is a finding."""
        hosts = self.hosts
        answers = gather([host.ask("data", None, asked=question, tells=host is hosts[0]) for host in hosts])
        _raise_common_refusal(hosts, answers)
        answered = self._answered(hosts, answers, "bad_data")
        held = [(host, from_json(HostData, with_messages(each))) for host, each in answered]
        contents = {host.name: _contents(each) for host, each in held}
        usual = statistics.mode(contents.values()) if held else ""
        unlike = {
            name: f"{question.data} has {own}, against {usual} elsewhere"
            for name, own in contents.items()
            if own != usual
        }
        remedy = "Copy the data again. For the sample set, give all hosts the same Pillow."
        self.findings += grouped("different_data", unlike, remedy, is_error=True)
        if unlike or len(held) < len(hosts):
            return None
        first: HostData = held[0][1]
        for host, own in held:
            _note_paths(host, first, own)
        self.cluster.on_new_container.append(functools.partial(_index_again, question, first))
        return first

    def describe_model(self, query: ModelQuery) -> Description:
        """Every host builds it, since each has its own libraries. Raises unless they agree."""
        hosts, timeout_s = self.hosts, PROBE_TIMEOUT_S + REPLY_TIMEOUT_S
        answers = gather([host.ask("model", timeout_s, asked=query) for host in hosts])
        _raise_common_refusal(hosts, answers)
        answered = self._answered(hosts, answers, "missing_framework")
        self.require_fit()
        found: dict[str, Description] = {host.name: from_json(Description, each) for host, each in answered}
        first = found[hosts[0].name]
        if unlike := [name for name, each in found.items() if each.model.digest != first.model.digest]:
            raise CheckFailure(
                f"{query.model} is another model on {', '.join(unlike)} than on {hosts[0].name}. "
                "Install the same versions of its code and libraries on every host."
            )
        return first

    def judge(self, gpus: int | None) -> None:
        """`gpus` is how many of each host's will be used. None is all."""
        self.choose_network()
        self.cluster.on_new_container.append(self._find_address_again)
        self.findings += judge_hosts(list(self.records.values()), gpus, self.cluster.options.require_rdma)

    def choose_network(self) -> bool:
        """Whether there is one that all hosts reach each other on."""
        records = list(self.records.values())
        interfaces, faults = choose_network(self.hosts, records, self.cluster.options.interface)
        for record, interface in zip(records, interfaces, strict=False):
            self.records[record.name] = replace(record, interface=interface)
        self.findings += faults
        return bool(interfaces)

    @property
    def errors(self) -> list[HostDiagnostic]:
        passed_over = () if self.cluster.options.is_strict else _PASSABLE
        return [each for each in self.findings if each.is_error and each.code not in passed_over]

    def drop_unfit(self) -> bool:
        """Goes on without the hosts that have an error. Returns whether there were any."""
        unfit = self.records.keys() & {name for each in self.errors for name in each.hosts}
        self.records = {name: record for name, record in self.records.items() if name not in unfit}
        return bool(unfit)

    def narrowed(self, runtimes: Runtimes) -> Runtimes:
        """As the hosts that are left have them."""
        records = self.records.values()
        weakest = {
            name: _weakest([each.environments[name] for each in records]) for name in runtimes.environments
        }
        return replace(runtimes, environments=weakest)

    def require_fit(self) -> None:
        if errors := self.errors:
            lines = [f"  [{each.code}] {each.message}" for each in errors]
            if all(each.code in _PASSABLE for each in errors):
                lines.append("To run all the same, add --preflight off.")
            raise CheckFailure("\n".join(["The preflight failed, and nothing was started.", *lines]))

    def tell(self, announce: Callable[[str], None]) -> None:
        for finding in self.findings:
            announce(f"Preflight [{finding.code}] {finding.message}")

    def _find_address_again(self, host: RemoteHost) -> None:
        if (record := self.records.get(host.name)) and (old := record.interface):
            own = {each.name: each for each in from_json(Facts, host.ask("facts")()).interfaces}
            if old.name not in own:
                raise CheckFailure(msg("{} is not up", old.name))
            host.new_address = own[old.name].address
            self.records[host.name] = replace(record, interface=own[old.name])

    def _answered(
        self, hosts: list[RemoteHost], answers: list[Any], code: str
    ) -> list[tuple[RemoteHost, Any]]:
        """The hosts that answered, with their answers. One that refused gets an error of this code."""
        pairs = list(zip(hosts, answers, strict=True))
        told = {name for each in self.findings if each.code == "no_login" for name in each.hosts}
        lost: dict[str, list[str]] = {}
        for host, answer in pairs:
            if isinstance(answer, HostLost) and host.name not in told:
                lost.setdefault(str(answer), []).append(host.name)
        for cause, names in lost.items():
            self.findings += grouped("no_login", dict.fromkeys(names, cause), self._login_remedy(cause), True)
        refused = {host.name: str(each) for host, each in pairs if isinstance(each, _REFUSALS)}
        self.findings += grouped(code, refused, "Or leave that host out.", is_error=True)
        return [(host, answer) for host, answer in pairs if not isinstance(answer, Exception)]

    def _login_remedy(self, cause: str) -> str:
        options = self.cluster.options
        has_started = any(word in cause for word in (options.python, "Python", "Exited with exit code"))
        if options.pod and not has_started:
            return "See the table of causes in docs/kubernetes.md."
        if options.launcher in (MPI, SLURM) and not has_started:
            program, flags = "mpirun" if options.launcher == MPI else "srun", "--launcher-options"
            flags += " and --container" * bool(options.container)
            return f"Check that {program} can start one task on each host, and check any {flags}."
        login = "ssh logs in there without a question, and that " if options.launcher == SSH else ""
        place = "in the container" if options.is_contained else "there"
        return f"Check that {login}{options.python} runs {place}; --host-python names another."


def _note_paths(host: RemoteHost, first: HostData, own: HostData) -> None:
    for (_, first_path), (_, own_path) in zip(first.indexes(), own.indexes(), strict=True):
        host.own_paths[first_path] = own_path


def _index_again(question: DataQuery, first: HostData, host: RemoteHost) -> None:
    own = from_json(HostData, with_messages(host.ask("data", None, asked=question, tells=True)()))
    if _contents(own) != _contents(first):
        raise CheckFailure(msg("its data has changed"))
    _note_paths(host, first, own)


def _raise_common_refusal(hosts: list[RemoteHost], answers: list[Any]) -> None:
    if all(isinstance(each, _REFUSALS) and str(each) == str(answers[0]) for each in answers):
        raise type(answers[0])(f"On {'every host' if hosts[1:] else hosts[0].name}: {answers[0]}")


def _weakest(environments: list[Environment]) -> Environment:
    """The first host's, with no more cores and memory than any other has, so that all ranks are equal."""
    hosts, modules = [each.host for each in environments], environments[0].host.modules or []
    host = replace(
        hosts[0],
        cores=hosts[0].cores[: min(len(each.cores) for each in hosts)],
        memory_bytes=min(each.memory_bytes for each in hosts),
        available_memory_bytes=min(each.available_memory_bytes for each in hosts),
        modules=[name for name in modules if all(name in (each.modules or []) for each in hosts)],
        has_mpirun=all(each.has_mpirun for each in hosts),
    )
    return replace(environments[0], host=host)


def _contents(held: HostData) -> str:
    sets = dict.fromkeys(
        f"{counted(data.images or 0, 'image')} ({data.fingerprint})" for data, _ in held.indexes()
    )
    return " and ".join(sets)


def gpus_wanted(requests: list[Settings]) -> int | None:
    """Of each host. None is all."""
    counts = [0 if each.device_type == CPU.name else each.devices for each in requests]
    return None if None in counts else max(count or 0 for count in counts)
