"""Code among a call's arguments takes its state along, and shared memory stays shared."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any

from tidegate import _doubts, _libraries
from tidegate._bounded import cached
from tidegate.engine import current
from tidegate.engine.protocol import Engine
from tidegate.engine.refs import ObjectRef
from tidegate.serialization import pickler
from tidegate.usercode import applying, definitions, functions, generators, shared_memory
from tidegate.usercode.functions import Loads
from tidegate.usercode.places import home_of
from tidegate.usercode.sending import Followed

_MAX_FOLLOWED = 256
_MAX_LIBRARYS = 4096

_followed: dict[object, Followed] = {}
_librarys: dict[object, bool] = {}
_held: dict[object, object] = {}


def forget() -> None:
    for each in (_followed, _librarys, _held):
        each.clear()


def followed(engine: Engine, definition: Any, is_lenient: bool = False) -> Followed:
    """A function that is made anew each time, such as a lambda, is followed by its code alone."""
    key: object = id(definition)
    name = getattr(definition, "__qualname__", None) or definitions.name_of(definition)
    is_passing = is_made_in_a_call(definition)
    if is_passing:
        key = id(definition.__code__), id(definition.__globals__)

    def follow() -> Followed:
        root = _bare(definition) if is_passing else definition
        return Followed(engine, root, name, is_lenient)

    return cached(_followed, (engine, key, is_lenient), follow, _MAX_FOLLOWED)


def let_go_if_large(followed: Followed) -> None:
    """Once its map has ended, nothing of ours should keep a large value, or its stored copy."""
    if followed.snapshot.large_readings():
        for key in [key for key, each in list(_followed.items()) if each is followed]:
            _followed.pop(key, None)


def is_made_in_a_call(definition: Any) -> bool:
    return type(definition) is FunctionType and "<" in definition.__qualname__


def _bare(function: FunctionType) -> FunctionType:
    cells = tuple(CellType() for _ in function.__closure__ or ())
    return functions.make(function.__code__, function.__globals__, cells)


def is_users_code(obj: Any) -> bool:
    kind = type(obj)
    if kind is FunctionType or issubclass(kind, type):
        if obj in _librarys:
            return False
        if kind is not FunctionType:
            is_librarys = definitions.is_librarys_class(obj)
        elif not (is_librarys := definitions.is_librarys_function(obj)):
            module = definitions.module_with(obj.__globals__)
            return definitions.is_users_module(module) or home_of(obj) is not None
        return not (is_librarys and cached(_librarys, obj, lambda: True, _MAX_LIBRARYS))
    if kind is ModuleType:
        is_loaded = definitions.module_with(_libraries.attributes_of(obj)) is obj
        return is_loaded and definitions.is_users_module(obj)
    return kind is pickler.Memoized and is_users_code(obj.__wrapped__)


def reduce(
    obj: Any,
    bring: Callable[[Any], Any] | None = None,
    hold: Callable[[object], object] | None = None,
) -> Any:
    """Return how to pickle a part of an argument, or None for the usual way.

    `bring` gives what loads as a definition, with its state. `hold` gives what keeps an object
    alive until the call has ended.
    """
    kind = type(obj)
    if kind is CellType:
        contents = definitions.contents_of(obj)
        if generators.is_generator(contents):  # As one in a global, it is not the call's own.
            return functions.reduce_cell(CellType(Loads(_with_own_stream, contents)))
        return functions.reduce_cell(obj)
    if is_users_code(obj):
        brought = (bring or _bring)(obj)
        if not is_made_in_a_call(obj):
            return brought.__reduce__() if bring is None else (operator.getitem, ((brought,), 0))
        code, namespace = (Loads(getattr, brought, name) for name in ("__code__", "__globals__"))
        return functions.reduce(obj, code, namespace)
    if (view := shared_memory.view_of(obj)) is None:
        return None
    if hold is None:
        _doubts.on_call.append(functools.partial(_hold_until_done, view.owner))
        return view.reduced
    return _itself, (Loads(view.reduced[0], *view.reduced[1]), hold(view.owner))


def _bring(definition: Any) -> Loads:
    engine = current.connected()
    assert engine is not None
    return Loads(applying.root_of, *followed(engine, definition).for_each_call())


def _hold_until_done(owner: object, result: Any) -> None:
    """Or its memory could be given to another object before the call has run."""
    ref = result[0] if type(result) is list else result
    if hasattr(ref, "completed"):
        ref = ref.completed()
    _held[key := object()] = owner
    if isinstance(ref, ObjectRef):
        ref.future().add_done_callback(lambda _: _held.pop(key, None))


def _itself(value: Any, *_: Any) -> Any:
    return value


def _with_own_stream(generator: Any) -> Any:
    generators.give_own_stream(generator)
    return generator
