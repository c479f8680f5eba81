"""`batch_size`: the function takes a list of items, and each item still ends by itself."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Set
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from tidegate.jobs.calls import Call


class InAList(NamedTuple):
    """Keeps an item's key apart from that of a call with the bare item."""

    item: Any


class Lists:
    """Decides which calls of one function go together."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._most: dict[int, int] = {}
        """By index, for calls whose list has failed."""

    def is_full(self, waiting: deque[Call]) -> bool:
        count = sum(waiting[at].count for at in range(min(len(waiting), self.size)))
        return count >= self.size or waiting[0].index in self._most

    def take(self, waiting: deque[Call]) -> list[Call]:
        calls: list[Call] = []
        most = self._most.get(waiting[0].index)
        room = min(most or self.size, self.size)
        while waiting and len(calls) < room and self._most.get(waiting[0].index) == most:
            first: Any = waiting[0]
            if first.count > room - len(calls):
                calls += first.split_off(room - len(calls)).one_by_one()
            else:
                calls += waiting.popleft().one_by_one()
        for call in calls if most != 1 else ():  # One that is alone stays so for its retries.
            self._most.pop(call.index, None)
        return calls

    def halve(self, calls: list[Call], error: BaseException) -> None:
        """For a list of several that has failed. Which of them is to blame is not yet known."""
        half = (len(calls) + 1) // 2
        self._most.update({call.index: half for call in calls})
        if len(calls) == self.size and _is_about_memory(error):
            self.size = half


def _is_about_memory(error: BaseException) -> bool:
    """Ours, PyTorch's and CuPy's have this name, and no common base."""
    return any(kind.__name__.endswith("MemoryError") for kind in type(error).__mro__)


class NotOneEachError(ValueError):
    """No item is to blame for this, so it ends the map."""


def one_each(returned: Any, count: int, name: str) -> list[Any]:
    """In the worker: take apart what the function has returned for so many items."""
    has_no_rows = isinstance(returned, str | bytes | Mapping | Set) or hasattr(returned, "columns")
    if has_no_rows or not isinstance(returned, Iterable):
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
