"""Hosts made of namespaces, with real sshd, Open MPI and Slurm.

Each has its own core, network, name, processes, clock, temporary folder and cache. Only the head sees the
tests' working directories, so nothing can travel over a shared disk. All of it ends with its first process.
"""

import contextlib
import functools
import json
import os
import shlex
import shutil
import stat
import subprocess
from pathlib import Path

import psutil
import pytest
from commands import TRAINMARK, events, wait_for

from trainmark.util.lifeline import die_with_parent

NODES = ["node1", "node2", "node3", "node4"]
# What Slurm believes that each has. It hands them out, and sets CUDA_VISIBLE_DEVICES.
GPUS = {"node1": 8, "node2": 8, "node3": 8, "node4": 4}
# By interface. Names resolve to the first.
NETWORKS = {"eth0": "10.71.0", "eth1": "10.72.0"}
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_DAEMONS = ("sleep", "sshd", "slurmd", "slurmctld", "slurmscriptd", "munged")


def require(*programs):
    for program in programs:
        if not shutil.which(program, path=_PATH):
            pytest.skip(f"{program} is not installed")


class Host:
    def __init__(self, name, root, inside=None):
        self.name, self.folder = name, root / name
        cpus = sorted(os.sched_getaffinity(0))
        self.on_its_core = f"taskset --cpu-list {cpus[ord(name[-1]) % len(cpus)]}"
        (self.folder / "tmp").mkdir(parents=True)
        kinds = [
            "--net",
            "--uts",
            "--mount",
            "--pid",
            "--mount-proc",
            "--time",
            f"--monotonic={len(name) * 1000 + ord(name[-1]) * 100}",
        ]
        init = ["env", "--ignore-signal=CHLD", "sleep", "infinity"]  # which so reaps orphans
        self._holder = subprocess.Popen(
            [*(inside.entering() if inside else []), "unshare", *kinds, "--kill-child", *init],
            preexec_fn=die_with_parent,
        )
        holder = psutil.Process(self._holder.pid)
        self.pid = wait_for(lambda: [each.pid for each in holder.children(True) if each.name() == "sleep"])[0]

    def entering(self, directory="/"):
        return [
            "nsenter",
            f"--target={self.pid}",
            "--net",
            "--uts",
            "--mount",
            "--pid",
            "--time",
            f"--wdns={directory}",
        ]

    def run(self, script):
        done = subprocess.run(
            [*self.entering(), "sh", "-ec", script], capture_output=True, text=True, env=self._variables()
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start(self, script):
        self.run(f"setsid {script} </dev/null >>{self.folder}/daemons.log 2>&1 &")

    def processes(self):
        own, found = Path(f"/proc/{self.pid}/ns/pid").readlink(), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if (
                    Path(f"/proc/{process.pid}/ns/pid").readlink() == own
                    and process.status() != psutil.STATUS_ZOMBIE
                ):
                    process.name()
                    found.append(process)
        return found

    def strays(self):
        with contextlib.suppress(psutil.Error):
            return [each for each in self.processes() if each.name() not in _DAEMONS]
        return self.strays()

    def process(self, own_pid):
        """By the number that it has on this host."""
        for process in self.processes():
            with contextlib.suppress(OSError):
                if f"NSpid:\t{process.pid}\t{own_pid}\n" in Path(f"/proc/{process.pid}/status").read_text():
                    return process
        raise LookupError(own_pid)

    def close(self):
        self._holder.kill()
        self._holder.wait()

    def _variables(self):
        return {"PATH": _PATH, "TMPDIR": str(self.folder / "tmp")}


class Cluster:
    def __init__(self, root):
        require("sshd", "ssh", "ip", "tc", "unshare", "nsenter")
        if subprocess.run(["unshare", "--net", "--time", "--fork", "true"], capture_output=True).returncode:
            pytest.skip("making hosts from namespaces needs root")
        self.root, self.private = root, root / "private"
        self.private.mkdir()
        self.head, self.switch = Host("head", root), Host("switch", root)
        self.nodes = {name: Host(name, root) for name in NODES}
        self.hosts = {"head": self.head, **self.nodes}
        self._write_files()
        for interface in NETWORKS:
            self.switch.run(f"ip link add {interface} type bridge; ip link set {interface} up")
        for number, host in enumerate(self.hosts.values(), 1):
            self._set_up(host, number)
        for node in self.nodes.values():
            self.start_sshd(node)

    def close(self):
        for host in (*self.hosts.values(), self.switch):
            host.close()

    def start_sshd(self, node):
        own = f"TMPDIR={node.folder}/tmp XDG_CACHE_HOME={node.folder}/cache OMP_WAIT_POLICY=passive"
        if compiled := os.environ.get("JAX_COMPILATION_CACHE_DIR"):
            own += f" JAX_COMPILATION_CACHE_DIR={compiled}"
        sshd = shutil.which("sshd", path=_PATH)
        node.run(
            f"{node.on_its_core} {sshd} -f {self.root}/ssh/sshd_config "
            f"-o PidFile={node.folder}/sshd.pid -o 'SetEnv={own}'"
        )

    @functools.cache  # noqa: B019 (there is one cluster)
    def start_slurm(self):
        require("slurmctld", "slurmd", "munged", "sbatch")
        slurm = self.root / "slurm"
        (slurm / "munge.key").write_bytes(os.urandom(128))
        (slurm / "munge.key").chmod(0o600)
        files = " ".join(f"--{kind}-file={slurm}/munge.{kind}" for kind in ("key", "pid", "seed", "log"))
        self.head.run(f"munged --force --socket={slurm}/munge {files}")
        self.head.start(f"slurmctld -D -f {slurm}/slurm.conf")
        for node in self.nodes.values():
            node.start(f"{node.on_its_core} slurmd -D -f {slurm}/slurm.conf")
        wait_for(lambda: self.slurm("sinfo -h -t idle -o %D || true").strip() == str(len(NODES)))

    def slurm(self, command):
        return self.head.run(f"export SLURM_CONF={self.root}/slurm/slurm.conf; {command}")

    def start(self, *arguments, host="head", under=(), program=TRAINMARK, **variables):
        """trainmark on a host, with --json."""
        own = {name: value for name, value in os.environ.items() if name != "TRAINMARK_CACHE"}
        folder = self.hosts[host].folder
        own |= {"TMPDIR": str(folder / "tmp"), "XDG_CACHE_HOME": str(folder / "cache")}
        own |= {"SLURM_CONF": str(self.root / "slurm/slurm.conf"), **variables}
        entering = self.hosts[host].entering(Path.cwd() if host == "head" else "/")
        command = [*entering, *under, *program, *map(str, arguments), "--json"]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=own)

    def finish(self, process, status=0):
        output, self.errors = process.communicate(timeout=400)
        assert "Traceback" not in self.errors, self.errors
        assert process.returncode == status, self.errors + output[-2000:]
        return json.loads(output)

    def run(self, *arguments, status=0, **options):
        document = self.finish(self.start(*arguments, **options), status)
        self.await_calm()
        return document

    def await_calm(self, patience_s=60):
        """No process and no temporary file is left on any host."""

        def left():
            files = [
                path for host in self.hosts.values() for path in (host.folder / "tmp").glob("trainmark-*")
            ]
            return [
                *(each for host in self.hosts.values() for each in host.strays()),
                *(each for each in files if "doctor" not in each.name),
            ]

        with contextlib.suppress(AssertionError):
            wait_for(lambda: not left(), patience_s)
        assert not left(), left()

    def give(self, source, name, nodes=NODES):
        """Copies a folder to the nodes' own disks, where the head has nothing. Returns its path there."""
        for node in nodes:
            self.nodes[node].run(shlex.join(["cp", "-rT", str(source), str(self.private / name)]))
        return self.private / name

    def rank(self, run_folder, rank, once="window_open"):
        """Its process, once it has written that event."""
        wait_for(lambda: events(run_folder, rank, once), patience_s=300)
        [start] = events(run_folder, rank, "start")
        return self.nodes[start["host"]].process(start["pid"])

    def harness(self):
        return min(
            (each for each in self.head.strays() if each.cmdline()[: len(TRAINMARK)] == TRAINMARK),
            key=psutil.Process.create_time,
        )

    def clear(self):
        for host in self.hosts.values():
            for process in host.strays():
                with contextlib.suppress(psutil.Error):
                    process.kill()
            for leftover in (host.folder / "tmp").glob("trainmark-*"):
                shutil.rmtree(leftover, ignore_errors=True)

    @contextlib.contextmanager
    def cut(self, name, *interfaces):
        """At the switch, so that packets vanish and nobody is told."""
        ports = {f"{name}-{interface}": interface for interface in interfaces or NETWORKS}
        self.switch.run("; ".join(f"ip link set {port} nomaster" for port in ports))
        try:
            yield
        finally:
            self.switch.run(
                "; ".join(f"ip link set {port} master {bridge}" for port, bridge in ports.items())
            )
            for host in self.hosts.values():
                host.run("ip neigh flush all")

    @contextlib.contextmanager
    def slowed(self, name, rate):
        self.nodes[name].run(f"tc qdisc add dev eth0 root tbf rate {rate} burst 1mb latency 50ms")
        try:
            yield
        finally:
            self.nodes[name].run("tc qdisc del dev eth0 root")

    def _set_up(self, host, number):
        script = [
            f"hostname {host.name}",
            "ip link set lo up",
            "mount -t tmpfs tmpfs /run",
            "mkdir /run/sshd",
        ]
        for interface, network in NETWORKS.items():
            port = f"{host.name}-{interface}"
            pair = f"{port} netns {self.switch.pid} type veth peer name {interface} netns {host.pid}"
            subprocess.run(["ip", "link", "add", *pair.split()], check=True, env={"PATH": _PATH})
            self.switch.run(f"ip link set {port} master {interface} up")
            script += [f"ip addr add {network}.{number}/24 dev {interface}", f"ip link set {interface} up"]
        script += [f"mount --bind {self.root}/hosts /etc/hosts", f"mount --bind {self.root}/ssh /etc/ssh"]
        if host is not self.head:
            script.append(f"mount -t tmpfs tmpfs {self.private}")
        host.run("; ".join(script))

    def _write_files(self):
        ssh, slurm = self.root / "ssh", self.root / "slurm"
        for folder in (ssh, slurm):
            folder.mkdir()
        addresses = [f"{NETWORKS['eth0']}.{number} {name}" for number, name in enumerate(self.hosts, 1)]
        (self.root / "hosts").write_text("\n".join(["127.0.0.1 localhost", *addresses, ""]))
        for key in ("host", "user"):
            subprocess.run(shlex.split(f"ssh-keygen -q -t ed25519 -N '' -f {ssh / key}"), check=True)
        (ssh / "known_hosts").write_text(f"node? {(ssh / 'host.pub').read_text()}")
        (ssh / "ssh_config").write_text(
            f"Host stranger\n  HostName node1\n  HostKeyAlias stranger\n"
            f"Host *\n  Port 2222\n  IdentityFile {ssh}/user\n  UserKnownHostsFile {ssh}/known_hosts\n"
        )
        (ssh / "sshd_config").write_text(
            f"Port 2222\nHostKey {ssh}/host\nAuthorizedKeysFile {ssh}/user.pub\n"
            "StrictModes no\nPermitRootLogin yes\n"
            # A chatty login.
            'ForceCommand echo Welcome; exec sh -c "$SSH_ORIGINAL_COMMAND"\n'
        )
        (slurm / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        settings = f"""
            ClusterName=test SlurmctldHost=head SlurmUser=root AuthInfo=socket={slurm}/munge
            ProctrackType=proctrack/linuxproc TaskPlugin=task/none JobAcctGatherType=jobacct_gather/none
            StateSaveLocation={slurm}/state SlurmdSpoolDir={slurm}/%n SlurmctldPidFile=/run/slurmctld.pid
            SlurmdPidFile=/run/slurmd.pid ReturnToService=2 SlurmdParameters=config_overrides MpiDefault=none
            SchedulerParameters=batch_sched_delay=0,sched_min_interval=0 MailProg=/bin/true
            SelectType=select/cons_tres SelectTypeParameters=CR_CPU GresTypes=gpu
        """
        nodes = [
            f"NodeName={name} CPUs=16 RealMemory=1000 Gres=gpu:a100:{gpus}" for name, gpus in GPUS.items()
        ]
        partitions = ["all Nodes=ALL Default=YES", "big Nodes=node[1-3]", "small Nodes=node4"]
        lines = [*settings.split(), *nodes, *(f"PartitionName={each}" for each in partitions), ""]
        (slurm / "slurm.conf").write_text("\n".join(lines))
        for number in range(max(GPUS.values())):
            os.mknod(slurm / f"gpu{number}", stat.S_IFCHR, Path(os.devnull).stat().st_rdev)
        devices = (
            f"NodeName={name} Name=gpu Type=a100 File={slurm}/gpu[0-{gpus - 1}]\n"
            for name, gpus in GPUS.items()
        )
        (slurm / "gres.conf").write_text("".join(devices))
