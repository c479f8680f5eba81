"""Who keeps each object alive, as rows and in plain words."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Set
from typing import Any

from tidegate._sizes import format_size
from tidegate.debugging.wording import listed
from tidegate.embedded import wire
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.members.clients import Clients
from tidegate.embedded.ledger.model import (
    Actor,
    Client,
    JobClient,
    Obj,
    TaskDefinition,
    Work,
    Worker,
)
from tidegate.embedded.ledger.objects.references import Objects
from tidegate.embedded.ledger.views.names import function_of, name_of
from tidegate.embedded.ledger.work.actors import Actors
from tidegate.embedded.ledger.work.tasks import Tasks
from tidegate.engine.records import ReferenceRecord


class Holders:
    def __init__(
        self, ids: Ids, clients: Clients, objects: Objects, tasks: Tasks, actors: Actors
    ) -> None:
        self._ids, self._clients, self._objects = ids, clients, objects
        self._tasks, self._actors = tasks, actors

    def describe(self, obj: Obj) -> str:
        ids = self._ids
        clients = (c for c in self._clients.connected.values() if obj.id in c.holds)
        users = (w for w in self._all_work() if obj in w.deps or obj in w.nested)
        outers = (outer for outer in self._objects.all.values() if obj in outer.contained)
        holders = itertools.chain(
            (f"a reference in {self._name(client)}" for client in clients),
            (f"an argument of {name_of(ids, work)}" for work in users),
            (
                "a function's closure" if o.is_code else f"its place in object {ids.hex(o.id)}"
                for o in outers
            ),
        )
        return listed(holders) or "only the wish to make other objects again from it"

    def rows(self, on_disk: Set[tuple[int, int]]) -> Iterator[ReferenceRecord]:
        """Yield a row for each claim. `on_disk` has the node and blob of each spilled copy."""
        to_hex, everything = self._ids.hex, self._objects.all

        def row(obj: Obj, kind: Any, holder: str, pid: int | None = None) -> ReferenceRecord:
            value = obj.value
            place: Any = "inline" if value is not None else "pending" if obj.pending else "lost"
            size, node = len(value) if isinstance(value, bytes) else None, None
            if isinstance(value, wire.Stored):
                place = "disk" if (value.node, value.blob) in on_disk else "memory"
                size, node = value.size_bytes, to_hex(value.node)
            return ReferenceRecord(
                to_hex(obj.id), kind, holder, size, place, node, pid, obj.made_at
            )

        for client in self._clients.connected.values():
            for obj in map(everything.__getitem__, client.holds):
                if not obj.is_code and not isinstance(obj.role, TaskDefinition):
                    kind = "ACTOR_HANDLE" if isinstance(obj.role, Actor) else "LOCAL_REFERENCE"
                    yield row(obj, kind, _title(client), client.pid)
        for work in self._all_work():
            for obj in (*work.deps, *work.nested):
                yield row(obj, "USED_BY_PENDING_TASK", function_of(work))
        for outer in everything.values():
            for obj in outer.contained:
                if not obj.is_code:
                    holder = "a function" if outer.is_code else to_hex(outer.id)
                    yield row(obj, "CAPTURED_IN_OBJECT", holder)

    def _all_work(self) -> Iterator[Work]:
        return itertools.chain(self._tasks.unfinished.values(), self._actors.living.values())

    def _name(self, client: Client) -> str:
        if isinstance(client, Worker):
            who = name_of(self._ids, client.actor) if client.actor else "a worker"
        else:
            job = client.scope.config.name if isinstance(client, JobClient) else ""
            who = f"the driver {job}".rstrip()
        return f"{who} (pid {client.pid})"


def _title(client: Client) -> str:
    if not isinstance(client, Worker):
        return "driver"
    return f"actor {client.actor_name}" if client.actor else "worker"


def describe_private(row: ReferenceRecord) -> str:
    """Explain an object that the head has not been told of."""
    state = "is the result of an actor's call, which has not been answered"
    if row.size_bytes is not None:
        state = f"is ready, and takes {format_size(row.size_bytes)}"
    made = f" It was made at {row.made_at}." if row.made_at else ""
    holder = f"a reference in the {row.holder} (pid {row.pid})"
    return f"Object {row.object_id} {state}.{made} What keeps it: {holder}."
