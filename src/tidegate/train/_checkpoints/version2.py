"""The digests by which a checkpoint of format 2 knows its job. None of them may change."""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import importlib.util
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterator, MappingView
from typing import Any

import numpy as np
import xxhash

import tidegate
from tidegate.actor import ActorHandle

_PLAIN = (type(None), bool, int, float, complex, str, bytes, type(...))
_METHODS = (types.FunctionType, staticmethod, classmethod)


def digest(value: Any) -> str:
    """Cover a function's code, defaults and closure, and the user's globals that it names."""
    hashed = xxhash.xxh3_64()
    for token in _Walk().tokens(value):
        hashed.update(token if isinstance(token, bytes) else f"{token}\0".encode(errors="replace"))
    return hashed.hexdigest()


def overlooks_a_value(value: Any) -> bool:
    """Say whether it reaches something that the digest knows only by its type, as a pattern."""
    walk = _Walk()
    collections.deque(walk.tokens(value), 0)
    return walk.has_overlooked


@functools.cache
def _installed_below() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return (*folders, tidegate.__path__[0])


def _is_installed(module: str | None) -> bool:
    """Say whether it is a library's, so that its names stand for its code."""
    if module in sys.builtin_module_names:
        return True
    path = getattr(sys.modules.get(module or ""), "__file__", None)
    return module != "__main__" and bool(path) and str(path).startswith(_installed_below())


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _with_inner(each)


def _imported_by(function: types.FunctionType) -> Iterator[types.ModuleType]:
    """Yield the user's own modules that it imports when it runs."""
    for code in _with_inner(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname != "IMPORT_NAME":
                continue
            with contextlib.suppress(Exception):  # It may load only where the workers are.
                if level.argval or _is_users(step.argval.partition(".")[0]):
                    place = function.__globals__, None, members.argval, level.argval
                    yield __import__(step.argval, *place)


def _is_users(package: str) -> bool:
    """Tell without importing it, which for a library may take long."""
    spec = None if package == "__main__" else importlib.util.find_spec(package)
    paths = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(p and os.path.isabs(p) and not p.startswith(_installed_below()) for p in paths)


def _members(module: types.ModuleType, names: list[str], seen: set[str]) -> Iterator[Any]:
    """Yield what the names may stand for in a module of the user's, and in its submodules."""
    if module.__name__ in seen or _is_installed(module.__name__):
        return
    seen.add(module.__name__)
    for value in (vars(module)[name] for name in names if name in vars(module)):
        yield value
        if isinstance(value, types.ModuleType):
            yield from _members(value, names, seen)


class _Walk:
    def __init__(self) -> None:
        self._open: list[int] = []
        self.has_overlooked = False

    def tokens(self, value: Any) -> Iterator[Any]:
        if type(value) in _PLAIN:
            yield repr(value)
        elif id(value) in self._open:
            yield f"back {self._open.index(id(value))}"
        else:
            self._open.append(id(value))
            yield type(value).__qualname__
            for part in self._parts(value):
                yield from [part] if type(part) is bytes else self.tokens(part)
            yield "end"
            self._open.pop()

    def _parts(self, value: Any) -> Iterator[Any]:
        if type(value) in (list, tuple) or isinstance(value, MappingView):
            yield from value
        elif type(value) in (dict, types.MappingProxyType):
            yield from value.items()
        elif type(value) in (set, frozenset):
            yield from sorted("".join(map(str, self.tokens(each))) for each in value)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield from (str(value.dtype), value.shape, value.tobytes())
        elif isinstance(value, types.FunctionType):
            yield from self._function(value)
        elif isinstance(value, types.CodeType):
            yield from (value.co_code, value.co_consts, value.co_names)
        elif isinstance(value, types.ModuleType):
            yield value.__name__
        elif isinstance(value, type):
            yield value.__qualname__
            if not _is_installed(value.__module__):
                yield value.__bases__
                yield from (
                    (name, member)
                    for name, member in vars(value).items()
                    if not name.startswith(("__", "_abc")) or isinstance(member, _METHODS)
                )
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, tidegate.ObjectRef):
            yield tidegate.get(value)
        elif not isinstance(value, ActorHandle):  # Each run has its own actors.
            yield from self._state(value)

    def _function(self, function: types.FunctionType) -> Iterator[Any]:
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                yield cell.cell_contents
        if _is_installed(function.__globals__.get("__name__")):
            yield from (function.__module__, function.__qualname__)
            return
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
        yield from vars(function).items()
        names = sorted({name for code in _with_inner(function.__code__) for name in code.co_names})
        named = [function.__globals__[name] for name in names if name in function.__globals__]
        for value in (*named, *_imported_by(function)):
            yield value
            if isinstance(value, types.ModuleType):
                yield from _members(value, names, set())

    def _state(self, value: Any) -> Iterator[Any]:
        yield getattr(value, "__wrapped__", None) if callable(value) else None
        try:
            recipe = value.__reduce_ex__(4)
        except Exception:  # Such as a lock, which an importable function may well use.
            self.has_overlooked = True
            yield getattr(value, "__name__", None)
            return
        if isinstance(recipe, str):
            yield recipe
        else:
            yield from (list(each) if isinstance(each, Iterator) else each for each in recipe)
