"""What libraries ask of the engine beyond its API: keys and values, and news of objects."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tidegate.embedded import wire
from tidegate.embedded.client.refs import Ref, References
from tidegate.embedded.client.requests import when_answered


class Location(NamedTuple):
    size_bytes: int
    node_id: str | None
    """The node that it was stored on. None for a small value, which travels in messages."""


class Services:
    def __init__(self, refs: References) -> None:
        self._refs, self._head = refs, refs.head

    def put_key(self, namespace: bytes, key: bytes, value: bytes, overwrite: bool) -> bool:
        """Return whether the key was there before."""
        return bool(self._head.request(wire.PutKey(0, namespace, key, value, overwrite), bool))

    def get_key(self, namespace: bytes, key: bytes) -> bytes | None:
        value: bytes | None = self._head.request(wire.GetKey(0, namespace, key), bytes | None)
        return value

    def delete_keys(self, namespace: bytes, key: bytes, is_prefix: bool) -> int:
        return int(self._head.request(wire.DeleteKeys(0, namespace, key, is_prefix), int))

    def list_keys(self, namespace: bytes, prefix: bytes) -> list[bytes]:
        return list(self._head.request(wire.ListKeys(0, namespace, prefix), list[bytes]))

    def locate(self, refs: list[Ref]) -> list[Location | None]:
        """Return None for each that has no value yet. This moves no stored data."""
        if self._refs.expect(refs):
            self._head.sync()
        return [self._location(ref.value) for ref in refs]

    def _location(self, value: wire.Value | None) -> Location | None:
        if isinstance(value, wire.Stored):
            return Location(value.size_bytes, wire.to_hex(self._refs.cluster, value.node))
        if isinstance(value, wire.Failure):
            return Location(len(value.packed or value.text), None)
        return None if value is None else Location(len(value), None)

    def when_freed(self, ref: Ref, callback: Callable[[], None]) -> None:
        """Call back, at least once, when no process, task or object refers to the object.

        The callback holds up this process's messages, so it must not wait or use the engine.
        """
        self._refs.share(ref)
        when_answered(self._head.reactor, self._head.ask(wire.AwaitFree(0, ref.key)), callback)
