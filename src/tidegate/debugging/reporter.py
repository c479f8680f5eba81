"""A thread that passes on what changes often: progress bars and metrics. It starts on first use."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable

TICK_S = 0.1

_duties: dict[Callable[[], bool], None] = {}
_running = threading.Lock()


def keep_calling(duty: Callable[[], bool]) -> None:
    """Have `duty` called at each tick until it returns False. Finalizers may use this too."""
    _duties[duty] = None
    _start()


def _start() -> None:
    if _duties and _running.acquire(blocking=False):
        try:
            threading.Thread(target=_run, name="tidegate-reporter", daemon=True).start()
        except RuntimeError:  # The interpreter is ending.
            _running.release()


def _run() -> None:
    while _duties:
        time.sleep(TICK_S)
        for duty in list(_duties):
            _duties.pop(duty, None)  # First, so that a request that comes meanwhile stands.
            with contextlib.suppress(Exception):  # The session has ended.
                if duty():
                    _duties[duty] = None
    _running.release()
    _start()


def _after_fork() -> None:
    global _running
    _running = threading.Lock()
    _duties.clear()


os.register_at_fork(after_in_child=_after_fork)
