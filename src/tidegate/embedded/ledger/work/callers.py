"""An actor's callers. Calls go straight to it, and pass here only with results that we count."""

from __future__ import annotations

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.members.clients import Clients
from tidegate.embedded.ledger.model import Actor, Client, ProtocolError, Worker
from tidegate.embedded.ledger.objects.references import Objects
from tidegate.embedded.ledger.states import ActorState

_UNREFERENCED = wire.Failure("ActorDiedError", "The actor ended when its last handle was gone.")


class Callers:
    def __init__(self, outbox: Outbox, clients: Clients, objects: Objects) -> None:
        self._outbox, self._clients, self._objects = outbox, clients, objects

    def on_watch(self, client: Client, watch: wire.WatchActor) -> None:
        handle = self._objects.all.get(watch.id)
        actor = handle and handle.role
        if not isinstance(actor, Actor) or actor.death is not None:
            death = actor.death if isinstance(actor, Actor) else None
            down = wire.ActorDown(watch.id, death or _UNREFERENCED, final=True)
            self._outbox.send(client.number, down)
            return
        actor.watchers[client.number], client.watching[actor.id] = client, actor
        if actor.state is ActorState.ALIVE and actor.worker is not None:
            up = wire.ActorUp(actor.id, actor.worker.number, actor.worker.node.number)
            self._outbox.send(client.number, up)

    def announce(self, actor: Actor, change: wire.ActorUp | wire.ActorDown) -> None:
        for number in actor.watchers:
            self._outbox.send(number, change)

    def announce_death(self, actor: Actor, down: wire.ActorDown) -> None:
        self.announce(actor, down)
        for watcher in actor.watchers.values():
            del watcher.watching[actor.id]
        actor.watchers.clear()

    def drop_client(self, departed: Client) -> None:
        for actor in departed.watching.values():
            del actor.watchers[departed.number]
        departed.watching.clear()

    def on_publish(self, worker: Worker, publish: wire.Publish) -> None:
        objects = self._objects
        if publish.contained and len(publish.contained) < len(publish.values):
            raise ProtocolError(f"The results of call {publish.id:x} are incomplete.")
        for index in range(len(publish.values)):
            objects.check_is_answer(publish.id + index)
        caller = self._clients.connected.get(wire.maker_of(publish.id))
        if worker.actor is None:  # Its callers have been told that it is dead.
            caller = None
        if caller is not None and publish.wants_retry:
            self._outbox.send(caller.number, wire.Delivered(publish.id, publish.values, None))
            return
        granted = []
        for index, value in enumerate(publish.values):
            obj = objects.all.get(publish.id + index) if caller else None
            granted.append(obj is None)
            if caller is not None:
                obj = obj or objects.hold(caller, publish.id + index, expected=True)
                objects.strike_promise(caller, obj)
            objects.supply(obj, value, publish.contained[index] if publish.contained else ())
        if caller is not None:
            self._outbox.send(caller.number, wire.Delivered(publish.id, publish.values, granted))
