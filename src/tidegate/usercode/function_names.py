"""The full name of a task's function or an actor's class, as Ray gives it."""

from __future__ import annotations

import functools
import inspect
from typing import Any


def full_name(target: Any) -> str:
    """Return `module.name`. A script's module is named after its file."""
    target = target.func if isinstance(target, functools.partial) else target
    named = target if hasattr(target, "__name__") else type(target)
    module = named.__module__
    if module == "__main__":
        members = vars(named).values() if isinstance(named, type) else [named]
        files = (each.__code__.co_filename for each in members if inspect.isfunction(each))
        module = inspect.getmodulename(next(files, "")) or module
    return f"{module}.{named.__name__}"
