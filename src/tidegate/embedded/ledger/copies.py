"""Where large values lie: one original each, and spare copies that a store may drop."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tidegate.embedded import wire
from tidegate.embedded.ledger.model import Client, Node, NodeState, Obj, Transfer

if TYPE_CHECKING:
    from tidegate.embedded.ledger.core import Ledger


class Copies:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.by_blob: dict[int, Obj] = {}

    def is_new(self, value: wire.Stored) -> bool:
        """Say whether a peer's word of a new blob can be true."""
        return value.node in self._ledger.nodes.living and value.blob not in self.by_blob

    def add_original(self, obj: Obj, value: wire.Stored) -> None:
        self.by_blob[value.blob] = obj
        node = self._ledger.nodes.living[value.node]
        node.originals[value.blob] = obj
        self._ledger.nodes.touch(node)

    def free(self, obj: Obj) -> None:
        value = obj.value
        if not isinstance(value, wire.Stored):
            return
        del self.by_blob[value.blob]
        home = self._ledger.nodes.living[value.node]
        del home.originals[value.blob]
        for node in (home, *(obj.spares or {}).values()):
            node.spares.pop(value.blob, None)
            self._ledger.send(node.number, wire.Free([value.blob]))
        obj.spares = None
        self._ledger.nodes.touch(home)

    def on_localize(self, client: Client, localize: wire.Localize) -> None:
        (obj,) = self._ledger.objects.pin((localize.id,))
        self.localize(obj, client, localize.request)
        self._ledger.objects.unpin([obj])

    def localize(self, obj: Obj, client: Client, request: int) -> None:
        """Answer `request` with a value that the client can read on its own node."""
        ledger, value, node = self._ledger, obj.value, client.node
        if not client.connected:
            return
        if ledger.objects.all.get(obj.id) is not obj:
            self.on_localize(client, wire.Localize(request, obj.id))
        elif value is None and ledger.tasks.must_give_back(client, obj):
            ledger.reply(client.number, request, wire.ARGUMENT_LOST)
        elif value is None:
            obj.readers = obj.readers or []
            obj.readers.append((client, request))
            ledger.lineage.want(obj)
        elif not isinstance(value, wire.Stored):
            ledger.reply(client.number, request, value)
        elif value.node == node.number or value.blob in node.spares:
            here = wire.Stored(value.blob, value.size_bytes, node.number)
            ledger.reply(client.number, request, here)
        else:
            self.pull(obj, node, keep=False).readers.append((client, request))

    def pull(self, obj: Obj, node: Node, keep: bool) -> Transfer:
        """Copy a stored object to `node`. With `keep`, that copy becomes the original."""
        value = obj.value
        assert isinstance(value, wire.Stored)
        transfer = node.pulls.get(value.blob)
        if transfer is None:
            transfer = node.pulls[value.blob] = Transfer(obj, value.node, keep, [])
            self._ledger.send(node.number, wire.Pull(value, keep))
        return transfer

    def on_copied(self, node: Node, copied: wire.Copied) -> None:
        ledger, transfer = self._ledger, node.pulls.pop(copied.blob)
        obj = self.by_blob.get(copied.blob)
        if obj is None:
            ledger.send(node.number, wire.Free([copied.blob]))
        elif copied.blob not in node.originals:
            obj.spares = obj.spares or {}
            obj.spares[node.number] = node
            node.spares[copied.blob] = obj
            if copied.kept:
                self._promote(obj, node)
        self._conclude(node, transfer)

    def on_copy_failed(self, node: Node, failed: wire.CopyFailed) -> None:
        ledger, transfer = self._ledger, node.pulls.pop(failed.blob)
        if failed.failure is not None:
            for client, request in transfer.readers:
                ledger.reply(client.number, request, failed.failure)
            source = ledger.nodes.living.get(transfer.source)
            if transfer.keep and source is not None:
                ledger.nodes.call_off_drain(source, failed.failure.text)
            return
        # The source is dying or has lost its copy. Word of that is on its way to us.
        node.pulls[failed.blob] = transfer

        def again() -> None:
            if node.pulls.pop(failed.blob, None) is transfer:
                self._conclude(node, transfer)

        ledger.timers.at(ledger.now + 0.02, again)

    def on_copy_gone(self, node: Node, gone: wire.CopyGone) -> None:
        obj = node.spares.pop(gone.blob, None)
        if obj is not None:
            assert obj.spares is not None
            del obj.spares[node.number]
        elif gone.blob in node.originals:
            self._lose_original(node, gone.blob, gone.reason)
            self._ledger.nodes.touch(node)

    def on_unclaimed(self, node: Node, unclaimed: wire.Unclaimed) -> None:
        writer = self._ledger.clients.connected.get(unclaimed.writer)
        if writer is None:
            self.free_unclaimed(node, unclaimed.blobs)
        else:  # Its last messages to us are still to be read.
            writer.unclaimed += unclaimed.blobs

    def free_unclaimed(self, node: Node, blobs: list[int]) -> None:
        unknown = [blob for blob in blobs if blob not in self.by_blob]
        if unknown:
            self._ledger.send(node.number, wire.Free(unknown))

    def lose_node(self, node: Node, reason: str) -> None:
        for blob in [*node.spares, *node.originals]:
            self.on_copy_gone(node, wire.CopyGone(blob, reason))
        pulls, node.pulls = node.pulls, {}
        for transfer in pulls.values():
            self._conclude(node, transfer)

    def _conclude(self, node: Node, transfer: Transfer) -> None:
        for client, request in transfer.readers:
            self.localize(transfer.obj, client, request)
        self._ledger.nodes.touch(node)
        self._ledger.nodes.touch_draining()

    def _lose_original(self, node: Node, blob: int, reason: str) -> None:
        ledger, obj = self._ledger, node.originals[blob]
        heirs = sorted((obj.spares or {}).values(), key=lambda n: n.state is not NodeState.ALIVE)
        if heirs:
            self._promote(obj, heirs[0], demote=False)
            self.pull(obj, heirs[0], keep=True)  # It has the bytes. This says not to drop them.
            return
        del node.originals[blob], self.by_blob[blob]
        contained = list(obj.contained)
        obj.value, obj.contained, obj.loss = None, (), reason
        ledger.objects.unpin(contained)

    def _promote(self, obj: Obj, node: Node, demote: bool = True) -> None:
        value = obj.value
        assert isinstance(value, wire.Stored) and obj.spares is not None
        old = self._ledger.nodes.all[value.node]
        del old.originals[value.blob], obj.spares[node.number], node.spares[value.blob]
        if demote:
            obj.spares[old.number] = old
            old.spares[value.blob] = obj
        node.originals[value.blob] = obj
        obj.value = wire.Stored(value.blob, value.size_bytes, node.number)
