"""Telling the slow end of a link, and the limits of collectives, on simulated networks."""

import random

import pytest
from simulated_network import H100, Network, host_record

from trainmark.analysis.accept.bandwidth_limits import attainable, between_hosts, tcp_stream, within_host
from trainmark.analysis.links import MOST_EXTRA_ROUNDS, SLOW_HOST, Links, pair_rounds
from trainmark.launch.cluster.connectivity import both_ways, ring_rounds
from trainmark.spec.acceptance import FAIL, NOT_TESTED, Criteria, Limit
from trainmark.spec.collectives import SWEPT, Sweep, bus_bytes

BOTH = pytest.mark.parametrize("check", ["network", "pairs"])
GIB = 2**30


def rows(verdict, status=FAIL):
    return [row for row in verdict.checks if row.status == status]


def failed_hosts(verdict):
    return {row.host for row in rows(verdict)} - {None}


def located(count, bad, seed, is_directed=False, slow=0.85):
    """The faults, and the number of rounds, with 2 % noise."""
    draw, names = random.Random(seed), [f"n{number}" for number in range(count)]
    links, first, rounds = Links(0.1, is_directed=is_directed), ring_rounds(names), 0
    for edges in pair_rounds(both_ways(first) if is_directed else first, [links]):
        assert len({name for edge in edges for name in edge}) == 2 * len(edges)
        is_slow = {edge: edge[0] in bad or (edge[1] in bad and not is_directed) for edge in edges}
        links.add({edge: draw.gauss(1, 0.02) * (slow if is_slow[edge] else 1) for edge in edges})
        rounds += 1
    return links.standing().faults(), rounds


def blamed(faults):
    return {each.host for each in faults if each.kind == SLOW_HOST}


