"""Keeps what finished tasks leave in a limited worker from counting against the next.

After each task, garbage is collected if much is left. If much is left even then, the worker exits
as it would under `max_calls`: once the task's results are stored, and nobody needs its objects.
"""

from __future__ import annotations

import gc
import os
import sys
from typing import Any, NamedTuple

import ray

from tidegate._os import meminfo, pages, processes
from tidegate._sizes import KIB, MIB, format_size

_MIN_ALLOWED_BYTES = 8 * MIB
_ALLOWED_SHARE = 1 / 20
_BYTES_A_MODULE = 100 * KIB
"""Imports are no leak, and a fresh worker would only repeat them. NumPy, pandas, SciPy and
scikit-learn take 60 to 90 KiB for each of their modules."""


class Task(NamedTuple):
    """What all calls of one function have in common."""

    name: str
    limit_bytes: int
    code_bytes: int
    max_calls: int


class Leftovers:
    def __init__(self) -> None:
        worker = ray._private.worker.global_worker
        worker.get_serialization_context()  # It imports NumPy and Arrow, as for any first task.
        self._fresh_bytes, self._fresh_modules = _used_bytes(), len(sys.modules)
        self._left_bytes = self._left_after_collection_bytes = 0
        self._first: Task | None = None
        self._is_shared = False
        self._current: Task | None = None
        # Ray asks for this count after it has stored a task's results, and let go of its arguments.
        manager = worker.function_actor_manager
        self._count_calls, manager.get_task_counter = manager.get_task_counter, self._after_task

    def begin(self, task: Task) -> int:
        """Return how much the worker holds that may be other functions' doing, if that is much."""
        self._current, self._first = task, self._first or task
        self._is_shared |= task is not self._first
        return self._left_bytes if self._is_shared and self._left_bytes > _MIN_ALLOWED_BYTES else 0

    def _after_task(self, function: Any) -> int:
        task, self._current = self._current, None
        if task is not None and self._holds_too_much(task):
            print(
                f"(tidegate) After {task.name}(), its worker holds {format_size(self._left_bytes)} "
                "more than a fresh one. It is replaced, so that this does not count against the "
                "next task's max_memory. To keep data between calls, use an actor.",
                file=sys.stderr,
            )
            return task.max_calls
        return self._count_calls(function)  # type: ignore[no-any-return]

    def _holds_too_much(self, task: Task) -> bool:
        slack_bytes = max(_MIN_ALLOWED_BYTES, task.limit_bytes * _ALLOWED_SHARE)
        imported_bytes = (len(sys.modules) - self._fresh_modules) * _BYTES_A_MODULE
        allowed_bytes = slack_bytes + imported_bytes + 2 * task.code_bytes  # Pickled, and loaded.
        # A collection takes tens of milliseconds, so what one has left is no reason for the next.
        if self._measure() > min(allowed_bytes, self._left_after_collection_bytes + slack_bytes):
            gc.collect()
            self._left_after_collection_bytes = self._measure()
        return self._left_bytes > allowed_bytes

    def _measure(self) -> int:
        pages.release_free_heap()
        self._left_bytes = _used_bytes() - self._fresh_bytes
        return self._left_bytes


def _used_bytes() -> int:
    """Count what the guard counts: this process, and any that a task has left running."""
    pid = os.getpid()
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return meminfo.anonymous_bytes(pid)
    return sum(map(meminfo.proportional_bytes, [pid, *processes.descendants(pid)]))
