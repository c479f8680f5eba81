"""What becomes of a script's classes and functions, which travel by value, where they arrive.

cloudpickle gives a class one identity in each process, and writes over it with every copy that
comes. Here only the first copy fills a class in: later changes come with calls (`usercode/`). That
is hooked into the loading, so that it holds whoever made the pickle.

All that tidegate uses of cloudpickle's private names is in this module.
"""

from __future__ import annotations

import functools
import pickle
import sys
import weakref
from collections.abc import Callable
from types import MemberDescriptorType
from typing import Any

import cloudpickle

from tidegate.serialization import script

on_class: list[Callable[[type], object]] = []
"""Each is called with a class of the user's as it is loaded from a pickle."""

_unfilled: weakref.WeakSet[type] = weakref.WeakSet()
_hooked: dict[str, Any] = {}


class Tracker:
    """The identities that one copy of cloudpickle gives to classes. Ray has its own copy."""

    def __init__(self, name: str) -> None:
        __import__(name)
        self.name, self._module = name, sys.modules[name]

    @classmethod
    def behind(cls, pickler: type) -> Tracker:
        return cls(next(base.__module__ for base in pickler.__mro__ if base.__module__ in _hooked))

    def token_of(self, cls: type) -> str:
        return self._module._get_or_create_tracker_id(cls)  # type: ignore[no-any-return]

    def find(self, token: str) -> type | None:
        return self._module._DYNAMIC_CLASS_TRACKER_BY_ID.get(token)  # type: ignore[no-any-return]

    def adopt(self, token: str, cls: type) -> bool:
        """Give a class this identity, unless another has it. No pickle then fills it in."""
        is_adopted = self._module._lookup_class_or_track(token, cls) is cls
        _unfilled.discard(cls)
        return is_adopted

    def take_apart(self, cls: type) -> tuple[Callable[..., type], tuple[Any, ...], dict[str, Any]]:
        """Return what makes the empty class, its arguments, and the attributes to set on it."""
        make, args, (attributes, _), *_ = self._module._dynamic_class_reduce(cls)
        return make, args, attributes


def fill(cls: Any, attributes: dict[str, Any]) -> None:
    """Set what `Tracker.take_apart` has given."""
    for name, value in attributes.items():
        if name == "_abc_impl":
            for subclass in value:
                cls.register(subclass)
        elif getattr(type(cls).__setattr__, "__module__", None) == "__main__":  # It may refuse.
            type.__setattr__(cls, name, value)
        else:
            setattr(cls, name, value)


def labelled(cls: type, state: tuple[Any, dict[str, Any]]) -> tuple[Any, dict[str, Any]]:
    """Add to the second part of a class's state, which cloudpickle itself does not read."""
    return state[0], state[1] | {"qualname": cls.__qualname__}


def memoize(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    memoized = functools.lru_cache(**parameters)(function)
    # The function may not be whole yet, so these cannot be copied from it.
    memoized.__module__ = function.__globals__.get("__name__", "")
    memoized.__name__ = function.__code__.co_name
    memoized.__qualname__ = function.__code__.co_qualname
    script.publish(memoized)
    return memoized


def dispatch_on(registry: dict[type, Callable[..., Any]]) -> Any:
    dispatcher = functools.singledispatch(registry[object])
    for kind, function in registry.items():
        dispatcher.register(kind, function)
    return dispatcher


def hook_loading(package: Any) -> None:
    """`package` is cloudpickle, or Ray's copy of it. Pickles name these functions as before."""
    name = package.Pickler.__module__
    module: Any = _hooked.setdefault(name, sys.modules[name])
    track, class_arguments = module._lookup_class_or_track, module._class_getnewargs
    fill_class, fill_function = module._class_setstate, module._function_setstate

    @functools.wraps(track)
    def track_and_note(tracker_id: str | None, skeleton: Any) -> Any:
        is_new = tracker_id not in module._DYNAMIC_CLASS_TRACKER_BY_ID
        found = track(tracker_id, skeleton)
        if is_new and isinstance(found, type):
            _unfilled.add(found)
        return found

    @functools.wraps(fill_class)
    def fill_if_new(cls: type, state: tuple[Any, dict[str, Any]]) -> type:
        if cls in _unfilled:
            try:
                fill_class(cls, state)
            except (AttributeError, TypeError):  # Its metaclass refuses assignments.
                for name, value in state[0].items():
                    type.__setattr__(cls, name, value)
            _unfilled.discard(cls)
            if "qualname" in state[1]:
                type.__setattr__(cls, "__qualname__", state[1]["qualname"])
            script.publish(cls)
        return announced(cls)

    @functools.wraps(fill_function)
    def fill_and_publish(function: Any, state: Any) -> None:
        fill_function(function, state)
        script.publish(function)

    def arguments_with_slots(cls: type) -> Any:
        """Or its copy's objects would have a `__dict__`, and not load where the class is from."""
        arguments = class_arguments(cls)
        if _was_made_with_slots(cls):
            arguments[3]["__slots__"] = vars(cls)["__slots__"]
        return arguments

    module._lookup_class_or_track, module._class_getnewargs = track_and_note, arguments_with_slots
    module._class_setstate, module._function_setstate = fill_if_new, fill_and_publish


def _was_made_with_slots(cls: type) -> bool:
    """NamedTuple, and other libraries' metaclasses, make their own and refuse any others."""
    if "__slots__" not in vars(cls) or issubclass(cls, tuple):
        return False
    has_members = MemberDescriptorType in map(type, vars(cls).values())
    is_plain = type(cls).__module__ in ("builtins", "abc", "typing", "__main__")
    return is_plain and (has_members or not cls.__dictoffset__)


def known_or_loaded(token: str, pickled: bytes) -> type:
    """Return the class with this identity. Its pickle is read only if this process lacks it."""
    cls = Tracker.behind(cloudpickle.Pickler).find(token)
    return pickle.loads(pickled) if cls is None or cls in _unfilled else announced(cls)


def announced(cls: type) -> type:
    for listener in on_class:
        listener(cls)
    return cls


def enter_worker() -> None:
    """A worker that descends from the driver must not take the driver's classes for its own."""
    for module in _hooked.values():
        module._DYNAMIC_CLASS_TRACKER_BY_ID.clear()
    script.stand_in()
