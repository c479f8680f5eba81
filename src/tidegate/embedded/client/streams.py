"""The consumer's end of a remote generator."""

from __future__ import annotations

import functools
import math
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from tidegate.embedded import wire
from tidegate.embedded.client.reactor import Action
from tidegate.embedded.client.refs import HELD, WEAK, Ref, References
from tidegate.engine.refs import ObjectRefGenerator

Acknowledge = Callable[[wire.Consumed], None]


class Stream(ObjectRefGenerator[Any]):
    expected = True

    def __init__(
        self, streams: Streams, end: Ref, acknowledge: Acknowledge, is_bounded: bool
    ) -> None:
        self.table = end.table
        self.key = -end.key  # Not the same thing to `wait` for as its end.
        self.end = end
        self._streams, self._acknowledge, self._is_bounded = streams, acknowledge, is_bounded
        self._items: deque[Ref] = deque()
        self._received = self._taken = 0
        self._error_given = self._end_given = self._wakes_at_end = False
        self._wakers: list[Action] = []

    @property
    def value(self) -> bool | None:
        return True if self._items or self.end.value is not None else None

    def receive(self, item: wire.Yielded) -> None:
        """Take an item and its hold, and strike out its id, unless a retry made it again."""
        if item.id and item.index == self._received:
            ref = Ref(self.table, item.id, WEAK, item.value, False)
            ref.task_key = item.stream
            ref.ownership, item.id, self._received = HELD, 0, item.index + 1
            self.table.values_seen += 1
            self._items.append(ref)
        self.wake()

    def wake(self) -> None:
        wakers = self._wakers
        while wakers:
            wakers[-1]()
            del wakers[-1:]
        self.table.reactor.urgent.discard(self.key)

    def __next__(self) -> Ref:
        while (ref := self._take()) is None:
            self.table.head.wait(lambda: self.value, math.inf)
        return ref

    def _take(self) -> Ref | None:
        """Return the next item, or None if it is still to come. Raise StopIteration at the end."""
        with self.table.reactor.lock:
            if self._items:
                if self._is_bounded and self.end.value is None:
                    self._acknowledge(wire.Consumed(self.end.key, self._taken + 1))
                self._taken += 1
                return self._items.popleft()
            if self._has_error():
                self._error_given = True
                return self.end
            if self.end.value is not None:
                raise StopIteration
        return None

    async def __anext__(self) -> Ref:
        try:
            while (ref := self._take()) is None:
                with self.table.head.context.blocked():
                    await self._changed()
        except StopIteration:
            raise StopAsyncIteration from None
        return ref

    async def _changed(self) -> None:
        import asyncio

        reactor, loop, woken = self.table.reactor, asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            try:
                loop.call_soon_threadsafe(woken.set)
            except RuntimeError:  # The loop has closed.
                pass

        with reactor.lock:
            if reactor.ended is not None:
                raise reactor.error()
            if self.value:
                return
            if not self._wakes_at_end:
                self.table.when_ready(self.end, functools.partial(self._streams.wake, self.end.key))
                self._wakes_at_end = True
            self._wakers.append(wake)
            reactor.urgent.add(self.key)
        reactor.hurry()
        try:
            await woken.wait()
        finally:
            with reactor.lock:
                if wake in self._wakers:
                    self._wakers.remove(wake)

    def completed(self) -> Ref:
        self._end_given = True
        return self.end

    def next_ready(self) -> bool:
        return bool(self.value)

    def is_finished(self) -> bool:
        return self.is_exhausted() and not self._has_error()

    def is_exhausted(self) -> bool:
        """Say whether at most its error is still to be taken."""
        return self.end.value is not None and not self._items

    def _has_error(self) -> bool:
        return isinstance(self.end.value, wire.Failure) and not self._error_given

    def __del__(self) -> None:
        try:
            reactor, key = self.table.reactor, self.end.key
            if self._streams.find(key) in (None, self):  # Or else its task is on another try.
                self._streams.open.pop(key, None)
            reactor.urgent.discard(self.key)
            if self.end.value is None and reactor.ended is None:
                count = wire.UNBOUNDED if self._end_given else wire.ABANDONED
                reactor.later(functools.partial(self._acknowledge, wire.Consumed(key, count)))
        except AttributeError:  # Half made, or the interpreter is half gone.
            pass


class Streams:
    def __init__(self, refs: References) -> None:
        self._refs = refs
        self.open: dict[int, weakref.ref[Stream]] = {}
        """By the keys of their ends."""
        refs.head.handlers[wire.Yielded] = self._on_yielded
        refs.reactor.after_end.append(self._wake_all)

    def create(self, end: Ref, acknowledge: Acknowledge, is_bounded: bool) -> Stream:
        stream = Stream(self, end, acknowledge, is_bounded)
        self.open[end.key] = weakref.ref(stream)
        return stream

    def wake(self, key: int) -> None:
        if (stream := self.find(key)) is not None:
            stream.wake()

    def find(self, key: int) -> Stream | None:
        found = self.open.get(key)
        return None if found is None else found()

    def _on_yielded(self, item: wire.Yielded) -> None:
        if (stream := self.find(item.stream)) is not None:
            stream.receive(item)
        if item.id:
            key, item.id = item.id, 0
            self._refs.releases.append(key)

    def _wake_all(self) -> None:
        with self._refs.reactor.lock:
            for key in list(self.open):
                self.wake(key)
