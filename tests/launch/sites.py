"""A login host and three nodes, with a real sshd and Slurm, in namespaces that have no route out.

`python -m tests.launch.sites FOLDER` is the first process of those namespaces, so all ends with it.
The hosts share every file but those in /run, where each has its TMPDIR.
"""

import contextlib
import json
import os
import select
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support import MARK, eventually

NODES = ("n1", "n2", "n3")
ADDRESSES = {"login": "10.78.0.254"} | {name: f"10.78.0.{name[1]}" for name in NODES}
SCRATCH, PRIVATE = "/run/tmp", "/run/private"
PROGRAMS = ("ip", "ssh", "sshd", "munged", "slurmctld", "slurmd", "sbatch", "sshfs")
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_APART = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
_ROOT = Path(__file__).parents[2]


def why_not():
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=_PATH)]:
        return f"{', '.join(missing)} must be installed, as .ci/run does"
    if os.geteuid() or subprocess.run([*_APART, "true"], capture_output=True).returncode:
        return "hosts with sshd and Slurm need root, and namespaces"
    return None


class Site:
    def __init__(self, slurm_settings=()):
        self.folder = Path(tempfile.mkdtemp(prefix="site", dir="/tmp"))
        self.home = self.folder / "home"
        self.home.mkdir()
        self._started = []
        _configure(self.folder, slurm_settings)
        dropped = ("RAY_", "TIDEGATE_", "SLURM", "XDG_", "SSH_", MARK)
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(dropped)}
        self.env |= {"HOME": str(self.home), "TMPDIR": SCRATCH, "PYTHONUNBUFFERED": "1"}
        self.env |= {"PATH": f"{Path(sys.executable).parent}:{_PATH}", "RAY_worker_niceness": "0"}
        self.env |= {"SLURM_CONF": str(self.folder / "slurm.conf")}
        self._process = subprocess.Popen(
            [*_APART, sys.executable, "-m", __name__, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self.env,
            cwd=_ROOT,
            text=True,
        )
        try:
            assert self._process.stdout.readline() == "up\n"
            (self._init,) = psutil.Process(self._process.pid).children()
            self.await_idle_nodes()
        except BaseException:
            print(*(log.read_text()[-2000:] for log in self.folder.glob("*.log")))
            self.close()
            raise

    def await_idle_nodes(self):
        eventually(lambda: self.run("sinfo -h -p all -o %D%T", status=None) == "3idle\n", 60)

    def _first_process(self, host):
        if host == "login":
            return self._init
        for child in self._init.children():
            if child.name() == "unshare" and child.cmdline()[-1] == host:
                return child.children()[0]
        raise LookupError(host)

    def start(self, command, on="login", cwd=None, env=None, **popen):
        """`command` is a list of words, or a line for the shell."""
        words = ["sh", "-c", command] if isinstance(command, str) else list(map(str, command))
        enter = ["nsenter", f"--target={self._first_process(on).pid}", "-n", "-u", "-p", "-m"]
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        process = subprocess.Popen(
            [*enter, "env", f"--chdir={cwd or self.home}", *words],
            env=self.env | (env or {}),
            text=True,
            **pipes | popen,
        )
        self._started.append(process)
        return process

    def unread_output(self):
        """Return what commands and jobs have printed unseen, which explains a failed test."""
        found = [path.read_text(errors="replace") for path in self.home.rglob("log")]
        for pipe in (each.stdout for each in self._started if each.stdout):
            if not pipe.closed and select.select([pipe], [], [], 0)[0]:
                found.append(os.read(pipe.fileno(), 1 << 16).decode(errors="replace"))
        self._started.clear()
        return "\n".join(found)

    def run(self, command, status=0, timeout_s=150, **options):
        process = self.start(command, **options)
        output, _ = process.communicate(timeout=timeout_s)
        assert status in (None, process.returncode), f"{process.returncode}: {output}"
        return output

    def jobs(self):
        return {row["name"]: row for row in json.loads(self.run("tidegate jobs --json"))}

    def _order(self, *words):
        print(*words, file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "done\n"

    @contextlib.contextmanager
    def without(self, node, fault):
        """The node has no "link", or no "power"."""
        self.run(f"ip link set to-{node} down")
        if fault == "power":
            self._first_process(node).kill()
            self._order("forget", node)
        try:
            yield
        finally:
            if fault == "power":
                self._order("boot", node)
            self.run(f"ip link set to-{node} up")

    def processes(self):
        """Return all but the site's own servers."""
        found, ours = [], {_network_of(self._first_process(host)) for host in ADDRESSES}
        for process in psutil.process_iter():
            try:
                if _network_of(process) not in ours:
                    continue
                name = process.name()
                is_own = name in ("unshare", "nsenter", *PROGRAMS[2:5], "slurmd", "slurmscriptd")
                is_init = process.parent().name() == "unshare"
                if not (is_own or is_init) and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
            except (psutil.Error, OSError, AttributeError):
                pass
        return found

    def leftovers(self):
        roots = (f"/proc/{self._first_process(host).pid}/root" for host in ADDRESSES)
        return [*self.processes(), *(p for r in roots for p in Path(r + SCRATCH).iterdir())]

    def await_clean(self, timeout_s=15):
        deadline = time.monotonic() + timeout_s
        while left := self.leftovers():
            assert time.monotonic() < deadline, left
            time.sleep(0.1)

    def close(self):
        for first in psutil.Process(self._process.pid).children():
            first.kill()
        self._process.communicate()
        shutil.rmtree(self.folder)


def _network_of(process):
    return os.readlink(f"/proc/{process.pid}/ns/net")


def _configure(folder, slurm_settings):
    def write(name, *lines):
        (folder / name).write_text("".join(f"{line}\n" for line in lines))

    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / "key"], check=True)
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    write("hosts", "127.0.0.1 localhost", *(f"{ip} {name}" for name, ip in ADDRESSES.items()))
    write("known", f"* {(folder / 'key.pub').read_text().strip()}")
    write("ssh_config", f"IdentityFile {folder}/key", f"UserKnownHostsFile {folder}/known")
    write(
        "sshd_config",
        f"HostKey {folder}/key",
        f"AuthorizedKeysFile {folder}/key.pub",
        *("StrictModes no", "PidFile none", "MaxStartups 100", "Subsystem sftp internal-sftp"),
        f"SetEnv HOME={folder}/home TMPDIR={SCRATCH}",
    )
    write(
        "slurm.conf",
        *("ClusterName=site", "SlurmctldHost=login", "SlurmUser=root", "ReturnToService=2"),
        f"AuthInfo=socket={folder}/munge,cred_expire=5",
        *("ProctrackType=proctrack/linuxproc", "TaskPlugin=task/none", "MpiDefault=none"),
        *("SelectType=select/cons_tres", "SelectTypeParameters=CR_Core_Memory"),
        *(f"StateSaveLocation={folder}/queue", "SlurmdSpoolDir=/run/spool"),
        *("SlurmctldPidFile=/run/slurmctld.pid", "SlurmdPidFile=/run/slurmd.pid"),
        *("SlurmdParameters=config_overrides", "DefMemPerCPU=1000"),
        "SchedulerParameters=sched_interval=1,batch_sched_delay=0",
        "PreemptType=preempt/partition_prio",
        *(slurm_settings or ["PreemptMode=REQUEUE"]),
        "NodeName=n[1-3] CPUs=2 RealMemory=4000",
        "PartitionName=all Nodes=ALL Default=YES",
        "PartitionName=doomed Nodes=ALL PreemptMode=CANCEL",
        "PartitionName=urgent Nodes=ALL PriorityTier=2",
    )


