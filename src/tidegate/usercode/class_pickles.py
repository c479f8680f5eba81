"""A script's class travels whole with each result and `put` of its objects.

To pickle it, and to load that, takes longer than a short task does to run. So the pickle of one
that is sent often is kept for as long as nothing that it reaches changes.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from tidegate._bounded import cached
from tidegate.serialization import by_value, pickler
from tidegate.usercode import definitions
from tidegate.usercode.looks import Snapshot
from tidegate.usercode.places import Places

_SENDS_BEFORE_KEEPING, _SENDS_AFTER_A_CHANGE = 20, 200
"""To find out what a class reaches costs about as much as twenty sends."""
_MAX_KEPT = 64

Dump = Callable[[type], tuple[bytes | None, list[Any]]]
"""Gives a class's pickle if that can stand alone, and the classes and functions in it."""


class _Kept(NamedTuple):
    reduced: tuple[Any, ...]
    snapshot: Snapshot
    classes: list[type]


_kept: dict[type, _Kept] = {}
_sends_left: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


def forget() -> None:
    _kept.clear()
    _sends_left.clear()


def reduce(cls: type, dump: Dump) -> Any:
    """Return None if it is to be pickled in the usual way."""
    if (kept := _kept.get(cls)) is not None:
        if not kept.snapshot.has_changed():
            pickler.stored_classes.update(kept.classes)
            return kept.reduced
        _kept.pop(cls, None)
    elif cls in pickler.stored_classes:
        left = _sends_left.get(cls, _SENDS_BEFORE_KEEPING)
        _sends_left[cls] = left - 1 if left else _SENDS_AFTER_A_CHANGE
        if not left and not definitions.is_importable(cls) and (made := _made(cls, dump)):
            cached(_kept, cls, lambda: made, _MAX_KEPT)
    return None


def _made(cls: type, dump: Dump) -> _Kept | None:
    data, inside = dump(cls)
    if data is None:
        return None
    found = Places()
    found.add_root(tuple(inside))
    readings = [reading for _, reading, _ in found.readings.values()]
    if any(each.generators or each.opaque or each.shared for each in readings):  # No look tells.
        return None
    snapshot = Snapshot(found, cls.__qualname__)
    if snapshot.is_paced or dump(cls)[0] != data:  # Another thread may have made a change.
        return None
    token = by_value.Tracker.behind(pickler.Pickler).token_of(cls)
    classes = [each for each in found.classes if each in pickler.stored_classes]
    return _Kept((by_value.known_or_loaded, (token, data)), snapshot, classes)
