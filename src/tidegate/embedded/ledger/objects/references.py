"""The table of objects: who refers to each, who waits for it, and when it goes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Sized

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.agenda import Agenda, Readable, Unreferenced
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.members.clients import Clients
from tidegate.embedded.ledger.model import Client, Obj, ProtocolError, Role, Work
from tidegate.embedded.ledger.objects.copies import Copies
from tidegate.embedded.ledger.objects.inline import MIN_COUNTED_BYTES, InlineBudget
from tidegate.embedded.ledger.objects.lineage import Lineage

_FREED = wire.Failure(
    "ObjectFreedError",
    "This object was freed: every process that held a reference to it is gone. A reference that "
    "is pickled by hand keeps its object only while the process that pickled it lives.",
)
_NOT_STORED = wire.Failure("ObjectLostError", "This value is not where its maker said it was.")

MAX_ID = 1 << 63
"""This leaves room for the ids that follow on from it, within the 64 bits of a message."""


def check_id(an_id: int) -> None:
    if not 0 < an_id < MAX_ID:
        raise ProtocolError(f"{an_id} is no id.")


def is_due_for_pruning(waiting: Sized) -> bool:
    """Say whether to strike departed clients off a list now. It is so each time that it doubles."""
    return len(waiting) >= 8 and len(waiting).bit_count() == 1


def is_usable(argument: Obj) -> bool:
    return argument.value is not None and type(argument.value) is not wire.Failure


class Objects:
    def __init__(
        self,
        outbox: Outbox,
        agenda: Agenda,
        clients: Clients,
        copies: Copies,
        inline: InlineBudget,
        lineage: Lineage,
    ) -> None:
        self._outbox, self._agenda, self._clients = outbox, agenda, clients
        self._copies, self._inline, self._lineage = copies, inline, lineage
        self.all: dict[int, Obj] = {}
        self._awaiting_free: dict[int, list[tuple[int, int]]] = {}
        """By object, the numbers of clients and their requests."""

    # What clients say

    def on_share(self, client: Client, share: wire.Share) -> None:
        if share.id not in self.all:
            self.check_new(share.id, 1, share.contained)
        elif share.is_code:
            self.check_code(share.id)
        else:  # The actor that owes it may have published it already.
            self.check_is_answer(share.id)
        obj = self.hold(client, share.id, expected=True)
        obj.is_code, obj.call_to = share.is_code, share.actor
        obj.made_at = client.sites.get(share.site, "")
        if share.value is not None:
            self.supply(obj, share.value, share.contained)
        elif obj.pending:
            client.promised[obj.id] = obj

    def on_made_at(self, client: Client, made: wire.MadeAt) -> None:
        if made.id in self.all:
            self.all[made.id].made_at = client.sites.get(made.site, "")

    def on_resolve(self, client: Client, resolve: wire.Resolve) -> None:
        self.supply(client.promised.pop(resolve.id, None), resolve.value, resolve.contained)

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
                self._outbox.send(client.number, wire.Result(object_id, value))
            else:
                obj.subscribers = obj.subscribers or []
                obj.subscribers.append(client)
                if is_due_for_pruning(obj.subscribers):
                    obj.subscribers = [each for each in obj.subscribers if each.connected]
                self.want(obj)

    def on_await_free(self, client: Client, wait: wire.AwaitFree) -> None:
        if wait.id in self.all and self.all[wait.id].refs:
            self._awaiting_free.setdefault(wait.id, []).append((client.number, wait.request))
        else:
            self._outbox.reply(client.number, wait.request)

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

    # Checks, to call before any change, so that a peer's mistake harms only itself

    def check_new(self, first: int, count: int = 1, arguments: Sequence[int] = ()) -> None:
        """Check the ids of objects that are to be made, perhaps from `arguments`."""
        check_id(first)
        if count == 1:
            in_use = first in self.all or first in arguments
        else:
            ids = range(first, first + count)
            in_use = not self.all.keys().isdisjoint(ids) or any(map(ids.__contains__, arguments))
        if in_use:
            raise ProtocolError(f"The id {first:x} is in use.")

    def check_is_answer(self, object_id: int) -> None:
        """Check an id of which both an actor and its caller may tell us."""
        check_id(object_id)
        obj = self.all.get(object_id)
        if obj is not None and (obj.producer or obj.role or obj.is_code):
            raise ProtocolError(f"The id {object_id:x} is in use.")

    def check_code(self, object_id: int) -> None:
        obj = self.all.get(object_id)
        if obj is None or not obj.is_code or type(obj.value) is not bytes:
            raise ProtocolError(f"The object {object_id:x} is not code.")

    # New objects

    def add_promise(self, client: Client, object_id: int) -> Obj:
        """Make a pending object that the client holds, and is sent the value of."""
        obj = self.hold(client, object_id, expected=True)
        obj.owner = client
        return obj

    def set_role(self, obj: Obj, role: Role | None) -> None:
        obj.role = role

    def strike_promise(self, client: Client, obj: Obj) -> None:
        """Note that someone else supplies what `client` was to resolve."""
        client.promised.pop(obj.id, None)

    # Counting

    def hold(self, client: Client, object_id: int, expected: bool = False) -> Obj:
        """Count a client's reference. An unknown id is pending if `expected`, or else freed."""
        if expected and object_id not in self.all:
            self.all[object_id] = Obj(object_id, 0)
        (obj,) = self.pin((object_id,))
        client.holds[object_id] = client.holds.get(object_id, 0) + 1
        return obj

    def pin(self, ids: Iterable[int]) -> tuple[Obj, ...]:
        """Count one reference to each, which the caller must `unpin`."""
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
                self._free(obj, objects)

    def _free(self, obj: Obj, to_unpin: list[Obj]) -> None:
        """Free an object that nothing refers to, but for what lineage still needs of it."""
        if obj.role is not None or obj.known_by:
            role, obj.role = obj.role, None
            self._agenda.news.append(Unreferenced(obj, role))
        if self._awaiting_free:
            for number, request in self._awaiting_free.pop(obj.id, ()):
                self._outbox.reply(number, request)
        value = obj.value
        if obj.lineage_refs:
            if obj.is_code and type(value) is bytes:
                self._lineage.keep_code(obj)
            elif obj.contained or type(value) is wire.Stored:
                self._drop_value(obj, to_unpin)
            return
        if obj.contained or type(value) is not bytes or len(value) >= MIN_COUNTED_BYTES:
            self._drop_value(obj, to_unpin)
        del self.all[obj.id]
        if obj.readers:
            for client, request in obj.readers:
                self._outbox.reply(client.number, request, _FREED)
            obj.readers = None
        task = obj.producer
        if task is not None:
            obj.producer = None
            del task.outputs[obj.index]
            if task.lineage_bytes and not task.outputs:
                self._lineage.drop(task, to_unpin)
        elif obj.pending:
            maker = self._clients.connected.get(wire.maker_of(obj.id))
            if maker is not None:
                maker.promised.pop(obj.id, None)

    def _drop_value(self, obj: Obj, to_unpin: list[Obj]) -> None:
        value = obj.value
        if type(value) is wire.Stored:
            self._copies.free(obj, value)
        elif type(value) is bytes and len(value) >= MIN_COUNTED_BYTES and not obj.is_code:
            self._inline.remove(len(value))
        to_unpin += obj.contained
        obj.value, obj.contained, obj.loss = None, (), "its last reference was dropped"

    def trim_lineage(self) -> None:
        """Forget the oldest finished tasks until the rest fit the budget."""
        lineage = self._lineage
        while lineage.size_bytes > lineage.budget_bytes:
            to_unpin: list[Obj] = []
            lineage.drop(next(iter(lineage.kept.values())), to_unpin)
            self.unpin(to_unpin)

    # Values

    def supply(self, obj: Obj | None, value: wire.Value, contained: Sequence[int] = ()) -> None:
        """Give an object its value, or discard the value if nobody wants it any more."""
        if obj is None or obj.value is not None or not obj.refs:
            if type(value) is wire.Stored and self._copies.is_new(value):
                self._outbox.send(value.node, wire.Free([value.blob]))
            return
        if type(value) is bytes:
            if len(value) >= MIN_COUNTED_BYTES and not obj.is_code:
                self._inline.add(len(value))
        elif type(value) is wire.Stored:
            if self._copies.is_new(value):
                self._copies.add_original(obj, value)
            else:
                value = _NOT_STORED
        obj.value, obj.pending = value, False
        if contained:
            obj.contained = self.pin(contained)
        if obj.owner is not None:
            self._outbox.commands[obj.owner.number].append(wire.Result(obj.id, value))
            obj.owner = None
        if obj.subscribers:
            for client in obj.subscribers:
                self._outbox.send(client.number, wire.Result(obj.id, value))
            obj.subscribers = None
        if obj.dependents:
            for work, count in obj.dependents.items():
                work.missing -= count
                if not work.missing:
                    self._agenda.ready.append(work)
            obj.dependents = None
        if obj.readers:
            readers, obj.readers = obj.readers, None
            self._agenda.news.append(Readable(obj, readers))

    def lose_value(self, obj: Obj, why: str) -> None:
        """Note that the last copy of a stored object is gone."""
        contained = list(obj.contained)
        obj.value, obj.contained, obj.loss = None, (), why
        self.unpin(contained)

    def want(self, obj: Obj) -> None:
        """Note that someone waits for `obj`, and so have it made again if it is lost."""
        if obj.value is None and not obj.pending:
            obj.pending = True
            self._agenda.wanted.append(obj)

    def stop_wanting(self, obj: Obj) -> None:
        obj.pending = False

    def await_arguments(self, work: Work) -> None:
        """Put `work` on the ready list once each of its arguments has a value."""
        for obj in work.deps:
            if obj.value is None:
                obj.dependents = obj.dependents or {}
                obj.dependents[work] = obj.dependents.get(work, 0) + 1
                work.missing += 1
                if not obj.pending:
                    self.want(obj)
        if not work.missing:
            self._agenda.ready.append(work)

    def stop_awaiting(self, work: Work) -> None:
        work.missing = 0
        for obj in work.deps:
            if obj.dependents:
                obj.dependents.pop(work, None)
