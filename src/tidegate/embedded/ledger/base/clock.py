"""The time, which only ever comes in as an argument, and what the ledger will do later."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Hashable

Action = Callable[[], None]
_Timer = tuple[float, int, Hashable, Action]


class Clock:
    def __init__(self, now: float) -> None:
        self.now = now
        self.next_due = math.inf
        # A sorted list, from which a timer can be removed. There is at most one for each key.
        self._timers: list[_Timer] = []
        self._by_key: dict[Hashable, _Timer] = {}
        self._order = itertools.count()

    def __len__(self) -> int:
        return len(self._timers)

    def at(self, when: float, action: Action, key: Hashable = None) -> None:
        """Run `action` at `when`, unless the same key (by default, the action) is due sooner."""
        key = action if key is None else key
        earlier = self._by_key.get(key)
        if earlier is None or when < earlier[0]:
            self.cancel(key)
            timer = self._by_key[key] = when, next(self._order), key, action
            bisect.insort(self._timers, timer)
            self.next_due = self._timers[0][0]

    def after(self, delay_s: float, action: Action, key: Hashable = None) -> None:
        self.at(self.now + delay_s, action, key)

    def cancel(self, key: Hashable) -> None:
        timer = self._by_key.pop(key, None)
        if timer is not None:
            del self._timers[bisect.bisect_left(self._timers, timer[:2])]
            self.next_due = self._timers[0][0] if self._timers else math.inf

    def run_next(self) -> None:
        """Run the timer that is due first."""
        _, _, key, action = self._timers[0]
        self.cancel(key)
        action()
