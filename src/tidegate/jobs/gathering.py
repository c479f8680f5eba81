"""Puts the results of a map in order, for a reader on another thread."""

from __future__ import annotations

import threading
from collections import deque
from typing import Any

from tidegate._cpu_release import Lend

Outcome = tuple[list[Any], BaseException | None]
"""Some results in a row, or an error in the place of one."""


class Gathering:
    def __init__(self, wait: Lend, is_ordered: bool = True) -> None:
        self._wait, self._is_ordered = wait, is_ordered
        self._ready: deque[Outcome] = deque()
        self._early: dict[int, tuple[int, Outcome]] = {}
        self._count: int | None = None
        self._next = self._taken = 0
        self.is_over = False
        self._changed, self._lock = threading.Event(), threading.Lock()

    def next(self, timeout_s: float | None) -> Outcome | None:
        """Return None at the end. Raise TimeoutError if nothing comes in time."""
        while True:
            with self._lock:
                if self._ready:
                    return self._ready.popleft()
                if self.is_over:
                    return None
                self._changed.clear()
            if not self._wait(self._changed, timeout_s):
                raise TimeoutError

    def take(self, place: int, count: int, outcome: Outcome) -> bool:
        """Take what so many calls have given. Return whether they were the last."""
        with self._lock:
            if self.is_over:
                return False
            self._early[place if self._is_ordered else self._taken] = count, outcome
            self._taken += count
            while self._next in self._early:
                count, outcome = self._early.pop(self._next)
                self._next += count
                self._ready.append(outcome)
            return self._announce()

    def set_count(self, count: int) -> bool:
        with self._lock:
            self._count = count
            return self._announce()

    def end(self, error: BaseException) -> None:
        with self._lock:
            if not self.is_over:
                self._ready.append(([], error))
                self._count = self._taken
                self._announce()

    def _announce(self) -> bool:
        self.is_over |= self._taken == self._count
        if (self._ready or self.is_over) and not self._changed.is_set():
            self._changed.set()
        return self.is_over
