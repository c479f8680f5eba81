"""What one use of Ray, from `init` to `shutdown`, shares with its references and handles."""

from __future__ import annotations

import concurrent.futures
import os
import threading
from collections import deque
from collections.abc import Callable

import ray

from tidegate.exceptions import ENDED_SESSION, RaySystemError
from tidegate.on_ray.dropped import Notifier

_MAX_THREADS = 10_000
_RAYS_THREAD_TIMEOUT_S = 1.0
_FORKED = (
    "Ray cannot be used in a process that was forked from one that uses it. Make the call in the "
    "parent, or in a thread; for a DataLoader, give num_workers=0."
)


class Session:
    __slots__ = ("_pid", "_rays_thread", "dropped", "ended", "parents", "thread")

    def __init__(self) -> None:
        self.ended, self._pid = False, os.getpid()
        self.dropped = Notifier()
        self._rays_thread = 0
        self.thread, self.parents = threading.local(), deque[object](maxlen=_MAX_THREADS)
        """Ray gives each thread of a driver a task's id, as the parent of its calls."""

    def note_thread(self) -> None:
        self.thread.is_noted = True
        self.parents.append(ray._private.worker.global_worker.current_task_id)

    def check(self) -> None:
        if self.ended or not ray.is_initialized():
            raise RaySystemError(ENDED_SESSION if os.getpid() == self._pid else _FORKED)

    def end(self) -> None:
        self.ended = True
        self.dropped.close()

    def on_rays_thread(self, action: Callable[[], object]) -> None:
        """Run `action` on the thread that sends Ray's calls, takes replies and completes futures.

        Ray aborts the process if a task is cancelled while that thread is dealing with it.
        """
        if threading.get_ident() == self._rays_thread:
            action()
            return
        claim, done = threading.Lock(), concurrent.futures.Future[object]()

        def run_once() -> None:
            if claim.acquire(blocking=False):
                try:
                    done.set_result(action())
                except BaseException as error:
                    done.set_exception(error)

        def there() -> None:
            self._rays_thread = threading.get_ident()
            run_once()

        ready = ray.put(None)
        ready._on_completed(lambda _, kept=ready: there())  # Ray aborts if it is freed before that.
        concurrent.futures.wait([done], _RAYS_THREAD_TIMEOUT_S)
        run_once()  # If a callback holds that thread up, perhaps the one that we are in.
        done.result()
