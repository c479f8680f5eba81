"""The time by which workers' silence is measured."""

from __future__ import annotations

import time

_MAX_STEP_S = 0.25


class WakingClock:
    """Runs only while it is being read.

    When the whole machine is paused or the job is suspended, the driver stands still too. Workers
    could say nothing in that time, and it is not held against them.
    """

    def __init__(self) -> None:
        self._read_at, self._now = time.monotonic(), 1.0

    def now(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._now += min(self._read_at - before, _MAX_STEP_S)
        return self._now
