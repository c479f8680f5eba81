"""Digests of values by their content, the same in every process.

Neither identity nor hash seeds show in them: a value that appears twice counts as two equal ones,
and the members of a set are sorted. The order of a dict does show, since a function can see it.
"""

from __future__ import annotations

import contextvars
import copyreg
import enum
import marshal
import os
import struct
import sys
import threading
import weakref
from collections.abc import Iterable
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

from xxhash import xxh3_128_digest

from tidegate import _libraries
from tidegate.engine.refs import ActorReference
from tidegate.serialization import serializers
from tidegate.serialization.pickler import home_of_generator
from tidegate.usercode import third_party

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, type(...)})
MARSHAL_VERSION = 2
"""The last that writes equal values alike, whether or not they are one object."""
SHORT_BYTES = 64
WITHOUT_CONTENT = (type(threading.Lock()), type(threading.RLock()), threading.local)
_DEFINITIONS = (FunctionType, type, ModuleType, CodeType)


class Unkeyable(Exception):
    def __init__(self, culprit: Any, why: str) -> None:
        self.kind, self.why = type(culprit), why
        self.path = ""
        """The way to the culprit, to which each container adds its step."""

    def __str__(self) -> str:
        kind = f"{self.kind.__module__}.{self.kind.__qualname__}".removeprefix("builtins.")
        return f"{self.path} is a {kind}, {self.why}"


class Hasher:
    """For one value, or several that do not change meanwhile. A subclass knows what code is."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, bytes]] = {}
        """Holds each object, so that its id stays its own."""
        self.work = 0
        """Roughly, how many objects were hashed."""

    def encode(self, value: Any) -> bytes:
        """Return a few bytes, of which none are the start of another value's."""
        return self._encode(value)

    def _encode(self, value: Any) -> bytes:
        """This is called at once for the containers that we make, as we take a value apart."""
        kind = type(value)
        if kind in ATOMS:
            return self._shortened(marshal.dumps(value, MARSHAL_VERSION))
        if (kind is tuple or kind is list) and ATOMS.issuperset(map(type, value)):
            return self._shortened(marshal.dumps(value, MARSHAL_VERSION))
        seen = self._seen
        if id(value) not in seen:
            self.work += 1
            seen[id(value)] = value, b"@%d;" % len(seen)  # What a circle comes back to.
            seen[id(value)] = value, b"#" + xxh3_128_digest(self._contents(value, kind))
        return seen[id(value)][1]

    def _shortened(self, data: bytes) -> bytes:
        self.work += 1 + len(data) // 256
        return data if len(data) <= SHORT_BYTES else b"#" + xxh3_128_digest(data)

    def _contents(self, value: Any, kind: type) -> bytes:
        if kind is tuple or kind is list:
            return kind.__name__.encode() + self._each(enumerate(value))
        if kind is dict or kind is MappingProxyType:
            keys, values = list(value), list(value.values())
            if ATOMS.issuperset(map(type, values)):
                return b"flat dict" + self._encode(keys) + self._encode(values)
            return b"dict" + self._encode(keys) + self._each(zip(keys, values, strict=True))
        if kind is set or kind is frozenset:
            return kind.__name__.encode() + b"".join(sorted(map(self.encode, value)))
        if kind is bytearray or kind is memoryview:
            view = memoryview(value)
            return b"buffer" + self.encode((kind.__name__, view.format, view.shape, bytes(view)))
        if issubclass(kind, _DEFINITIONS):
            return b"code" + self._encode(self._stand_in(value))
        return self._object(value, kind)

    def _stand_in(self, definition: Any) -> Any:
        """Return what to hash for a function, class, module or code object."""
        raise NotImplementedError

    def _parts(self, value: Any, kind: type) -> tuple[Any, ...]:
        return _taken_apart(value, kind)

    def _object(self, value: Any, kind: type) -> bytes:
        if kind.__name__ in ("ndarray", "memmap", "Buffer"):
            self.work += getattr(value, "nbytes", getattr(value, "size", 0)) // 16_384
        try:
            parts = self._parts(value, kind)
        except (Unkeyable, MemoryError, RecursionError):
            raise
        except Exception as error:
            raise Unkeyable(value, f"whose content cannot be read ({error})") from error
        return b"object" + b"".join(map(self._encode, parts))

    def _each(self, parts: Iterable[tuple[Any, Any]]) -> bytes:
        encoded = []
        for step, part in parts:
            try:
                encoded.append(self.encode(part))
            except Unkeyable as problem:
                problem.path = f"[{step!r}]{problem.path}"
                raise
        return b"".join(encoded)


