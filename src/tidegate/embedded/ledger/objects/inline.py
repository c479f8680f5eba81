"""Bounds the values that travel in messages: in the head's memory, and in one message."""

from __future__ import annotations

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.members.clients import Clients
from tidegate.embedded.ledger.model import Client, Obj

MIN_COUNTED_BYTES = wire.TIGHT_INLINE_BYTES + 1
"""A smaller value takes no more than its records would if it were in a store."""


def inline_bytes(value: wire.Value | None) -> int:
    if type(value) is bytes:
        return len(value)
    return len(value.text) + len(value.packed or b"") if type(value) is wire.Failure else 0


def argument_values(deps: tuple[Obj, ...]) -> tuple[list[int], list[wire.Value | None], int]:
    """Return a call's ids, the values to send, and their size. The worker asks for the rest."""
    ids = []
    values: list[wire.Value | None] = []
    total_bytes = 0
    for obj in deps:
        value = obj.value
        size_bytes = 0 if value is None else inline_bytes(value)
        if total_bytes + size_bytes > wire.MAX_INLINE_ARGUMENTS_BYTES:
            value = None
        else:
            total_bytes += size_bytes
        ids.append(obj.id)
        values.append(value)
    return ids, values, total_bytes


class InlineBudget:
    """While the head holds too much, clients put all but tiny values in a store, which spills."""

    def __init__(self, outbox: Outbox, clients: Clients) -> None:
        self._outbox, self._clients = outbox, clients
        self.budget_bytes = 32 << 20
        self.size_bytes = 0
        """Of the values other than code, and the arguments of the work that may yet run."""
        self.is_tight = False

    def add(self, size_bytes: int) -> None:
        self.size_bytes += size_bytes
        if not self.is_tight and self.size_bytes > self.budget_bytes:
            self._announce(is_tight=True)

    def remove(self, size_bytes: int) -> None:
        self.size_bytes -= size_bytes
        if self.is_tight and 2 * self.size_bytes <= self.budget_bytes:
            self._announce(is_tight=False)

    def greet(self, newcomer: Client) -> None:
        if self.is_tight:
            self._outbox.send(newcomer.number, wire.InlineLimit(wire.TIGHT_INLINE_BYTES))

    def _announce(self, is_tight: bool) -> None:
        self.is_tight = is_tight
        limit = wire.InlineLimit(wire.TIGHT_INLINE_BYTES if is_tight else wire.INLINE_BYTES)
        for client in self._clients.connected.values():
            if client.pid:
                self._outbox.send(client.number, limit)
