"""`rate_limit` and `retry_backoff_s`: when a call may start."""

from __future__ import annotations

import heapq
import math
import re
import time
from typing import TYPE_CHECKING, Any

from tidegate import _backoff
from tidegate.jobs.journal import SLACK_S, turn_after

if TYPE_CHECKING:
    from tidegate.jobs.calls import Call

_PERIODS_S = {"s": 1.0, "min": 60.0, "h": 3600.0}


def interval_s(rate_limit: Any) -> float:
    is_text = isinstance(rate_limit, str)
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*/\s*(s|min|h)\s*", rate_limit) if is_text else None
    if not found or not float(found[1]):
        raise ValueError(
            f'rate_limit must be a number above 0 and a unit, as in "100/s", "500/min" or '
            f'"1000/h", not {rate_limit!r}.'
        )
    return (_PERIODS_S[found[2]] + SLACK_S) / float(found[1])


class Pacing:
    """Only a runner's thread uses it."""

    def __init__(self, interval_s: float = 0.0, backoff_s: float = 0.0) -> None:
        self.interval_s, self._backoff_s = interval_s, backoff_s
        self._next_at = -math.inf
        self._paused: list[tuple[float, int, Call]] = []

    @property
    def has_paused(self) -> bool:
        return bool(self._paused)

    def take_turn(self) -> bool:
        if time.monotonic() < self._next_at:
            return False
        self._next_at = turn_after(self._next_at, self.interval_s)
        return True

    def pause(self, call: Call, least_s: float) -> None:
        salt = call.index, time.monotonic()
        pause_s = _backoff.pause_s(self._backoff_s, call.retries, salt, least_s)
        call.batch = None
        heapq.heappush(self._paused, (time.monotonic() + pause_s, call.index, call))

    def take_due(self, is_all: bool = False) -> list[Call]:
        due, now = [], math.inf if is_all else time.monotonic()
        while self._paused and self._paused[0][0] <= now:
            due.append(heapq.heappop(self._paused)[2])
        return due

    def wait_s(self, most_s: float) -> float:
        """Return how soon something may start that cannot now."""
        now = time.monotonic()
        turn_s = self._next_at - now if self._next_at > now - SLACK_S else most_s
        return max(0.001, min(most_s, turn_s, *(at - now for at, *_ in self._paused[:1])))
