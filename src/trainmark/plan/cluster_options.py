"""From the settings about hosts to a way of reaching them."""

import os
import re
import shlex
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trainmark.config.settings import CLUSTER_SETTINGS, POD_SETTINGS, SETTINGS, Settings
from trainmark.config.suitefile import read_text_file
from trainmark.devices import GPU, device_kind
from trainmark.launch.cluster import slurm_gpus
from trainmark.launch.cluster.hostlist import Hosts, parse_hostfile, parse_hosts
from trainmark.launch.cluster.launchers import gpus_option, require_program
from trainmark.launch.cluster.options import HOST_TIMEOUT_S, USUAL_PORT, ClusterOptions
from trainmark.launch.copies import find_copies
from trainmark.plan.pod_options import pod_options
from trainmark.spec.cluster import EXTERNAL, KUBERNETES, LOCAL, MPI, SLURM, SSH
from trainmark.util.errors import UsageError
from trainmark.util.units import counted

# Where torchrun, Kubeflow and Kubernetes' indexed jobs put them.
_VARIABLES = {
    "node_rank": ("NODE_RANK", "PET_NODE_RANK", "GROUP_RANK", "JOB_COMPLETION_INDEX"),
    "nodes": ("NNODES", "PET_NNODES", "GROUP_WORLD_SIZE"),
    "master_addr": ("MASTER_ADDR", "PET_MASTER_ADDR"),
    "port": ("MASTER_PORT", "PET_MASTER_PORT"),
}
# Settings that only some launchers can honour.
_OWNERS = {
    **dict.fromkeys(("hosts", "hostfile", "launcher_options"), (SSH, MPI, SLURM, KUBERNETES)),
    "node_rank": (EXTERNAL,),
    "master_addr": (MPI, SLURM, EXTERNAL),
    "detach": (SLURM,),
    **dict.fromkeys(("interface", "port", "require_rdma"), (SSH, MPI, SLURM, EXTERNAL, KUBERNETES)),
    **dict.fromkeys(POD_SETTINGS, (KUBERNETES,)),
}


def resolve_cluster(requests: list[Settings]) -> tuple[list[Settings], ClusterOptions | None]:
    """The requests with their counts of hosts. No options mean that the harness starts the ranks itself."""
    shared = _shared_settings(requests)
    hosts, needed = _hosts(shared), max(each.node_count for each in requests)
    launcher = shared.launcher or _usual_launcher(shared, hosts, any(each.topology for each in requests))
    for name, owners in _OWNERS.items():
        if shared.given().get(name, False) is not False:  # a node rank of 0 counts
            _require(launcher in owners, f"{SETTINGS[name].flag} needs {_describe(owners)}")
    if launcher == EXTERNAL:
        shared = _from_variables() | shared
    if launcher == SLURM and _is_in_allocation():
        hosts = _allocated(hosts)
    is_listed = launcher in (SSH, MPI)
    _require(bool(hosts) or not is_listed, f"--launcher {launcher} needs hosts. Add --hosts or --hostfile")
    available = 1 if launcher == LOCAL else shared.nodes or len(hosts) or needed
    for have in (available, len(hosts) or available):
        _require(
            max(needed, available) <= have,
            f"The sweep needs {counted(max(needed, available), 'host')}, and has {have}. "
            "Name more with --hosts or --hostfile, or use --launcher slurm",
        )
    if launcher == LOCAL and not shared.container:
        return requests, None

    slots = min(filter(None, hosts.values())) if hosts and all(hosts.values()) else None
    requests = [replace(request, slots=slots, nodes=available) for request in requests]
    count = available if launcher == EXTERNAL else max(each.node_count for each in requests)
    container = _words(shared.container, "--container")
    words = _words(shared.launcher_options, "--launcher-options")
    words, step_words = _split_off_containers(words) if launcher == SLURM else (words, [])
    is_contained = bool(container or step_words) or launcher == KUBERNETES
    # A job's count for each node is its steps' too. Any other would be shared out among the agents' tasks.
    is_for_sbatch = bool(shared.detach) or not _is_in_allocation()
    on_gpus = [each for each in requests if device_kind(each.device_type or GPU.name).is_cuda]
    options = ClusterOptions(
        launcher=launcher,
        count=count,
        python=shared.host_python or ("python3" if is_contained else sys.executable),
        hosts=list(hosts)[:count],
        # In the job that --detach submitted, they were sbatch's.
        launcher_options=[] if shared.detach and _is_in_allocation() else words,
        step_options=step_words,
        container=container,
        is_contained=is_contained,
        needs_allocation=launcher == SLURM and not _is_in_allocation(),
        gpus_per_host=max((each.devices or 1 for each in on_gpus), default=None),
        needs_gpus=any(each.device_type for each in on_gpus),
        takes_all_gpus=any(not each.devices for each in on_gpus),
        names_gpus=slurm_gpus.are_named(words, for_each_node=is_for_sbatch),
        detaches=bool(shared.detach) and not _is_in_allocation(),
        node_rank=shared.node_rank or 0,
        master_address=shared.master_addr,
        interface=shared.interface or os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0] or None,
        port=shared.port or (USUAL_PORT if launcher == EXTERNAL else None),
        host_timeout_s=shared.host_timeout or HOST_TIMEOUT_S,
        is_strict=shared.preflight is not False,
        require_rdma=bool(shared.require_rdma),
        pod=pod_options(shared, words) if launcher == KUBERNETES else None,
    )
    if launcher == EXTERNAL:
        _check_external(shared, options)
    return requests, options


