"""Finds a user's module in a process that has not had it on its path."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tidegate import _libraries

of_the_driver: dict[str, Any] = {}
"""In a copy of the driver: its user's modules, whose imports have left their mark on libraries."""
on_replacement: list[Callable[[], object]] = []


def address_of(name: object) -> tuple[str, str | None] | None:
    """Return what `find` needs for a module of the user's, or None for any other."""
    module = sys.modules.get(name) if isinstance(name, str) else None
    if not _libraries.is_users(module):
        return None
    return str(name), _libraries.attributes_of(module).get("__file__")


def find(name: str, file: str | None) -> ModuleType:
    """Import a module. If that cannot find it, load it from the file that its sender had."""
    try:
        return importlib.import_module(name)
    except Exception as error:
        is_missing = isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(
            f"{error.name}."
        )
        if not is_missing and name in of_the_driver:
            return _take_the_drivers(name)
        if not is_missing or file is None or not os.path.exists(file):
            raise
    importlib.invalidate_caches()
    path = os.path.splitext(file)[0].removesuffix(f"{os.sep}__init__")
    if (folder := path.removesuffix(os.sep + name.replace(".", os.sep))) != path:
        sys.path.append(folder or os.sep)
        return importlib.import_module(name)
    spec: Any = importlib.util.spec_from_file_location(name, file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _take_the_drivers(name: str) -> ModuleType:
    """An import may do to a library what that allows only once, as Django's `configure` does.

    The modules refer to each other, so it is all of them or none.
    """
    sys.modules.update(of_the_driver)
    of_the_driver.clear()
    for listener in on_replacement:
        listener()
    return sys.modules[name]


def look_up(name: str, file: str | None, qualified_name: str) -> Any:
    return functools.reduce(getattr, qualified_name.split("."), find(name, file))
