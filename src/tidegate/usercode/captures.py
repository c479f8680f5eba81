"""What a remote function or class took along when it was sent, and whether that still stands.

A script's code is sent by value, with the globals that it reads. Each call compares those by
identity, which takes tens of nanoseconds a name, and has the code sent again if one is bound anew.
"""

from __future__ import annotations

import builtins
import contextlib
import contextvars
import functools
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tidegate import _libraries
from tidegate.engine.protocol import Code, Engine
from tidegate.exceptions import TidegateWarning
from tidegate.usercode import reloads

_ABSENT = object()
_WARN_FROM_RESENDS, _WARN_FROM_S = 3, 1.0
_Binding = tuple[Callable[[str, object], object], str, Any]
"""A namespace's `get`, a name, and its value or a weak reference to that."""

being_sent: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("sent", default=None)
"""While code is exported, the pickler lists here the functions and classes that go by value."""

edition = 0
"""How often this process has found code changed. Of two copies of a class, it tells the newer."""


class Captures:
    __slots__ = (
        "_changes",
        "_classes",
        "_definitions",
        "_lacked",
        "_resends",
        "_strong",
        "_taken",
        "_weak",
    )

    def __init__(self) -> None:
        self._changes = reloads.sent
        self._definitions: list[Any] = []
        self._taken: set[tuple[int, str]] = set()
        """Each name that had a value, with the id of its namespace."""
        self._lacked: set[tuple[int, str]] = set()
        self._strong: list[_Binding] = []
        self._weak: list[_Binding] = []
        self._classes: list[tuple[Mapping[str, Any], int, set[str]]] = []
        self._resends = 0, 0.0
        """How often the code was sent again, and the seconds that took."""

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self._changes = reloads.latest()
        token = being_sent.set(self._definitions)
        try:
            yield
        finally:
            being_sent.reset(token)
        self._take_stock()

    def _take_stock(self) -> None:
        if not reloads.is_driver():  # In a worker, globals are the state of its tasks.
            self._definitions.clear()
            return
        places: dict[tuple[int, str], Mapping[str, Any]] = {}
        assigned: set[str] = set()
        classes: list[tuple[Mapping[str, Any], int, set[str]]] = []
        for each in self._definitions:
            if isinstance(each, type):
                members = _members(vars(each))
                classes.append((vars(each), len(vars(each)), members))
                places |= {(id(each), name): vars(each) for name in members}
            elif not _libraries.is_library_file(each.__code__.co_filename):
                reads, writes = _names_in(each.__code__)
                namespace = each.__globals__
                reads = {name for name in reads if name in namespace or name not in vars(builtins)}
                places |= {(id(namespace), name): namespace for name in reads}
                assigned |= writes
        strong: list[_Binding] = []
        weak: list[_Binding] = []
        for (owner, name), namespace in places.items():
            value = namespace.get(name, _ABSENT)
            (self._lacked if value is _ABSENT else self._taken).add((owner, name))
            if isinstance(value, FunctionType | ModuleType | type):
                strong.append((namespace.get, name, value))
            elif (name if type(namespace) is dict else f".{name}") not in assigned:
                # What the code itself assigns is state, of which each process has its own.
                try:
                    weak.append((namespace.get, name, weakref.ref(value)))
                except TypeError:
                    strong.append((namespace.get, name, value))
        self._strong, self._weak, self._classes = strong, weak, classes

    def are_stale(self) -> bool:
        """Every call asks this. A name that was deleted is no change: the sent copy still works."""
        if reloads.latest() is not self._changes:
            return True
        for get, name, value in self._strong:
            if get(name, value) is not value and not self._takes_for_same(get, name, value):
                return True
        for get, name, reference in self._weak:
            value = get(name, _ABSENT)
            if (value is not reference() or value is None) and value is not _ABSENT:
                return True
        for namespace, size, members in self._classes:
            if len(namespace) != size and _members(namespace) != members:
                return True
        return False

    def _takes_for_same(self, get: Callable[[str, object], object], name: str, old: Any) -> bool:
        """To send code again resets what it keeps in its globals, so an equal value is no cause."""
        if not _are_same_constant(old, new := get(name, old)):
            return False
        self._strong = [
            (get, name, new) if each[0] is get and each[1] == name else each
            for each in self._strong
        ]
        return True

    def replace(self, name: str, export: Callable[[], Any], sent: Any) -> tuple[Any, Captures]:
        """Return a new export and its captures, or the old ones if the code can no longer go."""
        global edition
        edition += 1
        try:
            began = time.perf_counter()
            made, captures = capture(export)
            if not (deleted := captures._lacked & self._taken):
                captures._resends = self._count_resend(name, time.perf_counter() - began)
                return made, captures
            why = f"It reads the global {min(deleted)[1]}, which was deleted. Define that again."
        except TypeError as error:
            why = str(error)
        text = f"Workers go on with {name} as it was sent before, and miss what has changed since."
        warnings.warn(f"{text} {why}", TidegateWarning, stacklevel=1)
        self._changes = reloads.sent
        self._take_stock()
        return sent, self

    def _count_resend(self, name: str, took_s: float) -> tuple[int, float]:
        count, total_s = self._resends[0] + 1, self._resends[1] + took_s
        was_costly = count > _WARN_FROM_RESENDS and self._resends[1] >= _WARN_FROM_S
        if count >= _WARN_FROM_RESENDS and total_s >= _WARN_FROM_S and not was_costly:
            bound = [*self._strong, *((get, key, weak()) for get, key, weak in self._weak)]
            changed = sorted({key for get, key, value in bound if get(key, value) is not value})
            warnings.warn(
                f"{name} was sent again {count:,} times with all its globals, which took "
                f"{total_s:.1f} s, because {', '.join(changed) or 'what it reads'} changed. Pass "
                "what changes as an argument, and put() what is large.",
                TidegateWarning,
                stacklevel=1,
            )
        return count, total_s


