"""Tells a running generator that its consumer has dropped it.

Ray only lifts such a generator's backpressure, so an endless one would spin for good. `ray.cancel`
would not do: it interrupts a task anywhere, and in older Rays does not stop a plain actor. So the
consumer leaves word in the key-value store, and the producer looks there between its items.
"""

from __future__ import annotations

import contextlib
import math
import queue
import threading
import time
from collections import deque
from typing import Any

import msgspec
import ray

from tidegate.on_ray.kv import Drop, KeyValueStore

_POLL_S = 0.05
_CLOSE_TIMEOUT_S = 2.0
_STALE_AFTER_S = 24 * 3600.0


def look_gap_s(age_s: float) -> float:
    """Return how long a generator of this age goes between looks. Each is a call to Ray's head."""
    return min(max(0.05, age_s / 10), 1.0)


class Dropped:
    """A generator that nothing refers to. With Ray's `stream`, it is to stop."""

    def __init__(self, end: Any, stream: Any, age_s: float) -> None:
        self.end, self.stream, self.age_s = end, stream, age_s
        self.release_at = math.inf


class Notifier:
    """One thread leaves the word, since a finalizer can run anywhere.

    The producer takes it away as it reads it, or else this thread when the generator has ended.
    """

    def __init__(self) -> None:
        self._news: queue.SimpleQueue[Dropped | None] = queue.SimpleQueue()
        self._untold: deque[Dropped] = deque()
        self._running: dict[Any, Dropped] = {}
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._is_closed = False

    def start(self) -> None:
        with self._lock:
            if self._thread is None and not self._is_closed:
                thread = threading.Thread(target=self._run, name="tidegate-dropped", daemon=True)
                thread.start()
                self._thread = thread

    def tell(self, dropped: Dropped) -> None:
        if not self._is_closed:
            self._news.put(dropped)

    def count_running(self) -> int:
        """Count the dropped generators that have not ended yet."""
        ends = list(self._running)
        return len(ends) - len(_ended(ends))

    def close(self) -> None:
        self._is_closed = True
        self._news.put(None)
        if self._thread is not None:
            self._thread.join(_CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        kv = KeyValueStore()
        with contextlib.suppress(Exception):
            kv.delete_older("dropped", Drop, _STALE_AFTER_S)
        goes_on = True
        while goes_on:
            goes_on = self._take_news()
            with contextlib.suppress(Exception):  # Ray's head is out of reach; try again.
                while self._untold and ray.is_initialized():
                    self._leave_word(kv, self._untold[0])
                    self._untold.popleft()
                if goes_on:
                    self._follow_up(kv)
        self._untold.clear()
        self._running.clear()

    def _take_news(self) -> bool:
        """Return whether the session goes on."""
        is_holding = any(each.stream is not None for each in self._running.values())
        timeout_s = _POLL_S if is_holding or self._untold else 1.0 if self._running else None
        with contextlib.suppress(queue.Empty):
            dropped = self._news.get(timeout=timeout_s)
            while dropped is not None and ray.is_initialized():
                self._untold.append(dropped)
                dropped = self._news.get_nowait()
            return False
        return bool(ray.is_initialized())

    def _leave_word(self, kv: KeyValueStore, dropped: Dropped) -> None:
        if _ended([dropped.end]):
            return
        word = msgspec.msgpack.encode(Drop(time.time(), stops=dropped.stream is not None))
        kv.put("dropped", dropped.end.task_id().hex(), word)
        # Until a look is due, the stream is kept, and with it the backpressure.
        dropped.release_at = time.monotonic() + look_gap_s(dropped.age_s)
        self._running[dropped.end] = dropped

    def _follow_up(self, kv: KeyValueStore) -> None:
        now = time.monotonic()
        for dropped in self._running.values():
            if now >= dropped.release_at:
                dropped.stream = None
        for end in _ended(list(self._running)):
            kv.delete("dropped", end.task_id().hex())
            del self._running[end]


def _ended(ends: list[Any]) -> list[Any]:
    if not ends or not ray.is_initialized():  # Or else this call would start another Ray.
        return []
    return ray.wait(ends, num_returns=len(ends), timeout=0, fetch_local=False)[0]  # type: ignore[no-any-return]
