"""After a restart, Ray sends a caller's unanswered calls again in any order. This restores it.

A call that comes too early is kept, and answered with an error that Ray retries. It runs as soon as
a later one needs that, and its outcome then waits for its retry. A missing call may never come, as
when it was cancelled, so the wait for it ends once Ray's longest pause before a retry is over.
"""

from __future__ import annotations

import heapq
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_PATIENCE_S = 6.0
_PAUSE_S = 0.1


class TooEarly(Exception):
    """An earlier call of the same caller has yet to come."""


class Line:
    """One caller's calls."""

    def __init__(self, first: int) -> None:
        self._missing: float = first
        """The first that has not come. After one wait in vain, all that Ray held back has come."""
        self._kept: dict[int, Callable[[], Any]] = {}
        self._order: list[int] = []
        self._outcomes: dict[int, Future[Any]] = {}
        self._sent_back: dict[int, tuple[float, float]] = {}
        """When each first and last was, for want of the same call."""

    def run(self, number: int, call: Callable[[], Any]) -> Any:
        if number not in self._outcomes:
            if number not in self._kept:
                self._kept[number] = call
                heapq.heappush(self._order, number)
            self._check_turn(number)
            while self._order and self._order[0] <= number:
                outcome = self._outcomes[turn := heapq.heappop(self._order)] = Future()
                try:
                    outcome.set_result(self._kept.pop(turn)())
                except Exception as error:
                    outcome.set_exception(error)
        return self._outcomes.pop(number).result()

    def _check_turn(self, number: int) -> None:
        now, sent_back = time.monotonic(), self._sent_back
        while self._missing in self._kept:
            self._missing += 1
            sent_back.clear()
        first, last = sent_back.get(number, (now, now))
        if last - first > _PATIENCE_S:
            self._missing = float("inf")
        if number > self._missing:
            if number in sent_back and number == next(iter(sent_back)):
                time.sleep(_PAUSE_S)
            sent_back[number] = first, now
            raise TooEarly
