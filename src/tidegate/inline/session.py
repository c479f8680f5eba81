"""What all parts of one engine share: one lock, one way to wait, and who is running."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from os import urandom  # By name, so that a test's patch of it does not reach our ids.
from typing import Any

from tidegate.exceptions import ENDED_SESSION, RaySystemError
from tidegate.usercode import settings

_JOIN_TIMEOUT_S = 1.0

LastStep = Callable[[], object]
"""It is taken once its thread counts as idle, so that the work which it lets start goes there."""
Work = Callable[[], LastStep | None]
Inbox = queue.SimpleQueue[Work | None]

running: contextvars.ContextVar[Any] = contextvars.ContextVar("running", default=None)
"""The `Call` whose code this is."""


def new_id() -> str:
    return urandom(16).hex()


def _let_interrupt_land() -> None:
    """Python raises a pending interrupt as a function begins."""


def _interrupt(thread_id: int) -> None:
    """Raise KeyboardInterrupt in a thread at its next bytecode."""
    for _ in range(1000):  # A thread that is starting has its parent's id, in C.
        if all(each.ident is not None for each in threading.enumerate()):
            break
        time.sleep(0.001)
    send, me = ctypes.pythonapi.PyThreadState_SetAsyncExc, ctypes.c_ulong(threading.get_ident())
    with contextlib.suppress(InterruptedError):
        send(ctypes.c_ulong(thread_id), ctypes.py_object(KeyboardInterrupt))
        # Under a tracer, such as coverage.py or a debugger, all threads spin until some thread has
        # taken an interrupt, and the other may be blocked. So this one takes one of its own.
        if sys.version_info < (3, 12):
            send(me, ctypes.py_object(InterruptedError))
            _let_interrupt_land()


class _Lock(threading.Condition):
    """Interrupts are sent only by its holder, and none lands on a thread that holds it."""

    def __init__(self) -> None:
        self._plain = threading.RLock()
        super().__init__(self._plain)

    def __enter__(self) -> bool:
        with self._plain:  # Written in C, so it is let go wherever the interrupt lands.
            _let_interrupt_land()
            return self._plain.acquire()


class Session:
    def __init__(self) -> None:
        self.lock = _Lock()
        """It guards all of the engine's state, and is notified of each change."""
        self.has_ended = False
        self.pickled: dict[str, Any] = {}
        """References and handles that were pickled by hand. They live as long as the session."""
        self._idle: dict[bool, list[Inbox]] = {False: [], True: []}
        """By whether they are for tasks."""
        self._threads: list[threading.Thread] = []
        self._waiters: dict[int, bool] = {}
        """The threads that are in `wait`, and whether each is interrupted."""
        self._due: deque[Callable[[], object]] = deque()

    def check(self) -> None:
        if self.has_ended:
            raise RaySystemError(ENDED_SESSION)

    def wait(self, is_ready: Callable[[], object], timeout_s: float | None = None) -> bool:
        """A task that waits lends its CPUs to others meanwhile."""
        with self.lock:
            self.check()
            if is_ready() or timeout_s == 0:
                return bool(is_ready())
            call, me = running.get(), threading.get_ident()
            lease, self._waiters[me] = call and call.lease, False
            if lease:
                lease.lend(1)
            try:
                self.lock.wait_for(
                    lambda: is_ready() or self.has_ended or self._waiters[me],
                    timeout_s and min(timeout_s, threading.TIMEOUT_MAX),
                )
            finally:
                is_interrupted = self._waiters.pop(me)
                if lease:
                    lease.lend(-1)
            if is_interrupted:
                raise KeyboardInterrupt
            self.check()
            return bool(is_ready())

    def interrupt(self, thread_id: int) -> None:
        """Call this with the lock held."""
        if thread_id in self._waiters:
            self._waiters[thread_id] = True
            self.lock.notify_all()
        else:
            _interrupt(thread_id)

    def tell(self, listeners: Iterable[Callable[[], object]]) -> None:
        """Call these with the lock held, in one loop: a failure may pass down a long chain."""
        is_nested = bool(self._due)
        self._due.extend(listeners)
        while self._due and not is_nested:
            try:
                self._due[0]()
            except BaseException:
                self._due.clear()
                raise
            self._due.popleft()

    def spawn(self, work: Work, given: dict[str, Any] | None = None, is_task: bool = False) -> None:
        """Tasks reuse threads of their own, so that a map builds its class once in each.

        `given` has the settings of the thread that `work` is for.
        """

        def begin() -> LastStep | None:
            settings.set_for_this_thread(given or {})
            return work()

        with self.lock:
            if idle := self._idle[is_task]:
                return idle.pop().put(begin)
            inbox: Inbox = queue.SimpleQueue()
            inbox.put(begin)
            thread = threading.Thread(target=self._serve, args=(inbox, idle), daemon=True)
            thread.name = "tidegate-inline"
            self._threads.append(thread)
            thread.start()

    def _serve(self, inbox: Inbox, idle: list[Inbox]) -> None:
        while work := inbox.get():
            last_step = contextvars.Context().run(work)
            with self.lock:
                if self.has_ended:
                    return
                idle.append(inbox)
                if last_step is not None:
                    last_step()
            del work, last_step

    def end(self) -> None:
        """A call that is stuck in C, as in a long sleep, ends when that returns."""
        with self.lock:
            self.has_ended = True
            self.pickled.clear()
            for inbox in self._idle[False] + self._idle[True]:
                inbox.put(None)
            self.lock.notify_all()
        deadline = time.monotonic() + _JOIN_TIMEOUT_S
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
