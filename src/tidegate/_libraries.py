"""Tells installed libraries from the user's own code."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from typing import Any

_STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep
_OUR_FOLDER = os.path.dirname(__file__) + os.sep
_INSTALL_FOLDERS = tuple(f"{os.sep}{name}-packages{os.sep}" for name in ("site", "dist"))


@functools.lru_cache(4096)
def is_library_file(path: str) -> bool:
    if path.startswith((_STANDARD_FOLDER, _OUR_FOLDER, "<frozen ")):
        return True
    if any(folder in path for folder in _INSTALL_FOLDERS):
        return True
    folders = (os.path.join(each, "") for each in sys.path if type(each) is str and each)
    return any(
        path.removeprefix(folder).partition(os.sep)[0] in _installed_in(folder)
        for folder in folders
        if path.startswith(folder)
    )


@functools.lru_cache(256)
def _installed_in(folder: str) -> set[str]:
    """Return the names that `pip install --target` has put there."""
    names: set[str] = set()
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if name.endswith(".dist-info"):
                with open(os.path.join(folder, name, "RECORD"), errors="replace") as file:
                    names.update(line.partition(",")[0].partition("/")[0] for line in file)
    return names


def is_our_file(path: str) -> bool:
    return path.startswith(_OUR_FOLDER)


def attributes_of(module: object) -> dict[str, Any]:
    """Read a module without waking one that loads itself on first use."""
    try:
        return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def is_users(module: object) -> bool:
    """Modules with no file, which C code and libraries make, count as a library's."""
    attributes = attributes_of(module)
    path = attributes.get("__file__")
    if isinstance(path, str):
        return os.path.isabs(path) and not is_library_file(path)
    folders = getattr(attributes.get("__path__"), "_path", ())  # A namespace package's.
    return any(not is_library_file(folder + os.sep) for folder in folders)
