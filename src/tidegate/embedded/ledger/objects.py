"""Objects: who refers to each, who waits for it, and when it goes.

`Obj.refs` counts the holds of clients, the unfinished work that takes the object as an argument,
and the objects that contain it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from tidegate.embedded import wire
from tidegate.embedded.ledger.model import Actor, Client, Obj, ProtocolError, Task, Template

if TYPE_CHECKING:
    from tidegate.embedded.ledger.core import Ledger

_FREED = wire.Failure(
    "ObjectFreedError",
    "This object was freed: every process that held a reference to it is gone. A reference that "
    "is pickled by hand keeps its object only while the process that pickled it lives.",
)
_NOT_STORED = wire.Failure("ObjectLostError", "This value is not where its maker said it was.")


class Objects:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.all: dict[int, Obj] = {}

    def on_share(self, client: Client, share: wire.Share) -> None:
        obj = self.hold(client, share.id, expected=True)
        obj.is_code, obj.call_to = share.is_code, share.actor
        obj.made_at = client.sites.get(share.site, "")
        if share.value is not None:
            self.supply(obj, share.value, share.contained)
        elif obj.pending:
            client.promised[obj.id] = obj

    def on_name_site(self, client: Client, site: wire.NameSite) -> None:
        client.sites[site.number] = site.text

    def on_made_at(self, client: Client, made: wire.MadeAt) -> None:
        if made.id in self.all:
            self.all[made.id].made_at = client.sites.get(made.site, "")

    def on_resolve(self, client: Client, resolve: wire.Resolve) -> None:
        self.supply(client.promised.pop(resolve.id, None), resolve.value)

    def on_hold(self, client: Client, hold: wire.Hold) -> None:
        self.hold(client, hold.id)

    def on_release(self, client: Client, release: wire.Release) -> None:
        holds, released = client.holds, []
        for object_id in release.ids:
            count = holds.pop(object_id, 0)
            if count:
                released.append(self.all[object_id])
                if count > 1:
                    holds[object_id] = count - 1
        self.unpin(released)

    def on_fetch(self, client: Client, fetch: wire.Fetch) -> None:
        for object_id in fetch.ids:
            obj = self.all.get(object_id)
            if obj is None or obj.value is not None:
                value = _FREED if obj is None or obj.value is None else obj.value
                self._ledger.send(client.number, wire.Result(object_id, value))
            else:
                obj.subscribers = obj.subscribers or []
                obj.subscribers.append(client)
                self._ledger.lineage.want(obj)

    def check_new(self, first: int, count: int = 1, arguments: Sequence[int] = ()) -> None:
        """Call this before any change, so that a peer that reuses an id harms only itself."""
        ids = range(first, first + count)
        in_use = first in self._ledger.tasks.unfinished or not self.all.keys().isdisjoint(ids)
        if in_use or (arguments and any(map(ids.__contains__, arguments))):
            raise ProtocolError(f"The id {first:x} is in use.")

    def hold(self, client: Client, object_id: int, expected: bool = False) -> Obj:
        """Count a client's reference. An unknown id is pending if `expected`, or else freed."""
        if expected and object_id not in self.all:
            self.all[object_id] = Obj(object_id, 0)
        (obj,) = self.pin((object_id,))
        client.holds[object_id] = client.holds.get(object_id, 0) + 1
        return obj

    def pin(self, ids: Iterable[int]) -> tuple[Obj, ...]:
        pinned = []
        for object_id in ids:
            obj = self.all.get(object_id)
            if obj is None:
                obj = self.all[object_id] = Obj(object_id, 0, pending=False, value=_FREED)
            obj.refs += 1
            pinned.append(obj)
        return tuple(pinned)

    def unpin(self, objects: list[Obj]) -> None:
        """Drop one reference to each. This uses up the list."""
        while objects:
            obj = objects.pop()
            obj.refs -= 1
            if not obj.refs:
                self.retire(obj, objects)

    def retire(self, obj: Obj, to_unpin: list[Obj]) -> None:
        """Free an object that nothing refers to, but for what lineage still needs of it."""
        ledger = self._ledger
        if obj.contained or type(obj.value) is wire.Stored:
            ledger.copies.free(obj)
            to_unpin += obj.contained
            obj.value, obj.contained, obj.loss = None, (), "its last reference was dropped"
        if obj.role is not None or obj.known_by:
            self._end_role(obj)
        if obj.lineage_refs:
            return
        del self.all[obj.id]
        if obj.readers:
            self._answer_readers(obj, _FREED)
        task = obj.producer
        if task is not None:
            obj.producer = None
            del task.outputs[obj.index]
            if task.lineage_bytes and not task.outputs:
                ledger.lineage.drop(task, to_unpin)
        elif obj.pending:
            maker = ledger.clients.connected.get(wire.maker_of(obj.id))
            if maker is not None:
                maker.promised.pop(obj.id, None)

    def supply(self, obj: Obj | None, value: wire.Value, contained: Sequence[int] = ()) -> None:
        """Give an object its value, or discard the value if nobody wants it any more."""
        ledger = self._ledger
        if type(value) is wire.Stored and not ledger.copies.is_new(value):
            value = _NOT_STORED
        if obj is None or obj.value is not None or not obj.refs:
            if type(value) is wire.Stored:
                ledger.send(value.node, wire.Free([value.blob]))
            return
        obj.value, obj.pending = value, False
        if contained:
            obj.contained = self.pin(contained)
        if type(value) is wire.Stored:
            ledger.copies.add_original(obj, value)
        if obj.owner is not None:
            ledger.out[obj.owner.number].append(wire.Result(obj.id, value))
            obj.owner = None
        if obj.subscribers:
            for client in obj.subscribers:
                ledger.send(client.number, wire.Result(obj.id, value))
            obj.subscribers = None
        if obj.dependents:
            for work, count in obj.dependents.items():
                work.missing -= count
                if not work.missing:
                    ledger.ready.append(work)
            obj.dependents = None
        if obj.readers:
            readers, obj.readers = obj.readers, None
            for client, request in readers:
                ledger.copies.localize(obj, client, request)

    def await_arguments(self, work: Task | Actor) -> None:
        """Put `work` on the ready list once each of its arguments has a value."""
        for obj in work.deps:
            if obj.value is None:
                obj.dependents = obj.dependents or {}
                obj.dependents[work] = obj.dependents.get(work, 0) + 1
                work.missing += 1
                self._ledger.lineage.want(obj)
        if not work.missing:
            self._ledger.ready.append(work)

    def stop_awaiting(self, work: Task | Actor) -> None:
        work.missing = 0
        for obj in work.deps:
            if obj.dependents:
                obj.dependents.pop(work, None)

    def drop_client(self, client: Client) -> None:
        failure = wire.Failure(
            "OwnerDiedError",
            f"This is the result of an actor call, and the process that made the call (pid "
            f"{client.pid}) died before the actor answered.",
        )
        promised, client.promised = client.promised, {}
        for obj in promised.values():
            self.supply(obj, failure)
        holds, client.holds = client.holds, {}
        self.unpin([self.all[held] for held, count in holds.items() for _ in range(count)])

    def _end_role(self, obj: Obj) -> None:
        ledger = self._ledger
        for worker in (obj.known_by or {}).values():
            del worker.known[obj.id]
            ledger.send(worker.number, wire.Forget(obj.id))
        role, obj.role, obj.known_by = obj.role, None, None
        if isinstance(role, Actor):
            ledger.actors.on_unreferenced(role)
        elif role is not None and not isinstance(role, Template):
            role.awaited.pop(obj, None)

    def _answer_readers(self, obj: Obj, value: wire.Value) -> None:
        for client, request in obj.readers or ():
            self._ledger.reply(client.number, request, value)
        obj.readers = None
