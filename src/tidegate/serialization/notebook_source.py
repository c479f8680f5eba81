"""Sends the source of a notebook's cell with its code. Only the driver's `linecache` has it."""

from __future__ import annotations

import linecache
import marshal
from types import CodeType
from typing import Any

_MAX_CHARACTERS = 100_000


def reduce_with_source(code: CodeType) -> Any:
    """Return None for code that has a file, or no source."""
    entry: Any = linecache.cache.get(code.co_filename, ())
    if len(entry) != 4 or entry[1] is not None or entry[0] > _MAX_CHARACTERS:
        return None
    return load, (marshal.dumps(code), entry)  # A pickle holds one copy of an entry.


def load(marshalled: bytes, entry: Any) -> CodeType:
    code: CodeType = marshal.loads(marshalled)
    linecache.cache[code.co_filename] = entry
    return code
