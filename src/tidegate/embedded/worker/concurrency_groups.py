"""Queues that work off a bounded number of calls at once, on threads or on an event loop."""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from tidegate import _loops
from tidegate.embedded.forking.birth import enter_thread

T = TypeVar("T")


class ThreadLane(Generic[T]):
    """Up to `width` calls at once, each on a thread. Threads start as they are needed."""

    def __init__(self, name: str, width: int, run: Callable[[T], None]) -> None:
        self._name, self._unstarted, self._run = name, width, run
        self._has_thread = False
        self._calls: queue.SimpleQueue[T] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def append(self, call: T) -> None:
        """Raise RuntimeError if not even one thread can be started."""
        if self._unstarted and not self._idle.acquire(blocking=False):
            try:
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
            except RuntimeError:
                if not self._has_thread:
                    raise
            else:
                self._unstarted, self._has_thread = self._unstarted - 1, True
        self._calls.put(call)

    def _work(self) -> None:
        enter_thread()
        while True:
            self._run(self._calls.get())
            if self._unstarted:
                self._idle.release()


class AsyncLane(Generic[T]):
    """Up to `width` calls at once, as tasks on an event loop with a thread of its own."""

    def __init__(
        self, name: str, width: int, run: Callable[[T], Coroutine[Any, Any, None]]
    ) -> None:
        import asyncio

        self.loop = asyncio.new_event_loop()
        self._room, self._run = width, run
        self._calls: deque[T] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._told = False

        def run_loop() -> None:
            enter_thread()
            asyncio.set_event_loop(self.loop)
            _loops.run_through_exits(self.loop)

        threading.Thread(target=run_loop, name=name, daemon=True).start()

    def append(self, call: T) -> None:
        self._calls.append(call)
        if not self._told:  # One wake-up serves all that came in one read.
            self._told = True
            self.loop.call_soon_threadsafe(self._start_some)

    def run_apart(self, work: Coroutine[Any, Any, None]) -> object:
        """Start `work` on the loop, where it takes no call's place. Keep what this returns."""
        import asyncio

        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def _start_some(self) -> None:
        self._told = False
        while self._calls and self._room:
            self._room -= 1
            task = self.loop.create_task(self._run(self._calls.popleft()))
            self._tasks.add(task)
            task.add_done_callback(self._on_done)

    def _on_done(self, task: Any) -> None:
        self._tasks.discard(task)
        self._room += 1
        if self._calls:
            self._start_some()
