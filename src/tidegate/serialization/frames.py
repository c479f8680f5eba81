"""Tells the user's frames from those that only carry a call to them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from tidegate import _libraries

T = TypeVar("T")

_STANDARD = os.path.dirname(os.__file__) + os.sep, "<frozen "
_RAY_CORE = tuple(
    f"{os.sep}ray{os.sep}{part}"
    for part in ("_private", "_common", "_raylet", "util/tracing", "actor.py", "remote_function.py")
)
_DUMPED = re.compile(r'  File "(.*)", line (\d+|\?+) in (.*)')


def parse_dump(text: str) -> list[tuple[str, int, str]]:
    """Return the file, line and function of each frame that faulthandler wrote, innermost first."""
    return [
        (_unescaped(path), int(line) if line.isdigit() else 0, _unescaped(name))
        for path, line, name in _DUMPED.findall(text)
    ]


def _unescaped(text: str) -> str:
    """faulthandler writes ASCII."""
    return re.sub(r"\\(?:x(\w{2})|u(\w{4})|U(\w{8}))", lambda m: chr(int(m[0][2:], 16)), text)


def users(frames: Iterable[T], place: Callable[[T], tuple[str, str]]) -> list[T]:
    """Drop our frames, and those of Python and Ray Core that we are called by or call.

    The outermost comes first. `place` gives a frame's file and function.
    """
    kept, is_ours = [], True
    for frame in frames:
        path, name = place(frame)
        is_ours = _libraries.is_our_file(path) or (is_ours and _is_plumbing(path, name))
        if not is_ours:
            kept.append(frame)
    return kept


def _is_plumbing(path: str, name: str) -> bool:
    return (
        (path.startswith(_STANDARD) and f"-packages{os.sep}" not in path)
        or (path, name) == ("<string>", "<module>")
        or any(part in path for part in _RAY_CORE)
    )
