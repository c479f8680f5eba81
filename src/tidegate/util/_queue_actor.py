"""The actor behind a `Queue`.

A caller may give up at any moment, even when its answer is on the way. So each `put` and `get` has
a ticket, by which it can be withdrawn, and the items of a `get` are kept until it is confirmed.
"""

from __future__ import annotations

import asyncio
import bisect
import itertools
import time
from collections import OrderedDict, deque
from operator import attrgetter
from typing import Any, NamedTuple

_CONFIRM_TIMEOUT_S = 600.0
"""A caller that has neither confirmed nor withdrawn its `get` by then is taken for dead."""
_MAX_WITHDRAWALS = 10_000


class Taken(NamedTuple):
    """The answer to a `get`."""

    items: list[Any]
    places: list[int]
    """Where each stood in the order of all items."""


class _Entry(NamedTuple):
    place: int
    put_ticket: bytes
    item: Any


class _Waiter(NamedTuple):
    answer: asyncio.Future[Any]
    items: list[Any]


class QueueActor:
    def __init__(self, maxsize: int) -> None:
        self._maxsize, self._places = maxsize, itertools.count()
        self._entries: deque[_Entry] = deque()
        self._getters: OrderedDict[bytes, _Waiter] = OrderedDict()
        self._putters: OrderedDict[bytes, _Waiter] = OrderedDict()
        self._unconfirmed: OrderedDict[bytes, tuple[float, Taken]] = OrderedDict()
        self._withdrawn: OrderedDict[bytes, None] = OrderedDict()
        """An async actor's calls can overtake each other, so a withdrawal may come first."""

    def size(self) -> int:
        return len(self._entries)

    async def put(self, ticket: bytes, timeout_s: float | None, item: Any) -> bool:
        if self.put_all(ticket, [item]):
            return True
        return bool(await self._wait(self._putters, ticket, timeout_s, [item]))

    async def get(self, ticket: bytes, timeout_s: float | None) -> Taken | None:
        return self.get_all(ticket, 1) or await self._wait(self._getters, ticket, timeout_s, [])

    def put_all(self, ticket: bytes, items: list[Any]) -> bool:
        if ticket in self._withdrawn or not self._has_room(len(items)):
            return False
        self._add(ticket, items)
        self._serve_waiters()
        return True

    def get_all(self, ticket: bytes, count: int) -> Taken | None:
        if ticket in self._withdrawn or count > len(self._entries):
            return None
        taken = self._take(ticket, count)
        self._serve_waiters()
        return taken

    def confirm(self, ticket: bytes) -> None:
        self._unconfirmed.pop(ticket, None)

    def withdraw(self, ticket: bytes, received: Taken | None = None) -> None:
        """Undo a call. A `get` that may have been confirmed brings back what it `received`."""
        if ticket in self._withdrawn:
            return
        self._withdrawn[ticket] = None
        if len(self._withdrawn) > _MAX_WITHDRAWALS:
            self._withdrawn.popitem(last=False)
        if self._dismiss(ticket):
            return
        if taken := self._unconfirmed.pop(ticket, (0, received))[1]:
            for item, place in zip(*taken, strict=True):
                bisect.insort(self._entries, _Entry(place, b"", item), key=attrgetter("place"))
        else:
            self._entries = deque(entry for entry in self._entries if entry.put_ticket != ticket)
        self._serve_waiters()

    async def _wait(
        self,
        line: OrderedDict[bytes, _Waiter],
        ticket: bytes,
        timeout_s: float | None,
        items: list[Any],
    ) -> Any:
        if timeout_s == 0 or ticket in self._withdrawn:
            return None
        loop = asyncio.get_running_loop()
        waiter = line[ticket] = _Waiter(loop.create_future(), items)
        timer = None if timeout_s is None else loop.call_later(timeout_s, self._dismiss, ticket)
        try:
            return await asyncio.shield(waiter.answer)
        except asyncio.CancelledError:  # By the engine, along with the task that made the call.
            self.withdraw(ticket)
            raise
        finally:
            if timer is not None:
                timer.cancel()

    def _dismiss(self, ticket: bytes) -> bool:
        waiter = self._getters.pop(ticket, None) or self._putters.pop(ticket, None)
        if waiter is not None:
            waiter.answer.set_result(None)
        return waiter is not None

    def _serve_waiters(self) -> None:
        while True:
            if self._getters and self._entries:
                ticket, waiter = self._getters.popitem(last=False)
                waiter.answer.set_result(self._take(ticket, 1))
            elif self._putters and self._has_room(1):
                ticket, waiter = self._putters.popitem(last=False)
                self._add(ticket, waiter.items)
                waiter.answer.set_result(True)
            else:
                return

    def _has_room(self, count: int) -> bool:
        return not 0 < self._maxsize < len(self._entries) + count

    def _add(self, ticket: bytes, items: list[Any]) -> None:
        self._entries += (_Entry(next(self._places), ticket, item) for item in items)

    def _take(self, ticket: bytes, count: int) -> Taken:
        now, unconfirmed = time.monotonic(), self._unconfirmed
        while unconfirmed and next(iter(unconfirmed.values()))[0] < now:
            unconfirmed.popitem(last=False)
        entries = [self._entries.popleft() for _ in range(count)]
        taken = Taken([entry.item for entry in entries], [entry.place for entry in entries])
        unconfirmed[ticket] = now + _CONFIRM_TIMEOUT_S, taken
        return taken
