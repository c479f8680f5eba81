"""A future of its own module, so that only programs that use one import `concurrent.futures`."""

from __future__ import annotations

import concurrent.futures
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from tidegate import _doubts

Lend = Callable[[threading.Event, float | None], bool]
"""Waits as the event's own `wait` does, and lends out the task's CPU meanwhile."""


_STEP_S = 0.05


def wait_lending(
    event: threading.Event, timeout_s: float | None, wait: Callable[[float], object]
) -> bool:
    """A `Lend` that is made of short calls of an engine's `wait`, on what the event stands for."""
    deadline = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
    while not event.wait(0.001) and (left_s := deadline - time.monotonic()) > 0:
        wait(min(left_s, _STEP_S))
    return event.is_set()


class LendingFuture(concurrent.futures.Future[Any]):
    """A task that waits for it lends out its CPU: in `result`, `wait` or `as_completed`."""

    def __init__(self, lend: Lend | None) -> None:
        """None is for a process that has no CPU to lend."""
        super().__init__()
        self._lends = lend is not None
        if lend is not None:
            self._waiters = _Waiters(lend)

    def result(self, timeout: float | None = None) -> Any:
        try:
            if _doubts.is_pacing:
                _doubts.before_wait((self,))
            return super().result(self._wait(timeout))
        finally:
            del self  # As in the base class: an error's traceback must not keep its future.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return super().exception(self._wait(timeout))

    def _wait(self, timeout: float | None) -> float | None:
        if not self._lends or self.done():
            return timeout
        concurrent.futures.wait([self], timeout)
        return 0


class _Waiters(list[Any]):
    """`wait` and `as_completed` add a waiter to each future, and then wait for its event."""

    def __init__(self, lend: Lend) -> None:
        self._lend = lend

    def append(self, waiter: Any) -> None:
        if type(waiter.event) is threading.Event:
            waiter.event = _LendingEvent(waiter.event, self._lend)
        super().append(waiter)


class _LendingEvent:
    def __init__(self, event: threading.Event, lend: Lend) -> None:
        self.set, self.clear, self.is_set = event.set, event.clear, event.is_set
        self._event, self._lend = event, lend

    def wait(self, timeout: float | None = None) -> bool:
        return self.is_set() or self._lend(self._event, timeout)
