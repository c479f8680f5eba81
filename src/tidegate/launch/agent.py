"""Owns one host's Ray processes and temporary folder, and ends them when its input closes.

The agent forks the node's process before Ray is imported. Each of the two adopts orphans and cleans
up after the other, so either may be killed.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator

from tidegate._os import descriptors, processes
from tidegate.launch import children, messages, modules

_SETUP_TIMEOUT_S = 60.0
_GRACE_S = 3.0
_SWEEP_AFTER_S = 60.0


def main() -> None:
    children.unblock_signals()
    wakeups, notifier = socket.socketpair()
    notifier.setblocking(False)
    signal.set_wakeup_fd(notifier.fileno())
    for number in (*children.FORWARDED, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
    listener = _Listener(wakeups)
    lines = listener.lines()
    setup = messages.decode(next(lines, b""))
    if not isinstance(setup, messages.Setup):  # From another version, which needs to hear of ours.
        os.write(1, messages.encode(messages.Hello(messages.versions())))
        return
    listener.silence_s = setup.silence_s
    os.environb.update(setup.environment)
    with contextlib.suppress(OSError):
        os.chdir(setup.cwd)
    lacks_modules = modules.digest(os.fsdecode(setup.modules_folder)) != setup.modules_digest
    os.write(1, messages.encode(messages.Hello(messages.versions(), _toward(setup), lacks_modules)))
    processes.adopt_orphans()
    folder, orders = _make_folder(), socket.socketpair()
    try:
        listener.node_pid = os.fork()
        if not listener.node_pid:
            orders[0].close()
            _be_the_node(setup, folder, orders[1])
        orders[1].close()
        with contextlib.suppress(OSError), orders[0]:
            for line in lines:
                orders[0].sendall(line)
        listener.await_node()
    finally:
        _clean_up(folder)


def _toward(setup: messages.Setup) -> str | None:
    if setup.share is not None:
        return os.environ.get("SLURM_LAUNCH_NODE_IPADDR")
    return next(iter(os.environ.get("SSH_CONNECTION", "").split()[2:]), None)


class _Listener:
    def __init__(self, wakeups: socket.socket) -> None:
        self._wakeups, self._must_end = wakeups, False
        self.silence_s: float | None = _SETUP_TIMEOUT_S
        self.node_pid = 0

    def lines(self) -> Iterator[bytes]:
        """Yield messages until the input closes or falls silent, or we must end."""
        pending = bytearray()
        while ready := select.select([0, self._wakeups.fileno()], [], [], self.silence_s)[0]:
            if self._wakeups.fileno() in ready:
                self._wake()
            if self._must_end:
                return
            if 0 in ready:
                if not (chunk := os.read(0, 1 << 16)):
                    return
                pending += chunk
                if b"\n" in chunk:
                    *whole, pending = pending.split(b"\n")
                    yield from (bytes(line) + b"\n" for line in whole if line)

    def await_node(self) -> None:
        """Give it a moment to stop Ray in good order. After a signal there may be none."""
        deadline = time.monotonic() + _GRACE_S
        while not self._must_end and (left_s := deadline - time.monotonic()) > 0:
            if select.select([self._wakeups], [], [], left_s)[0]:
                self._wake()

    def _wake(self) -> None:
        self._must_end |= bool(set(self._wakeups.recv(4096)) - {signal.SIGCHLD})
        with contextlib.suppress(ChildProcessError):
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                self._must_end |= pid == self.node_pid


def _be_the_node(setup: messages.Setup, folder: str, orders: socket.socket) -> None:
    try:
        signal.set_wakeup_fd(-1)
        for number in (*children.FORWARDED, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        processes.adopt_orphans()
        reports = os.dup(1)
        os.dup2(2, 1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        from tidegate.launch import node

        node.run(setup, folder, orders, lambda message: os.write(reports, messages.encode(message)))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        _clean_up(folder)
        os._exit(0)


def _make_folder() -> str:
    """It stays locked while we live. One that is not was left by a power cut, and is swept up.

    Hosts may share TMPDIR and not see each other's locks, so each sweeps only its own.
    """
    base = tempfile.gettempdir()
    prefix = f"tidegate-{os.geteuid()}-{socket.gethostname().partition('.')[0][-12:]}."
    for name in (name for name in os.listdir(base) if name.startswith(prefix)):
        with (
            contextlib.suppress(OSError),
            descriptors.opened_folder(path := os.path.join(base, name)) as fd,
        ):
            found = os.fstat(fd)
            if found.st_uid == os.geteuid() and found.st_mtime < time.time() - _SWEEP_AFTER_S:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)
    folder = tempfile.mkdtemp(prefix=prefix)
    with contextlib.suppress(OSError):  # Where there are no locks, nothing is swept either.
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    return folder


def _clean_up(folder: str) -> None:
    """The folder goes before the wait too, since Slurm may follow SIGTERM with SIGKILL at once."""
    processes.signal_all(processes.descendants(os.getpid()), signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)
    children.kill_descendants()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
