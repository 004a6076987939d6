"""The inventory and the health of a server made of files, through NVIDIA's real bindings."""

import ctypes
import random
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
from hardware import PORT, XID_48, Server, build_nvml

from trainmark.agent.facts import find_rdma
from trainmark.agent.hardware import Hardware, gpu_watch
from trainmark.agent.hardware.kernel_log import find_xids, read_kernel_log
from trainmark.analysis.accept.counters import Reading, Rule, change_of
from trainmark.analysis.accept.health import judge_health
from trainmark.analysis.accept.inventory import inventory_warnings, judge_inventories
from trainmark.report.acceptance.inventory import blocks
from trainmark.report.pages.blocks import Facts, Table
from trainmark.report.pages.words import Words
from trainmark.runners.accept.checks.health import _device, _take_snapshots
from trainmark.spec.health import HealthSnapshot
from trainmark.spec.inventory import Adapter, HostInventory, Port
from trainmark.util.files import from_json, to_json

ADAPTER, SWITCH, SLOT = "0000:03:00.0", "0000:01:00.0", "0000:02:00.0"
TESTS = "gpu_presence xid ecc row_remapping throttling pcie_under_load pcie_errors nvlink_errors"
ALL_PASS = dict.fromkeys([*TESTS.split(), "network_errors", "memory_errors"], "pass")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return ctypes.CDLL(build_nvml(tmp_path_factory.mktemp("nvml")))


class Watched(Server):
    """With the agent's readers. The test takes the samples, in place of the clock."""

    def __init__(self, root):
        super().__init__(root)
        self.hardware, self.snapshots = Hardware(root), []

    def inventory(self, name="a"):
        found = from_json(HostInventory, to_json(self.hardware.inventory()))
        return replace(found, host=name, gpus=[replace(each, device=each.index) for each in found.gpus])

    def snapshot(self):
        self.snapshots.append(from_json(HealthSnapshot, to_json(self.hardware.health())))

    def load(self, seconds=600.0):
        self.hardware.watcher.sample(seconds)
        uptime_s = float((self.root / "proc/uptime").read_text().split()[0])
        self.write({"proc/uptime": f"{uptime_s + seconds} 0"})

    def judged(self, change=lambda server: None):
        """Around a load that begins with that change."""
        self.snapshot()
        change(self)
        self.load()
        self.snapshot()
        return judge_health(self.snapshots)


