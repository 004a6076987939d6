"""A command's Jobs: one for all hosts, and one more whenever lost pods are needed again."""

import secrets
import shlex
from collections.abc import Callable

from trainmark.launch.cluster.kubernetes import manifests, nodes, states
from trainmark.launch.cluster.kubernetes.job import IndexedJob
from trainmark.launch.cluster.kubernetes.kubectl import Kubectl, KubectlError, KubectlTimeout, Object
from trainmark.launch.cluster.options import ClusterOptions, PodOptions
from trainmark.launch.cluster.remote_host import RemoteHost
from trainmark.util.errors import UsageError
from trainmark.util.messages import msg
from trainmark.util.units import counted

# The node has the image by then, and each later run would wait as long for a dead node.
_RESTART_TIMEOUT_S = 90.0


def refusal(error: KubectlError) -> UsageError:
    remedy = "Check --kube-context, --namespace and what docs/kubernetes.md says that you need"
    return UsageError(f"Kubernetes did not take the request: {error}. {remedy}.")


class KubernetesLauncher:
    def __init__(self, options: ClusterOptions, pod: PodOptions, announce: Callable[[str], None]) -> None:
        self._options, self._pod, self._announce = options, pod, announce
        self._kubectl = Kubectl(pod.kubectl_options)
        self._instance, self._gpus = f"trainmark-{secrets.token_hex(6)}", 0
        self._jobs: list[IndexedJob] = []
        self._images: dict[RemoteHost, str | None] = {}  # of the hosts that have had a node

    def start(self, hosts: list[RemoteHost]) -> None:
        """A host whose pod does not start is left with its `error`."""
        try:
            self._kubectl.pin_context()
            known = self._consult_nodes()
            for host in hosts:
                is_unknown = self._options.hosts and known is not None and host.name not in known
                host.error = msg("there is no such node{}", self._selection()) if is_unknown else None
                host.is_at_fault = not is_unknown
            if usable := [host for host in hosts if not host.error]:
                self._run(usable, bool(self._options.hosts), self._pod.pending_timeout_s)
        except KubectlError as error:
            raise refusal(error) from None
        wanted = self._pod.resources | {self._pod.gpu_resource: str(self._gpus)}
        for host in hosts:
            host.is_at_fault |= bool(
                known and host.name in known and nodes.is_broken(known[host.name], wanted)
            )
        self._images = {host: _image_of(pod) for job in self._jobs for host, pod in job.pods.items()}

    def notice_endings(self, hosts: list[RemoteHost]) -> None:
        """A deleted pod's agent lives on through its grace period, and must not get another run."""
        for job in self._jobs:
            for host in hosts:
                if host in job.pods and not host.error:
                    host.error = job.ending(host)

    def restart(self, lost: list[RemoteHost]) -> None:
        """On the same nodes, since the result names them."""
        if not (hosts := [host for host in lost if host in self._images]):
            return
        for job in self._jobs:
            job.release(hosts)
        for host in hosts:
            host.error, host.launcher = None, None
        try:
            job = self._run(hosts, True, min(self._pod.pending_timeout_s, _RESTART_TIMEOUT_S))
        except KubectlError as error:
            for host in hosts:
                host.error = str(error)
            return
        for host, pod in job.pods.items():
            if host.channel and self._images[host] not in (None, _image_of(pod)):
                host.error = msg("its new pod has another image under the same tag")

    def close(self) -> None:
        """Kubernetes deletes what the Jobs own."""
        for job in self._jobs:
            job.disconnect()
        words = ["delete", "jobs", f"--selector={manifests.INSTANCE_LABEL}={self._instance}", "--wait=false"]
        try:
            if self._jobs:
                self._kubectl.run(*words)
        except KubectlError as error:
            command = shlex.join([*self._kubectl.command, *words])
            self._announce(f"The Job was not deleted ({error}). It ends by itself, or with: {command}")

    def _selection(self) -> str:
        return msg(" with the labels of --node-selector") if self._pod.node_labels else ""

    def _consult_nodes(self) -> dict[str, Object] | None:
        """Settles the GPUs. Returns the nodes, unless they are not needed or the user may not list them."""
        options, gpus, known = self._options, nodes.settled_gpus(self._options, self._pod), None
        try:
            if gpus is None or options.hosts:
                known = nodes.find_nodes(self._kubectl, self._pod.node_labels)
        except KubectlError as error:
            if not error.is_forbidden:
                raise
            if gpus is None:
                raise UsageError(
                    "You may not list the nodes, to count their GPUs. Add --pod-gpus N, or --device-type cpu."
                ) from None
        if gpus is None:
            chosen = [
                node for name, node in (known or {}).items() if not options.hosts or name in options.hosts
            ]
            if not (gpus := nodes.gpus_for(options, self._pod, chosen)):
                self._announce(f"No node offers {self._pod.gpu_resource}; --pod-gpus names another resource")
        self._gpus = gpus or 0
        return known

    def _run(self, hosts: list[RemoteHost], are_named: bool, timeout_s: float) -> IndexedJob:
        name = f"{self._instance}-r{len(self._jobs)}" if self._jobs else self._instance
        names = [host.name for host in hosts] if are_named else []
        manifest = manifests.job_manifest(self._options, self._pod, self._instance, name, names, self._gpus)
        job = IndexedJob(self._kubectl, self._options, self._pod, self._announce)
        self._jobs.append(job)  # first, since Ctrl-C may come while it is created
        try:
            created = self._kubectl.create(manifest)
        except KubectlError as error:
            if not isinstance(error, KubectlTimeout):
                self._jobs.pop()
            raise
        namespace = created["metadata"]["namespace"]
        self._kubectl.command += {f"--namespace={namespace}"} - {*self._kubectl.command}
        job.adopt(created)
        gpus = f" with {counted(self._gpus, 'GPU')} each" * bool(self._gpus)
        self._announce(f"Created the Job {name} in {namespace}: {counted(len(hosts), 'pod')}{gpus}")
        job.connect(hosts, are_named, timeout_s)
        return job


def _image_of(pod: Object) -> str | None:
    return states.container_status(pod).get("imageID") or None
