"""Making an actor's instance, and finding its methods, in the same way on every engine."""

from __future__ import annotations

import inspect
from typing import Any

STAND_IN_KEYWORD = "_tidegate_stand_in"
LET_GO = "_tidegate_let_go"
"""A method for where no process ends with the instance: it is to release what that would."""


def class_to_run(cls: Any, kwargs: dict[str, Any]) -> Any:
    """An actor with a checkpoint has a class that stands in. Its maker is taken from `kwargs`."""
    make = kwargs.pop(STAND_IN_KEYWORD, None)
    return cls if make is None else make(cls)


def mark_as_exit(error: BaseException) -> None:
    vars(error)["_exits_actor"] = True


def is_exit(error: BaseException) -> bool:
    """Say whether `exit_actor()` has raised it. Each engine has its own class for that."""
    return "_exits_actor" in vars(error)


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
