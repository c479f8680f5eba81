"""Finds a user's module in a process that has not had it on its path."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

from tidegate import _libraries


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
    except ModuleNotFoundError as error:
        is_missing = f"{name}.".startswith(f"{error.name}.")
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


def look_up(name: str, file: str | None, qualified_name: str) -> Any:
    return functools.reduce(getattr, qualified_name.split("."), find(name, file))
