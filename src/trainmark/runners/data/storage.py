"""Cold reads on all hosts at once, for `data bench` and `accept`."""

from dataclasses import replace

from trainmark.data.cold_reads import PATIENCE_S, ColdReads, ReadTrial, together
from trainmark.launch.cluster.agents import gather
from trainmark.launch.cluster.remote_host import REPLY_TIMEOUT_S, RemoteHost
from trainmark.spec.cluster import name_some
from trainmark.util.files import from_json
from trainmark.util.messages import Diagnostic, msg

# Shorter reads give a rough figure.
STEADY_S = 1.0


def read_on_hosts(
    hosts: list[RemoteHost], trial: ReadTrial
) -> tuple[dict[str, ColdReads], dict[str, Exception]]:
    """They share out the trial's part. Returns the reads and the errors, by host."""

    def own(number: int, host: RemoteHost) -> ReadTrial:
        path = host.own_paths.get(trial.index_path) or trial.index_path
        part, parts = trial.part * len(hosts) + number, trial.parts * len(hosts)
        return replace(trial, index_path=path, part=part, parts=parts)

    # The agent gives up first, so that storage that hangs is not taken for a lost host.
    timeout_s = trial.seconds + PATIENCE_S + REPLY_TIMEOUT_S
    prepared = gather(
        [host.ask("prepare_reads", timeout_s, trial=own(n, host)) for n, host in enumerate(hosts)]
    )
    answers = {host.name: each for host, each in zip(hosts, prepared, strict=True)}
    ready = [host for host in hosts if answers[host.name] is None]
    read = gather([host.ask("cold_reads", timeout_s) for host in ready])
    answers |= {host.name: each for host, each in zip(ready, read, strict=True)}
    errors = {name: each for name, each in answers.items() if isinstance(each, Exception)}
    return {name: from_json(ColdReads, each) for name, each in answers.items() if name not in errors}, errors


def read_warnings(reads: dict[str, ColdReads]) -> list[Diagnostic]:
    warnings, total = [], together(list(reads.values()))
    if warm := [name for name, each in reads.items() if not each.is_cold]:
        cause = msg(
            "On {}, the kernel did not count all reads as from storage, so a cache may have served them.",
            name_some(warm),
        )
        remedy = "The storage may be slower. Files in memory, newly written or behind FUSE read like this."
        warnings.append(Diagnostic("warm_reads", cause, remedy))
    if total.seconds < STEADY_S:
        cause = msg("The cold reads were over in under a second, so their figures are rough.")
        warnings.append(Diagnostic("short_reads", cause, "Use a larger data set, or a longer --duration."))
    if total.is_unpacked_copy:
        cause = msg(
            "These shards are read from an unpacked copy in the cache, so the figures are of that disk."
        )
        remedy = "To test the storage itself, write plain shards with trainmark data convert."
        warnings.append(Diagnostic("unpacked_reads", cause, remedy))
    return warnings
