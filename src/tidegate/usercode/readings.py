"""Reads one value as it stands: its digest, and what it holds that needs more than a copy.

A reading stops at functions and classes, whose parts are read by themselves. So to see whether a
value has changed in place, it is enough to read that value again.
"""

from __future__ import annotations

import contextvars
import enum
import functools
import marshal
import os
import pickle
import sys
import types
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from xxhash import xxh3_128_digest

from tidegate import _libraries
from tidegate.engine.refs import ActorReference, ObjectRef
from tidegate.serialization.pickler import Memoized, home_of_generator
from tidegate.usercode import bulk, content, definitions, generators, shared_memory
from tidegate.usercode.content import ATOMS, Hasher, Unkeyable
from tidegate.usercode.unavailable import Unavailable, reason_for

_MUTABLE = frozenset({list, dict, set, bytearray, types.MappingProxyType})
_CONTAINERS = frozenset({tuple, list, dict, set, frozenset})
_BULK_FROM_LENGTH, _BULK_FROM_WORK = 32, 1000
_MAX_QUICK_WORK = 64
_WRAPPERS = (
    *(types.MethodType, types.BuiltinFunctionType, staticmethod, classmethod, property),
    *(Memoized, functools.cached_property),
)
"""They cannot change, though what they hold can."""
_UNCHANGING = frozenset(
    [
        "builtins.range",
        "builtins.member_descriptor",
        "builtins.getset_descriptor",
        "types.GenericAlias",
        "types.UnionType",
        "re.Pattern",
        "decimal.Decimal",
        "fractions.Fraction",
        "uuid.UUID",
        "logging.Logger",
        "logging.RootLogger",
        "dataclasses.Field",
        "_struct.Struct",
        "collections._tuplegetter",
        "_collections._tuplegetter",
        "numpy.ufunc",
        "numpy._ArrayFunctionDispatcher",
    ]
)
_UNCHANGING_MODULES = ("datetime", "pathlib", "typing", "zoneinfo", "numpy.dtypes", "__future__")
_HOLDERS = ("builtins", "types", "collections", "functools", "argparse", "tidegate")
"""Their objects hold the user's values. Any other library's object is read whole, or not at all."""
_PER_PROCESS = (*content.WITHOUT_CONTENT, contextvars.ContextVar, weakref.ref)


