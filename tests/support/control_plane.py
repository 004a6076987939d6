"""A real Kubernetes control plane on the head's loopback, and a stand-in for the kubelets.

The API server, the scheduler and the controllers are real. Each pod gets namespaces of its own inside its
node's, with a new address and an empty cache, and runs its manifest's command there.
"""

import asyncio
import base64
import contextlib
import ctypes
import http.client
import itertools
import json
import os
import re
import secrets
import shlex
import signal
import ssl
import subprocess
import sys
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from clusters import NETWORKS, Host, require
from commands import wait_for

from trainmark.util.lifeline import die_with_parent

PROGRAMS = Path(sys.prefix, "kubernetes/bin")
NAMESPACE = "training"
# No image can be pulled whose name has this.
ABSENT = "absent"
_API_PORT, _KUBELET_PORT = 6443, 10250
_CONTROLLERS = "job,garbagecollector,ttl-after-finished,serviceaccount,endpointslice"


def node_name(host):
    """As in a cloud, it is not the host's own name."""
    return f"{host}.example"


class Kubernetes:
    def __init__(self, cluster):
        require("openssl")
        if not (PROGRAMS / "kube-apiserver").exists():
            pytest.skip("make kubernetes installs its API server")
        self.websockets = pytest.importorskip("websockets.asyncio.server")
        self.cluster, self.folder = cluster, cluster.root / "kubernetes"
        self.folder.mkdir()
        self.pods, self.commands = {}, []  # those that run, by name; all that were run, also by exec
        self._tokens = {user: secrets.token_hex(8) for user in ("admin", "user")}
        self._daemons, self._is_open, self._addresses = [], True, itertools.count(100)
        self._tls = ssl.create_default_context()
        # Its threads, and all that they start, are on the head's network.
        self._threads = ThreadPoolExecutor(64, initializer=self._join_network)

    def start(self, gpus):
        self._threads.submit(self._start_control_plane).result()
        for host in self.cluster.nodes:
            self._add_node(host, gpus.get(host))
        self.request("POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE}})
        wait_for(lambda: self.items("serviceaccounts"))
        self._loops = [self._threads.submit(self._run_pods), self._threads.submit(asyncio.run, self._serve())]

    def close(self):
        self._is_open = False
        self._threads.shutdown()
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()

    def variables(self, user="user"):
        """With which a command on the head finds kubectl, and only this server."""
        return {"PATH": f"{os.environ['PATH']}:{self.folder}/bin", "KUBECONFIG": str(self.folder / user)}

    def kubectl(self, *words, text=""):
        command = [
            PROGRAMS / "kubectl",
            f"--kubeconfig={self.folder}/admin",
            f"--cache-dir={self.folder}/cache",
        ]
        done = self._threads.submit(
            subprocess.run, [*command, *words], input=text, capture_output=True, text=True
        )
        assert not done.result().returncode, done.result().stderr
        return done.result().stdout

    def request(self, method, path, body=None):
        def send():
            server = http.client.HTTPSConnection("127.0.0.1", _API_PORT, context=self._tls)
            kind = "merge-patch+json" if method == "PATCH" else "json"
            headers = {
                "Authorization": f"Bearer {self._tokens['admin']}",
                "Content-Type": f"application/{kind}",
            }
            with contextlib.closing(server):
                server.request(method, path, body and json.dumps(body), headers)
                answer = server.getresponse()
                content = answer.read()
            assert answer.status < 300 or answer.status == 404, content
            return json.loads(content) if content.startswith(b"{") else content

        return self._threads.submit(send).result()

    def items(self, kind, namespace=NAMESPACE):
        group = {"jobs": "apis/batch", "endpointslices": "apis/discovery.k8s.io"}.get(kind, "api")
        return self.request("GET", f"/{group}/v1/namespaces/{namespace}/{kind}")["items"]

    def names(self):
        assert not any(each.done() and each.result() for each in self._loops)
        kinds = ("jobs", "pods", "secrets", "services")
        return {f"{kind}/{each['metadata']['name']}" for kind in kinds for each in self.items(kind)}

    def pod_on(self, host):
        [name] = (name for name, pod in self.pods.items() if pod.node == node_name(host))
        return name

    def _join_network(self):
        with Path(f"/proc/{self.cluster.head.pid}/ns/net").open() as network:
            assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0

    def _spawn(self, line):
        program, *words = line.split()
        with (self.folder / f"{program}.log").open("w") as log:
            self._daemons.append(
                subprocess.Popen(
                    [PROGRAMS / program, *words],
                    stdout=log,
                    stderr=log,
                    cwd=self.folder,
                    preexec_fn=die_with_parent,
                )
            )

    def _start_control_plane(self):
        folder = self.folder
        (folder / "bin").mkdir()
        (folder / "bin/kubectl").symlink_to(PROGRAMS / "kubectl")
        key = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
        key += " -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(key.split(), cwd=folder, check=True, capture_output=True)
        self._tls = ssl.create_default_context(cafile=folder / "cert")
        (folder / "tokens").write_text(
            "{admin},admin,1,system:masters\n{user},user,2\n".format(**self._tokens)
        )
        for user, token in self._tokens.items():
            server = {"server": f"https://127.0.0.1:{_API_PORT}", "certificate-authority": "cert"}
            context = {"cluster": "test", "user": user, "namespace": NAMESPACE}
            config = {
                "clusters": [{"name": "test", "cluster": server}],
                "users": [{"name": user, "user": {"token": token}}],
                "contexts": [{"name": "test", "context": context}],
                "current-context": "test",
            }
            (folder / user).write_text(json.dumps(config))
        self._spawn("etcd --data-dir=etcd --unsafe-no-fsync")
        self._spawn(f"""
            kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1
            --advertise-address={NETWORKS["eth0"]}.1 --endpoint-reconciler-type=none --tls-cert-file=cert
            --secure-port={_API_PORT} --service-account-signing-key-file=key
            --tls-private-key-file=key --token-auth-file=tokens --authorization-mode=RBAC
            --service-account-issuer=test --service-account-key-file=cert
            --service-cluster-ip-range=10.73.0.0/24 --disable-admission-plugins=TaintNodesByCondition
            --feature-gates=TranslateStreamCloseWebsocketRequests=false
        """)  # that has it pass kubectl's WebSocket on, in place of SPDY

        def is_ready():
            assert all(each.poll() is None for each in self._daemons), (
                folder / "kube-apiserver.log"
            ).read_text()
            time.sleep(0.3)
            with contextlib.suppress(OSError, AssertionError):
                return self.request("GET", "/readyz") == b"ok"

        wait_for(is_ready)
        common = "--kubeconfig=admin --leader-elect=false --secure-port=0"
        self._spawn(f"kube-controller-manager {common} --controllers={_CONTROLLERS}")
        self._spawn(f"kube-scheduler {common}")

    def _add_node(self, host, gpus):
        name = node_name(host)
        offered = {"cpu": "16", "memory": "64Gi", "pods": "10"}
        offered |= {"nvidia.com/gpu": str(gpus), "rdma/hca": "1"} if gpus else {}
        labels = {"kubernetes.io/hostname": host, "pool": "gpu" if gpus else "cpu"}
        node = {
            "metadata": {"name": name, "labels": labels},
            "spec": {
                "taints": [{"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}] * bool(gpus)
            },
            "status": {
                "capacity": offered,
                "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
                "daemonEndpoints": {"kubeletEndpoint": {"Port": _KUBELET_PORT}},
            },
        }
        self.request("POST", "/api/v1/nodes", node)

    def _run_pods(self):
        started, published = set(), set()
        while self._is_open:
            listed = {each["metadata"]["name"]: each for each in self.items("pods")}
            for name, manifest in listed.items():
                is_deleted = "deletionTimestamp" in manifest["metadata"]
                if pod := self.pods.get(name):
                    pod.tend(manifest["metadata"].get("deletionGracePeriodSeconds"))
                elif is_deleted:
                    self.request("DELETE", f"{_POD}{name}?gracePeriodSeconds=0")
                elif name not in started and "nodeName" in manifest["spec"] and self._start_pod(manifest):
                    started.add(name)
            for name in self.pods.keys() - listed.keys():
                self.pods[name].tend(0)
            for name, pod in list(self.pods.items()):
                if status := pod.final_status():
                    self.request("PATCH", f"{_POD}{name}/status", {"status": status})
                    del self.pods[name]
            if self.pods.keys() - published:
                published |= self._publish_names()
            time.sleep(0.25)
        for pod in self.pods.values():
            pod.kill()

    def _start_pod(self, manifest):
        name, [container] = manifest["metadata"]["name"], manifest["spec"]["containers"]
        status = {"name": container["name"], "image": container["image"], "imageID": "", "restartCount": 0}
        variables = {}
        for each in container["env"]:
            if source := each.get("valueFrom", {}).get("secretKeyRef"):
                secret = self.request("GET", f"/api/v1/namespaces/{NAMESPACE}/secrets/{source['name']}")
                if "data" not in secret:
                    return False
                variables[each["name"]] = base64.b64decode(secret["data"][source["key"]]).decode()
            elif "value" in each:
                variables[each["name"]] = each["value"]
        if ABSENT in container["image"]:
            image = f'image "{container["image"]}"'
            event = {
                "metadata": {"name": name},
                "involvedObject": {"kind": "Pod", "name": name, "namespace": NAMESPACE},
                "type": "Warning",
                "reason": "Failed",
                "message": f"Failed to pull {image}: rpc error: code = NotFound desc = not found",
            }
            self.request("POST", f"/api/v1/namespaces/{NAMESPACE}/events", event)
            state = {"waiting": {"reason": "ImagePullBackOff", "message": f"Back-off pulling {image}"}}
            change = {"containerStatuses": [status | {"state": state, "ready": False}]}
        else:
            address = f"{NETWORKS['eth0']}.{next(self._addresses)}"
            status["imageID"] = container["image"]
            self.pods[name] = _Pod(self.cluster, manifest, address, variables, status)
            self.commands.append(container["command"])
            running = [status | {"state": {"running": {}}, "ready": True}]
            change = {"phase": "Running", "podIPs": [{"ip": address}], "containerStatuses": running}
        self.request("PATCH", f"{_POD}{name}/status", {"status": change})
        return True

    def _publish_names(self):
        """As the cluster's DNS does for a headless Service. Returns the pods that have a name."""
        published = set()
        with (self.cluster.root / "hosts").open("a") as hosts:
            for each in self.items("endpointslices"):
                domain = f"{each['metadata']['labels']['kubernetes.io/service-name']}.{NAMESPACE}.svc"
                for end in each["endpoints"] or []:
                    if end["conditions"]["ready"] and "hostname" in end:
                        print(end["addresses"][0], f"{end['hostname']}.{domain}", file=hosts)
                        published.add(end["targetRef"]["name"])
        return published

    async def _serve(self):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self.folder / "cert", self.folder / "key")
        options = {"subprotocols": ["v5.channel.k8s.io"], "ping_interval": None, "max_size": None}
        async with self.websockets.serve(self._exec, "127.0.0.1", _KUBELET_PORT, ssl=tls, **options):
            while self._is_open:
                await asyncio.sleep(0.2)

    async def _exec(self, link):
        """A message's first byte is its stream: input, output, errors, the status, or 255 to close one."""
        url = urllib.parse.urlsplit(link.request.path)
        command, pod = urllib.parse.parse_qs(url.query)["command"], self.pods[url.path.split("/")[3]]
        self.commands.append(command)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = await asyncio.create_subprocess_exec(*pod.entering, *command, env=pod.variables, **pipes)

        async def feed():
            with contextlib.closing(process.stdin), contextlib.suppress(Exception):
                while (message := await link.recv())[0] == 0:
                    process.stdin.write(message[1:])
                    await process.stdin.drain()

        async def send(number, stream):
            while block := await stream.read(2**16):
                with contextlib.suppress(Exception):
                    await link.send(bytes([number]) + block)

        feeding = asyncio.create_task(feed())
        await asyncio.gather(send(1, process.stdout), send(2, process.stderr))
        cause = {"reason": "ExitCode", "message": str(await process.wait() % 256)}
        failure = {"status": "Failure", "reason": "NonZeroExitCode", "details": {"causes": [cause]}}
        with contextlib.suppress(Exception):
            await link.send(
                b"\3" + json.dumps(failure if process.returncode else {"status": "Success"}).encode()
            )
        feeding.cancel()


_POD = f"/api/v1/namespaces/{NAMESPACE}/pods/"


class _Pod:
    def __init__(self, cluster, manifest, address, variables, status):
        spec, name = manifest["spec"], manifest["metadata"]["name"]
        self.node, self._status, self._kill_at = spec["nodeName"], status, None
        node, [container] = cluster.nodes[self.node.partition(".")[0]], spec["containers"]
        self.sandbox = box = Host(name, cluster.root / "kubernetes/pods", inside=node)
        self._pause, port = psutil.Process(box.pid), f"pod{address.rpartition('.')[2]}"
        pair = f"{port} netns {cluster.switch.pid} type veth peer name eth0 netns {box.pid}"
        subprocess.run(
            ["ip", "link", "add", *pair.split()], check=True, env={"PATH": "/usr/sbin:/sbin:/usr/bin"}
        )
        cluster.switch.run(f"ip link set {port} master eth0 up")
        # As with Calico or Cilium, no two pods share a subnet.
        script = [f"hostname {spec['hostname']}", "ip link set lo up", f"ip addr add {address}/32 dev eth0"]
        script += ["ip link set eth0 up", "ip route add default dev eth0"]
        volumes = {each["name"]: each for each in spec["volumes"]}
        for mount in container["volumeMounts"]:
            volume, path = volumes[mount["name"]], shlex.quote(mount["mountPath"])
            if "hostPath" in volume:
                source = (
                    f"--bind {'-o ro' * mount.get('readOnly', 0)} {shlex.quote(volume['hostPath']['path'])}"
                )
            else:
                source = f"-t tmpfs -o size={volume['emptyDir']['sizeLimit'].removesuffix('i')} tmpfs"
            script += [f"mkdir -p {path}", f"mount {source} {path}"]
        box.run("; ".join(script))
        self.entering = [*box.entering(), *node.on_its_core.split()]
        self.variables = variables | {
            "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
            "TMPDIR": str(box.folder / "tmp"),
            "XDG_CACHE_HOME": str(box.folder / "cache"),
        }

        def expand(found):
            return "$" if found[0] == "$$" else variables.get(found[1], found[0])

        command = [re.sub(r"\$\$|\$\((\w+)\)", expand, word) for word in container["command"]]
        with (box.folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [*self.entering, *command],
                env=self.variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def kill(self):
        with contextlib.suppress(psutil.Error):
            self._pause.kill()

    def tend(self, grace_s):
        """`grace_s` is None unless the pod is deleted."""
        if grace_s is not None and self._kill_at is None:
            self._kill_at = time.monotonic() + grace_s
            with contextlib.suppress(psutil.Error):
                for main in psutil.Process(self._process.pid).children():
                    main.send_signal(signal.SIGTERM)
        if self._kill_at is not None and time.monotonic() >= self._kill_at:
            self.kill()

    def final_status(self):
        if (status := self._process.poll()) is None:
            return None
        self.kill()
        self.sandbox.close()
        ended = {
            "exitCode": status if status >= 0 else 128 - status,
            "reason": "Error" if status else "Completed",
        }
        ended["message"] = (self.sandbox.folder / "log").read_text()[-2048:] if status else ""
        last = self._status | {"state": {"terminated": ended}, "ready": False}
        return {"phase": "Failed" if status else "Succeeded", "containerStatuses": [last]}
