"""What the installed copy of a package that we answer for has, learned without importing it."""

from __future__ import annotations

import importlib.machinery
import os
import re
import sys

STUBS = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_path")


def other_paths() -> list[str]:
    return [entry for entry in sys.path if not entry.startswith(STUBS)]


def find(module: str) -> importlib.machinery.ModuleSpec | None:
    first, *rest = module.split(".")
    spec = importlib.machinery.PathFinder.find_spec(first, other_paths())
    if spec is None or spec.origin is None:  # A mere folder of that name, such as /tmp/ray.
        return None
    for part in rest:
        folders = list(spec.submodule_search_locations or ())
        if (spec := importlib.machinery.PathFinder.find_spec(part, folders)) is None:
            return None
    return spec


def may_have(module: str, name: str) -> bool:
    """Tools probe modules for all sorts of names, and those must not cost the real import."""
    if (spec := find(module)) is None:
        return False
    if find(f"{module}.{name}") is not None:
        return True
    if spec.origin is None:
        return False
    with open(spec.origin, "rb") as file:
        word = re.escape(name.encode())
        return re.search(rb"\b%b\b|^from \S+ import \*" % word, file.read(), re.M) is not None
