"""Requests that wait for their answers. One that is given up is simply dropped."""

from __future__ import annotations

import itertools
from operator import setitem
from typing import Any

from tidegate.embedded import wire
from tidegate.embedded.client.reactor import Action, Reactor
from tidegate.embedded.transport.link import Link, frames


class Pending:
    """An answer to come. A subclass takes charge of whatever comes with the answer."""

    answer: Any = None
    callback: Action | None = None
    is_delayed = False
    """The store has said that the answer takes work, and not just a round trip."""

    def take(self, answer: Any) -> None:
        self.answer = answer

    def is_answered(self) -> bool:
        return self.answer is not None


class Requests:
    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._numbers = itertools.count(1)
        self._pending: dict[int, Pending] = {}

    def post(self, link: Link, request: wire.Request, pending: Pending) -> None:
        if self._reactor.ended is not None:
            raise self._reactor.error()
        number = request.request = next(self._numbers)
        self._reactor.post(link, frames([request]), setitem, self._pending, number, pending)

    def on_answer(self, answer: wire.Reply | wire.Place | wire.Refused) -> None:
        pending = self._pending.get(answer.request)
        if pending is not None:
            if pending.answer is None:
                pending.take(answer)
            if pending.callback is not None:
                pending.callback()
                self._reactor.urgent.discard(id(pending))
                pending.callback = None
            self._pending.pop(answer.request, None)

    def on_delayed(self, delayed: wire.Delayed) -> None:
        if delayed.request in self._pending:
            self._pending[delayed.request].is_delayed = True

    def refuse_all(self, failure: wire.Failure) -> None:
        for number in list(self._pending):
            self.on_answer(wire.Refused(number, failure))

    def clear(self) -> None:
        self._pending.clear()


def when_answered(reactor: Reactor, pending: Pending, callback: Action) -> None:
    """Run `callback`, with the lock and at least once, when `pending` has its answer."""
    with reactor.lock:
        if pending.answer is not None:
            callback()
            return
        pending.callback = callback
        reactor.urgent.add(id(pending))
    reactor.hurry()
