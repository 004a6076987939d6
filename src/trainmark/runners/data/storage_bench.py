"""The cold reads of `trainmark data bench`, on this host or on all of a cluster's at once."""

import math
import random
import socket
from dataclasses import dataclass

from trainmark.config.matrix import expand
from trainmark.config.settings import Axes, Settings
from trainmark.data.cold_reads import ColdReader, ColdReads, ReadTrial, together
from trainmark.data.index import Index
from trainmark.devices import CPU
from trainmark.launch.cluster.agents import Cluster
from trainmark.plan.hosts import data_question
from trainmark.plan.preflight.survey import Survey
from trainmark.report.document import warning_documents
from trainmark.report.labels import describe_data
from trainmark.report.layout import table
from trainmark.runners.command import Command, Output
from trainmark.runners.data.reports import Document
from trainmark.runners.data.storage import read_on_hosts, read_warnings
from trainmark.runners.on_hosts import on_hosts
from trainmark.util.errors import CheckFailure, UsageError
from trainmark.util.files import to_json
from trainmark.util.output import print_note
from trainmark.util.units import counted, format_throughput

# As 8 GPUs have, with 4 workers and a batch of 256 each.
_HOST_WORKERS, _READ_AHEAD = 32, 64


@dataclass(frozen=True)
class Reading:
    """The flags."""

    workers: int | None
    batch_size: int | None
    seconds: float
    rate: float  # the throughput of one device
    skip_bad_images: bool

    def trial(self, index_path: str, usual_workers: int) -> ReadTrial:
        workers = self.workers or usual_workers
        read_ahead = math.ceil(self.batch_size / workers) if self.batch_size else _READ_AHEAD
        seed = random.getrandbits(32)
        return ReadTrial(index_path, seed, 0, 1, workers, read_ahead, self.seconds, self.skip_bad_images)


def on_this_host(index: Index, reading: Reading, workers: int) -> Document:
    print_note("Cold reads")
    trial = reading.trial(str(index.path), workers)
    try:
        return _document({socket.gethostname(): ColdReader(trial).read()}, trial)
    except CheckFailure as failure:
        raise CheckFailure(f"The data could not be read. {failure}.") from None


def on_cluster(path: str, reading: Reading, hosts: Axes, command: Command) -> Output:
    def work(requests: list[Settings], cluster: Cluster | None) -> Output:
        if not cluster:
            raise UsageError("These flags name no other host. Add --hosts, or remove them.")
        survey = Survey(cluster)
        survey.log_in()
        survey.require_fit()
        held = survey.find_data(data_question(Settings(data=path, skip_bad_images=reading.skip_bad_images)))
        survey.require_fit()
        if not (held and held.index_path):
            raise UsageError(f"data bench takes images, and {path} has none. Give class folders or shards.")
        survey.tell(print_note)
        print_note(f"Cold reads on {counted(len(survey.hosts), 'host')}")
        trial = reading.trial(held.index_path, _HOST_WORKERS)
        reads, errors = read_on_hosts(survey.hosts, trial)
        if errors:
            causes = (f"  {name}: {error}." for name, error in errors.items())
            raise CheckFailure("\n".join(["The data could not be read.", *causes]))
        storage = _document(reads, trial)
        lines = [f"Data      {describe_data(held.data)}", "", *_host_table(storage), ""]
        document = {"rate": reading.rate, "data": to_json(held.data), "storage": storage}
        return Output("\n".join(lines + summary_lines(storage, reading.rate)), document)

    path = "sample" if path.lower() == "sample" else path
    return on_hosts(expand([{"device_type": [CPU.name]}], hosts), command, work)


def _document(reads: dict[str, ColdReads], trial: ReadTrial) -> Document:
    def figures(each: ColdReads) -> Document:
        names = ("megabytes_per_second", "files_per_second", "files", "size_bytes", "seconds")
        return {name: getattr(each, name) for name in names}

    return figures(together(list(reads.values()))) | {
        "cold": all(each.is_cold for each in reads.values()),
        "workers": trial.workers,
        "hosts": [{"host": name, **figures(each), "cold": each.is_cold} for name, each in reads.items()],
        "warnings": warning_documents(read_warnings(reads)),
    }


def _host_table(storage: Document) -> list[str]:
    hosts = storage["hosts"]
    columns = {
        "host": [each["host"] for each in hosts],
        "MB/s": [format_throughput(each["megabytes_per_second"]) for each in hosts],
        "files/s": [format_throughput(each["files_per_second"]) for each in hosts],
        "files": [f"{each['files']:,}" for each in hosts],
        "cold": ["yes" if each["cold"] else "not sure" for each in hosts],
    }
    return list(table(columns))


def summary_lines(storage: Document, rate: float) -> list[str]:
    """`rate` is the throughput of one device."""
    megabytes, files = storage["megabytes_per_second"], storage["files_per_second"]
    where = f" on each of {len(storage['hosts']):,} hosts" if storage["hosts"][1:] else ""
    verdict = (
        f"{'Cold reads' if storage['cold'] else 'Reads, perhaps from a cache'}: "
        f"{format_throughput(megabytes)} MB/s and {format_throughput(files)} files/s, "
        f"with {counted(storage['workers'], 'worker')}{where}. "
        f"That feeds {files / rate:,.1f} devices of {rate:,g} images/s."
    )
    return [verdict, *(f"Warning [{each['code']}] {each['message']}" for each in storage["warnings"])]
