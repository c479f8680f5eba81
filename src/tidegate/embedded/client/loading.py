"""Values back into Python objects, from wherever they lie."""

from __future__ import annotations

import math
from collections.abc import Generator, Sequence
from pickle import loads
from time import monotonic
from typing import Any

import msgspec

from tidegate.embedded import wire
from tidegate.embedded.client import codec
from tidegate.embedded.client.failures import to_exception
from tidegate.embedded.client.head import ROUND_TRIP_TIMEOUT_S, HeadClient
from tidegate.embedded.client.refs import Ref
from tidegate.embedded.client.requests import Pending
from tidegate.embedded.client.store import Pin, StoreClient
from tidegate.exceptions import GetTimeoutError

Search = Generator[Pending, None, bytes | memoryview]
"""Yields each request whose answer it needs, and returns what `codec.load` takes."""

_LEND_AFTER_COPYING_S = 0.5

_decode_value = msgspec.msgpack.Decoder(wire.Value).decode


class ArgumentLost(Exception):
    """The task that is being loaded must go back to the head, and wait there."""


class Loader:
    def __init__(self, head: HeadClient, store: StoreClient) -> None:
        self._head, self._store = head, store
        self._overdue: Pin | None = None
        """The restore that a `get` gave up on last, so that the next one can go on with it."""

    def load(self, key: int, value: wire.Value | None, deadline: float = math.inf) -> Any:
        """Return the object that a value stands for, or raise the error that it is."""
        if type(value) is bytes:
            return codec.load(value)
        search = self.search(key, value)
        while True:
            try:
                pending = next(search)
            except StopIteration as found:
                data = found.value
                break
            if not self._await(pending, deadline):
                self._overdue = pending if isinstance(pending, Pin) else None
                self._head.reactor.after(60, self._forget_overdue)
                raise GetTimeoutError(
                    "get() timed out while a value was being read from disk, copied or made again."
                )
        return codec.load(data)

    def search(self, key: int, value: wire.Value | None) -> Search:
        while type(value) is not bytes:
            if type(value) is wire.Failure:
                raise ArgumentLost if value == wire.ARGUMENT_LOST else to_exception(value)
            if type(value) is wire.Stored:
                pin = self._overdue
                if pin is not None and pin.blob == value.blob:
                    self._overdue = None
                else:
                    pin = self._store.pin(value)
                if pin.answer is None:
                    yield pin
                view = self._store.view(pin)
                if view is not None:
                    return view
            pending = self._head.ask(wire.Localize(0, key))
            yield pending
            value = _decode_value(pending.answer.body)
        return value

    def _await(self, pending: Pending, deadline: float) -> bool:
        wait = self._head.wait
        if not isinstance(pending, Pin):
            return wait(pending.is_answered, deadline, _LEND_AFTER_COPYING_S)
        if not wait(pending.is_answered, deadline, math.inf):
            soon = monotonic() + ROUND_TRIP_TIMEOUT_S
            wait(lambda: pending.is_delayed or pending.is_answered(), soon, math.inf)
        return pending.is_answered()

    def _forget_overdue(self) -> None:
        self._overdue = None

    def bring_here(self, refs: Sequence[Ref], deadline: float) -> list[Ref]:
        """Have values on other nodes copied, all at once. Return those that did not make it."""
        head, node = self._head, self._head.identity.node
        far = [ref for ref in refs if type(ref.value) is wire.Stored and ref.value.node != node]
        requests = [head.ask(wire.Localize(0, ref.key)) for ref in far]
        late = []
        for ref, pending in zip(far, requests, strict=True):
            if not self._await(pending, deadline):
                late.append(ref)
            # A failure may be no more than our store's passing lack of room.
            elif type(value := _decode_value(pending.answer.body)) is not wire.Failure:
                ref.value = value
        return late

    def unpack_arguments(
        self, data: bytes | None, deps: list[int], values: list[wire.Value | None]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        if data == b"":
            return (), {}
        if data is None:
            packed = self.load(deps[-1], values[-1])
        else:
            packed = loads(data) if data[0] else codec.load(data)  # Saves most a call.
        if type(packed) is tuple:
            return packed, {}
        args, kwargs, slots = packed
        for slot, key, value in zip(slots, deps, values, strict=False):
            (kwargs if type(slot) is str else args)[slot] = self.load(key, value)
        return args, kwargs

    def close(self) -> None:
        self._overdue = None
