"""What all parts of one engine share: one lock, one way to wait, and who is running."""

from __future__ import annotations

import contextvars
import ctypes
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from tidegate.exceptions import ENDED_SESSION, RaySystemError

_JOIN_TIMEOUT_S = 1.0

running: contextvars.ContextVar[Any] = contextvars.ContextVar("running", default=None)
"""The `Call` whose code this is."""


def new_id() -> str:
    return os.urandom(16).hex()


def interrupt(thread_id: int, error: type[BaseException] | None) -> None:
    """Raise `error` in a thread at its next bytecode, or with None, take that back."""
    raised = ctypes.py_object(error) if error else None
    for _ in range(1000 if error else 0):  # A thread that is starting has its parent's id, in C.
        if all(each.ident is not None for each in threading.enumerate()):
            break
        time.sleep(0.001)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), raised)


class Session:
    def __init__(self) -> None:
        self.lock = threading.Condition()
        """It guards all of the engine's state, and is notified of each change."""
        self.has_ended = False
        self.pickled: dict[str, Any] = {}
        """References and handles that were pickled by hand. They live as long as the session."""
        self._idle: list[queue.SimpleQueue[Callable[[], object] | None]] = []
        self._threads: list[threading.Thread] = []

    def check(self) -> None:
        if self.has_ended:
            raise RaySystemError(ENDED_SESSION)

    def wait(self, is_ready: Callable[[], object], timeout_s: float | None = None) -> bool:
        """A task that waits lends its CPUs to others meanwhile."""
        with self.lock:
            self.check()
            if is_ready() or timeout_s == 0:
                return bool(is_ready())
            call = running.get()
            lease = call and call.lease
            if lease:
                lease.lend(1)
            try:
                self.lock.wait_for(
                    lambda: is_ready() or self.has_ended or (call and call.is_interrupted),
                    timeout_s and min(timeout_s, threading.TIMEOUT_MAX),
                )
            finally:
                if lease:
                    lease.lend(-1)
            if call and call.is_interrupted:
                call.is_interrupted = False
                raise KeyboardInterrupt
            self.check()
            return bool(is_ready())

    def spawn(self, work: Callable[[], object]) -> None:
        """Threads are used again, as workers are, so that a map builds its class once in each."""
        with self.lock:
            if self._idle:
                return self._idle.pop().put(work)
            inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
            inbox.put(work)
            thread = threading.Thread(target=self._serve, args=(inbox,), name="tidegate-inline")
            thread.daemon = True
            self._threads.append(thread)
            thread.start()

    def _serve(self, inbox: queue.SimpleQueue[Callable[[], object] | None]) -> None:
        while work := inbox.get():
            contextvars.Context().run(work)
            del work
            with self.lock:
                if self.has_ended:
                    return
                self._idle.append(inbox)

    def end(self) -> None:
        """A call that is stuck in C, as in a long sleep, ends when that returns."""
        with self.lock:
            self.has_ended = True
            self.pickled.clear()
            for inbox in self._idle:
                inbox.put(None)
            self.lock.notify_all()
        deadline = time.monotonic() + _JOIN_TIMEOUT_S
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