@pytest.mark.parametrize("is_directed", [False, True])
def test_bad_hosts_are_named_alone_in_any_arrangement(is_directed):
    for seed in range(400):
        draw = random.Random(seed)
        count = draw.randint(3, 40)
        bad = {f"n{number}" for number in draw.sample(range(count), draw.randint(1, count // 3))}
        faults, _ = located(count, bad, seed, is_directed, slow=0.5)
        assert blamed(faults) == {each.host for each in faults} == bad, seed


def test_no_healthy_host_is_blamed_however_many_are_bad():
    for seed in range(300):
        draw = random.Random(seed)
        count = draw.randint(2, 16)
        bad = {f"n{number}" for number in draw.sample(range(count), draw.randint(0, count))}
        assert blamed(located(count, bad, seed, seed % 2 == 0, slow=0.5)[0]) <= bad, seed


def test_1024_hosts_take_no_more_rounds_and_one_that_is_a_fifth_slower_is_found():
    for seed in range(15):
        assert located(1024, set(), seed)[0] == []
        bad = {f"n{number}" for number in random.Random(seed).sample(range(1024), 50)}
        faults, rounds = located(1024, bad, seed, slow=0.8)
        assert blamed(faults) == bad and len(faults) == 50 and rounds <= 2 + MOST_EXTRA_ROUNDS


@BOTH
@pytest.mark.parametrize("count", [2, 3, 4, 7])
def test_a_healthy_network_passes_without_a_further_round(monkeypatch, check, count):
    network = Network(count, noise=0.01)
    verdict = network.accept(monkeypatch, check)
    ring = len(ring_rounds(list(network.hosts)))
    assert verdict.passed and len(network.rounds) == (
        2 * (ring + (count > 3)) if check == "network" else ring
    )
    assert {row.host for row in verdict.checks if row.basis == "reference"} == set(network.hosts)
    assert verdict.links and not any(link.is_slow for link in verdict.links)


@BOTH
@pytest.mark.parametrize("count", [3, 4, 5])
@pytest.mark.parametrize("direction", ["sending", "receiving"])
def test_a_link_that_is_slow_one_way_drains_its_host_alone(monkeypatch, check, count, direction):
    verdict = Network(count, **{direction: {"n1": 0.2}}).accept(monkeypatch, check)
    assert verdict.drain == ["n1"] and failed_hosts(verdict) == {"n1"}
    assert "stayed with this host" in verdict.drain_reasons["n1"]
    assert all(len(row.tries) == 3 for row in rows(verdict) if row.name != check)
    slow = [(link.host, link.peer) for link in verdict.links if link.is_slow]
    assert slow[1:] and all("n1" in pair for pair in slow)
    if check == "network":
        own = "tcp_send" if direction == "sending" else "tcp_receive"
        assert {row.name for row in rows(verdict)} == {check, own}


@BOTH
@pytest.mark.parametrize(("level", "is_below_reference"), [("quick", True), ("standard", False)])
def test_bad_hosts_that_slow_the_whole_ring_are_told_from_the_good_ones(
    monkeypatch, check, level, is_below_reference
):
    slow = dict.fromkeys(["n1", "n3"], 0.05 if is_below_reference else {"network": 0.3, "pairs": 0.8}[check])
    verdict = Network(4, slow, slow, level=level).accept(monkeypatch, check)
    assert verdict.drain == ["n1", "n3"] and failed_hosts(verdict) == set(slow)


@BOTH
def test_a_pair_that_is_slow_only_together_fails_and_drains_neither(monkeypatch, check):
    verdict = Network(5, together={frozenset(("n1", "n2")): 0.2}).accept(monkeypatch, check)
    [row] = rows(verdict)
    assert {row.host, row.peer} == {"n1", "n2"} and "only together" in row.reason and not verdict.drain


@BOTH
@pytest.mark.parametrize("failed", ["n1", "n2"])
def test_a_host_that_failed_already_does_not_taint_its_partner(monkeypatch, check, failed):
    network = Network(5, together={frozenset(("n1", "n2")): 0.2})
    verdict = network.accept(monkeypatch, check, failed=[failed])
    [row] = [row for row in rows(verdict) if row.check == check]
    assert (row.host, row.peer, verdict.drain) == (failed, None, [failed])
    assert "failed another check" in row.reason


def test_a_tolerance_for_devices_does_not_drain_a_host_for_tcp(monkeypatch):
    criteria = Criteria(tolerance=0.05)
    assert Network(4, {"n1": 0.7}).accept(monkeypatch, "network", criteria=criteria).passed
    assert Network(4, {"n1": 0.92}).accept(monkeypatch, "pairs", criteria=criteria).drain == ["n1"]


@BOTH
def test_with_two_hosts_the_end_cannot_be_told(monkeypatch, check):
    verdict = Network(2, {"n1": 0.05}).accept(monkeypatch, check)
    assert failed_hosts(verdict) == {"n0", "n1"} and not verdict.drain
    assert all("cannot be told" in row.reason for row in rows(verdict) if row.name == check)


@pytest.mark.parametrize("check", ["network", "pairs", "collectives"])
def test_a_limit_on_every_host_fails_against_the_rated_speed(monkeypatch, check):
    verdict = Network(4, {f"n{number}": 0.05 for number in range(4)}).accept(monkeypatch, check)
    assert {row.basis for row in rows(verdict)} == {"reference"} and not verdict.drain
    assert all("rated at" in row.source for row in rows(verdict))


def test_a_host_whose_only_partners_are_bad_is_not_tested(monkeypatch):
    verdict = Network(4, dict.fromkeys(["n1", "n2", "n3"], 0.05)).accept(monkeypatch, "network")
    assert verdict.drain == ["n1", "n2", "n3"] and "n0" not in failed_hosts(verdict)
    assert [row.host for row in rows(verdict, NOT_TESTED)] == ["n0"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"hanging": {"n2"}}, "hung"),
        ({"corrupt": {"n2"}}, "wrong result"),
        ({"sending": {"n2": 1e-4}}, "too slow to go on to 1 GiB"),
    ],
)
def test_a_host_that_spoils_its_pairs_is_drained_without_its_partners(monkeypatch, fault, words):
    verdict = Network(4, **fault).accept(monkeypatch, "pairs", "collectives")
    assert verdict.drain == ["n2"] and failed_hosts(verdict) == {"n2"}
    assert any(words in row.reason and row.basis == "exact" for row in rows(verdict))
    assert not any(row.host == "n2" and row.measured for row in verdict.checks)
    assert {tuple(each.hosts) for each in verdict.curves if each.scope == "cluster"} == {("n0", "n1", "n3")}


@BOTH
def test_a_host_that_dies_takes_no_partner_with_it(monkeypatch, check):
    verdict = Network(4, dying="n2").accept(monkeypatch, check)
    assert [(row.name, row.host) for row in rows(verdict)] == [("preflight", "n2")]


@BOTH
def test_a_criterion_is_also_settled_by_pairing_anew(monkeypatch, check):
    name, least = ("tcp_send", 19) if check == "network" else ("pair_all_reduce", 350)
    criteria = Criteria({name: Limit(least, "the contract")})
    verdict = Network(6, {"n1": 0.93, "n3": 0.93}).accept(monkeypatch, check, criteria=criteria)
    assert verdict.drain == ["n1", "n3"] and {row.basis for row in rows(verdict)} == {"criteria"}


@BOTH
def test_an_unknown_rated_speed_is_not_a_pass(monkeypatch, check):
    verdict = Network(3, hardware={"megabits": None, "ports": ()}).accept(monkeypatch, check)
    assert [row.host for row in rows(verdict, NOT_TESTED) if "rated speed" in row.reason] == [
        "n0",
        "n1",
        "n2",
    ]


