"""Shares work out over a fixed set of actors."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tidegate.api.objects import get, wait
from tidegate.engine.refs import ObjectRef

__all__ = ["ActorPool"]

_Call = Callable[[Any, Any], Any]


class ActorPool:
    """Each actor has one call at a time. `fn(actor, value)` starts it, and returns its result."""

    def __init__(self, actors: Iterable[Any]) -> None:
        self._idle = list(actors)
        self._queued: deque[tuple[_Call, Any]] = deque()
        self._running: dict[int, tuple[Any, Any]] = {}
        """The result and the actor of each call, in the order of their start."""
        self._numbers = itertools.count()

    def submit(self, fn: _Call, value: Any) -> None:
        """Start the call on an idle actor, or queue it until a result has been taken."""
        if self._idle:
            self._running[next(self._numbers)] = fn(self._idle[-1], value), self._idle.pop()
        else:
            self._queued.append((fn, value))

    def map(self, fn: _Call, values: Iterable[Any]) -> Iterator[Any]:
        """Yield the results in the order of `values`. Results not yet taken are dropped."""
        return self._map(fn, values, self.get_next)

    def map_unordered(self, fn: _Call, values: Iterable[Any]) -> Iterator[Any]:
        """Like `map`, but yield each result as soon as it is there."""
        return self._map(fn, values, self.get_next_unordered)

    def _map(self, fn: _Call, values: Iterable[Any], take: Callable[[], Any]) -> Iterator[Any]:
        while self._running:
            self._finish(next(iter(self._running)))
        for value in values:
            self.submit(fn, value)

        def results() -> Iterator[Any]:
            while self.has_next():
                yield take()

        return results()

    def has_next(self) -> bool:
        """Say whether a call is running, or has a result that was not taken yet."""
        return bool(self._running)

    def get_next(self, timeout: float | None = None, ignore_if_timedout: bool = False) -> Any:
        """Return the oldest call's result. With `ignore_if_timedout`, a late one is given up."""
        return self._take(list(itertools.islice(self._running, 1)), timeout, ignore_if_timedout)

    def get_next_unordered(
        self, timeout: float | None = None, ignore_if_timedout: bool = False
    ) -> Any:
        """Return any result that is there."""
        return self._take(list(self._running), timeout, ignore_if_timedout)

    def _take(self, numbers: list[int], timeout: float | None, give_up: bool) -> Any:
        if not numbers:
            raise StopIteration("The pool has no more results.")
        by_ref = {_first_ref(self._running[number][0]): number for number in numbers}
        ready, _ = wait(list(by_ref), timeout=timeout)
        if not ready:
            if give_up:
                self._finish(numbers[0])
            raise TimeoutError(f"No result came within {timeout:g} s.")
        return get(self._finish(by_ref[ready[0]]))

    def _finish(self, number: int) -> Any:
        result, actor = self._running.pop(number)
        self._free(actor)
        return result

    def _free(self, actor: Any) -> None:
        self._idle.append(actor)
        if self._queued:
            self.submit(*self._queued.popleft())

    def has_free(self) -> bool:
        """Say whether an actor is idle."""
        return bool(self._idle)

    def pop_idle(self) -> Any:
        """Take an idle actor out of the pool. Return None if there is none."""
        return self._idle.pop() if self._idle else None

    def push(self, actor: Any) -> None:
        """Add an actor to the pool."""
        if actor in self._idle or any(actor == busy for _, busy in self._running.values()):
            raise ValueError(f"{actor!r} is in the pool already.")
        self._free(actor)


def _first_ref(result: Any) -> ObjectRef[Any]:
    return result[0] if isinstance(result, list) else result  # type: ignore[no-any-return]
