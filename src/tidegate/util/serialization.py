"""Sending values that do not pickle, and finding out why they do not."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TextIO

from tidegate.engine import current
from tidegate.serialization import serializers
from tidegate.serialization.unsendable import find_unsendable

__all__ = [
    "FailureTuple",
    "deregister_serializer",
    "inspect_serializability",
    "register_serializer",
]


def register_serializer(
    cls: type, *, serializer: Callable[[Any], Any], deserializer: Callable[[Any], Any]
) -> None:
    """From this process, send each instance of just `cls` as `deserializer(serializer(it))`."""
    if not (isinstance(cls, type) and callable(serializer) and callable(deserializer)):
        raise TypeError("register_serializer() takes a class and two functions.")
    serializers.custom[cls] = serializer, deserializer
    if current.engine is not None:
        current.engine.update_serializer(cls)


def deregister_serializer(cls: type) -> None:
    """Undo `register_serializer`, so that `cls` is pickled in the usual way."""
    if serializers.custom.pop(cls, None) and current.engine is not None:
        current.engine.update_serializer(cls)


class FailureTuple(NamedTuple):
    """The innermost part that cannot be sent, and the way to it."""

    name: str
    obj: Any

    def __hash__(self) -> int:
        return hash(self.name)


def inspect_serializability(
    base_obj: Any, name: str | None = None, depth: int = 3, print_file: TextIO | None = None
) -> tuple[bool, set[FailureTuple]]:
    """Print and return whether `base_obj` can be sent, and if not, a part that is at fault.

    The search goes at least `depth` levels down.
    """
    from tidegate.serialization import pickler

    label = name or getattr(base_obj, "__name__", type(base_obj).__name__)
    found = find_unsendable(base_obj, str(label), pickler.dumps, depth)
    if found is None:
        print(f"{label} can be serialized.", file=print_file)
        return True, set()
    print(f"{label} cannot be serialized: {found[0]} is {found[1]!r}.", file=print_file)
    return False, {FailureTuple(*found)}
