"""How a limited worker tells its node's guard what it runs."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import subprocess
import sys
import threading

import msgspec
import ray

from tidegate._locks import RLock
from tidegate._os import descriptors, processes
from tidegate.exceptions import RaySystemError
from tidegate.on_ray.guard.status import MAX_NAMED_CALLS, Status

_START_TIMEOUT_S = 60.0


class GuardLink:
    """This process's link to the guard, which it starts, and starts again, if there is none."""

    def __init__(self) -> None:
        context = ray.get_runtime_context()
        self._node = context.gcs_address, context.get_node_id()
        self._lock = RLock()
        self._status = Status()
        self._running: dict[str, str] = {}
        self._link = self._connect()
        os.register_at_fork(after_in_child=lambda: self._link.close())
        threading.Thread(target=self._keep_linked, name="tidegate-guard", daemon=True).start()

    def limit(
        self, limit_bytes: int | None, who: str = "", actor_id: str = "", leftover_bytes: int = 0
    ) -> None:
        with self._lock:
            self._status = Status(limit_bytes, who, actor_id, leftover_bytes=leftover_bytes)
            self._running.clear()
            self._tell()

    def time(self, timeout_s: float, deadline_fd: int, who: str) -> None:
        """Call this between `limit` and `begin`."""
        with self._lock:
            self._status.timeout_s, self._status.deadline_fd = timeout_s, deadline_fd
            self._status.who = who

    def begin(self, method: str) -> str:
        task_id: str = ray.get_runtime_context().get_task_id()
        with self._lock:
            self._running[task_id] = method
            self._tell()
        return task_id

    def end(self, task_id: str) -> None:
        with self._lock:
            self._running.pop(task_id, None)
            self._tell()

    def _tell(self) -> None:
        self._status.task_ids = list(self._running)[-MAX_NAMED_CALLS:]
        self._status.during = next(reversed(self._running.values()), "")
        with contextlib.suppress(OSError):  # The next guard is told when it has started.
            self._link.send(msgspec.msgpack.encode(self._status))

    def _keep_linked(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                self._link.recv(1)
            with self._lock:
                self._link.close()
                try:
                    self._link = self._connect()
                except (OSError, RaySystemError) as error:
                    print(f"{error} This worker stops, since it has a limit.", file=sys.stderr)
                    os._exit(1)
                self._tell()

    def _connect(self) -> socket.socket:
        address = f"\0tidegate-guard-{os.geteuid()}-{self._node[1]}"
        for _ in range(5):  # One that has just lost its last worker may leave as we come.
            self._start_guard(address)
            link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            link.settimeout(_START_TIMEOUT_S)
            with contextlib.suppress(ConnectionError):
                link.connect(address)
                if descriptors.peer_of(link)[1] == os.geteuid() and link.recv(1):
                    link.settimeout(None)
                    processes.adopt_orphans()  # All that we start then stays below us, and counts.
                    return link
            link.close()
        raise RaySystemError(
            "The guard for max_memory and timeout_s does not start. Its error is printed above."
        )

    def _start_guard(self, address: str) -> None:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            try:
                listener.bind(address)
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    return
                raise
            listener.listen(4096)
            processes.adopt_orphans(False)  # It must not become ours when it detaches.
            program = (
                f"import os, sys; os.fork() and os._exit(0); sys.path[:] = {sys.path!r}; "
                f"from tidegate.on_ray.guard.process import main; "
                f"main({listener.fileno()}, *{self._node!r})"
            )
            subprocess.run(
                [sys.executable, "-c", program],
                stdin=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,
                check=True,
            )
