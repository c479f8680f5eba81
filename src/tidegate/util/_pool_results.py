"""What a Pool's methods return. The runner's thread fills them in."""

from __future__ import annotations

import builtins
import itertools
import multiprocessing.pool
import sys
import threading
from collections import deque
from collections.abc import Callable
from multiprocessing import TimeoutError
from typing import Any, Self

from tidegate import _doubts
from tidegate._cpu_release import Lend
from tidegate.jobs.gathering import Gathering, Outcome

Callback = Callable[[Any], object] | None


class AsyncResult(multiprocessing.pool.AsyncResult[Any]):
    """Of `apply_async` if `count` is None, or else of a map of so many calls or chunks."""

    def __init__(
        self,
        pool: object,
        wait: Lend,
        count: int | None,
        is_chunked: bool,
        callback: Callback,
        error_callback: Callback,
    ) -> None:
        self._pool: object = pool  # Keeps it from being collected, and so closed.
        self._wait, self._is_map, self._is_chunked = wait, count is not None, is_chunked
        self._callbacks = callback, error_callback
        self._left = 1 if count is None else count
        self._value: Any = [None] * self._left
        self._error: tuple[int, BaseException] | None = None
        self._event, self._lock = threading.Event(), threading.Lock()
        if not self._left:
            self._event.set()

    def ready(self) -> bool:
        return self._event.is_set()

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError(f"{self!r} not ready")
        return self._error is None

    def wait(self, timeout: float | None = None) -> None:
        self._wait(self._event, timeout)

    def get(self, timeout: float | None = None) -> Any:
        if _doubts.is_pacing:
            _doubts.before_wait((self,))
        if not self._wait(self._event, timeout):
            raise TimeoutError
        if self._error is not None:
            raise self._error[1]
        return self._value

    def take(self, place: int, count: int, outcome: Outcome) -> bool:
        """Return whether that was the last. A map that has failed waits for its other calls."""
        (values, error), place = outcome, place if self._is_map else 0
        with self._lock:
            if self._left <= 0:
                return False
            if error is None:
                self._value[place : place + count] = values
            elif self._error is None or place < self._error[0]:
                self._error = place, error
            self._left -= count
            if self._left:
                return False
        self._finish()
        return True

    def end(self, error: BaseException) -> None:
        with self._lock:
            left, self._left = self._left, 0
        if left:
            self._error = self._error or (0, error)
            self._finish()

    def _finish(self) -> None:
        (callback, error_callback), self._pool = self._callbacks, None
        try:
            if self._error is None:
                if self._is_chunked:
                    self._value = [each for chunk in self._value for each in chunk]
                self._value = self._value if self._is_map else self._value[0]
                if callback is not None:
                    callback(self._value)
            elif error_callback is not None:
                error_callback(self._error[1])
        except Exception:  # It would hang the standard pool.
            sys.excepthook(*sys.exc_info())
        finally:
            self._event.set()


class IMapIterator(multiprocessing.pool.IMapIterator):  # type: ignore[type-arg]
    def __init__(self, pool: object, wait: Lend, is_ordered: bool, is_chunked: bool) -> None:
        self._pool: object = pool
        self._gathering, self._is_chunked = Gathering(wait, is_ordered), is_chunked
        self._values: deque[Any] = deque()

    def __iter__(self) -> Self:
        return self

    def next(self, timeout: float | None = None) -> Any:
        while True:
            try:
                return self._values.popleft()
            except IndexError:
                pass
            try:
                outcome = self._gathering.next(timeout)
            except builtins.TimeoutError:
                raise TimeoutError from None
            if outcome is None:
                raise StopIteration
            if outcome[1] is not None:
                raise outcome[1]
            self._values += itertools.chain(*outcome[0]) if self._is_chunked else outcome[0]

    __next__ = next

    def take(self, place: int, count: int, outcome: Outcome) -> bool:
        return self._let_go_if(self._gathering.take(place, count, outcome))

    def set_count(self, count: int) -> bool:
        return self._let_go_if(self._gathering.set_count(count))

    def end(self, error: BaseException) -> None:
        self._gathering.end(error)
        self._pool = None

    def _let_go_if(self, is_over: bool) -> bool:
        self._pool = None if is_over else self._pool
        return is_over
