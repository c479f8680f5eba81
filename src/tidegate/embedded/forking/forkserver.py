"""A small process that forks children on request, and sees that nothing outlives them.

The head has one for nodes, and each node one for workers. It has one thread and none of the
user's modules. It adopts orphans, so whatever a dead child had started falls to it, to be killed.
"""

from __future__ import annotations

import gc
import os
import select
import signal
import socket
import sys
import time
import warnings
from collections.abc import Callable, Container, Sequence
from typing import Any, NoReturn

from tidegate._os import meminfo, processes
from tidegate.embedded import wire
from tidegate.embedded.forking import hazards
from tidegate.embedded.transport.link import Link

PrepareChild = Callable[[int, bytes], Callable[[], object]]
"""Runs in the server with a child's number and payload, and returns what the child runs."""

_CLEANUP_S = 2.0
_fork = os.fork  # As it is before workers have it wrapped.


def start(
    name: str,
    prepare: Callable[[], PrepareChild],
    own_fds: Sequence[int] = (),
    at_end: Callable[[], object] | None = None,
) -> Link:
    """Fork a server, and return the link to it. It ends, after its children, when the link does.

    `prepare` runs once in the server, before all else. The server keeps `own_fds`
    open, and its children do not.
    """
    ours, theirs = socket.socketpair()
    if fork_quietly() == 0:
        ours.close()
        run_and_exit(lambda: _Server(name, Link(theirs), prepare(), own_fds).serve(at_end))
    theirs.close()
    return Link(ours)


def serve(name: str, link: Link, prepare_child: PrepareChild) -> None:
    """Be a server, in this process, until the link ends."""
    _Server(name, link, prepare_child, ()).serve(None)


def fork_quietly() -> int:
    """From 3.12 Python warns of any other thread, also one that we know to be harmless."""
    if sys.version_info < (3, 12):
        return _fork()
    filters: Any = warnings.filters
    filters.insert(0, quiet := ("ignore", None, DeprecationWarning, None, 0))
    try:
        return _fork()
    finally:
        filters.remove(quiet)


def run_and_exit(main: Callable[[], object]) -> NoReturn:
    """Run a forked child's whole life, so that it never returns into its parent's code."""
    status = 1
    try:
        main()
        status = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
        sys.stderr.flush()
    finally:
        os._exit(status)


def kill_children(spared: Container[int] = (), cleanup_s: float = _CLEANUP_S) -> None:
    """Kill and reap our children, and then those that they leave to us, until there are none.

    Resource trackers get `cleanup_s` to delete the shared memory that the others made.
    """
    unkillable, deadline = set(), time.monotonic() + cleanup_s
    while True:
        doomed = [pid for pid in processes.children(os.getpid()) if pid not in spared]
        doomed = [pid for pid in doomed if pid not in unkillable]
        if not doomed:
            return
        if time.monotonic() < deadline:
            trackers = list(filter(processes.is_resource_tracker, doomed))
            if trackers == doomed:  # One that has ended no longer looks like a tracker.
                time.sleep(0.002)
            doomed = [pid for pid in doomed if pid not in trackers]
        for pid in doomed:
            try:
                os.kill(pid, signal.SIGKILL)
            except PermissionError:  # It has changed its user.
                unkillable.add(pid)
        for pid in set(doomed) - unkillable:
            os.waitpid(pid, 0)


class _Server:
    def __init__(
        self, name: str, link: Link, prepare_child: PrepareChild, own_fds: Sequence[int]
    ) -> None:
        processes.set_process_name(name)
        processes.adopt_orphans()
        self._link, self._prepare_child = link, prepare_child
        self._numbers: dict[int, int] = {}
        self._pids: dict[int, int] = {}
        self._signals, signal_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._own_fds = [*own_fds, self._signals, signal_writer]
        signal.set_wakeup_fd(signal_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # We go when our owner does, and last.
        gc.freeze()  # So that children share these pages instead of writing to them.
        self._own_bytes = meminfo.anonymous_bytes(os.getpid())

    def serve(self, at_end: Callable[[], object] | None) -> None:
        link, poller = self._link, select.poll()
        poller.register(link.fd, select.POLLIN)
        poller.register(self._signals, select.POLLIN)
        try:
            while not link.ended:
                if any(fd == self._signals for fd, _ in poller.poll()):
                    os.read(self._signals, 4096)
                    self._reap()
                link.receive()
                while link.inbox:
                    self._obey(link.inbox.popleft())
                link.drain()
        finally:
            kill_children()
            if at_end is not None:
                at_end()

    def _obey(self, order: wire.Message) -> None:
        if isinstance(order, wire.Kill):
            if order.number in self._pids:
                os.kill(self._pids[order.number], signal.SIGKILL)
            return
        assert isinstance(order, wire.Fork)
        server, main = os.getpid(), self._prepare_child(order.number, order.payload)
        try:
            pid = fork_quietly()
        except OSError as error:
            print(f"tidegate could not start a process: {error}", file=sys.stderr, flush=True)
            self._link.send([wire.Exited(order.number, 1)])
            return
        if pid == 0:
            run_and_exit(lambda: self._become_child(server, main))
        self._numbers[pid], self._pids[order.number] = order.number, pid
        self._link.send([wire.Forked(order.number, pid, self._own_bytes)])

    def _become_child(self, server: int, main: Callable[[], object]) -> None:
        processes.die_with_parent(server)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._link.close()
        for fd in self._own_fds:
            os.close(fd)
        hazards.reopen_input_files()
        main()

    def _reap(self) -> None:
        ended = []
        while self._numbers:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            if pid in self._numbers:
                number = self._numbers.pop(pid)
                del self._pids[number]
                ended.append(wire.Exited(number, os.waitstatus_to_exitcode(status)))
        if ended:
            # First, so that "exited" means all of it. What a worker that left in good order has
            # made may have been handed on, and stays.
            kill_children(self._numbers, _CLEANUP_S * any(each.status for each in ended))
            self._link.send(ended)
