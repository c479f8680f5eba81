"""`batch_size`: what a function that takes a list of items must return."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple


class InAList(NamedTuple):
    """Keeps an item's key apart from that of a call with the bare item."""

    item: Any


class NotOneEachError(ValueError):
    """No item is to blame for this, so it ends the map."""


def _has_rows(returned: Any) -> bool:
    has_no_rows = isinstance(returned, str | bytes | Mapping | Set) or hasattr(returned, "columns")
    return isinstance(returned, Iterable) and not has_no_rows


def made_now(returned: Any) -> Any:
    """Making lazy results is part of the call: it takes the call's time, and may read files."""
    return list(returned) if _has_rows(returned) and not hasattr(returned, "shape") else returned


def one_each(returned: Any, count: int, name: str) -> list[Any]:
    """In the worker: take apart what the function has returned for so many items."""
    if not _has_rows(returned):
        raise NotOneEachError(
            f"With batch_size, {name}() must return a list or an array with a result for each "
            f"item, in their order. It returned a {type(returned).__name__}."
        )
    results = list(returned)
    if len(results) != count:
        raise NotOneEachError(
            f"With batch_size, {name}() must return a result for each item. It was given {count} "
            f"and returned {len(results)}. Return None for an item that has no result."
        )
    is_tensor = hasattr(returned, "untyped_storage")  # Each row's pickle would hold all rows.
    return [row.detach().clone() for row in results] if is_tensor else results
