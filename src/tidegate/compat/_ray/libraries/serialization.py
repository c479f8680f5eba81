"""Ray's serialization context, on our pickler. With two, a script's class would arrive twice."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable
from types import SimpleNamespace
from typing import IO, Any

from tidegate.serialization import pickler


def dump(
    obj: Any, file: IO[bytes], protocol: int | None = None, buffer_callback: Any = None
) -> None:
    pickler.Pickler(file, protocol, buffer_callback).dump(obj)


_reducers: dict[type, Callable[[Any], Any]] = {}
"""They belong to the libraries, so unlike a program's serializers they reach forked workers."""
pickler.Pickler.dispatch_table = ChainMap(_reducers, *pickler.Pickler.dispatch_table.maps)


class SerializationContext:
    def _register_cloudpickle_reducer(self, cls: type, reducer: Callable[[Any], Any]) -> None:
        _reducers[cls] = reducer

    def _register_cloudpickle_serializer(
        self,
        cls: type,
        custom_serializer: Callable[[Any], Any],
        custom_deserializer: Callable[[Any], Any],
    ) -> None:
        _reducers[cls] = lambda value: (custom_deserializer, (custom_serializer(value),))

    def _unregister_cloudpickle_reducer(self, cls: type) -> None:
        _reducers.pop(cls, None)

    def serialize(self, value: Any) -> SimpleNamespace:
        """Ray Data asks this to learn a value's size."""
        buffers: list[Any] = []
        size_bytes = len(pickler.dumps(value, 5, buffers.append))
        return SimpleNamespace(total_bytes=size_bytes + sum(b.raw().nbytes for b in buffers))
