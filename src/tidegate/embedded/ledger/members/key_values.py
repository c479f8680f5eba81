"""A small store of keys and values that all clients share, for as long as the cluster lasts."""

from __future__ import annotations

from tidegate._sizes import MIB, format_size
from tidegate.embedded import wire
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.model import Client

MAX_BYTES = 512 * MIB
_ENTRY_BYTES = 200


class KeyValues:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._values: dict[tuple[bytes, bytes], bytes] = {}
        self._size_bytes = 0

    def on_put(self, client: Client, put: wire.PutKey) -> None:
        name = put.namespace, put.key
        old = self._values.get(name)
        if old is None or put.overwrite:
            size_bytes = self._size_bytes + _cost(name, put.value) - _cost(name, old)
            if size_bytes > MAX_BYTES:
                text = (
                    f"The key-value store holds at most {format_size(MAX_BYTES)}, and has no room "
                    f"for {put.key[:80]!r} with {format_size(len(put.value))}. Pass large data "
                    "through put(), for instance with tune.with_parameters."
                )
                self._outbox.refuse(client.number, put.request, text)
                return
            self._values[name], self._size_bytes = put.value, size_bytes
        self._outbox.reply(client.number, put.request, old is not None)

    def on_get(self, client: Client, get: wire.GetKey) -> None:
        self._outbox.reply(client.number, get.request, self._values.get((get.namespace, get.key)))

    def on_delete(self, client: Client, delete: wire.DeleteKeys) -> None:
        keys = self._keys(delete.namespace, delete.key) if delete.is_prefix else [delete.key]
        names = self._values.keys() & {(delete.namespace, key) for key in keys}
        self._size_bytes -= sum(_cost(name, self._values.pop(name)) for name in names)
        self._outbox.reply(client.number, delete.request, len(names))

    def on_list(self, client: Client, ask: wire.ListKeys) -> None:
        self._outbox.reply(client.number, ask.request, self._keys(ask.namespace, ask.prefix))

    def _keys(self, namespace: bytes, prefix: bytes) -> list[bytes]:
        return [key for space, key in self._values if space == namespace and key.startswith(prefix)]


def _cost(name: tuple[bytes, bytes], value: bytes | None) -> int:
    return 0 if value is None else _ENTRY_BYTES + sum(map(len, (*name, value)))
