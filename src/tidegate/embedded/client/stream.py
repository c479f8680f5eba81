"""The consumer's end of a remote generator."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tidegate.embedded import wire
from tidegate.embedded.client.ref import HELD, WEAK, Ref
from tidegate.engine.refs import ObjectRefGenerator

if TYPE_CHECKING:
    from tidegate.embedded.client.session import Session

Acknowledge = Callable[[wire.Consumed], None]


class Stream(ObjectRefGenerator[Any]):
    expected = True

    def __init__(self, end: Ref, acknowledge: Acknowledge | None) -> None:
        self.session: Session = end.session
        self.key = -end.key  # Not the same thing to `wait` for as its end.
        self.end = end
        self._acknowledge = acknowledge
        self._items: deque[Ref] = deque()
        self._received = self._taken = self._newest = 0
        self._error_given = False
        self._wakers: list[Callable[[], object]] = []

    @property
    def value(self) -> bool | None:
        return True if self._items or self.end.value is not None else None

    def receive(self, item: wire.Yielded) -> bool:
        """Take an item and its hold, unless a retry made it again. This is safe to repeat."""
        if item.index == self._received:
            ref = Ref(self.session, item.id, WEAK, item.value, False)
            ref.ownership, self._newest, self._received = HELD, item.id, item.index + 1
            self._items += (ref,)
        elif item.id != self._newest:
            return False
        self.session.settled += 1
        self._wake()
        return True

    def _wake(self) -> None:
        self.session.reactor.urgent.discard(self.key)
        while self._wakers:
            self._wakers.pop()()

    def __next__(self) -> Ref:
        while True:
            if not self.value:
                self.session.wait(lambda: self.value, math.inf)
            with self.session.lock:
                if self._items:
                    self._taken += 1
                    if self._acknowledge is not None and self.end.value is None:
                        self._acknowledge(wire.Consumed(self.end.key, self._taken))
                    return self._items.popleft()
                if self._has_error():
                    self._error_given = True
                    return self.end
                if self.end.value is not None:
                    raise StopIteration

    async def __anext__(self) -> Ref:
        import asyncio

        session, loop = self.session, asyncio.get_running_loop()
        while not self.value:
            woken = asyncio.Event()

            def wake(woken: asyncio.Event = woken) -> None:
                if not loop.is_closed():
                    loop.call_soon_threadsafe(woken.set)

            with session.lock:
                if self.value:
                    break
                self._wakers.append(wake)
                session.reactor.urgent.add(self.key)
                if not self.end.callbacks:  # Which also ends the wait if the session does.
                    self.end.future().add_done_callback(_WeakWake(self))
            session.reactor.hurry()
            await woken.wait()
            if session.ended is not None:
                raise session.error()
        try:
            return next(self)
        except StopIteration:
            raise StopAsyncIteration from None

    def completed(self) -> Ref:
        return self.end

    def next_ready(self) -> bool:
        return bool(self.value)

    def is_finished(self) -> bool:
        return self.end.value is not None and not self._items and not self._has_error()

    def _has_error(self) -> bool:
        return isinstance(self.end.value, wire.Failure) and not self._error_given

    def __del__(self) -> None:
        if self._acknowledge is not None and self.end.value is None:
            self.session.later(self._acknowledge, wire.Consumed(self.end.key, wire.UNBOUNDED))


class _WeakWake:
    def __init__(self, stream: Stream) -> None:
        self._stream = weakref.ref(stream)

    def __call__(self, _: object) -> None:
        stream = self._stream()
        if stream is not None:
            with stream.session.lock:
                stream._wake()
