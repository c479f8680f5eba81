"""What one use of Ray, from `init` to `shutdown`, shares with its references and handles."""

from __future__ import annotations

import concurrent.futures
import os

import ray

from tidegate.exceptions import ENDED_SESSION, RaySystemError
from tidegate.on_ray.dropped import Notifier

_FORKED = (
    "Ray cannot be used in a process that was forked from one that uses it. Make the call in the "
    "parent, or in a thread; for a DataLoader, give num_workers=0."
)


class Session:
    __slots__ = ("_last_seen", "_pid", "dropped", "ended", "last_dependent")

    def __init__(self) -> None:
        self.ended, self._pid = False, os.getpid()
        self.dropped = Notifier()
        self.last_dependent: object = None
        """A new object after each call that has references as arguments."""
        self._last_seen: object = None

    def check(self) -> None:
        if self.ended or not ray.is_initialized():
            raise RaySystemError(ENDED_SESSION if os.getpid() == self._pid else _FORKED)

    def end(self) -> None:
        self.ended = True
        self.dropped.close()

    def wait_until_calls_are_seen(self) -> None:
        """Ray 2.61 aborts the process if a call with references as arguments is cancelled before
        Ray's own thread has seen it. That thread works in order, and also completes futures."""
        last = self.last_dependent
        if last is not self._last_seen:
            concurrent.futures.wait([ray.put(None).future()], timeout=1)
            self._last_seen = last  # Only now, or another thread would not wait.