def _taken_apart(value: Any, kind: Any) -> tuple[Any, ...]:
    """Return the values that make up `value`: as a rule, those that pickle would write."""
    if kind in serializers.custom:
        return kind, serializers.custom[kind][0](value)
    if issubclass(kind, ActorReference):
        raise Unkeyable(value, "and an actor's state cannot be read")
    if hasattr(kind, "_tidegate_key"):
        return value._tidegate_key()  # type: ignore[no-any-return]
    package = str(kind.__module__).partition(".")[0]
    if (
        package in third_party.BY_PACKAGE
        and (parts := third_party.BY_PACKAGE[package](value)) is not None
    ):
        return kind, parts
    if (special := _builtin_parts(value, kind)) is not None:
        return kind, special
    reducer = copyreg.dispatch_table.get(kind)
    reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # It goes by its name, as a function does, and may wrap one.
        module = getattr(value, "__module__", None)
        if _libraries.is_users(sys.modules.get(kind.__module__)):
            return kind, module, reduced, object.__getstate__(value)
        return kind, module, reduced, getattr(value, "__wrapped__", None)
    make, args, state, items, pairs = (*reduced, None, None, None)[:5]
    return make, args, state, items and list(items), pairs and list(pairs)


def _builtin_parts(value: Any, kind: type) -> Any:
    """Cover what pickle refuses, or writes with more or less than its content."""
    if issubclass(kind, enum.Enum):
        own = {name: part for name, part in vars(value).items() if not name.startswith("_")}
        return value._name_, value._value_, own
    if issubclass(kind, set | frozenset):
        return frozenset(value), value.__getstate__()
    if kind is struct.Struct:
        return value.format
    if kind is contextvars.ContextVar:  # A worker has its default.
        return value.name, contextvars.Context().run(_default_of, value)
    if issubclass(kind, WITHOUT_CONTENT) or is_process_wide(value):
        return ()
    if issubclass(kind, staticmethod | classmethod):
        return value.__func__
    if issubclass(kind, property):
        return value.fget, value.fset, value.fdel
    if kind is weakref.ref:
        return (value(),)
    if kind.__name__ in ("method", "builtin_function_or_method"):
        return _method_parts(value)
    if kind.__name__.endswith(("dict_keys", "dict_values", "dict_items")):
        return list(value)
    if kind.__name__ in ("getset_descriptor", "member_descriptor"):
        return value.__objclass__, value.__name__
    return None


def _default_of(variable: contextvars.ContextVar[Any]) -> tuple[Any, ...]:
    try:
        return (variable.get(),)
    except LookupError:
        return ()


def _method_parts(method: Any) -> tuple[Any, ...]:
    owner, name = method.__self__, getattr(method, "__name__", "")
    if owner is None or isinstance(owner, ModuleType):
        return sys.modules.get(method.__module__), method.__module__, method.__qualname__
    return owner, name, getattr(method, "__func__", None)


def is_process_wide(value: Any) -> bool:
    """These are each process's own. `from random import randint` brings such a generator."""
    streams = sys.stdin, sys.stdout, sys.stderr, os.environ
    return id(value) in map(id, streams) or home_of_generator(value) is not None
