"""Hosts on one machine: each has its own network, mount and process namespaces, and its own root folder.

They share a bridge that leads nowhere else, and can read the installed programs. The namespaces have no names, and
last only as long as a pipe from this process, so nothing stays behind however the test ends.
"""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from tests.environments import ROOT
from tests.loopback import SWITCHES

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
_UNSHARE = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child"]
# As the first process, the shell reaps orphans while it waits. When it ends, the kernel kills all the others.
_IDLE = "echo ready; cat; :"
_SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives"]
# With its default timers, each idle Dask process takes a few percent of a core.
_CALM = {
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "5s",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "OMP_NUM_THREADS": "1",
}


def until(probe, timeout_s=300):
    deadline = time.monotonic() + timeout_s
    while not (found := probe()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.25)
    return found


def program(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or pytest.skip(f"{name} is not installed")


class Namespaces:
    def __init__(self, script):
        self._holder = subprocess.Popen([*_UNSHARE, "sh", "-ec", script], stderr=subprocess.STDOUT, **PIPES)
        if (said := self._holder.stdout.readline()) != "ready\n":
            self.switch_off()
            pytest.skip(f"namespaces cannot be made here: {said.strip()}")
        self.pid = psutil.Process(self._holder.pid).children()[0].pid

    def ip(self, *commands):
        enter = ["nsenter", f"--target={self.pid}", "--net"]
        subprocess.run([*enter, program("ip"), "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def switch_off(self):
        if self._holder.returncode is None:
            self._holder.communicate()


class Host(Namespaces):
    """`root` is its `/`, as the test sees it."""

    def __init__(self, network, name):
        self.name, self.address, self.root = name, network.addresses[name], network.folder / name / "root"
        self.environment, self._network, self._started = dict(network.environment), network, []
        for folder in ("etc", "tmp", "home", "proc", "sys", "dev", "../layers"):
            (self.root / folder).mkdir(parents=True)
        (self.root / "tmp").chmod(0o1777)
        names = "".join(f"{address} {host}\n" for host, address in network.addresses.items())
        (self.root / "etc/hosts").write_text(f"127.0.0.1 localhost\n{names}")
        (self.root / "etc/nsswitch.conf").write_text("hosts: files\n")
        (self.root / "etc/passwd").write_text("root:x:0:0::/home:/bin/sh\netl:x:1000:1000::/home/etl:/bin/sh\n")
        (self.root / "etc/group").write_text("root:x:0:\netl:x:1000:\n")
        shutil.copy("/etc/ld.so.cache", self.root / "etc")
        commands = [["hostname", name], *self._mounts(), ["exec", "chroot", self.root, "/bin/sh", "-c", _IDLE]]
        super().__init__("\n".join(shlex.join(map(str, command)) for command in commands))
        network.switch.ip(
            f"link add {self._port} type veth peer name eth0 netns {self.pid}", f"link set {self._port} master lan up"
        )
        self.ip("link set lo up", f"address add {self.address}/24 dev eth0", "link set eth0 up")

    @property
    def _port(self):
        return f"port{self.address.rpartition('.')[2]}"

    def _mounts(self):
        layers = self.root.parent / "layers"
        yield ["mount", "-t", "tmpfs", "tmpfs", layers]
        yield ["mkdir", layers / "upper", layers / "work"]
        for folder in sorted({ROOT, *self._network.programs}):
            inside = self.root / folder.relative_to("/")
            yield ["mkdir", "-p", inside]
            if folder == ROOT:
                # Each host starts with the kernels that are compiled so far, and keeps to itself what it adds.
                options = f"lowerdir={ROOT},upperdir={layers}/upper,workdir={layers}/work"
                yield ["mount", "-t", "overlay", "overlay", "-o", options, inside]
            else:
                yield ["mount", "--bind", "-o", "ro", folder, inside]
        yield ["mount", "--rbind", "/dev", self.root / "dev"]
        for kind, place in (("proc", "proc"), ("sysfs", "sys"), ("tmpfs", "dev/shm")):
            yield ["mount", "-t", kind, kind, self.root / place]

    def start(self, *command, user=0, environment=None, folder="/home", **options):
        """What it prints goes to the host's log, unless `options` say otherwise."""
        enter = ["nsenter", f"--target={self.pid}", "--all", "--root", f"--setuid={user}", f"--setgid={user}"]
        words = [*enter, "env", f"--chdir={folder}", *map(str, command)]
        with (self.root.parent / "log").open("a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | options
            self._started.append(subprocess.Popen(words, env=environment or self.environment, **streams))
        return self._started[-1]

    def run(self, *command, **options):
        process = self.start(*command, **options, **PIPES)
        said, _ = process.communicate(timeout=900)
        assert process.returncode == 0, f"{command} failed on {self.name}:\n{said}"
        return said

    @property
    def log(self):
        return (self.root.parent / "log").read_text(errors="replace")

    def listens(self, port):
        sockets = (line.split() for name in ("tcp", "tcp6") for line in self._table(name))
        return any(fields[1].endswith(f":{port:04X}") and fields[3] == "0A" for fields in sockets)

    def attempts_elsewhere(self):
        """How often something here has tried an address outside the network."""
        names, values = (line.split() for line in self._table("snmp")[:2])
        return int(values[names.index("OutNoRoutes")])

    def _table(self, name):
        return Path(f"/proc/{self.pid}/net/{name}").read_text().splitlines()

    def cut_off(self, other=None):
        """Its packets, or those for one other host, are lost from now on. Nobody is told."""
        if other:
            self.ip(f"neighbour replace {other.address} lladdr 02:00:00:00:00:01 dev eth0")
        else:
            self._network.switch.ip(f"link set {self._port} nomaster")

    def heal(self):
        self._network.switch.ip(f"link set {self._port} master lan")
        self.ip("neighbour flush dev eth0 nud all")

    def switch_off(self):
        super().switch_off()
        for process in self._started:
            with process:
                process.kill()


class Network:
    def __init__(self, stack, folder, names, programs):
        self._stack, self.folder = stack, folder
        self.addresses = {name: f"10.77.0.{number}" for number, name in enumerate(names, 1)}
        folders = [Path(sys.executable).parent, *(Path(program(name)).parent for name in programs)]
        installed = [sys.prefix, sys.base_prefix, *importlib.util.find_spec("etl.flows").submodule_search_locations]
        self.programs = {Path(path) for path in (*_SYSTEM, *installed, *folders) if Path(path).exists()}
        path = ":".join(map(str, [*folders, "/usr/bin", "/usr/sbin", "/bin"]))
        self.installed = {"PATH": path, "PYTHONPATH": str(ROOT), "LANG": "C.UTF-8"}
        self.environment = SWITCHES | _CALM | self.installed | {"ETL_LOOPBACK": "1", "HOME": "/home"}
        self.switch, self.hosts = Namespaces(_IDLE), []
        stack.callback(self.switch.switch_off)
        self.switch.ip("link add lan type bridge", "link set lan up")

    def host(self, name):
        self.hosts.append(Host(self, name))
        self._stack.callback(self.hosts[-1].switch_off)
        return self.hosts[-1]


@contextmanager
def network_of(folder, names, programs=()):
    """A network on which hosts of these names may be started. After a failure, it prints the ends of their logs."""
    for name in ("unshare", "nsenter", "ip"):
        program(name)
    with ExitStack() as stack:
        network = Network(stack, folder, names, programs)
        try:
            yield network
        except BaseException:
            for log in sorted(folder.glob("*/log")):
                print(f"--- {log.parent.name}\n{log.read_text(errors='replace')[-5000:]}")
            raise
