"""The process that enforces `max_memory` and `timeout_s` on a Ray node, while workers need it.

Ray can only say that a worker died. So the guard freezes it, leaves the reason with Ray's head,
and then kills it.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import ray

from tidegate._os import descriptors, processes, procfs
from tidegate.debugging.wording import describe_timeout
from tidegate.limits import timeouts
from tidegate.limits.guard import MemoryGuard, over_limit_message, signal_tree
from tidegate.on_ray.guard import reports
from tidegate.on_ray.guard.status import MAX_STATUS_BYTES, Status
from tidegate.on_ray.kv import KeyValueStore

_LINGER_S = 2.0
_USAGE_EVERY_S = 2.0


class _Worker:
    def __init__(self, link: socket.socket, pid: int) -> None:
        self.link, self.pid, self.status = link, pid, Status()
        self.is_timed = False


class _Guard:
    def __init__(self, listener: socket.socket, kv: KeyValueStore, node_id: str) -> None:
        self._listener, self._kv, self._node_id = listener, kv, node_id
        self._memory, self._watchdog = MemoryGuard(), timeouts.Watchdog()
        self._workers: dict[int, _Worker] = {}
        self._reporter = ThreadPoolExecutor(1)
        self._reported = self._reporter.submit(reports.forget_stale_usage, kv)
        self._poller = descriptors.Epoll()
        self._poller.register(listener, select.EPOLLIN)

    def serve(self) -> None:
        needed_at = report_at = now = time.monotonic()
        while now < needed_at + _LINGER_S:
            wake_at = min(self._memory.next_check, self._watchdog.next_check, report_at)
            for fd, _ in self._poller.poll(max(0.0, wake_at - time.monotonic())):
                if fd in self._workers:
                    self._listen(self._workers[fd])
                else:
                    self._accept()
            now = time.monotonic()
            needed_at = now if self._workers else needed_at
            if now >= self._memory.next_check:
                for pid, used_bytes in list(self._memory.check(now)):
                    self._stop(pid, used_bytes)
            if now >= self._watchdog.next_check:
                for pid, stack in self._watchdog.check(now):
                    self._time_out(pid, stack)
            if now >= report_at:
                report_at = now + _USAGE_EVERY_S
                self._report_usage()
        self._listener.close()
        with contextlib.suppress(Exception):  # Ray's head may have gone before us.
            self._kv.delete("usage", self._node_id)

    def _accept(self) -> None:
        link, _ = self._listener.accept()
        pid, uid = descriptors.peer_of(link)
        if uid != os.geteuid():
            link.close()
            return
        link.setblocking(False)
        self._workers[link.fileno()] = _Worker(link, pid)
        self._poller.register(link, select.EPOLLIN)
        with contextlib.suppress(OSError):
            link.send(b"!")

    def _listen(self, worker: _Worker) -> None:
        limit_bytes = worker.status.limit_bytes
        try:
            while True:
                data = worker.link.recv(MAX_STATUS_BYTES)
                worker.status = msgspec.msgpack.decode(data, type=Status)
        except BlockingIOError:
            if worker.status.limit_bytes != limit_bytes:
                self._memory.watch(worker.pid, worker.status.limit_bytes)
            if worker.status.deadline_fd >= 0 and not worker.is_timed:
                worker.is_timed = True
                with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has died.
                    path = procfs.descriptor_path(worker.status.deadline_fd, worker.pid)
                    self._watchdog.watch(worker.pid, os.open(path, os.O_RDWR))
        except (OSError, msgspec.DecodeError):  # Its end reads as an empty message.
            self._forget(worker)

    def _forget(self, worker: _Worker) -> None:
        self._memory.forget(worker.pid)
        self._watchdog.forget(worker.pid)
        self._workers.pop(worker.link.fileno(), None)
        worker.link.close()

    def _freeze(self, pid: int) -> Status:
        """Stop a worker and all below it, and return its last word."""
        signal_tree(pid, signal.SIGSTOP)
        worker = next((worker for worker in self._workers.values() if worker.pid == pid), None)
        if worker is None:
            return Status()
        self._listen(worker)
        return worker.status

    def _stop(self, pid: int, used_bytes: int) -> None:
        status = self._freeze(pid)
        if status.limit_bytes is None:  # Its task has ended just now.
            signal_tree(pid, signal.SIGCONT)
            return
        text = over_limit_message(status.who, pid, used_bytes, status.limit_bytes, status.during)
        self._kill(pid, status, text, is_timeout=False)

    def _time_out(self, pid: int, stack: str) -> None:
        status = self._freeze(pid)
        text = describe_timeout(status.who, pid, status.timeout_s or 0, stack)
        self._kill(pid, status, text, is_timeout=True)

    def _kill(self, pid: int, status: Status, text: str, is_timeout: bool) -> None:
        self._memory.forget(pid)
        self._watchdog.forget(pid)

        def record_and_kill() -> None:
            try:
                reports.record_kill(self._kv, status, text, is_timeout)
            finally:
                signal_tree(pid, signal.SIGKILL)
            reports.forget_old_kills(self._kv)

        # A head that is slow or gone must not hold up the checks.
        threading.Thread(target=record_and_kill, daemon=True).start()

    def _report_usage(self) -> None:
        used = self._memory.usage()
        report = {
            worker.status.actor_id: (used[worker.pid], worker.status.limit_bytes)
            for worker in self._workers.values()
            if worker.status.actor_id and worker.pid in used
        }
        if self._reported.done():
            self._reported = self._reporter.submit(
                reports.record_usage, self._kv, self._node_id, report
            )


def main(listener_fd: int, ray_address: str, node_id: str) -> None:
    processes.set_process_name("tidegate-guard")
    client = ray._raylet.GcsClient(ray_address)
    _Guard(socket.socket(fileno=listener_fd), KeyValueStore(client), node_id).serve()
    os._exit(0)