class Reading(Hasher):
    def __init__(self, value: Any, is_to_compare: bool = False) -> None:
        """If it `is_to_compare`, its `parts` may be incomplete."""
        super().__init__()
        self.definitions: list[Any] = []
        """The functions, classes and modules in it that a worker may have otherwise."""
        self.packages: set[str] = set()
        self.parts: list[int] = []
        """The ids of the objects in it that can change, and so must stay one where shared."""
        self.generators: list[Any] = []
        self.memoized: list[Any] = []
        self.opaque: list[Any] = []
        """What cannot be read, or is each process's own: a connection, a lock."""
        self.shared: list[Any] = []
        self.can_change = self.has_instances = self.is_outdated = False
        self._depth_in_library = self._last_flat = 0
        self._graph: bulk.Graph | None = None
        self._nested: list[Any] = []
        self._sink, self._is_graph_free = bulk.Sink(), True
        self.digest = self._digest(value)
        self.is_flat = self._last_flat == id(value)
        """It is a long container of numbers and texts, and so equals any with its digest."""
        if self._nested and not is_to_compare:
            self.parts += bulk.parts_in(self._nested, self._graph.records if self._graph else set())
        del self._graph, self._sink, self._nested
        self._seen.clear()
        self._quick: bytes | None = None
        self._value: Callable[[], Any] = type(None)

    def _digest(self, value: Any) -> bytes:
        try:
            return self.encode(value)
        except RecursionError:  # Pickle gets further than we do, so it may still be sent.
            self._seen.clear()
        self.can_change, self._depth_in_library, limit = True, 0, sys.getrecursionlimit()
        sys.setrecursionlimit(3 * limit)
        try:
            return self.encode(value)
        except RecursionError:
            return os.urandom(16)
        finally:
            sys.setrecursionlimit(limit)

    def watch(self, value: Any) -> None:
        """Prepare for `has_changed`. If it can be helped, this does not keep the value alive."""
        self._value = weak_or_strong(value)
        is_plain = type(value) in _CONTAINERS and not (self.packages or self.definitions)
        if is_plain and self.work <= _MAX_QUICK_WORK:
            self._quick = _marshalled(value)

    def has_changed(self) -> bool:
        value = self._value()
        if value is None or (self._quick is not None and _marshalled(value) == self._quick):
            return False
        now = Reading(value, is_to_compare=True)
        self.is_outdated |= now.digest != self.digest or now._identities() != self._identities()
        return self.is_outdated

    def is_of(self, value_id: int) -> bool:
        """Say whether it holds for the value that has this id, as far as is known."""
        return not self.is_outdated and id(self._value()) == value_id

    def _identities(self) -> list[int]:
        return list(map(id, (*self.definitions, *self.opaque, *self.generators)))

    # Hashing

    def encode(self, value: Any) -> bytes:
        kind = type(value)
        if kind in _MUTABLE:
            self._note_mutable(value)
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        if kind in _CONTAINERS and len(value) > _BULK_FROM_LENGTH:
            return self._long(value)
        is_late = self.work > _BULK_FROM_WORK and kind not in ATOMS and kind not in _CONTAINERS
        if is_late and self._may_use_graph() and bulk.is_record(kind):
            return self._in_graph(value)
        return self._encode(value)

    def _note_mutable(self, value: Any) -> None:
        self.can_change = True
        if not self._depth_in_library:
            self.parts.append(id(value))

    def _long(self, value: Any) -> bytes:
        if not bulk.write_plain(value, sink := bulk.Sink()):
            return self._in_graph(value) if self._may_use_graph() else self._encode(value)
        if bulk.is_flat(value):
            self._last_flat = id(value)
        elif not self._depth_in_library:
            self._nested.append(value)
            self.can_change = True
        return self._note_written(value, sink)

    def _may_use_graph(self) -> bool:
        return self._is_graph_free and not self._depth_in_library

    def _in_graph(self, value: Any) -> bytes:
        self._seen[id(value)], self._is_graph_free = (value, b"@graph;"), False
        self._graph = self._graph or bulk.Graph(self._sink, self.encode)
        try:
            self._graph.dump(value)
        except (TypeError, pickle.PicklingError):  # It has unwritten parts now, so it stays taken.
            del self._seen[id(value)]
            return self._encode(value)
        self._is_graph_free = self.can_change = True
        self._nested.append(value)
        self.has_instances |= bool(self._graph.records)
        return self._note_written(value, self._sink)

    def _note_written(self, value: Any, sink: bulk.Sink) -> bytes:
        self.work, sink.size_bytes = self.work + 1 + sink.size_bytes // 256, 0
        self._seen[id(value)] = value, (found := b"#" + sink.hash.digest())
        return found

    def _stand_in(self, definition: Any) -> Any:
        kind = type(definition)
        if kind is CodeType:
            return _code_digest(definition, id(definition))
        if kind is FunctionType:
            name, is_librarys = definition.__module__, definitions.is_librarys_function(definition)
            about = definition.__qualname__, is_librarys or definition.__code__
        elif issubclass(kind, type):
            name, is_librarys = definition.__module__, definitions.is_librarys_class(definition)
            about = definition.__qualname__, is_librarys or definitions.is_importable(definition)
        else:
            name, namespace = definitions.name_of(definition), _libraries.attributes_of(definition)
            if definitions.module_with(namespace) is None and kind is types.ModuleType:
                self.can_change = True  # It is no module of this process's, so a mere value.
                return name, {k: v for k, v in namespace.items() if not k.startswith("__")}
            is_librarys, about = not definitions.is_users_module(definition), ("", None)
        if is_librarys:
            self.packages.add(str(name).partition(".")[0])
        else:
            self.definitions.append(definition)
        return name, about

    def _object(self, value: Any, kind: type) -> bytes:
        if kind is Unavailable:
            return reason_for(value).encode(errors="replace")
        if issubclass(kind, ObjectRef | ActorReference):
            self.packages.add("tidegate")
            return repr(value).encode()  # It shows the id.
        if hasattr(kind, "_tidegate_key"):
            _, target, *rest = value._tidegate_key()
            settings = kind, rest, vars(value).get("_options")
            return self.encode(target) + self._unchanging(self._encode, settings)
        if content.is_process_wide(value) or home_of_generator(value):
            return self._encode(kind) if value is os.environ else b"the process's own"
        if issubclass(kind, _PER_PROCESS):
            return self._opaque(value)
        if generators.is_generator(value):
            self.generators.append(value)
            self.parts.append(id(value))
            return self._encode(kind)
        if (view := shared_memory.view_of(value)) is not None:
            self.shared.append(view)
            return self._unchanging(self._encode, view.identity)
        if issubclass(kind, _WRAPPERS):
            self.memoized += [value] if kind is Memoized else []
            if kind is functools.cached_property:
                return self.encode(value.func)
            return super()._object(value, kind)
        is_librarys = definitions.is_librarys_class(kind)
        self.has_instances |= not is_librarys
        if _cannot_change(value, kind):
            return self._unchanging(self._whole_or_opaque, value)
        self._note_mutable(value)
        is_holder = kind.__module__.partition(".")[0] in _HOLDERS or not is_librarys
        return self._whole_or_opaque(value, not is_holder)

    def _unchanging(self, encode: Callable[[Any], bytes], value: Any) -> bytes:
        can_change, self._depth_in_library = self.can_change, self._depth_in_library + 1
        try:
            return encode(value)
        finally:
            self.can_change, self._depth_in_library = can_change, self._depth_in_library - 1

    def _whole_or_opaque(self, value: Any, is_whole: bool = True) -> bytes:
        found = self.definitions, self.generators, self.opaque, self.memoized, self.shared
        counts, is_inside = list(map(len, found)), self._depth_in_library
        self._depth_in_library += is_whole
        try:
            return super()._object(value, type(value))
        except Unkeyable:
            if is_inside and not _cannot_change(value, type(value)):
                raise
            for each, count in zip(found, counts, strict=True):
                del each[count:]
            return self._opaque(value)
        finally:
            self._depth_in_library -= is_whole

    def _opaque(self, value: Any) -> bytes:
        self.opaque.append(value)
        return b"opaque " + name_of_type(value).encode()


