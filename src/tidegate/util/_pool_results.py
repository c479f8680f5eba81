"""What a Pool's methods return. The runner's thread fills them in."""

from __future__ import annotations

import multiprocessing.pool
import sys
import threading
from collections import deque
from collections.abc import Callable
from multiprocessing import TimeoutError
from typing import Any, Self

from tidegate import _doubts
from tidegate._cpu_release import Lend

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

    def take(self, place: int, value: Any, error: BaseException | None) -> bool:
        """Return whether that was the last. A map that has failed waits for its other calls."""
        with self._lock:
            if self._left <= 0:
                return False
            if error is None:
                self._value[place] = value
            elif self._error is None or place < self._error[0]:
                self._error = place, error
            self._left -= 1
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
        self._wait, self._is_ordered, self._is_chunked = wait, is_ordered, is_chunked
        self._ready: deque[tuple[Any, BaseException | None]] = deque()
        self._early: dict[int, tuple[Any, BaseException | None]] = {}
        self._count: int | None = None
        self._next = self.taken = 0
        self.is_over = False
        self._changed, self._lock = threading.Event(), threading.Lock()

    def __iter__(self) -> Self:
        return self

    def next(self, timeout: float | None = None) -> Any:
        while True:
            with self._lock:
                if self._ready:
                    value, error = self._ready.popleft()
                    break
                if self.is_over:
                    raise StopIteration
                self._changed.clear()
            if not self._wait(self._changed, timeout):
                raise TimeoutError
        if error is not None:
            raise error
        return value

    __next__ = next

    def take(self, place: int, value: Any, error: BaseException | None) -> bool:
        with self._lock:
            if self.is_over:
                return False
            self._early[place if self._is_ordered else self.taken] = value, error
            self.taken += 1
            while self._next in self._early:
                value, error = self._early.pop(self._next)
                self._next += 1
                values = value if self._is_chunked and error is None else (value,)
                self._ready += [(each, error) for each in values]
            return self._announce()

    def set_count(self, count: int) -> bool:
        with self._lock:
            self._count = count
            return self._announce()

    def end(self, error: BaseException) -> None:
        with self._lock:
            if not self.is_over:
                self._ready.append((None, error))
                self._count = self.taken
                self._announce()

    def _announce(self) -> bool:
        if self.taken == self._count:
            self.is_over, self._pool = True, None
        if (self._ready or self.is_over) and not self._changed.is_set():
            self._changed.set()
        return self.is_over
