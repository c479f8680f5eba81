"""Where large values lie: one original each, and spare copies that a store may drop."""

from __future__ import annotations

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.members.clients import Clients
from tidegate.embedded.ledger.members.nodes import Nodes
from tidegate.embedded.ledger.model import Client, Node, Obj, Transfer
from tidegate.embedded.ledger.states import NodeState


class Copies:
    def __init__(self, outbox: Outbox, nodes: Nodes, clients: Clients) -> None:
        self._outbox, self._nodes, self._clients = outbox, nodes, clients
        self.by_blob: dict[int, Obj] = {}

    def is_new(self, value: wire.Stored) -> bool:
        """Say whether a peer's word of a new blob can be true."""
        return value.node in self._nodes.living and value.blob not in self.by_blob

    def add_original(self, obj: Obj, value: wire.Stored) -> None:
        self.by_blob[value.blob] = obj
        node = self._nodes.living[value.node]
        node.originals[value.blob] = obj
        self._nodes.note_use(node)

    def free(self, obj: Obj, value: wire.Stored) -> None:
        """Have every copy of an object dropped."""
        del self.by_blob[value.blob]
        home = self._nodes.living[value.node]
        del home.originals[value.blob]
        for node in (home, *(obj.spares or {}).values()):
            node.spares.pop(value.blob, None)
            self._outbox.send(node.number, wire.Free([value.blob]))
        obj.spares = None
        self._nodes.note_use(home)

    # Copying

    def pull(self, obj: Obj, node: Node, keep: bool) -> Transfer:
        """Copy a stored object to `node`. With `keep`, that copy becomes the original."""
        value = obj.value
        assert isinstance(value, wire.Stored)
        transfer = node.pulls.get(value.blob)
        if transfer is None:
            transfer = node.pulls[value.blob] = Transfer(obj, value.node, keep)
            self._outbox.send(node.number, wire.Pull(value, keep))
        return transfer

    def end_pull(self, node: Node, blob: int) -> Transfer:
        return node.pulls.pop(blob)

    def add_copy(self, node: Node, blob: int, kept: bool) -> None:
        obj = self.by_blob.get(blob)
        if obj is None:
            self._outbox.send(node.number, wire.Free([blob]))
        elif blob not in node.originals:
            obj.spares = obj.spares or {}
            obj.spares[node.number] = node
            node.spares[blob] = obj
            if kept:
                self._promote(obj, node)

    def lose_copy(self, node: Node, blob: int) -> Obj | None:
        """Forget a copy. Return its object if that was the last."""
        obj = node.spares.pop(blob, None)
        if obj is not None:
            assert obj.spares is not None
            del obj.spares[node.number]
            return None
        obj = node.originals.get(blob)
        if obj is None:
            return None
        self._nodes.note_use(node)
        if not obj.spares:
            del node.originals[blob], self.by_blob[blob]
            return obj
        heir = min(obj.spares.values(), key=lambda node: node.state is not NodeState.ALIVE)
        self._promote(obj, heir, demote=False)
        self.pull(obj, heir, keep=True)  # It has the bytes. This says not to drop them.
        return None

    def _promote(self, obj: Obj, node: Node, demote: bool = True) -> None:
        value = obj.value
        assert isinstance(value, wire.Stored) and obj.spares is not None
        old = self._nodes.all[value.node]
        del old.originals[value.blob], obj.spares[node.number], node.spares[value.blob]
        if demote:
            obj.spares[old.number] = old
            old.spares[value.blob] = obj
        node.originals[value.blob] = obj
        obj.value = wire.Stored(value.blob, value.size_bytes, node.number)

    # Blobs that their writer may never have told us of

    def on_unclaimed(self, node: Node, unclaimed: wire.Unclaimed) -> None:
        writer = self._clients.connected.get(unclaimed.writer)
        if writer is None:
            self._free_unknown(node, unclaimed.blobs)
        else:  # Its last messages to us are still to be read.
            writer.unclaimed += unclaimed.blobs

    def free_unclaimed(self, departed: Client) -> None:
        self._free_unknown(departed.node, departed.unclaimed)
        departed.unclaimed.clear()

    def _free_unknown(self, node: Node, blobs: list[int]) -> None:
        unknown = [blob for blob in blobs if blob not in self.by_blob]
        if unknown:
            self._outbox.send(node.number, wire.Free(unknown))