def name_of_type(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")


def weak_or_strong(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def _cannot_change(value: Any, kind: type) -> bool:
    module = str(kind.__module__)
    if module == "numpy" and kind.__name__ in ("ndarray", "memmap"):
        return _is_read_only(value)
    return (
        f"{module}.{kind.__name__}" in _UNCHANGING
        or module.removesuffix("._local") in _UNCHANGING_MODULES
        or (module == "numpy" and hasattr(kind, "is_integer"))
        or issubclass(kind, enum.Enum)
    )


def _is_read_only(array: Any) -> bool:
    while hasattr(array, "flags"):
        if array.flags.writeable or array.dtype.hasobject:
            return False
        array = array.base
    try:
        return array is None or memoryview(array).readonly
    except TypeError:
        return True


def _marshalled(value: Any) -> bytes | None:
    try:
        return marshal.dumps(value, content.MARSHAL_VERSION)
    except ValueError:
        return None


@functools.lru_cache(4096)
def _code_digest(code: CodeType, _: int) -> bytes:
    """It leaves out the file's name, which another host may have otherwise."""
    constants = [_code_digest(c, id(c)) if type(c) is CodeType else c for c in code.co_consts]
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    parts = code.co_code, code.co_exceptiontable, code.co_firstlineno, counts, names
    return xxh3_128_digest(Reading((parts, constants)).digest)
