"""The installed versions of the libraries that some code uses, and of those that they need."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import re
import sys
from collections.abc import Iterable

from tidegate import _libraries

_REQUIRES = re.compile(r"(?m)^Requires-Dist: ([\w.-]+)(?!.*\bextra\b)")


@functools.lru_cache(256)
def versions_for(packages: frozenset[str]) -> dict[str, str]:
    """`importlib.metadata` would take a tenth of a second to say which has a package."""
    installed, found = _installed(tuple(sys.path)), {}
    wanted = packages - sys.stdlib_module_names - {"tidegate", "__main__"}
    waiting = [name for package in sorted(wanted) for name in _providing(package, installed)]
    for name in waiting:  # The list grows as we walk it.
        if name in installed and name not in found:
            found[name], folder = installed[name]
            waiting += map(_normal, _REQUIRES.findall(_text(folder, "METADATA")))
    return found


@functools.lru_cache(8)
def _installed(path: tuple[str, ...]) -> dict[str, tuple[str, str]]:
    """Return the version and the folder of each distribution."""
    found = {}
    for folder in reversed(path):
        with contextlib.suppress(OSError, TypeError):
            for entry in sorted(os.listdir(folder or ".")):
                if match := re.fullmatch(r"([^-]+)-([^-]+).*\.(dist|egg)-info", entry):
                    found[_normal(match[1])] = match[2], os.path.join(folder, entry)
    return found


def _providing(package: str, installed: dict[str, tuple[str, str]]) -> Iterable[str]:
    if _normal(package) in installed:
        return [_normal(package)]
    if not _is_installed(package):
        return []
    starts = f"\n{package}/", f"\n{package}."
    for name in sorted(installed, key=lambda name: package[-4:].lower() not in name):
        record = "\n" + _text(installed[name][1], "RECORD")
        if any(start in record for start in starts):
            return [name]
    return []


def _is_installed(package: str) -> bool:
    if package in sys.modules:
        return bool(_libraries.attributes_of(sys.modules[package]).get("__spec__"))
    return package.isidentifier() and importlib.util.find_spec(package) is not None


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def _text(folder: str, name: str) -> str:
    try:
        with open(os.path.join(folder, name), encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""
