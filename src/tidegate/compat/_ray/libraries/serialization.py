"""Ray's serialization context, on our pickler. With two, a script's class would arrive twice."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import IO, Any

from tidegate.engine import pickler
from tidegate.util.serialization import deregister_serializer, register_serializer


def dump(
    obj: Any, file: IO[bytes], protocol: int | None = None, buffer_callback: Any = None
) -> None:
    pickler.Pickler(file, protocol, buffer_callback).dump(obj)


def _rebuild(reduced: tuple[Any, ...]) -> Any:
    make, arguments, *state = reduced
    made = make(*arguments)
    if state and state[0]:
        getattr(made, "__setstate__", vars(made).update)(state[0])
    return made


class SerializationContext:
    def _register_cloudpickle_reducer(self, cls: type, reducer: Callable[[Any], Any]) -> None:
        register_serializer(cls, serializer=reducer, deserializer=_rebuild)

    def _register_cloudpickle_serializer(
        self,
        cls: type,
        custom_serializer: Callable[[Any], Any],
        custom_deserializer: Callable[[Any], Any],
    ) -> None:
        register_serializer(cls, serializer=custom_serializer, deserializer=custom_deserializer)

    def _unregister_cloudpickle_reducer(self, cls: type) -> None:
        deregister_serializer(cls)

    def serialize(self, value: Any) -> SimpleNamespace:
        """Ray Data asks this to learn a value's size."""
        buffers: list[Any] = []
        size_bytes = len(pickler.dumps(value, 5, buffers.append))
        return SimpleNamespace(total_bytes=size_bytes + sum(b.raw().nbytes for b in buffers))
