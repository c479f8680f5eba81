"""Drivers coming and going, and all that goes with a job."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tidegate.embedded import wire
from tidegate.embedded.ledger.model import Client, Node, Scope, Worker

if TYPE_CHECKING:
    from tidegate.embedded.ledger.core import Ledger


class Clients:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.connected: dict[int, Client] = {}
        self.drivers: dict[int, Client] = {}

    def join(self, join: wire.Join) -> int:
        ledger = self._ledger
        number, node = ledger.new_number(), ledger.nodes.head
        scope = Scope(number, number, join.job, wire.encode(join.job)) if join.job else None
        client = Client(number, scope, node, join.pid, joined_at=ledger.now)
        self.connected[number] = client
        assert node.arena is not None
        identity = wire.ClientIdentity(
            ledger.cluster, number, number, node.number, node.labels, node.arena
        )
        ledger.send(number, wire.Reply(0, wire.encode(identity)))
        if scope is not None:
            self.drivers[number] = client
            ledger.workers.prestart(scope, node)
        return number

    def on_closed(self, client: Client, _: object = None) -> None:
        ledger = self._ledger
        if self.connected.pop(client.number, None) is None:
            return
        client.connected = False
        if isinstance(client, Worker):
            ledger.workers.cut_off(client)
        elif self.drivers.pop(client.number, None):
            assert client.scope is not None
            self.end(client.scope, "its driver left")
        for actor in client.watching.values():
            del actor.watchers[client.number]
        client.watching.clear()
        ledger.objects.drop_client(client)
        ledger.tasks.unbind_streams(client)
        ledger.copies.free_unclaimed(client.node, client.unclaimed)
        ledger.reports.on_silence(client.number)

    def end(self, scope: Scope, why: str) -> None:
        """End a scope's tasks, actors, groups and workers."""
        ledger = self._ledger
        scope.ended = True
        failure = wire.Failure("OwnerDiedError", f"The job behind this object is gone: {why}.")
        ledger.actors.end_scope(scope, why)
        for worker in list(ledger.workers.all.values()):
            if worker.scope is scope and not worker.crew.config.for_actor:
                ledger.workers.kill(worker, failure)
                ledger.workers.release_early(worker)
        ledger.tasks.end_scope(scope, failure)
        for group in list(scope.groups.values()):
            ledger.groups.remove(group)
        scope.removed_groups.clear()
        ledger.autoscaler.forget_request(scope)

    def on_output(self, node: Node, output: wire.Output) -> None:
        worker = node.workers.get(output.worker)
        if worker is None or worker.scope is None:
            return
        output.label = output.label or worker.label
        self._ledger.journal.keep_output(worker.scope.job, node.number, output)
        if worker.scope.config.log_to_driver:
            self._ledger.send(worker.scope.job, output)
