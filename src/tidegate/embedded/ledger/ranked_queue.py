"""The queue of a scheduling class whose work has priorities."""

from __future__ import annotations

import bisect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class RankedQueue(Generic[T]):
    """What the ledger uses of an OrderedDict, with the highest priority first.

    A program may give each task its own priority, so a class for each would make events slow.
    """

    def __init__(self, priority_of: Callable[[T], int]) -> None:
        self._priority_of = priority_of
        self._all: dict[int, T] = {}
        self._levels: dict[int, OrderedDict[int, T]] = {}
        self._priorities: list[int] = []

    def __len__(self) -> int:
        return len(self._all)

    def __contains__(self, key: int) -> bool:
        return key in self._all

    def __iter__(self) -> Iterator[int]:
        return (key for each in reversed(self._priorities) for key in self._levels[each])

    def __setitem__(self, key: int, item: T) -> None:
        if (priority := self._priority_of(item)) not in self._levels:
            self._levels[priority] = OrderedDict()
            bisect.insort(self._priorities, priority)
        self._all[key] = self._levels[priority][key] = item

    def __delitem__(self, key: int) -> None:
        priority = self._priority_of(self._all.pop(key))
        del self._levels[priority][key]
        if not self._levels[priority]:
            del self._levels[priority]
            del self._priorities[bisect.bisect_left(self._priorities, priority)]

    def get(self, key: int) -> T | None:
        return self._all.get(key)

    def move_to_end(self, key: int, last: bool) -> None:
        """Among those of its priority."""
        self._levels[self._priority_of(self._all[key])].move_to_end(key, last)

    def popitem(self, last: bool) -> tuple[int, T]:
        assert not last
        item = self._all[key := next(iter(self))]
        del self[key]
        return key, item

    def values(self) -> _Values[T]:
        return _Values(self._levels, self._priorities)


class _Values(Generic[T]):
    def __init__(self, levels: dict[int, OrderedDict[int, T]], priorities: list[int]) -> None:
        self._levels, self._priorities = levels, priorities

    def __iter__(self) -> Iterator[T]:
        return (item for each in reversed(self._priorities) for item in self._levels[each].values())

    def __reversed__(self) -> Iterator[T]:
        return (item for each in self._priorities for item in reversed(self._levels[each].values()))
