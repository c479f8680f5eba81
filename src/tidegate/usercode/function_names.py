"""The names of a task's function or an actor's class."""

from __future__ import annotations

import functools
import inspect
from typing import Any


def without_partials(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def name_of(function: Any) -> str:
    function = without_partials(function)
    name = getattr(function, "__name__", None)
    return name if isinstance(name, str) and name else type(function).__name__


def full_name(target: Any) -> str:
    """Return `module.name`, as Ray does. A script's module is named after its file."""
    target = without_partials(target)
    named = target if hasattr(target, "__name__") else type(target)
    module = named.__module__
    if module == "__main__":
        members = vars(named).values() if isinstance(named, type) else [named]
        files = (each.__code__.co_filename for each in members if inspect.isfunction(each))
        module = inspect.getmodulename(next(files, "")) or module
    return f"{module}.{named.__name__}"
