"""A bounded cache in a plain dict, which threads can share without a lock."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def cached(table: dict[Any, T], key: object, make: Callable[[], T], max_entries: int) -> T:
    """Return the entry for `key`, made if need be. A full table starts afresh.

    Threads that miss at the same time each call `make`, and all get the first one's result.
    """
    found = table.get(key)
    if found is None:
        made = make()
        if len(table) >= max_entries:
            table.clear()
        found = table.setdefault(key, made)
    return found
