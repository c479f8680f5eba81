"""After a restart, Ray sends a caller's unanswered calls again in any order. This restores it.

A call that comes too early is sent back, as an error that Ray retries. A missing one may never
come, as when it was cancelled, so the wait ends once Ray's longest pause before a retry is over.
"""

from __future__ import annotations

import bisect
import time

_PATIENCE_S = 6.0
_PAUSE_S = 0.05


class TooEarly(Exception):
    """An earlier call of the same caller has yet to run."""


class Line:
    """One caller's calls."""

    def __init__(self, expected: int) -> None:
        self._expected: int | None = expected
        """None once we have waited in vain: by then, all that Ray held back has come."""
        self._sent_back: list[int] = []
        self._since_last_run: dict[int, tuple[float, float]] = {}
        """When each was first and last sent back."""

    def admit(self, number: int) -> None:
        now, seen, waiting = time.monotonic(), self._since_last_run, self._sent_back
        first, last = seen.get(number, (now, now))
        if last - first > _PATIENCE_S:
            self._expected, waiting[:] = None, sorted(seen)
        at = bisect.bisect_left(waiting, number)
        is_known = waiting[at : at + 1] == [number]
        if at or (self._expected is not None and number > self._expected):
            if number in seen and number == next(iter(seen)):
                time.sleep(_PAUSE_S)
            seen[number] = first, now
            waiting[at : at + is_known] = [number]
            raise TooEarly
        del waiting[:is_known]
        seen.clear()
        if number == self._expected:
            self._expected += 1
