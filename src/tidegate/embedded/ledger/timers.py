"""Things that the ledger will do later. Time only ever comes in as an argument."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Hashable


class Timers:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Hashable]] = []
        self._set: dict[Hashable, tuple[float, Callable[[], None]]] = {}
        self._order = itertools.count()

    def at(self, when: float, action: Callable[[], None], key: Hashable = None) -> None:
        """Run `action` at `when`, unless the same key (by default, action) is due sooner."""
        key = action if key is None else key
        earlier = self._set.get(key)
        if earlier is None or when < earlier[0]:
            self._set[key] = when, action
            heapq.heappush(self._heap, (when, next(self._order), key))

    def cancel(self, key: Hashable) -> None:
        self._set.pop(key, None)

    @property
    def next_due(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def fire(self, now: float) -> None:
        while self._heap and self._heap[0][0] <= now:
            when, _, key = heapq.heappop(self._heap)
            if key in self._set and self._set[key][0] == when:
                self._set.pop(key)[1]()
