"""Where an actor's calls run when they do not run one by one on its main thread."""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class ThreadLane(Generic[T]):
    """Up to `width` calls at once, each on a thread. Threads start as they are needed."""

    def __init__(self, name: str, width: int, run: Callable[[T], None]) -> None:
        self._name, self._spare, self._run = name, width, run
        self._calls: queue.SimpleQueue[T] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def append(self, call: T) -> None:
        self._calls.put(call)
        if self._spare and not self._idle.acquire(blocking=False):
            self._spare -= 1
            threading.Thread(target=self._work, name=self._name, daemon=True).start()

    def _work(self) -> None:
        while True:
            self._run(self._calls.get())
            if self._spare:
                self._idle.release()


class AsyncLane(Generic[T]):
    """Up to `width` calls at once, as tasks on an event loop with a thread of its own."""

    def __init__(
        self, name: str, width: int, run: Callable[[T], Coroutine[Any, Any, None]]
    ) -> None:
        import asyncio

        self.loop = asyncio.new_event_loop()
        self._spare, self._run = width, run
        self._calls: deque[T] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._told = False

        def run_loop() -> None:
            asyncio.set_event_loop(self.loop)
            self.loop.run_forever()

        threading.Thread(target=run_loop, name=name, daemon=True).start()

    def append(self, call: T) -> None:
        self._calls.append(call)
        if not self._told:  # One wake-up serves all that came in one read.
            self._told = True
            self.loop.call_soon_threadsafe(self._start_some)

    def _start_some(self) -> None:
        self._told = False
        while self._calls and self._spare:
            self._spare -= 1
            task = self.loop.create_task(self._run(self._calls.popleft()))
            self._tasks.add(task)
            task.add_done_callback(self._on_done)

    def _on_done(self, task: Any) -> None:
        self._tasks.discard(task)
        self._spare += 1
        if self._calls:
            self._start_some()
