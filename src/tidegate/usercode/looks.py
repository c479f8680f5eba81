"""Tells at each call whether the caller's state is still as it was sent.

Names are compared by identity, and small values are read again. To read a large value at each call
would cost more than the calls, so its looks are paid from a credit, which grows as the caller waits
or pauses. A call that is made with no look is in doubt until the next one. If that finds a change,
nobody can tell which calls came before it, and they all fail.
"""

from __future__ import annotations

import time
import warnings
import weakref
from types import FunctionType, ModuleType
from typing import Any

from tidegate import _doubts
from tidegate.exceptions import TidegateWarning
from tidegate.usercode.definitions import ABSENT
from tidegate.usercode.places import Getter, Places
from tidegate.usercode.readings import Reading

_SMALL_WORK = 200
"""How many objects are read again before each call."""
_LOOKS_AFTER_A_WAIT, _CREDIT_AFTER_A_WAIT_S = 2, 0.02
"""Two, so that a loop which changes a value before each call is found out in time."""
_LOOKS_AFTER_A_CHANGE, _CREDIT_AFTER_A_CHANGE_S = 4, 1.0
_SHARE_OF_PAUSES = 0.1
_WARN_FROM_S, _WARN_FROM_LOOKS = 1.0, 3


class Snapshot:
    def __init__(self, places: Places, name: str, earlier: Snapshot | None = None) -> None:
        self.is_stale = False
        self._bindings: list[tuple[Getter, str, Any]] = []
        self._weak: list[tuple[Getter, str, weakref.ref[Any]]] = []
        for get, key, value in places.bindings:
            if issubclass(type(value), FunctionType | ModuleType | type) or not _is_weak(value):
                self._bindings.append((get, key, value))
            else:
                self._weak.append((get, key, weakref.ref(value)))
        self._sizes = places.sizes
        self._functions = [
            (each, each.__code__, each.__defaults__, each.__kwdefaults__, len(vars(each)))
            for each in places.functions
        ]
        self._small: list[Reading] = []
        self._large: dict[int, Reading] = {}
        self._pace: _Pace = earlier._pace if earlier else _Pace(name)
        paced, work = [], 0
        for value, reading, label in sorted(places.readings.values(), key=lambda r: r[1].work):
            # Libraries fill a class's special attributes with caches.
            can_change = reading.can_change and not label.endswith("__")
            work += reading.work * can_change
            if can_change or reading.work > _SMALL_WORK:
                reading.watch(value)
            if can_change and work <= _SMALL_WORK:
                self._small.append(reading)
            elif can_change or reading.work > _SMALL_WORK:
                self._large[id(value)] = reading
                paced += [(reading, label)] * can_change
        self._pace.follow(paced)
        self._is_only_code = not (self._bindings or self._weak or self._sizes or self._small)

    @property
    def is_paced(self) -> bool:
        """Some of its values are too large to be read each time."""
        return bool(self._pace.readings)

    def has_changed(self, must_look: bool = False) -> bool:
        """Every call asks this. Once it is true, it stays so."""
        if self.is_stale:
            return True
        if self._pace.readings and self._pace.has_changed(must_look):
            self.is_stale = True
        for function, code, defaults, keywords, count in self._functions:
            if (
                function.__code__ is not code
                or function.__defaults__ is not defaults
                or function.__kwdefaults__ is not keywords
                or len(function.__dict__) != count
            ):
                self.is_stale = True
        if self._is_only_code:
            return self.is_stale
        for get, name, value in self._bindings:
            if get(name, ABSENT) is not value:
                self.is_stale = True
        for get, name, reference in self._weak:
            if (value := get(name, ABSENT)) is not reference() or value is None:
                self.is_stale = True
        for sized, size in self._sizes:
            if len(sized) != size:
                self.is_stale = True
        for reading in self._small:
            if self.is_stale or reading.has_changed():
                self.is_stale = True
                break
        return self.is_stale

    def large_readings(self) -> dict[int, Reading]:
        """Return those that still hold, as far as the last look can tell, by their value's id."""
        return {key: each for key, each in self._large.items() if each.is_of(key)}


def _is_weak(value: Any) -> bool:
    return bool(type(value).__weakrefoffset__)


class _Pace:
    """Decides when one function's large values are looked at."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.readings: list[tuple[Reading, str]] = []
        self._cost_s = self._credit_s = self._spent_s = 0.0
        self._called_at, self._waits, self._looks = time.monotonic(), -1, 0
        self._free_looks = 0
        self._doubted: list[int] = []

    def follow(self, readings: list[tuple[Reading, str]]) -> None:
        kept = {id(reading) for reading, _ in readings}
        if self in _doubts.unsettled and any(
            id(reading) not in kept for reading, _ in self.readings
        ):
            self.look()  # The last chance to clear the calls that read it.
        self.readings, self._called_at = readings, time.monotonic()
        _doubts.is_pacing |= bool(readings)
        if self._waits < 0:  # The walk was the first look.
            self._waits, self._free_looks = _doubts.waits, _LOOKS_AFTER_A_WAIT - 1
            self._credit_s = _CREDIT_AFTER_A_WAIT_S

    def has_changed(self, must_look: bool) -> bool:
        now, has_waited = time.monotonic(), self._waits != _doubts.waits
        self._credit_s += _SHARE_OF_PAUSES * (now - self._called_at)
        self._called_at = now
        if has_waited:
            self._waits, self._free_looks = _doubts.waits, _LOOKS_AFTER_A_WAIT
            self._credit_s = _CREDIT_AFTER_A_WAIT_S
        if any(reading.is_outdated for reading, _ in self.readings):
            return True
        if not must_look and self._free_looks <= 0 and self._credit_s < self._cost_s:
            _doubts.unsettled.add(self)
            _doubts.on_call.append(self._note_call)
            return False
        has_changed = self.look()
        self._free_looks -= 1
        self._credit_s = min(max(0.0, self._credit_s - self._cost_s), _CREDIT_AFTER_A_CHANGE_S)
        if has_changed and not has_waited:
            self._free_looks, self._credit_s = _LOOKS_AFTER_A_CHANGE, _CREDIT_AFTER_A_CHANGE_S
        return has_changed

    def _note_call(self, result: Any) -> None:
        self._doubted += map(hash, result) if type(result) is list else (hash(result),)

    def look(self) -> bool:
        began = time.monotonic()
        changed = [label for reading, label in self.readings if reading.has_changed()]
        self._called_at = time.monotonic()
        self._cost_s = self._called_at - began
        self._count_cost()
        doubted, self._doubted = self._doubted, []
        if changed and self in _doubts.unsettled:
            _doubts.fail(
                doubted,
                f"{changed[0]} was changed in place during a burst of calls of {self._name}, which "
                "reads it. It is too large to be read at each call, so some may have been given "
                "its older value. Pass it as an argument, or wait for the calls before you "
                "change it.",
            )
        _doubts.unsettled.discard(self)
        return bool(changed)

    def _count_cost(self) -> None:
        self._spent_s, self._looks = self._spent_s + self._cost_s, self._looks + 1
        if self._spent_s >= _WARN_FROM_S and self._looks >= _WARN_FROM_LOOKS:
            self._spent_s, label = -float("inf"), self.readings[-1][1]
            warnings.warn(
                f"Looking for changes in {label}, which {self._name} reads, has taken over a "
                "second. put() it and pass the reference, or make it a read-only array.",
                TidegateWarning,
                stacklevel=1,
            )