def refuse_copies(options: ClusterOptions | None, announce: Callable[[str], None]) -> None:
    """Harnesses that share devices would each report a fraction of their speed."""
    if not (copies := find_copies()):
        return
    launcher, started = options.launcher if options else LOCAL, f"{copies.launcher} started {copies.total}"
    if launcher == LOCAL and copies.per_host == 1:
        announce(f"{started} copies of this command. Each measures its own host alone.")
    elif not (options and launcher == EXTERNAL and (copies.per_host == 1 or copies.total == options.count)):
        once = "once on each host" if launcher == EXTERNAL else f"once, without {copies.launcher}"
        raise UsageError(
            f"{started} copies of this command, and they would compete for the same devices. trainmark "
            f"starts the ranks itself: run it {once}, and give it --devices or --topology. "
            f"If only one copy runs it, unset {copies.variable}."
        )


def with_allocated_gpus(options: ClusterOptions, announce: Callable[[str], None]) -> ClusterOptions:
    """Inside an allocation, the agents get all of its GPUs, however it asked for them."""
    if options.launcher != SLURM or options.needs_allocation or options.names_gpus:
        return options
    require_program("scontrol")
    held = slurm_gpus.held_by(os.environ["SLURM_JOB_ID"])
    if not (fewest := min(held.values(), default=0)):
        return options
    if needed := options.gpus_per_host:
        _require(
            needed <= fewest,
            f"The sweep needs {needed} GPUs on each host, and the allocation has "
            f"{slurm_gpus.describe(held)}. Lower --devices or --topology, "
            f"or allocate with {gpus_option(needed)}",
        )
        announce(f"The allocation has {slurm_gpus.describe(held)}")
    return replace(options, step_options=[*options.step_options, gpus_option(fewest)])


def read_hostfile(name: str) -> Hosts:
    return parse_hostfile(read_text_file(Path(name), "host"), name)


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise UsageError(f"{complaint}.")


def _describe(launchers: tuple[str, ...]) -> str:
    return (
        f"--launcher {' or '.join(launchers)}. Give that{', or --hosts' * (SSH in launchers)}, or remove it"
    )


def _shared_settings(requests: list[Settings]) -> Settings:
    for name in CLUSTER_SETTINGS:
        _require(
            len({getattr(request, name) for request in requests}) == 1,
            f"The cases of a sweep share their {name}. Set it once, above the first [[case]]",
        )
    return requests[0]


def _hosts(shared: Settings) -> Hosts:
    _require(not (shared.hosts and shared.hostfile), "--hosts and --hostfile both name hosts. Give one")
    if shared.hostfile:
        return read_hostfile(os.path.expanduser(shared.hostfile))  # noqa: PTH111 (pathlib raises for odd names)
    return parse_hosts(shared.hosts) if shared.hosts else {}


def _usual_launcher(shared: Settings, hosts: Hosts, has_topology: bool) -> str:
    if shared.node_rank is not None:
        return EXTERNAL
    if shared.detach or (_is_in_allocation() and (hosts or has_topology or shared.nodes)):
        return SLURM
    return SSH if hosts else LOCAL


def _is_in_allocation() -> bool:
    return "SLURM_JOB_ID" in os.environ


def _allocated(chosen: Hosts) -> Hosts:
    allocated = parse_hosts(os.environ.get("SLURM_JOB_NODELIST", ""), "SLURM_JOB_NODELIST")
    outside = [name for name in chosen if name not in allocated]
    _require(
        not outside, f"{''.join(outside[:1])} is not in this allocation. Remove it, or use --launcher ssh"
    )
    return chosen or allocated


def _from_variables() -> Settings:
    found = {}
    for name, variables in _VARIABLES.items():
        if variable := next(filter(os.environ.get, variables), None):
            [found[name]] = SETTINGS[name].parse([os.environ[variable]], variable)
    if "port" in found and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        found["port"] += 1  # torchrun itself listens on it
    return Settings.of(found)


def _words(text: str | None, flag: str) -> list[str]:
    try:
        return shlex.split(text or "")
    except ValueError as error:
        raise UsageError(f"Cannot read {flag}: {error}. Quote it as for a shell.") from None


def _split_off_containers(words: list[str]) -> tuple[list[str], list[str]]:
    """Pyxis's options, and Slurm's own. sbatch would run its script in the container, which has no srun."""
    parts: tuple[list[str], list[str]] = ([], [])
    is_container = False
    for word in words:
        if word.startswith("-"):  # any other word is the value of the one before
            is_container = bool(re.match(r"--(no-)?container", word))
        parts[is_container].append(word)
    return parts


def _check_external(shared: Settings, options: ClusterOptions) -> None:
    _require(
        shared.node_rank is not None, "--launcher external needs this host's number. Add --node-rank, from 0"
    )
    _require(
        options.node_rank < options.count,
        f"There is no node rank {options.node_rank} among {counted(options.count, 'host')}. Raise --nodes",
    )
    _require(
        bool(options.master_address) or options.count == 1,
        "Hosts that others start meet at node rank 0. Give all of them its address, with --master-addr",
    )
