"""Digests of large values by `pickle`, which goes through them ten times as fast as a `Hasher`."""

from __future__ import annotations

import copyreg
import gc
import itertools
import pickle
from collections.abc import Callable, Collection, Iterator
from types import ModuleType
from typing import Any, NoReturn

from xxhash import xxh3_128

from tidegate.serialization import serializers
from tidegate.usercode import definitions
from tidegate.usercode.content import ATOMS

_MUTABLE = frozenset({list, dict, set, bytearray})
_VALUES = ("datetime", "decimal")
_HOOKS = "__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs_ex__", "_tidegate_key"


class Sink:
    def __init__(self) -> None:
        self.hash, self.size_bytes = xxh3_128(), 0

    def write(self, data: Any) -> None:
        self.hash.update(data)
        self.size_bytes += len(data)


def is_flat(container: Any) -> bool:
    """A dict's keys are left out: if they are Python's own, they cannot change."""
    return ATOMS.issuperset(map(type, container.values() if type(container) is dict else container))


class _OnlyPlain(pickle.Pickler):
    def reducer_override(self, obj: Any) -> NoReturn:
        raise TypeError


def write_plain(value: Any, sink: Sink) -> bool:
    """Return whether it has only Python's own types. Which parts are one object does not show."""
    pickler = _OnlyPlain(sink, 5)
    pickler.fast = True
    try:
        pickler.dump(value)
    except (TypeError, ValueError):
        return False
    return True


def is_record(kind: Any) -> bool:
    """Say whether it is a class of the user's whose objects are nothing but their attributes."""
    if issubclass(kind, type | ModuleType) or definitions.is_librarys_class(kind):
        return False
    is_registered = kind in serializers.custom or kind in copyreg.dispatch_table
    has_arguments = hasattr(kind, "__getnewargs__") and not issubclass(kind, tuple)
    has_hook = any(getattr(kind, name, None) is not getattr(object, name, None) for name in _HOOKS)
    return not (is_registered or has_arguments or has_hook)


class Graph(pickle.Pickler):
    """Writes containers and records, each just once over all its `dump`s."""

    def __init__(self, sink: Sink, encode: Callable[[Any], bytes]) -> None:
        """`encode` gives what is written for any other object."""
        super().__init__(sink, 5)
        self._encode = encode
        self._is_written: dict[type, bool] = {}
        self.records: set[type] = set()

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind not in self._is_written:
            self.records.update([kind] * is_record(kind))
            is_value = kind.__module__ in _VALUES and kind.__name__ != "Context"
            self._is_written[kind] = is_value or kind in self.records
        if self._is_written[kind]:
            return obj.__reduce_ex__(5)
        return NotImplemented if obj is bytes else (bytes, (self._encode(obj),))


def parts_in(level: list[Any], records: set[type]) -> Iterator[int]:
    """Return the ids of the containers and records in these that can change, found in bulk."""
    found: dict[int, Any] = {}
    changing = _MUTABLE | records
    while level:
        new = dict(zip(map(id, level), level, strict=True))
        for key in new.keys() & found.keys():
            del new[key]
        found |= new
        level = list(_of_kinds(changing | {tuple, frozenset}, gc.get_referents(*new.values())))
    return map(id, _of_kinds(changing, found.values()))


def _of_kinds(kinds: frozenset[type], values: Collection[Any]) -> Iterator[Any]:
    return itertools.compress(values, map(kinds.__contains__, map(type, values)))