@pytest.fixture
def server(library, tmp_path, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(gpu_watch, "INTERVAL_S", 3600.0)
    monkeypatch.setenv("STAND_IN_NVML", str(tmp_path / "a/nvml"))
    yield (made := Watched(tmp_path / "a"))
    made.hardware.watcher.stop()


def gpu(index=1, **values):
    return lambda server: server.gpu(index, **values)


def pci(bus_id, **values):
    return lambda server: server.pci(bus_id, **values)


def files(content):
    return lambda server: server.write(content)


def both(*changes):
    return lambda server: [change(server) for change in changes]


def logs(line, at_s=5000.0):
    return lambda server: server.log(line, at_s)


def port(**counts):
    return lambda server: server.port_errors(**counts)


def having(status, rows):
    return [row for row in rows if row.status == status]


def test_the_inventory_lists_a_healthy_server_and_passes_it(server):
    server.gpu(0, generation=1)  # idle
    found = server.inventory()
    first, [adapter] = found.gpus[0], found.adapters
    assert (first.serial, first.uuid, first.vbios) == ("165a0", "GPU-a-0", "96.00.74.00.0D")
    assert (first.power_limit_w, first.has_ecc, first.has_mig) == (700, True, False)
    assert (first.pcie.bus_id, first.pcie.width, first.nvlinks_up) == ("0000:18:00.0", 16, list(range(18)))
    assert (adapter.model, adapter.firmware, adapter.pcie.generation) == ("MT4129", "28.39.1002", 5)
    assert adapter.ports == [Port("mlx5_0:1", "InfiniBand", "ACTIVE", True, 400.0, "4X NDR")]
    assert [each.bus_id for each in found.switches] == [SWITCH]
    assert (found.gpu_driver, found.memory_bytes) == ("580.82.07", 2113380000 * 1024)
    assert [row.status for row in judge_inventories([found])] == ["pass"]
    assert inventory_warnings([found]) == []


@pytest.mark.parametrize(
    ("change", "name", "device", "words"),
    [
        (gpu(width=8), "pcie_link", 1, "GPU 0000:28:00.0 is x8 wide, and is rated for x16"),
        (gpu(link3=0), "nvlink", 1, "17 NVLinks up, and is rated for 18"),
        (gpu(power_limit=500_000), "gpu_settings", 1, "limited to 500 W, and its default is 700 W"),
        (gpu(ecc=0), "gpu_settings", 1, "ECC turned off"),
        (gpu(error=15), "parts", 1, "GPU is lost"),
        (gpu(handle_error=999), "parts", 1, "cannot reach GPU 1"),
        (pci(ADAPTER, current_link_width=4), "pcie_link", None, "mlx5_0 is x4 wide"),
        (
            pci(ADAPTER, current_link_speed="8.0 GT/s PCIe"),
            "pcie_link",
            None,
            "Gen3, and both ends allow Gen5",
        ),
        (pci(SWITCH, current_link_width=8), "pcie_link", None, f"switch {SWITCH} is x8"),
        (
            both(pci(ADAPTER, current_link_width=8), pci(SLOT, max_link_width=8)),
            "pcie_link",
            None,
            "The slot of mlx5_0 is x8",
        ),
        (files({f"{PORT}/rate": "10 Gb/sec (4X SDR)"}), "network_ports", None, "fallen back to 4X SDR"),
        (files({f"{PORT}/state": "2: INIT"}), "network_ports", None, "No subnet manager"),
    ],
)
def test_a_fault_that_all_hosts_share_fails_them_all(server, change, name, device, words):
    change(server)
    rows = judge_inventories([server.inventory(host) for host in "abc"])
    assert [(row.name, row.host, row.device, row.status) for row in rows] == [
        (name, host, device, "fail") for host in "abc"
    ]
    assert words in rows[0].reason


@pytest.mark.parametrize(
    ("change", "name", "words"),
    [
        (files({"nvml/count": 1}), "parts", "1 of the 2 GPUs"),
        (files({"proc/meminfo": "MemTotal: 2047340000 kB"}), "parts", "1,952.5 GiB of memory"),
        (files({f"{PORT}/state": "1: DOWN"}), "network_ports", "mlx5_0:1 is DOWN, and 400 Gb/s"),
        (files({f"{PORT}/rate": "200 Gb/sec (2X NDR)"}), "network_ports", "is 200 Gb/s, and 400 Gb/s"),
    ],
)
@pytest.mark.parametrize("healthy", ["a", "abc"])
def test_a_host_that_has_less_than_like_hosts_fails_alone(server, change, name, words, healthy):
    others = [server.inventory(host) for host in healthy]
    change(server)
    [row] = having("fail", judge_inventories([server.inventory("odd"), *others]))
    assert (row.name, row.host, row.basis, row.drains) == (name, "odd", "fleet", True) and words in row.reason


@pytest.mark.parametrize(
    ("change", "codes"),
    [
        (gpu(vbios="96.00.99.00.01"), ["unlike_inventory"]),
        (files({"sys/class/infiniband/mlx5_0/fw_ver": "28.41.1000"}), ["unlike_inventory"]),
        (gpu(max_generation=4), ["unlike_inventory", "slow_pcie_slot"]),
        (gpu(mig=1, link0=0), ["unlike_inventory", "unlike_inventory", "mig_enabled"]),
        (files({"proc/meminfo": "MemTotal: 2113100000 kB"}), []),
        (gpu(width=1, field170_0=10), ["unlike_inventory"]),  # a Grace superchip
    ],
)
def test_what_may_be_meant_only_warns(server, change, codes):
    hosts = [server.inventory(host) for host in "ab"]
    change(server)
    hosts.append(server.inventory("odd"))
    assert {row.status for row in judge_inventories(hosts)} == {"pass"}
    assert [each.code for each in inventory_warnings(hosts)] == codes
    assert all("odd" in each.cause for each in inventory_warnings(hosts))


def test_the_ports_that_manage_nvswitches_are_no_part_of_the_network(server):
    server.pci(ADAPTER, vpd="SMDL=CX755106A", **{"class": "0x020700"})
    for function in range(4):
        bus_id, name = f"0000:05:00.{function}", f"mlx5_{8 + function}"
        server.pci(bus_id, vpd="SMDL=SW_MNG" if function < 2 else "", **{"class": "0x020700"})
        port = {"state": "4: ACTIVE", "rate": "100 Gb/sec (2X HDR)", "link_layer": "InfiniBand"}
        server.write({f"sys/class/infiniband/{name}/ports/1/{key}": text for key, text in port.items()})
        server.write({f"sys/class/net/ib{function}/type": 32})
        for folder in (f"infiniband/{name}", f"net/ib{function}"):
            (server.root / "sys/class" / folder / "device").symlink_to(
                server.root / "sys/bus/pci/devices" / bus_id
            )
    assert [each.name for each in server.inventory().adapters] == ["mlx5_0"]
    assert [name for name in server.hardware.health().counters if "mlx5" in name] == ["mlx5_0:1"]
    rdma = find_rdma(server.root, lambda: 5)
    assert (rdma.adapters, [each.name for each in rdma.ports]) == (1, ["mlx5_0:1"])
    # They are active, and would hide that the real network is not.
    server.write({f"{PORT}/state": "2: INIT"})
    [row] = having("fail", judge_inventories([server.inventory()]))
    assert "No subnet manager" in row.reason


def test_ports_that_are_cabled_otherwise_or_unused_everywhere_do_not_fail():
    def host(name, active):
        ports = [Port(f"mlx5_{n}:1", "InfiniBand", "DOWN", n == active, 400.0) for n in range(2)]
        return HostInventory(name, adapters=[Adapter(each.name, True, ports=[each]) for each in ports])

    hosts = [host("a", 0), host("b", 0), host("c", 1)]
    assert {row.status for row in judge_inventories(hosts)} == {"pass"}
    assert {each.code for each in inventory_warnings(hosts)} == {"unused_ports"}


def test_gpus_that_nvml_cannot_list_are_not_tested_and_those_of_another_job_are_left_out(server):
    server.gpu(1, handle_error=4)
    assert [each.index for each in server.inventory().gpus] == [0]
    server.write({"nvml/count": None})
    server.pci(ADAPTER, **{"vendor": "0x10de", "class": "0x030200"})
    [row] = having("not_tested", judge_inventories([server.inventory()]))
    assert "Driver Not Loaded" in row.reason
    assert "gpu_presence" in {row.name for row in having("not_tested", server.judged())}


def test_the_page_of_a_thousand_hosts_shows_only_who_differs(server):
    usual = server.inventory()
    hosts = [replace(usual, host=f"n{number}") for number in range(1000)]
    hosts[7] = replace(hosts[7], gpu_driver="570.1")
    for language, title in (("en", "GPU driver version"), ("zh", "GPU 驱动版本")):
        page = blocks(hosts, Words(language))
        [facts], tables = ([each for each in page if isinstance(each, kind)] for kind in (Facts, Table))
        [shown] = (each for each in tables if not each.folded_title)
        assert facts.values[title] == "580.82.07"
        assert [each.cells for each in shown.columns] == [[title], ["570.1"], ["n7"], ["580.82.07"]]
        assert [len(each.columns[0].cells) for each in tables if each.folded_title] == [2000, 1000]


def test_a_healthy_server_passes_with_old_counts_and_a_power_cap(server):
    server.gpu(0, ecc_corrected=12, remapped_corrected=2, pcie_replays=900, field269_0=10**12)
    server.port_errors(link_downed=3)
    server.log(XID_48, at_s=10.0)
    server.write({"proc/uptime": "200000.0 0"})
    application = logs("NVRM: Xid (PCI:0000:18:00): 31, pid=7, name=python, Ch 00000008", 200001.0)
    rows = server.judged(both(application, gpu(0, pcie_replays=980, link17_errors2=50, xid=43)))
    assert {row.name: row.status for row in rows} == ALL_PASS
    reasons = {row.name: row.reason for row in rows}
    assert all(f"Xid {code}" in reasons["xid"] for code in (31, 43, 48))
    assert "by 80" in reasons["pcie_errors"] and "61 °C" in reasons["throttling"]


@pytest.mark.parametrize(
    ("change", "name", "device", "words"),
    [
        (gpu(ecc_uncorrected=1), "ecc", 1, "ecc_uncorrected of GPU 0000:28:00.0 rose by 1"),
        (gpu(ecc_corrected=4), "ecc", 1, "rose by 4"),
        (gpu(sram_exceeded=1), "ecc", 1, "sram_threshold_exceeded"),
        (gpu(remapped_uncorrected=1), "row_remapping", 1, "rose by 1"),
        (gpu(pcie_replays=81), "pcie_errors", 1, "81 in 600 s, and 8 a minute are allowed"),
        (pci(SWITCH, aer_dev_fatal="DLP 1\nTOTAL_ERR_FATAL 1"), "pcie_errors", None, SWITCH),
        (gpu(link17_errors1=1), "nvlink_errors", 1, "nvlink_recoveries"),
        (gpu(link17_errors3=60_001), "nvlink_errors", 1, "nvlink_crc_errors"),
        (gpu(link4=0), "nvlink_errors", 1, "went down"),
        (gpu(generation=3), "pcie_under_load", 1, "Gen3, and both ends allow Gen5"),
        (gpu(reasons=0x04 | 0x20), "throttling", 1, "software thermal slowdown for 600.0 s"),
        (gpu(reasons=0x08), "throttling", 1, "hardware slowdown"),
        (gpu(field271_0=2 * 10**9), "throttling", 1, "the power brake for 2.0 s"),
        (gpu(field230_0=1), "gpu_presence", 1, "asks for a reset"),
        (gpu(error=15), "gpu_presence", 1, "GPU is lost"),
        (files({"nvml/count": 1}), "gpu_presence", 1, "vanished"),
        (logs(XID_48), "xid", 0, "Xid 48, 1 time (pid=4242"),
        (gpu(xid=79), "xid", 1, "Xid 79"),
        (logs("nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 30 LTSSM"), "xid", None, "SXid"),
        (port(symbol_error=7), "network_errors", None, "symbol_error of mlx5_0:1 rose by 7"),
        (files({f"{PORT}/state": "1: DOWN"}), "network_errors", None, "mlx5_0:1 went down"),
        (files({"sys/devices/system/edac/mc/mc0/ce_count": 2}), "memory_errors", None, "ce_count of mc0"),
    ],
)
def test_what_goes_wrong_under_load_drains_the_host(server, change, name, device, words):
    [row] = having("fail", server.judged(change))
    assert (row.name, row.device, row.drains) == (name, device, True) and words in row.reason
    # A later, quiet cycle does not clear it.
    server.load(6000.0)
    server.snapshot()
    assert [row.name for row in having("fail", judge_health(server.snapshots))] == [name]


@pytest.mark.parametrize("driver", ["570.86.15", "580.65.06"])
def test_older_and_newer_gpus_are_read_through_their_own_counters(server, driver):
    server.write({"nvml/driver": driver})  # where field 270 is something else
    server.gpu(1, remapped_corrected=None, field29_0=0, field30_0=0, field31_0=0, field215_2=0)
    change = gpu(field270_0=10**10, field31_0=1, field215_2=1, violation1=7 * 10**9)
    reasons = {row.name: row.reason for row in having("fail", server.judged(change))}
    assert reasons.keys() == {"row_remapping", "nvlink_errors", "throttling"}
    assert "software thermal slowdown for 7.0 s" in reasons["throttling"]


@pytest.mark.parametrize("change", [gpu(ecc_uncorrected=2), gpu(remapping_failed=1), logs(XID_48, 10.0)])
def test_damage_from_before_the_load_fails_and_one_snapshot_passes_nothing(server, change):
    change(server)
    server.snapshot()
    rows = judge_health(server.snapshots)
    assert len(having("fail", rows)) == 1 and not having("pass", rows)


@pytest.mark.parametrize(
    ("before", "change", "names"),
    [
        (files({"dev/kmsg": None}), both(), ["xid"]),
        (both(), logs("NVRM: Xid (PCI:0000:18:00): 61, pid=1, 0cec(3098) 00000000"), ["xid"]),
        (gpu(has_events=None), files({"dev/kmsg": "6,900,5500000000,-;flood"}), ["xid"]),
        (port(link_downed=255), both(), ["network_errors"]),
        (port(symbol_error=9), port(symbol_error=0), ["network_errors"]),
        (gpu(ecc_corrected=None, ecc_uncorrected=None, sram_exceeded=None), both(), ["ecc"]),
        (gpu(utilisation=0, generation=1), both(), ["throttling", "pcie_under_load"]),
    ],
)
def test_what_is_unknown_is_not_tested(server, before, change, names):
    before(server)
    statuses = {row.name: row.status for row in server.judged(change)}
    assert statuses == ALL_PASS | dict.fromkeys(names, "not_tested")


def test_a_reboot_is_no_fault_and_no_pass(server):
    rows = server.judged(both(files({"proc/sys/kernel/random/boot_id": "second"}), port(link_downed=1)))
    assert not having("fail", rows)
    assert {"xid", "ecc", "network_errors"} <= {row.name for row in having("not_tested", rows)}


def test_congestion_fails_without_draining(server):
    [row] = having("fail", server.judged(port(port_xmit_discards=40)))
    assert not row.drains


def test_the_watcher_samples_by_itself(server, monkeypatch):
    monkeypatch.setattr(gpu_watch, "INTERVAL_S", 0.001)
    while not any(each.watch.busy_s for snapshot in server.snapshots for each in snapshot.gpus):
        server.snapshot()
    assert len(server.snapshots) > 1


def test_cpu_hosts_say_once_what_they_lack():
    def snapshot(host, crc_errors):
        return HealthSnapshot(host, counters={"eth0": {"rx_crc_errors": crc_errors, "inactive": 0}})

    hosts = [f"n{number}" for number in range(100)]
    rows = judge_health(
        [*(snapshot(each, 0) for each in hosts), *(snapshot(each, each == "n5") for each in hosts)]
    )
    assert [row.host for row in having("fail", rows)] == ["n5"] and len(having("pass", rows)) == 99
    assert [(row.name, row.host) for row in having("not_tested", rows)] == [
        ("health", None),
        ("memory_errors", None),
    ]


def test_no_error_is_lost_when_a_counter_is_reset_between_snapshots():
    generator = random.Random(0)
    for _ in range(200):
        values, errors, was_reset = [generator.randrange(100, 200)], 0, False
        for _ in range(generator.randrange(1, 6)):
            new, is_reset = generator.randrange(3), generator.random() < 0.2 and values[-1] > 2
            values.append(new if is_reset else values[-1] + new)
            errors, was_reset = errors + new, was_reset or is_reset
        change = change_of("a", Rule("test"), [Reading("", 0.0, {"a": each}) for each in values])
        assert (change.rise, change.has_gap, bool(change.too_fast)) == (errors, was_reset, errors > 0)


@pytest.mark.parametrize(
    ("line", "found"),
    [
        (
            "NVRM: Xid (PCI:0000:b9:00): 74, pid=<unknown>, name=<unknown>, NVLink: fatal",
            ("0000:b9:00.0", 74),
        ),
        ("NVRM: Xid (PCI:0018:01:00): 149, NETIR_INT  Fatal   XC0 i0 Link -1", ("0018:01:00.0", 149)),
        ("NVRM: Xid (0000:03:00): 14, Channel 00000001", ("0000:03:00.0", 14)),
        ("NVRM: Xid (PCI:0000:01:00 GPU-I:01): 94", ("0000:01:00.0", 94)),
        ("NVRM: GPU 0000:3B:00.0: GPU has fallen off the bus.", ("0000:3b:00.0", 79)),
        ("NVRM: GPU at PCI:0000:08:00: GPU-926ecdb0-adb1-6ee9-2fad-52e7214c5011", None),
        ("NVRM: Xid (PCI:0000:01:00): 154, GPU recovery action changed from 0x1 (Reset) to 0x0 (None)", None),
        ("nvidia-nvswitch3: SXid (PCI:0000:05:00.0): 12028, Non-fatal, Link 32 egress", None),
        ("r8169 0000:02:00.0 eth0: RTL8168h/8111h, XID 541, IRQ 130", None),
    ],
)
def test_the_drivers_lines_are_read(line, found):
    xids = find_xids([(1.0, line), (4.0, line)], 10.0)
    assert [(each.bus_id, each.code, each.count, each.age_s) for each in xids] == (
        [(*found, 2, 6.0)] if found else []
    )


def test_the_real_kernels_log_is_read_to_its_end():
    if not (log := read_kernel_log(Path("/"), 0.0)):
        pytest.skip("the kernel's log may not be read")
    assert log.first_s < log.last_s


def test_a_gpu_has_the_index_that_the_ranks_give_it():
    def record(*bus_ids):
        framework = SimpleNamespace(gpus=[SimpleNamespace(bus_id=each) for each in bus_ids])
        return SimpleNamespace(environments={"pytorch": SimpleNamespace(framework=framework)})

    assert [_device(record("c", "b"), bus_id, index) for index, bus_id in enumerate("abc")] == [None, 1, 0]
    assert _device(record(), "c", 2) == 2


@pytest.mark.parametrize(("has_load", "status"), [(True, "pass"), (False, "not_tested")])
def test_counters_that_stay_still_pass_only_under_load(has_load, status):
    answer = HealthSnapshot("a", counters={"eth0": {"rx_crc_errors": 0, "inactive": 0}})
    fleet = SimpleNamespace(ask=lambda *_: ({"a": answer}, {}), fit=["a"], has_load=has_load)
    rows = judge_health(_take_snapshots(fleet, ["a"]).health * 2)
    assert [row.status for row in rows if row.host] == [status]
