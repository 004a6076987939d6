"""Naming hosts, choosing a launcher, and dry runs. Nothing here reaches a host."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import records
from commands import trainmark
from hypothesis import assume, given
from hypothesis import strategies as st

from trainmark.config.matrix import expand
from trainmark.config.settings import SETTINGS
from trainmark.config.suitefile import read_suite
from trainmark.launch.cluster import launchers
from trainmark.launch.cluster.hostlist import parse_hostfile, parse_hosts
from trainmark.launch.cluster.rendezvous import missing_token
from trainmark.plan.cluster_options import refuse_copies, resolve_cluster
from trainmark.plan.planning import check_before_connecting
from trainmark.util.errors import UsageError

ODD = 'it\'s "a" $HOME; `x`\\ folder'
IN_ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "gpu[08-10]"}


@pytest.fixture(autouse=True)
def outside_any_job(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SLURM_", "MASTER_", "GLOO_"))]:
        monkeypatch.delenv(name)


def settled(**settings):
    return resolve_cluster(expand([], {name: [value] for name, value in settings.items()}))


def dry_run(*flags, status=0, **variables):
    """With no program on the PATH."""
    return trainmark("bench", "--dry-run", *flags, status=status, PATH="", **variables)


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("a,b", {"a": None, "b": None}),
        (" a:8 , me@10.0.0.2:8,", {"a": 8, "me@10.0.0.2": 8}),
        ("node[09-11,13],x", dict.fromkeys(["node09", "node10", "node11", "node13", "x"])),
        ("r[1-2]n[9-10].lan", dict.fromkeys(["r1n9.lan", "r1n10.lan", "r2n9.lan", "r2n10.lan"])),
        ("Node1 node1 b", {"Node1": 2, "b": None}),
    ],
)
def test_lists_of_hosts(text, hosts):
    assert list(parse_hosts(text).items()) == list(hosts.items())


@given(
    st.lists(st.tuples(st.integers(0, 900), st.integers(0, 20)), min_size=1, max_size=5), st.integers(1, 4)
)
def test_a_range_is_its_numbers_at_their_width(spans, width):
    text = ",".join(f"{first:0{width}}-{first + more:0{width}}" for first, more in spans)
    names = [f"n{number:0{width}}" for first, more in spans for number in range(first, first + more + 1)]
    assert list(parse_hosts(f"n[{text}]")) == list(dict.fromkeys(names))


@given(st.text("ab1-,[]: @\n=#"))
def test_any_text_gives_harmless_names_or_a_clear_error(text):
    try:
        hosts = parse_hostfile(text, "hosts")
    except UsageError as error:
        assert "hosts" in str(error)
    else:
        assert all(shlex.quote(name) == name and name[0] != "-" for name in hosts)


@pytest.mark.parametrize(
    "text",
    ["-oProxyCommand=x", "a$(id)", "n[3-1]", "n[1-2", "a:0", "a:x", ",", "n[0-999999999]", "a[0-99]b[0-99]"],
)
def test_a_bad_list_is_refused(text):
    with pytest.raises(UsageError, match="--hosts"):
        parse_hosts(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hostfile_as_people_save_it(encoding):
    text = "# cluster\r\n\r\nb  SLOTS = 8 max_slots=16 # new\r\n\ta:8\r\nc\r\nc\r\n"
    Path("hosts").write_bytes(text.encode(encoding))
    assert parse_hostfile(text, "hosts") == {"b": 8, "a": 8, "c": 2}
    requests, options = settled(hostfile="hosts")
    assert (options.hosts, options.launcher, requests[0].slots) == (["b", "a", "c"], "ssh", 2)


@pytest.mark.parametrize(
    ("settings", "variables", "expected"),
    [
        ({}, IN_ALLOCATION, None),
        ({"nodes": 2}, IN_ALLOCATION, ("slurm", ["gpu08", "gpu09"], False)),
        ({"nodes": 1}, IN_ALLOCATION, ("slurm", ["gpu08"], False)),
        ({"hosts": "gpu10"}, IN_ALLOCATION, ("slurm", ["gpu10"], False)),
        ({"launcher": "mpi", "hosts": "a,b"}, IN_ALLOCATION, ("mpi", ["a", "b"], False)),
        ({"launcher": "slurm", "nodes": 3}, {}, ("slurm", [], True)),
        ({"container": "apptainer exec x.sif"}, {}, ("local", [], False)),
        ({"node_rank": 0, "nodes": 2}, {"MASTER_ADDR": "a"}, ("external", [], False)),
    ],
)
def test_the_launcher_follows_from_what_is_given(settings, variables, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy() | variables)
    options = settled(**settings)[1]
    assert (options and (options.launcher, options.hosts, options.needs_allocation)) == expected


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--topology 4n8g", "needs 4 hosts, and has 1"),
        ("--topology 4n8g --hosts a,b", "needs 4 hosts, and has 2"),
        ("--nodes 3 --hosts a,b", "needs 3 hosts, and has 2"),
        ("--topology 8g", "as in 4n8g"),
        ("--topology 1n2g --devices 2", "Remove --devices"),
        ("--launcher mpi", "Add --hosts or --hostfile"),
        ("--launcher local --hosts a", "--hosts needs --launcher ssh or mpi or slurm"),
        ("--hosts a --hostfile b", "Give one"),
        ("--hostfile absent", "Cannot read the host file"),
        ("--hosts a --framework jax --cuda-graphs on", "applies only to pytorch"),
        ("--hosts a,b --topology 2n8g --min-efficiency 90", "compares a topology with a smaller one"),
        ("--require-rdma", "--require-rdma needs --launcher"),
        ("--node-rank 2 --nodes 2 --master-addr a", "no node rank 2 among 2 hosts"),
        ("--node-rank 1 --nodes 2", "--master-addr"),
        ('--hosts a --container "docker \'run"', "Quote it as for a shell"),
    ],
)
def test_what_cannot_work_is_refused(flags, words):
    assert words in dry_run(*shlex.split(flags), status=2).stderr


def test_a_missing_launcher_is_named():
    assert "ssh is not on the PATH" in trainmark("bench", "--hosts", "localhost", status=2, PATH="").stderr


def test_a_suite_has_hosts_and_topologies_and_flags_override_them():
    Path("s.toml").write_text(
        'hosts = ["a", "n[1,2]"]\ntopology = ["1N1G", "3n8g"]\ncontainer = ["run", "a b"]\n'
    )
    requests, options = resolve_cluster(expand(read_suite(Path("s.toml")), {}))
    assert [(each.node_count, each.devices) for each in requests] == [(1, 1), (3, 8)]
    assert (options.hosts, options.container) == (["a", "n1", "n2"], ["run", "a b"])
    [request], _ = resolve_cluster(expand(read_suite(Path("s.toml")), {"devices": [2]}))
    assert (request.node_count, request.devices) == (3, 2)


def test_cases_count_devices_in_all_and_share_a_hosts_cores():
    eight = records.environment(cores=64, gpus=8)
    [case] = records.plan(eight, nodes=4).cases
    assert (case.nodes, case.devices, case.cores_per_device, case.ranks_on(1)) == (4, 32, 8, range(8, 16))
    [case] = records.training_plan(eight, nodes=4).cases
    assert case.batch_size * case.devices == case.training.optimizer_batch_size


@pytest.mark.parametrize("launcher", ["ssh", "mpi", "slurm"])
def test_a_dry_run_needs_no_launcher_and_no_data_and_prints_a_valid_script(launcher):
    flags = (
        "--hosts",
        "node[01-04]",
        "--launcher",
        launcher,
        "--topology",
        "1n1g,4n8g",
        "--data",
        f"/{ODD}\nrm x",
    )
    text = dry_run(*flags, "--host-python", ODD).stdout
    subprocess.run(["sh", "-n"], input=text, text=True, check=True)
    assert "8 devices on each of 4 hosts" in text and "\nrm" not in text and list(Path().iterdir()) == []
    assert ("#SBATCH --nodes=4" in text) == (launcher == "slurm")

    document = json.loads(dry_run(*flags, "--host-python", ODD, "--json").stdout)
    assert [(case["nodes"], case["devices"]) for case in document["cases"]] == [(1, 1), (4, 32)]
    words = shlex.split(document["commands"][-1])
    if launcher == "ssh":
        assert words[-2] == "node04" and shlex.split(words[-1])[0] == ODD and "StrictHostKey" not in text
    else:
        assert ODD in words or shlex.quote(ODD) in document["sbatch_script"]


def test_a_detached_jobs_script_repeats_the_command():
    flags = ["--topology", "2n8g", "--device-type", "gpu", "--detach", "--data", ODD]
    lines = dry_run(*flags).stdout.splitlines()
    [command] = (line for line in lines if line.startswith("exec "))
    assert shlex.split(command) == ["exec", sys.executable, "-m", "trainmark", "bench", *flags]
    assert lines[0] == "#!/bin/sh" and "--gpus-per-node=8" in lines[2]


@pytest.mark.parametrize(
    ("settings", "asked"),
    [
        ({}, "--gpus-per-node=4"),
        ({"device_type": "gpu"}, "--gpus-per-node=4"),
        ({"devices": 8}, "--gpus-per-node=8"),
        ({"launcher_options": "--gres=nic:1"}, "--gpus-per-node=4 --gres=nic:1"),
        ({"launcher_options": "--gres gpu:2"}, "--gres gpu:2"),
        ({"launcher_options": "--container-image a -G 16"}, "-G 16"),
        ({"device_type": "cpu"}, ""),
    ],
)
def test_sbatch_is_asked_for_a_whole_hosts_gpus_unless_the_user_counts_them(settings, asked, monkeypatch):
    Path("sinfo").write_text("#!/bin/sh\nprintf '(null)\\ngpu:a100:8(S:0-1)\\ngpu:v100:2,gpu:t4:2\\n'\n")
    Path("sinfo").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    options = settled(launcher="slurm", nodes=2, **settings)[1]
    assert launchers.sbatch_command(options, may_ask=True) == ["sbatch", "--parsable", *asked.split()]
    assert "--gpus" not in "".join(launchers.detached_script(options, []))


EIGHT_TASKS = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_TASKS_PER_NODE": "8"}
ONE_ON_EACH = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}
EXTERNAL = {"node_rank": 1, "nodes": 2, "master_addr": "a"}


@pytest.mark.parametrize(
    ("variables", "settings", "refusal"),
    [
        (EIGHT_TASKS, {}, "srun started 8"),
        (EIGHT_TASKS, EXTERNAL, "once on each host"),
        (EIGHT_TASKS | {"SLURM_PTY_PORT": "1", "SLURM_PROCID": "3"}, {}, "srun started 8"),
        (ONE_ON_EACH | IN_ALLOCATION, {"nodes": 2}, "srun started 2"),
        ({"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, {}, "mpirun started 4"),
        ({"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8"}, EXTERNAL, "torchrun started 16"),
        (EIGHT_TASKS | {"SLURM_PTY_PORT": "1", "SLURM_PROCID": "0"}, {}, None),
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, {}, None),  # a batch script
        ({"WORLD_SIZE": "16"}, EXTERNAL, None),
        (ONE_ON_EACH, EXTERNAL, None),
        (ONE_ON_EACH, {}, None),
    ],
)
def test_copies_that_would_share_devices_are_refused(variables, settings, refusal, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy() | variables)
    options, notes = settled(**settings)[1], []
    if refusal:
        with pytest.raises(UsageError, match=refusal):
            refuse_copies(options, notes.append)
    else:
        refuse_copies(options, notes.append)
    assert bool(notes) == ((variables, settings) == (ONE_ON_EACH, {}))


def test_the_external_launcher_warns_without_a_token(monkeypatch):
    flags = ("--nodes", 2, "--node-rank", 1, "--master-addr", "a")
    assert "Warning [no_token] Without TRAINMARK_TOKEN" in dry_run(*flags, TRAINMARK_TOKEN=" ").stderr
    monkeypatch.delenv("TRAINMARK_TOKEN", raising=False)
    assert missing_token(settled(**EXTERNAL | {"node_rank": 0})[1])
    assert not missing_token(settled(hosts="a,b")[1])
    monkeypatch.setenv("TRAINMARK_TOKEN", "ours")
    assert not missing_token(settled(**EXTERNAL)[1])


def refusal_of(function, *arguments):
    try:
        function(*arguments)
    except UsageError as error:
        return str(error)
    return None


@given(
    st.lists(st.sampled_from(["1n1g", "1n2g", "1n8g", "2n1g", "2n8g"]), max_size=3, unique=True),
    st.sampled_from(["a", "a,b", "a:8,b:8"]),
    st.fixed_dictionaries(
        {},
        optional={
            "min_efficiency": st.just([0.9]),
            "precision": st.sampled_from([["amp"], ["fp16"], ["tf32", "fp32"]]),
            "loss_scale": st.just([128.0]),
            "memory_budget": st.just([10**9]),
            "epochs": st.just([3]),
            "device_type": st.sampled_from([["cpu"], ["gpu"]]),
        },
    ),
)
def test_a_dry_run_refuses_just_what_no_hosts_could_run(topologies, hosts, axes):
    shapes = {"topology": SETTINGS["topology"].parse(topologies, "--topology")} if topologies else {}
    assume(hosts != "a" or not any(each.startswith("2") for each in topologies))
    requests = resolve_cluster(expand([], axes | shapes | {"hosts": [hosts], "data": ["synthetic"]}))[0]
    machines = [
        records.environment(64, gpus, 80, has_bf16, precisions)
        for gpus in (0, 8)
        for has_bf16, precisions in ((True, ["fp32", "tf32", "bf16", "fp16"]), (False, ["fp32", "fp16"]))
    ]
    arm = records.environment(64)  # many have fp16 and no bf16
    arm.framework.native_precisions["cpu"].append("fp16")
    real = [refusal_of(records.plan_requests, requests, each) for each in (*machines, arm)]
    assert bool(refusal_of(check_before_connecting, requests, None)) == all(real)
