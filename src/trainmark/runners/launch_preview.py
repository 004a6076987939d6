"""A dry run on a cluster. It asks no host, so what depends on the hosts is left open."""

import shlex

from trainmark.config.settings import CLUSTER_SETTINGS, SETTINGS, Settings
from trainmark.config.values import LARGEST_BATCH, as_text
from trainmark.launch.cluster import launchers
from trainmark.launch.cluster.kubernetes import manifests, nodes
from trainmark.launch.cluster.kubernetes.kubectl import Object
from trainmark.launch.cluster.options import ClusterOptions, PodOptions
from trainmark.results.model import INCOMPLETE, CaseResult
from trainmark.runners.command import Output
from trainmark.runners.launch_result import LaunchResult
from trainmark.spec.cluster import MPI, SLURM, SSH, name_some
from trainmark.util.units import counted

_SHOWN_APART = {*CLUSTER_SETTINGS, "topology", "devices", "tag"}
_CASE_KEYS = "framework nodes devices batch_size precision images_per_second speedup warnings runs hosts"


def preview(
    requests: list[Settings],
    options: ClusterOptions,
    line: list[str],
    selects_nodes: bool = False,
    checks: Output | None = None,
) -> Output:
    """The text is a shell script or Kubernetes' YAML, with the rest as comments.

    `checks` describes the work of a command that has no cases.
    """
    commands, script = list(map(shlex.join, _commands(options))), None
    if options.detaches:
        script = launchers.detached_script(options, [each for each in line[1:] if each != "--dry-run"])
    elif options.needs_allocation:
        script = launchers.agents_script(options)
    objects = _manifests(options, options.pod) if options.pod else []
    document = {
        "command": line,
        "launcher": options.launcher,
        "hosts": options.hosts,
        **dict.fromkeys(("expected_s", "environment")),
        "commands": commands,
        "sbatch_script": script,
        **({"manifests": objects} if objects else {}),
        "cases": [_case_document(request, options, commands) for request in requests],
    }
    notes = [f"case {number}: {_describe(request, options)}" for number, request in enumerate(requests, 1)]
    if checks:
        notes.append(checks.text or "")
        document |= checks.document or {}
    if script:
        notes.append(f"This script goes to: {commands[0]}")
        if launchers.leaves_gpus_open(options):
            count = "the count that its hosts have" if options.takes_all_gpus else options.gpus_per_host
            notes.append(f"If Slurm has GPUs, that also gets --gpus-per-node, with {count}.")
    elif options.launcher == SLURM and not options.names_gpus:
        notes.append("If the allocation has GPUs, srun also gets --gpus-per-node, with all of them.")
    if options.pod:
        notes += _pod_notes(options, options.pod, commands[0], selects_nodes)
    elif not options.detaches:
        notes += [
            f"Each host's Python reads a line, {launchers.BOOTSTRAP_VARIABLE}: the agent and a secret.",
            f"For each device, the agent runs: {shlex.quote(options.python)} -m trainmark.worker RUN",
        ]
    comments = [f"# {each}" for note in notes for each in note.splitlines()]
    if objects:  # YAML allows no control character, even in a comment
        comments = ["".join(each if each.isprintable() else "?" for each in comment) for comment in comments]
    body = manifests.as_yaml(objects) if objects else script
    text = "\n".join([*(body.splitlines() if body else commands), "", *comments])
    cases = [_planned_case(request, options) for request in requests]
    result = LaunchResult(
        cases, _document=document, commands=commands, sbatch_script=script, manifests=objects
    )
    return Output(text, document, result=result)


def _manifests(options: ClusterOptions, pod: PodOptions) -> list[Object]:
    gpus, name = nodes.settled_gpus(options, pod), "trainmark-dry-run"
    count = options.gpus_per_host or 0 if gpus is None else gpus
    job = manifests.job_manifest(options, pod, name, name, options.hosts, count)
    return [job, *manifests.owned_manifests(options, pod, job, token="")]


def _pod_notes(options: ClusterOptions, pod: PodOptions, command: str, selects_nodes: bool) -> list[str]:
    notes = [
        f"These go to: {command}",
        "A real run makes up the name and the token, and has the Job own the Secret and the Service.",
    ]
    if nodes.settled_gpus(options, pod) is None:
        count = "as many as most nodes have" if options.takes_all_gpus else options.gpus_per_host
        notes.append(f"If the nodes have {pod.gpu_resource}, each pod asks for {count}.")
    return notes + ["The Job gets a pod for each node that has the selector's labels."] * selects_nodes


def _commands(options: ClusterOptions) -> list[list[str]]:
    if options.pod:
        return [["kubectl", *options.pod.kubectl_options, "create", "--filename=-"]]
    if options.launcher == SSH:
        return [launchers.ssh_command(options, host) for host in options.hosts]
    if options.launcher == MPI:
        return [launchers.mpirun_command(options, options.hosts)]
    if options.launcher == SLURM:
        return [
            launchers.sbatch_command(options)
            if options.needs_allocation
            else launchers.srun_command(options, options.hosts)
        ]
    return [[*launchers.agent_command(options), *([str(options.node_rank)] if options.node_rank else [])]]


def _own_settings(request: Settings) -> dict[str, object]:
    return {name: value for name, value in request.given().items() if name not in _SHOWN_APART}


def _describe(request: Settings, options: ClusterOptions) -> str:
    nodes = request.node_count
    devices = counted(request.devices, "device") if request.devices else "all devices"
    names = f" ({name_some(options.hosts[:nodes])})" if options.hosts else ""
    flags = [
        word
        for name, value in _own_settings(request).items()
        for word in (SETTINGS[name].flag, as_text(value))
    ]
    return (
        f"{devices} on {'each of ' * (nodes > 1)}{counted(nodes, 'host')}{names} {shlex.join(flags)}".rstrip()
    )


def _planned_case(request: Settings, options: ClusterOptions) -> CaseResult:
    return CaseResult(
        runs=[],
        status=INCOMPLETE,
        framework=request.framework_or_default,
        nodes=request.node_count,
        devices=request.total_devices if request.devices else None,
        batch_size=None if request.batch_size == LARGEST_BATCH else request.batch_size,
        precision=request.precision,
        hosts=options.hosts[: request.node_count],
    )


def _case_document(request: Settings, options: ClusterOptions, commands: list[str]) -> dict[str, object]:
    case = _planned_case(request, options)
    return (
        {key: getattr(case, key) for key in _CASE_KEYS.split()}
        | {
            "batch_size": request.batch_size,  # which may be "max"
            "settings": _own_settings(request),
            "launch": "\n".join(commands[: case.nodes]),
        }
    )
