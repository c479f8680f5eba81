"""Which Ray this is: the installed one, or without one, that whose API we follow."""

from __future__ import annotations

from typing import Any

from tidegate.compat import _installed

_theirs: dict[str, Any] = {}
if (_spec := _installed.find("ray._version")) and _spec.origin:
    with open(_spec.origin, "rb") as _file:
        exec(_file.read(), _theirs)

__version__: str = _theirs.get("version", "2.61.0")
__commit__: str = _theirs.get("commit", "")
file: str = getattr(_installed.find("ray"), "origin", __file__)
