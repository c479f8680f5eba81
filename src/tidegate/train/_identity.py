"""Digests of users' functions and values, by which a checkpoint knows its own job.

A pickle will not do: it names an importable function without its code, and holds line numbers,
paths and the order of sets, which change while the job does not.
"""

from __future__ import annotations

import contextlib
import functools
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

import tidegate
from tidegate.actor import ActorHandle

_PLAIN = (type(None), bool, int, float, complex, str, bytes, type(...))


def digest(value: Any) -> str:
    """Cover a function's code, defaults and closure, and the user's globals that it names."""
    hashed = xxhash.xxh3_64()
    for token in _Walk().tokens(value):
        hashed.update(token if isinstance(token, bytes) else f"{token}\0".encode(errors="replace"))
    return hashed.hexdigest()


def as_json(value: Any) -> Any:
    """Return a parameter as JSON can hold it, with nothing left out."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {str(key): as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(each) for each in value]
    if isinstance(value, float) and value != value:
        return "nan"
    return value if isinstance(value, str | int | float | None) else digest(value)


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


def _names_in(code: types.CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


class _Walk:
    def __init__(self) -> None:
        self._open: list[int] = []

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
        if type(value) in (list, tuple):
            yield from value
        elif type(value) is dict:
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
                kept = (
                    n for n in vars(value) if not n.startswith(("__", "_abc")) or n == "__call__"
                )
                yield from ((name, vars(value)[name]) for name in kept)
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
        names = sorted(_names_in(function.__code__))
        for value in (function.__globals__[name] for name in names if name in function.__globals__):
            yield value
            if isinstance(value, types.ModuleType) and not _is_installed(value.__name__):
                yield from (vars(value)[name] for name in names if name in vars(value))

    def _state(self, value: Any) -> Iterator[Any]:
        yield getattr(value, "__wrapped__", None) if callable(value) else None
        try:
            recipe = value.__reduce_ex__(4)
        except Exception:  # Such as a lock, which an importable function may well use.
            yield getattr(value, "__name__", None)
            return
        if isinstance(recipe, str):
            yield recipe
        else:
            yield from (list(each) if isinstance(each, Iterator) else each for each in recipe)
