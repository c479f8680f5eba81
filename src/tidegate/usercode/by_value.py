"""What becomes of a script's classes and functions, which travel by value, where they arrive.

cloudpickle gives a class one identity in each process, and writes over it with every copy that
comes. Here a process keeps the classes that it defined as they are, and takes no older copy for a
newer. That is hooked into the loading, so that it holds whoever made the pickle.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from tidegate.usercode import captures, script

_editions: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
"""The classes that came from other processes."""
_hooked: list[Any] = []


def labelled(cls: type, state: tuple[Any, dict[str, Any]]) -> tuple[Any, dict[str, Any]]:
    """Add to the second part of a class's state, which cloudpickle itself does not read."""
    label = {"edition": _editions.get(cls, captures.edition), "qualname": cls.__qualname__}
    return state[0], state[1] | label


def was_loaded(definition: Any) -> bool:
    """Say whether it is a class from a pickle, whose members each further load binds anew."""
    return isinstance(definition, type) and definition in _editions


def memoize(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    memoized = functools.lru_cache(**parameters)(function)
    # The function may not be whole yet, so these cannot be copied from it.
    memoized.__module__ = function.__globals__.get("__name__", "")
    memoized.__name__ = function.__code__.co_name
    memoized.__qualname__ = function.__code__.co_qualname
    script.publish(memoized)
    return memoized


def hook_loading(package: Any) -> None:
    """`package` is cloudpickle, or Ray's copy of it. Pickles name these functions as before."""
    module: Any = sys.modules[package.Pickler.__module__]
    _hooked.append(module)
    track = module._lookup_class_or_track
    fill_class, fill_function = module._class_setstate, module._function_setstate

    @functools.wraps(track)
    def track_and_note(tracker_id: str | None, skeleton: Any) -> Any:
        found = track(tracker_id, skeleton)
        if found is skeleton:
            _editions[found] = 0
        return found

    @functools.wraps(fill_class)
    def fill_unless_ours(cls: type, state: tuple[Any, dict[str, Any]]) -> type:
        if (known := _editions.get(cls)) is not None and state[1].get("edition", known) >= known:
            _editions[cls] = state[1].get("edition", known)
            fill_class(cls, state)
            if "qualname" in state[1]:
                type.__setattr__(cls, "__qualname__", state[1]["qualname"])
            script.publish(cls)
        return cls

    @functools.wraps(fill_function)
    def fill_and_publish(function: Any, state: Any) -> None:
        fill_function(function, state)
        script.publish(function)

    module._lookup_class_or_track = track_and_note
    module._class_setstate, module._function_setstate = fill_unless_ours, fill_and_publish


def enter_worker() -> None:
    """A worker that descends from the driver must not take the driver's classes for its own."""
    for module in _hooked:
        module._DYNAMIC_CLASS_TRACKER_BY_ID.clear()
    script.stand_in()