def export(code: Code, engine: Engine, export: Callable[[], Any]) -> Any:
    """Return what `export` makes of the code. It runs again when the code has changed."""
    before = code.captures
    if code.engine is not engine or before is None:
        made = capture(export)
    elif before.are_stale():
        made = before.replace(code.name, export, code.exported)
    else:
        return code.exported
    # Of threads that race, the first wins. There is no call here, so none comes in between.
    if code.captures is before or code.engine is not engine:
        (code.exported, code.captures), code.engine = made, engine
    return code.exported


def capture(export: Callable[[], Any]) -> tuple[Any, Captures]:
    captures = Captures()
    with captures.recording():
        return export(), captures


def _are_same_constant(old: Any, new: Any) -> bool:
    kind = type(old)
    if kind is not type(new):
        return False
    if kind is tuple:
        return len(old) == len(new) and all(map(_are_same_constant, old, new))
    if kind is float:
        return repr(old) == repr(new)  # Which tells 0.0 from -0.0.
    return old is new or (kind in (int, str, bytes) and old == new)


def _members(namespace: Mapping[str, Any]) -> set[str]:
    """Python adds special names of its own to a class, as when an instance is first pickled."""
    return {
        name
        for name, value in list(namespace.items())
        if type(value) is FunctionType or not name.startswith(("__", "_abc_"))
    }


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """Return the globals that the code reads, and the globals and `.attributes` that it assigns."""
    import dis

    reads, writes = set(), set()
    for step in dis.get_instructions(code) if code.co_names else ():
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            reads.add(step.argval)
        elif step.opname == "STORE_GLOBAL":
            writes.add(step.argval)
        elif step.opname == "STORE_ATTR":
            writes.add(f".{step.argval}")
    for inner in code.co_consts:
        if type(inner) is CodeType:
            reads |= _names_in(inner)[0]
            writes |= _names_in(inner)[1]
    return reads, writes
