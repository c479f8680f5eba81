"""Brings values to the nodes of those who read them, and hears what became of each copy."""

from __future__ import annotations

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.agenda import Agenda, EvacuationFailed, Readable, TransferEnded
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.members.nodes import Nodes
from tidegate.embedded.ledger.model import Client, Node, Obj, ProtocolError, Transfer, Worker
from tidegate.embedded.ledger.objects.copies import Copies
from tidegate.embedded.ledger.objects.references import Objects, is_due_for_pruning

_RETRY_AFTER_S = 0.02


class Reads:
    def __init__(
        self,
        clock: Clock,
        outbox: Outbox,
        agenda: Agenda,
        nodes: Nodes,
        copies: Copies,
        objects: Objects,
    ) -> None:
        self._clock, self._outbox, self._agenda = clock, outbox, agenda
        self._nodes, self._copies, self._objects = nodes, copies, objects

    def on_localize(self, client: Client, localize: wire.Localize) -> None:
        (obj,) = self._objects.pin((localize.id,))
        self._localize(obj, client, localize.request)
        self._objects.unpin([obj])

    def on_readable(self, news: Readable) -> None:
        for client, request in news.readers:
            self._localize(news.obj, client, request)

    def _localize(self, obj: Obj, client: Client, request: int) -> None:
        """Answer `request` with a value that the client can read on its own node."""
        value, node = obj.value, client.node
        if not client.connected:
            return
        if self._objects.all.get(obj.id) is not obj:
            self.on_localize(client, wire.Localize(request, obj.id))
        elif value is None and _must_give_back(client, obj):
            self._outbox.reply(client.number, request, wire.ARGUMENT_LOST)
        elif value is None:
            obj.readers = obj.readers or []
            obj.readers.append((client, request))
            if is_due_for_pruning(obj.readers):
                obj.readers = [each for each in obj.readers if each[0].connected]
            self._objects.want(obj)
        elif not isinstance(value, wire.Stored):
            self._outbox.reply(client.number, request, value)
        elif value.node == node.number or value.blob in node.spares:
            here = wire.Stored(value.blob, value.size_bytes, node.number)
            self._outbox.reply(client.number, request, here)
        else:
            self._copies.pull(obj, node, keep=False).readers.append((client, request))

    # What nodes say

    def on_copied(self, node: Node, copied: wire.Copied) -> None:
        _check_asked(node, copied.blob)
        transfer = self._copies.end_pull(node, copied.blob)
        self._copies.add_copy(node, copied.blob, copied.kept)
        self._conclude(node, transfer)

    def on_copy_failed(self, node: Node, failed: wire.CopyFailed) -> None:
        _check_asked(node, failed.blob)
        transfer = node.pulls[failed.blob]

        def again() -> None:
            if node.pulls.get(failed.blob) is transfer:
                self._conclude(node, self._copies.end_pull(node, failed.blob))

        if failed.failure is None:  # The source is dying or has lost it. Word of that is coming.
            self._clock.after(_RETRY_AFTER_S, again)
            return
        self._copies.end_pull(node, failed.blob)
        for client, request in transfer.readers:
            self._outbox.reply(client.number, request, failed.failure)
        source = self._nodes.living.get(transfer.source)
        if transfer.keep and source is not None:
            self._agenda.news.append(EvacuationFailed(source, failed.failure.text))

    def on_copy_gone(self, node: Node, gone: wire.CopyGone) -> None:
        lost = self._copies.lose_copy(node, gone.blob)
        if lost is not None:
            self._objects.lose_value(lost, gone.reason)

    def lose_node(self, node: Node, reason: str) -> None:
        for blob in [*node.spares, *node.originals]:
            self.on_copy_gone(node, wire.CopyGone(blob, reason))
        for transfer in [self._copies.end_pull(node, blob) for blob in list(node.pulls)]:
            self._conclude(node, transfer)

    def _conclude(self, node: Node, transfer: Transfer) -> None:
        for client, request in transfer.readers:
            self._localize(transfer.obj, client, request)
        self._nodes.note_use(node)
        if self._nodes.draining:
            self._agenda.news.append(TransferEnded())


def _check_asked(node: Node, blob: int) -> None:
    if blob not in node.pulls:
        raise ProtocolError(f"Nobody asked for a copy of {blob:x}.")


def _must_give_back(reader: Client, lost: Obj) -> bool:
    """Say whether a task that is loading this argument must give its worker up to wait for it.

    A task lends out only its CPU, and making the argument again may take its GPU.
    """
    task = next(iter(reader.tasks.values()), None) if isinstance(reader, Worker) else None
    # If the worker has a reference, it may be the running function that asks.
    if task is None or lost not in task.deps or lost.id in reader.holds:
        return False
    return any(resource != "CPU" for resource, _ in task.demand)
