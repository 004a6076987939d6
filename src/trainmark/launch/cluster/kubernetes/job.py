"""One Indexed Job: creating it, and connecting each of its pods to a host."""

import contextlib
import functools
import secrets
import time
from collections import Counter
from collections.abc import Callable

from trainmark.launch.cluster.kubernetes import manifests, states
from trainmark.launch.cluster.kubernetes.connection import PodConnection
from trainmark.launch.cluster.kubernetes.kubectl import Kubectl, KubectlError, Object
from trainmark.launch.cluster.options import ClusterOptions, PodOptions
from trainmark.launch.cluster.remote_host import RemoteHost
from trainmark.spec.cluster import name_some
from trainmark.util.messages import msg
from trainmark.util.units import format_duration

_INDEX = "batch.kubernetes.io/job-completion-index"
_MAX_PAUSE_S = 5.0
# Most pods start in this time, so nothing is said or asked of them before.
_USUAL_START_S = 3.0
_ATTEMPTS = 3
_ANSWER_TIMEOUT_S = 60.0
# For the kubelet to report that a pod has ended.
_REPORT_S = 3.0
_STATUS_TIMEOUT_S = 5.0


class IndexedJob:
    def __init__(
        self, kubectl: Kubectl, options: ClusterOptions, pod: PodOptions, announce: Callable[[str], None]
    ) -> None:
        self._kubectl, self._options, self._pod, self._announce = kubectl, options, pod, announce
        self._token, self._name, self._namespace = secrets.token_hex(32), "", ""
        self.pods: dict[RemoteHost, Object] = {}  # of each host that has a node
        self._connections: dict[RemoteHost, PodConnection] = {}
        self._attempts: Counter[RemoteHost] = Counter()
        self._seen: set[str] = set()
        self._listed: dict[str, Object] | None = None
        self._listed_at = self._explained_at = float("-inf")

    def adopt(self, job: Object) -> None:
        """Gives the Job that was just created its Secret and its Service."""
        self._name, self._namespace = job["metadata"]["name"], job["metadata"]["namespace"]
        if "backoffLimitPerIndex" not in job["spec"]:
            raise KubectlError("one failed pod would end all, since the Job has no backoffLimitPerIndex")
        for manifest in manifests.owned_manifests(self._options, self._pod, job, self._token):
            self._kubectl.create(manifest, self._token)

    def connect(self, hosts: list[RemoteHost], are_named: bool, timeout_s: float) -> None:
        """Leaves each host with a channel or an error. Hosts that are not named take their nodes' names."""
        waiting, began, pause_s, told = list(hosts), time.monotonic(), 0.3, set[str]()
        while waiting:
            waited_s = time.monotonic() - began
            is_slow = waited_s > min(timeout_s, _USUAL_START_S)
            delays: dict[str, list[str]] = {}
            for host, (name, obstacle) in self._advance(hosts, waiting, are_named, is_slow).items():
                runs = obstacle is states.UNANSWERED
                if obstacle.is_final or waited_s > timeout_s + runs * _ANSWER_TIMEOUT_S:
                    self._give_up(host, name, obstacle, timeout_s + runs * _ANSWER_TIMEOUT_S)
                elif is_slow and not runs and obstacle.text not in told:
                    delays.setdefault(obstacle.text, []).append(name)
            for text, names in delays.items():
                self._announce(f"Pod {name_some(names, 3)} {text}")
            told.update(delays)
            pause_s, paused_at = min(1.3 * pause_s, _MAX_PAUSE_S), time.monotonic()
            while waiting := [host for host in waiting if not (host.channel or host.error)]:
                if time.monotonic() - paused_at > pause_s:
                    break
                time.sleep(0.02)
        connected = {self._pod_name(host) for host in hosts if host.channel}
        if connected and (unused := self._seen - connected):
            self._delete_pods(sorted(unused))
        if connected and "activeDeadlineSeconds" not in self._pod.job_patch.get("spec", {}):
            lifted = '{"spec": {"activeDeadlineSeconds": null}}'
            self._kubectl.run("patch", "job", self._name, "--type=merge", f"--patch={lifted}")

    def ending(self, host: RemoteHost) -> str | None:
        """How its pod has ended, or is ending. None if it runs, or the cluster does not say."""
        if time.monotonic() - self._listed_at > _REPORT_S / 10:
            self._listed = None
            with contextlib.suppress(KubectlError):
                self._listed = self._list(_STATUS_TIMEOUT_S)
            self._listed_at = time.monotonic()
        name = self._pod_name(host)
        ended = self._listed is not None and states.ending(self._listed.get(name))
        return msg("the pod {} {}", name, ended) if ended else None

    def release(self, hosts: list[RemoteHost]) -> None:
        """Frees the nodes of lost hosts."""
        if names := [self.pods.pop(host)["metadata"]["name"] for host in hosts if host in self.pods]:
            self._delete_pods(names)

    def disconnect(self) -> None:
        for connection in self._connections.values():
            connection.stop()

    def _pod_name(self, host: RemoteHost) -> str:
        return str(self.pods[host]["metadata"]["name"])

    def _list(self, timeout_s: float = 60.0) -> dict[str, Object]:
        pods = self._kubectl.find(
            "pods", f"--selector={manifests.JOB_LABEL}={self._name}", timeout_s=timeout_s
        )
        return {pod["metadata"]["name"]: pod for pod in pods}

    def _advance(
        self, hosts: list[RemoteHost], waiting: list[RemoteHost], are_named: bool, is_slow: bool
    ) -> dict[RemoteHost, tuple[str, states.Obstacle]]:
        """Calls the pods that run. Returns what holds up each waiting host, with its pod's name."""
        try:
            pods = self._list()
        except KubectlError as error:
            unknown = states.Obstacle(msg("cannot be found ({})", str(error)), error.is_forbidden)
            return dict.fromkeys(waiting, (f"{self._name}-*", unknown))
        events: list[Object] = []
        if is_slow:
            with contextlib.suppress(KubectlError):
                events = self._kubectl.find("events", "--field-selector=type=Warning")
        self._seen.update(pods)
        placed, found = self._place(hosts, list(pods.values()), are_named), {}
        for host in waiting:
            if pod := placed.get(host):
                obstacle = states.obstacle(pod, events) or self._call(host, pod)
            elif host in self.pods or len(self._seen) >= len(hosts):
                obstacle = states.Obstacle(msg("was deleted"), is_final=True)
            else:
                obstacle = states.job_obstacle(self._name, events)
            pod = pod or self.pods.get(host)
            if not host.channel:
                found[host] = (pod["metadata"]["name"] if pod else f"{self._name}-*", obstacle)
        return found

    def _place(
        self, hosts: list[RemoteHost], pods: list[Object], are_named: bool
    ) -> dict[RemoteHost, Object]:
        """Any pod may land on any of the named nodes, so those without a node stand for the nodes left."""
        placed, by_name = {}, {host.name: host for host in hosts}
        for pod in pods:
            node = pod["spec"].get("nodeName")
            index = int(pod["metadata"].get("annotations", {}).get(_INDEX, len(hosts)))
            if host := by_name.get(node) if are_named else hosts[index] if index < len(hosts) else None:
                placed[host] = pod
                if node:
                    host.name, self.pods[host] = node, pod
        unscheduled = [pod for pod in pods if are_named and not pod["spec"].get("nodeName")]
        return placed | dict(
            zip((host for host in hosts if host not in self.pods), unscheduled, strict=False)
        )

    def _call(self, host: RemoteHost, pod: Object) -> states.Obstacle:
        earlier = self._connections.get(host)
        if earlier and earlier.has_exited and not host.channel:
            complaint = earlier.complaint()
            earlier.stop()
            if self._attempts[host] >= _ATTEMPTS or "forbidden" in complaint.lower():
                return states.Obstacle(msg("cannot be reached ({})", complaint), is_final=True)
            earlier = None
        if not earlier:
            self._attempts[host] += 1
            port, name = manifests.port_of(self._options), pod["metadata"]["name"]
            host.launcher = self._connections[host] = PodConnection(
                (f"{pod['spec'].get('hostname')}.{self._name}.{self._namespace}.svc", port),
                [*self._kubectl.command, "exec", "--stdin", name, f"--container={manifests.CONTAINER}"],
                manifests.script_command(self._options, "relay.py", port),
                self._token,
                host.attach,
                functools.partial(self._explain, host),
            )
        return states.UNANSWERED

    def _give_up(self, host: RemoteHost, name: str, obstacle: states.Obstacle, timeout_s: float) -> None:
        if connection := self._connections.get(host):
            connection.stop()
        host.is_at_fault = obstacle.is_of_node
        cause = msg("the pod {} {}", name, obstacle.text)
        host.error = cause if obstacle.is_final else msg("after {}, {}", format_duration(timeout_s), cause)

    def _explain(self, host: RemoteHost) -> str | None:
        """Hosts that are lost together share one wait."""
        if time.monotonic() - self._explained_at > 5 * _REPORT_S:
            self._explained_at = time.monotonic()
        while not (ended := self.ending(host)) and time.monotonic() - self._explained_at < _REPORT_S:
            time.sleep(0.1)
        return ended

    def _delete_pods(self, names: list[str]) -> None:
        with contextlib.suppress(KubectlError):  # they go with the Job at the latest
            self._kubectl.run("delete", "pods", *names, "--ignore-not-found", "--wait=false")
