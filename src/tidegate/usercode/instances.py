"""Making an actor's instance, and finding its methods, in the same way on every engine."""

from __future__ import annotations

import inspect
from typing import Any


def has_async_constructor(cls: Any) -> bool:
    return inspect.iscoroutinefunction(cls.__init__)


def has_own_repr(instance: Any) -> bool:
    return any("__repr__" in vars(base) for base in type(instance).__mro__[:-1])


async def construct_async(cls: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Do what `cls(...)` does, but await an `async def __init__`."""
    if not has_async_constructor(cls):
        return cls(*args, **kwargs)
    instance = cls.__new__(cls, *args, **kwargs)
    await instance.__init__(*args, **kwargs)
    return instance


def method_of(instance: Any, name: str) -> Any:
    """Return the class's method, though the instance may have an attribute of that name."""
    cls = type(instance)
    for base in cls.__mro__:
        found = base.__dict__.get(name)
        if found is not None:
            return found.__get__(instance, cls) if hasattr(found, "__get__") else found
    return getattr(instance, name)
