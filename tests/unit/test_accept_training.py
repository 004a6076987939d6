"""The training and scaling checks on imagined GPU hosts, whose launches play recorded events back."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from records import environment, rank_events

from trainmark.analysis.accept.figures import judge_figures
from trainmark.config.settings import Settings
from trainmark.plan.preflight.survey import Survey
from trainmark.plan.runtimes import Runtimes
from trainmark.runners.accept.checks.training import HOST_CHECKS, SCALING_CHECKS
from trainmark.runners.accept.fleet import Fleet, failed_runs
from trainmark.runners.preflight import host_jobs
from trainmark.spec.acceptance import Criteria, Limit
from trainmark.spec.cluster import HostRecord, Interface
from trainmark.spec.outcome import OK, Outcome

[TRAINING], [SCALING] = HOST_CHECKS, SCALING_CHECKS


class Hosts:
    """A step takes 0.1 s on one host, and `across_s` on several."""

    def __init__(self, monkeypatch, count, gpus=8, level="quick", minimums=(), node_counts=(), **settings):
        self.names, self.launches, self.checked = [f"node{n}" for n in range(count)], [], []
        self.across_s, self.is_rdma, self.slow, self.failing = 0.125, True, None, None
        host, port = (
            environment(cores=64, gpus=gpus),
            Interface("eth0", "10.0.0.1", "10.0.0.0/24", None, True),
        )
        records = {name: HostRecord(name, None, {"pytorch": host}, port) for name in self.names}
        agents = {name: SimpleNamespace(name=name, failure=lambda: None) for name in self.names}
        cluster = SimpleNamespace(
            hosts=list(agents.values()),
            named=lambda names: [agents[name] for name in names],
            options=SimpleNamespace(launcher="ssh"),
        )
        request, serials = Settings(framework="pytorch", **settings), itertools.count()

        def new_folder(_):
            (folder := Path(str(next(serials)))).mkdir()
            return folder

        runtimes = Runtimes([request], {"pytorch": host}, [])
        jobs = host_jobs.HostJobs(Survey(cluster, records), runtimes, new_folder)
        criteria = Criteria({name: Limit(0.5, "the contract") for name in minimums})
        load_s = 120.0 if level == "quick" else 1400.0
        self.fleet = Fleet(cluster, records, self.names, jobs, request, None, level, load_s, criteria)
        self.fleet.node_counts = list(node_counts)
        self.fleet.tuner = SimpleNamespace(tune=lambda plan: self.checked.extend(plan.cases) or plan)
        monkeypatch.setattr(host_jobs, "run_side_by_side", self._launch)

    def _launch(self, jobs, _):
        case = next(iter(jobs.values())).case
        self.launches.append((case.model, case.nodes, case.devices, len(jobs)))
        if case.model == self.failing:
            return [Outcome.failure("out_of_memory", "Too large")] * len(jobs)
        for folder, job in jobs.items():
            step_s = 0.1 if case.nodes == 1 else self.across_s
            own = [0.12 if (job.host_of(rank), rank) == self.slow else 0.08 for rank in range(case.devices)]
            transport = {"event": "transport", "library": "NCCL", "network": None, "is_rdma": self.is_rdma}
            for rank, own_s in enumerate(own):
                events = rank_events([max(step_s, *own)] * 3, compute_s=own_s)
                lines = [json.dumps(each) + "\n" for each in (*events[:-1], transport, events[-1])]
                (folder / f"rank-{rank}.events.jsonl").write_text("".join(lines))
        return [Outcome(OK)] * len(jobs)

    def measure(self, check):
        found = check.measure(self.fleet, self.names)
        if check is TRAINING:
            self.fleet.measured = lambda _: [found]
        return [*found.rows, *judge_figures([found], self.fleet.criteria)]


@pytest.fixture
def hosts(monkeypatch):
    return lambda *arguments, **options: Hosts(monkeypatch, *arguments, **options)


def by_name(rows):
    return {row.name: row for row in rows}


def test_a_slow_device_is_named_with_its_host(hosts):
    fleet = hosts(4)
    fleet.slow = ("node2", 5)
    rows = fleet.measure(TRAINING)
    failed = [(row.name, row.host, row.device) for row in rows if row.status != "pass"]
    assert failed == [("host_throughput", "node2", None), ("device_throughput", "node2", 5)]
    assert (rows[0].measured, rows[1].measured) == pytest.approx((8 * 256 / 0.1, 256 / 0.08))
    assert fleet.launches == [("resnet50", 1, 8, 4)]


@pytest.mark.parametrize("count", [2, 16])
def test_scaling_starts_from_what_the_hosts_trained_alone_with_three_more_launches(hosts, count):
    fleet = hosts(count, level="standard")
    fleet.measure(TRAINING)
    rows = by_name(fleet.measure(SCALING))
    assert fleet.launches[1:] == [
        ("resnet50", count, 8 * count, 1),
        ("llama-8b", 1, 8, count),
        ("llama-8b", count, 8 * count, 1),
    ]
    assert rows["throughput"].measured == pytest.approx(8 * count * 256 / 0.125)
    assert rows["efficiency"].measured == rows["llama_efficiency"].measured == pytest.approx(0.8)
    assert rows["efficiency"].conditions.endswith("scaled from 1n8g") and rows["efficiency"].host is None
    llama = fleet.checked[-1]
    assert rows["llama_throughput"].measured == pytest.approx(8 * count * llama.batch_size * 8192 / 0.125)
    assert (llama.sharding, llama.activation_checkpointing, llama.nodes) == ("hsdp", True, count)


@pytest.mark.parametrize(
    ("count", "across_s", "is_rdma", "status"),
    [
        (4, 0.125, True, "pass"),
        (4, 0.2, True, "fail"),
        (4, 0.2, False, "not_tested"),
        (8, 0.2, True, "not_tested"),
    ],
)
def test_only_a_run_like_the_published_ones_has_a_reference(hosts, count, across_s, is_rdma, status):
    fleet = hosts(count, model="resnet50")
    fleet.across_s, fleet.is_rdma = across_s, is_rdma
    rows = by_name(fleet.measure(SCALING))
    assert (rows.keys(), rows["efficiency"].status) == ({"throughput", "efficiency"}, status)


def test_a_quick_test_spares_the_fast_paths(hosts):
    quick = by_name(hosts(2, model="resnet50").measure(SCALING))["throughput"]
    assert quick.conditions.endswith("no fast paths")


def test_a_criterion_brings_the_fast_paths_to_a_quick_test(hosts):
    fleet = hosts(2, model="resnet50", minimums=["throughput"])
    row = by_name(fleet.measure(SCALING))["throughput"]
    assert "cuda_graphs" in row.conditions and (row.basis, fleet.checked[0].devices) == ("criteria", 16)


def test_the_users_topologies_are_the_steps(hosts):
    fleet = hosts(6, model="resnet50", node_counts=[2, 4, 8])  # two hosts have been left out
    rows = fleet.measure(SCALING)
    assert [launch[1:] for launch in fleet.launches] == [(2, 16, 3), (4, 32, 1), (6, 48, 1)]
    assert [row.conditions[-4:] for row in rows if row.name == "efficiency"] == ["2n8g"] * 2


def test_one_machine_scales_from_one_device_and_takes_a_llama_that_fits_it(hosts):
    fleet = hosts(1, level="standard")
    fleet.measure(SCALING)
    assert [launch[::2] for launch in fleet.launches] == list(
        itertools.product(("resnet50", "llama-1b"), (1, 8))
    )


def test_a_model_that_no_host_holds_scales_from_the_fewest_that_do(hosts):
    llama = {"model": "llama-8b", "sharding": "fsdp", "activation_checkpointing": True}
    fleet = hosts(8, gpus=1, minimums=["llama_efficiency"], **llama)
    assert {row.status for row in fleet.measure(TRAINING)} == {"not_tested"}
    row = by_name(fleet.measure(SCALING))["llama_efficiency"]
    assert (row.status, row.conditions[-4:]) == ("pass", f"{fleet.launches[0][1]}n1g")
    assert 1 < fleet.launches[0][1] < 8


def test_one_device_has_no_efficiency(hosts):
    rows = by_name(hosts(1, gpus=1, model="resnet50").measure(SCALING))
    assert (rows["efficiency"].status, rows["efficiency"].measured) == ("not_tested", None)


def test_our_own_choice_of_llama_fails_no_cluster_and_the_users_model_does(hosts):
    fleet = hosts(2, level="standard")
    fleet.failing = "llama-8b"
    assert "fail" not in {row.status for row in fleet.measure(SCALING)}
    fleet.failing = "resnet50"
    failed = [row for row in fleet.measure(SCALING) if row.status == "fail"]
    assert failed and not any(row.drains and row.host for row in failed)


@pytest.mark.parametrize(
    ("codes", "drained"),
    [(["rank_hung"] * 3, 0), (["rank_died"] * 2, 0), (["rank_died", None], 1), (["rank_died"], 1)],
)
def test_a_crash_or_a_hang_on_every_host_drains_none(codes, drained):
    outcomes = [Outcome.failure(code, "It stopped") if code else Outcome(OK) for code in codes]
    runs = [host_jobs.GroupRun([f"node{n}"], Path(), None, each) for n, each in enumerate(outcomes)]
    rows = failed_runs("sdc", runs)
    assert len(rows) == sum(map(bool, codes)) and sum(row.drains for row in rows) == drained


def test_a_host_that_has_failed_does_not_check_the_fast_paths(hosts):
    fleet, checkers = hosts(3, level="standard"), []
    fleet.fleet.drained = {"node0"}
    fleet.fleet.tuner = SimpleNamespace(tune=lambda plan: checkers.extend(plan.cluster.hosts) or plan)
    fleet.measure(TRAINING)
    assert [each.name for each in checkers] == ["node1"]
