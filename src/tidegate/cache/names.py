"""Finds the files and folders that a call was given the names of."""

from __future__ import annotations

import itertools
import os
import re
import stat
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tidegate import _libraries

_MAX_OBJECTS = 2000
_MAX_PATH = 1024
_QUOTED = re.compile(r"""['"]([^'"\n]+)(?=['"]|$)""")
_PATTERN = re.compile(r"[*?{%].*", re.DOTALL)

_stat = os.stat


class Named(NamedTuple):
    files: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()
    parents: tuple[str, ...] = ()
    """The folders of the starts of paths, such as "data/part-", and of patterns."""
    texts: frozenset[str] = frozenset()
    """The other strings that may be a file's name."""


def texts_in(value: Any) -> Iterator[tuple[str, bool]]:
    """Yield the strings and paths near the top of a value, and whether each is a path."""
    waiting = [value]
    for each in itertools.islice(waiting, _MAX_OBJECTS):  # The list grows as we walk it.
        kind = type(each)
        if kind is str or issubclass(kind, os.PathLike):
            yield os.fsdecode(each), not isinstance(each, str)
        elif issubclass(kind, tuple | list | set | frozenset | dict):
            parts = each.values() if issubclass(kind, dict) else each
            waiting += itertools.islice(parts, max(0, _MAX_OBJECTS - len(waiting)))
        elif kind.__name__ == "partial":
            waiting += each.args, each.keywords
        elif kind.__dictoffset__ and not callable(each):
            waiting.append(_libraries.attributes_of(each))


def named_by(texts: Iterable[tuple[str, bool]]) -> Named:
    files: dict[str, None] = {}
    folders: dict[str, None] = {}
    parents: dict[str, None] = {}
    others = set()
    for whole, is_path in texts:
        quoted = _QUOTED.findall(whole, 0, 100 * _MAX_PATH) if " " in whole else ()  # As in SQL.
        for text in (whole, *(each for each in quoted if "." in each or "/" in each)):
            # "/" and "." are separators more often than folders.
            if len(text) > _MAX_PATH or not (is_path or text.strip("./")):
                continue
            mode = _mode_of(text)
            if stat.S_ISDIR(mode):
                folders[text] = None
            elif stat.S_ISREG(mode) or (is_path and not mode):
                files[text] = None
            else:
                parent = os.path.dirname(_PATTERN.sub("", text))
                if parent.strip("/") and stat.S_ISDIR(_mode_of(parent)):
                    (folders if _PATTERN.search(text) else parents)[parent] = None
            if "." in text:
                others.add(os.path.basename(text))
    return Named(tuple(files), tuple(folders), tuple(parents), frozenset(others))


def _mode_of(path: str) -> int:
    try:
        return _stat(path).st_mode
    except (OSError, ValueError):
        return 0