def _sh(line):
    subprocess.run(["sh", "-ec", line], check=True, stdout=sys.stderr)


def _become(host):
    _sh(f"hostname {host}; ip link set lo up; mount -t tmpfs none /run")
    _sh(f"mkdir /run/sshd /run/spool {SCRATCH} {PRIVATE}")


def _serve(folder, host, *command):
    with open(f"{folder}/{host}.log", "a") as log:
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def _be_node(folder, name):
    _become(name)
    print("apart", flush=True)
    input()
    _sh(f"ip address add {ADDRESSES[name]}/24 dev eth0; ip link set eth0 up")
    _sh(f"{shutil.which('sshd')} -f {folder}/sshd_config -E {folder}/{name}.log")
    _serve(folder, name, "slurmd", "-D", "-N", name)
    print("up", flush=True)
    while True:
        os.wait()


def _boot(folder, name):
    command = [*_APART, sys.executable, "-m", __spec__.name, folder, name]
    node = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert node.stdout.readline() == "apart\n"
    card = f"name eth0 address 02:00:00:00:00:0{name[1]} netns {node.pid}"
    _sh(f"ip link add to-{name} type veth peer {card}; ip link set to-{name} master switch up")
    print(file=node.stdin, flush=True)
    assert node.stdout.readline() == "up\n"


def _be_login(folder):
    _become("login")
    _sh(f"mount --bind {folder}/hosts /etc/hosts")
    _sh(f"mount --bind {folder}/ssh_config /etc/ssh/ssh_config")
    _sh("ip link add switch address 02:00:00:00:00:fe up type bridge")
    _sh(f"ip address add {ADDRESSES['login']}/24 dev switch")
    _sh(f"{shutil.which('sshd')} -f {folder}/sshd_config -E {folder}/login.log")
    files = " ".join(
        f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")
    )
    _sh(f"munged --force --socket={folder}/munge {files} 2>/dev/null")
    _serve(folder, "login", "slurmctld", "-D")
    for name in NODES:
        _boot(folder, name)
    print("up", flush=True)
    while True:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
        if select.select([0], [], [], 0.05)[0]:
            order, name = input().split()
            if order == "boot":
                _boot(folder, name)
            else:
                _sh(f"ip link delete to-{name} 2>/dev/null || true")
            print("done", flush=True)


if __name__ == "__main__":
    (_be_node if sys.argv[2:] else _be_login)(*sys.argv[1:])
