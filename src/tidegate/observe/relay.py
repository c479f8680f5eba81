"""Watches Ray from a child process, since Ray ends any process whose cluster has gone."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection, Pipe
from typing import Any, cast

from tidegate.api import lifecycle
from tidegate.engine.protocol import Engine

_TIMEOUT_S, _PROBE_EVERY_S = 60.0, 1.0

_spare: list[_Relay] = []
"""One that has found no cluster. It has imported Ray, and so is kept for the next try."""


def watch(engine: str | None, address: str) -> Engine:
    """Return an engine that only looks, and whose cluster's end this process outlives."""
    if lifecycle.engine_name(engine) != "ray":
        return cast(Engine, lifecycle.engine_module(engine).watch(address))
    relay = _spare.pop() if _spare else _Relay()
    try:
        relay.snapshot_lag_s = relay.call("watch", address)
        relay.head_address = relay.call("context").address
    except Exception:
        _spare.extend([relay] * relay.is_running())
        raise
    return cast(Engine, relay)


class _Relay:
    """Has each of the engine's methods, as far as its arguments and result can be pickled."""

    name, snapshot_lag_s, head_address = "ray", 0.0, ""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._connection, theirs = Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )

    def __getattr__(self, method: str) -> Any:
        return lambda *args: self.call(method, *args)

    def call(self, method: str, *args: object) -> Any:
        with self._lock:
            try:
                self._connection.send((method, args))
                self._await_answer()
                result, error = self._connection.recv()
            except (EOFError, OSError):
                self.shutdown()
                raise ConnectionError("The Ray cluster has gone, or does not answer.") from None
        if error is not None:
            raise ConnectionError(error)
        return result

    def _await_answer(self) -> None:
        """A call that Ray's head has died in the middle of would take a minute to fail."""
        deadline = time.monotonic() + _TIMEOUT_S
        while not self._connection.poll(_PROBE_EVERY_S):
            if time.monotonic() > deadline:
                raise TimeoutError
            if self.head_address:
                host, _, port = self.head_address.rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), _TIMEOUT_S).close()

    def is_running(self) -> bool:
        return self._child.poll() is None

    def shutdown(self) -> None:
        self._child.kill()
        self._child.wait()


def _serve(connection: Connection) -> None:
    watcher: Any = None
    while True:
        method, args = connection.recv()
        try:
            if method == "watch":
                watcher = lifecycle.engine_module("ray").watch(*args)
            result = (
                watcher.snapshot_lag_s if method == "watch" else getattr(watcher, method)(*args)
            )
        except Exception as error:
            connection.send((None, str(error)))
        else:
            connection.send((result, None))


def _end_with_parent(fd: int) -> None:
    poller = select.poll()
    poller.register(fd, select.POLLHUP)
    poller.poll()
    os._exit(0)  # Ray's exit handlers may wait for a head that has gone.


if __name__ == "__main__":
    guard = threading.Thread(target=_end_with_parent, args=(int(sys.argv[1]),))
    guard.start()
    with contextlib.suppress(EOFError, OSError):
        _serve(Connection(os.dup(int(sys.argv[1]))))