def test_two_hosts_do_not_pass_by_comparing_their_one_figure_with_itself(monkeypatch):
    verdict = Network(2, has_gpus=False).accept(monkeypatch, "pairs")
    assert {row.status for row in verdict.checks if row.measured} == {NOT_TESTED}


def test_sockets_beside_active_rdma_ports_fail_unless_a_criterion_decides(monkeypatch):
    network = Network(3, on_sockets={"n1"})
    [row] = rows(network.accept(monkeypatch, "pairs"))
    assert (row.name, row.host) == ("rdma", "n1") and "used sockets" in row.reason
    verdict = network.accept(monkeypatch, "pairs", criteria=Criteria({"pair_all_reduce": Limit(1, "ours")}))
    assert verdict.passed and [each.code for each in verdict.warnings] == ["no_rdma"]


def test_within_a_host_the_slow_and_the_wrong_are_drained_and_only_pairs_force_a_ring(monkeypatch):
    network = Network(5, inside={"n1": 0.8}, corrupt={"n3"})
    verdict = network.accept(monkeypatch, "host_collectives", "pairs", "collectives")
    assert verdict.drain == ["n1", "n3"]
    assert {row.name for row in rows(verdict) if row.host == "n1"} == {f"host_{name}" for name in SWEPT}
    for groups, sweep in zip(network.rounds, network.sweeps, strict=True):
        assert sweep["forces_ring"] == (len(groups[0]) == 2) and sweep["judged_bytes"] == GIB


@pytest.mark.parametrize("check", ["host_collectives", "network", "pairs", "collectives"])
def test_one_device_is_not_tested_and_says_why(monkeypatch, check):
    [row] = rows(Network(1, hardware={"gpus": 1}).accept(monkeypatch, check), NOT_TESTED)
    assert row.name == check and "two or more" in row.reason


def test_1024_hosts_through_the_whole_runner(monkeypatch):
    network = Network(1024, {"n7": 0.5, "n8": 0.5}, {"n900": 0.2}, noise=0.02)
    verdict = network.accept(monkeypatch, "pairs", "collectives")
    assert verdict.drain == ["n7", "n8", "n900"] and failed_hosts(verdict) == set(verdict.drain)
    assert len(network.rounds) <= 2 + MOST_EXTRA_ROUNDS + 1
    assert any(
        row.name == "all_to_all" and "1,024 devices" in row.reason for row in rows(verdict, NOT_TESTED)
    )


def test_bus_bandwidth_and_sizes_are_those_of_nccl_tests():
    assert [bus_bytes(name, 800, 8) for name in SWEPT] == [1400, 700, 700, 700]
    assert Sweep([], GIB, 1, 1).sizes == [1024 * 4**power for power in range(11)]


def test_a_published_figure_holds_only_for_its_gpus_and_its_size():
    assert within_host("all_reduce", H100, 8, GIB).minimum == pytest.approx(326.4, abs=0.1)
    assert within_host("all_gather", H100, 8, GIB).minimum == 225
    assert within_host("all_reduce", "AMD Instinct MI300X", 8, GIB).minimum == 224
    others = [(H100, 4, GIB), (H100, 8, GIB // 4), ("NVIDIA H100 PCIe", 8, GIB)]
    assert [within_host("all_reduce", *each) for each in others] == [None] * 3


@pytest.mark.parametrize(
    ("gpu", "used", "ports", "minimum"),
    [
        (H100, 8, [400] * 8, 240),
        (H100, 8, [400] * 10 + [100] * 2, 240),  # the others are for storage
        (H100, 2, [400] * 8, 30),
        ("NVIDIA A100-SXM4-40GB", 8, [200] * 4, 60),
        ("NVIDIA A100-SXM4-80GB", 8, [400] * 8, 153.6),  # PCIe 4 cannot fill them
        ("NVIDIA L40S", 8, [400] * 4, None),
        (H100, 8, [None], None),
        (H100, 8, [], 2.5 / 16),
    ],
)
def test_the_limit_between_hosts_is_of_the_ports_that_the_gpus_can_use(gpu, used, ports, minimum):
    limit = between_hosts(host_record("a", ports=ports), gpu, used, 8, 0.6)
    assert (limit and limit.minimum) == pytest.approx(minimum)


def test_one_stream_need_not_fill_a_fast_link_and_a_host_need_not_outrun_its_partners():
    limits = {rate: tcp_stream(host_record("a", megabits=rate)) for rate in (1000, 10_000, 100_000, None)}
    assert [each and each.minimum for each in limits.values()] == [0.5, 1.25, 2.5, None]
    assert [each.minimum for each in attainable(limits).values()] == [0.5, 1.25, 1.25]
