"""Hosts for Ray nodes: each has its own network, processes and scratch folder.

A bridge joins them. It has no address and no uplink, so there is no route out.
"""

import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile

import psutil
import pytest

from tests.manual import SHELL
from tests.support import MARK, eventually, needs_ray, write_script

BRIDGE = "tidegate0"
HEAD = "10.77.0.1:6379"
_ON_FIRST, _ON_OTHERS = (  # Hosts start as the manual says.
    shlex.split(line, comments=True)[1:]
    for line in SHELL["clusters-0"].splitlines()
    if line.startswith("ray start")
)
_APART = ["unshare", "--net", "--pid", "--uts", "--mount-proc", "--fork", "--kill-child"]


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


class Host:
    def __init__(self, network, number, python, *node_args):
        self.address, self._link = f"10.77.0.{number}", f"host{number}"
        on_first = [*_ON_FIRST, "--include-dashboard=false", f"--temp-dir={network.scratch}/ray"]
        ray_start = [
            python,
            "-m",
            "ray.scripts.scripts",
            *(on_first if number == 1 else _ON_OTHERS),
        ]
        ray_start += ["--block", "--num-cpus=1", "--object-store-memory=100000000", *node_args]
        ray_start += [f"--node-ip-address={self.address}"]
        set_up = (
            f"echo apart; read linked; hostname {self.address}; ip link set lo up; "
            f"ip address add {self.address}/24 dev eth0; ip link set eth0 up; "
            f"mount -t tmpfs none {network.scratch}/ray; "
            f'exec "$@" >{network.scratch}/{number}.log 2>&1'
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": network.env}
        self._process = subprocess.Popen([*_APART, "sh", "-ec", set_up, "sh", *ray_start], **pipes)
        assert self._process.stdout.readline() == b"apart\n"
        (self.init,) = psutil.Process(self._process.pid).children()
        ip(f"link add {self._link} type veth peer name eth0 netns {self.init.pid}")
        ip(f"link set {self._link} master {BRIDGE} up")
        self._process.stdin.write(b"yes\n")
        self._process.stdin.close()
        self._log = f"{network.scratch}/{number}.log"

    def wait(self):
        def started():
            log = open(self._log).read() if os.path.exists(self._log) else ""  # noqa: SIM115
            assert self._process.poll() is None, log
            return "Ray runtime started" in log

        eventually(started, 120)
        return self

    def cut_link(self):
        ip(f"link set {self._link} down")

    def kill(self):
        """The kernel ends every process of the host with its first."""
        if self._process.poll() is None:
            self.init.kill()
        self._process.wait()
        self._process.stdout.close()


class Network:
    """A Ray cluster with token authentication, whose head is on the first host."""

    def __init__(self):
        needs_ray()
        try:
            subprocess.run([*_APART, "true"], check=True, capture_output=True)
            ip(f"link add {BRIDGE} up type bridge")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"this machine allows no hosts of our own: {error.stderr.decode()}")
        self.scratch = tempfile.mkdtemp(prefix="hosts", dir="/tmp")
        os.mkdir(f"{self.scratch}/ray")
        self.env = {name: value for name, value in os.environ.items() if name != MARK}
        self.env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        self.env |= {"TMPDIR": f"{self.scratch}/ray", "PYTHONUNBUFFERED": "1"}
        self.hosts = []

    def add(self, *node_args, python=sys.executable):
        self.hosts.append(Host(self, len(self.hosts) + 1, python, *node_args))
        return self.hosts[-1]

    def start_driver(self, script, **env):
        """Run a program on the head's host, with nothing but the environment to say where."""
        enter = ["nsenter", f"--target={self.hosts[0].init.pid}", "-n", "-p", "-m", "-u"]
        chosen = {"TIDEGATE_ENGINE": "ray", "TIDEGATE_ADDRESS": HEAD}
        return subprocess.Popen(
            [*enter, f"--wd={os.getcwd()}", sys.executable, *map(str, script)],
            env=self.env | chosen | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, folder, source, status=0, **env):
        return finish(self.start_driver([write_script(folder, source)], **env), status)

    def close(self):
        for host in self.hosts:
            host.kill()
        ip(f"link delete {BRIDGE}")
        shutil.rmtree(self.scratch)


def finish(driver, status=0):
    output, _ = driver.communicate(timeout=280)
    assert driver.returncode == status, output
    return output
