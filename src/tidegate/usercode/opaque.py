"""What cannot be sent, such as a connection, is the worker's own: that from the same spot.

If the worker has nothing there yet, and the code makes it on first use, the spot is left empty.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tidegate import _libraries
from tidegate.usercode.definitions import ABSENT


class Step(NamedTuple):
    key: Any
    """The name of a place or an attribute, a dict's key, or an index."""
    is_made_on_first_use: bool
    made_with: frozenset[str] = frozenset()
    """For a global: all that are set on that first use."""


Spot = tuple[Step, ...]

_SEQUENCES = list, tuple
_KEYS = frozenset({str, int, bytes, tuple, bool, type(None)})


def spots_in(place: Step, value: Any, wanted: Iterable[Any], lazy: set[str]) -> dict[int, Spot]:
    """Return the way to each, by its id. `lazy` is `Uses.made_on_first_use` of all the code."""
    ids, found = set(map(id, wanted)), {}
    waiting: list[tuple[Any, Spot]] = [(value, (place,))]
    seen = {id(value)}
    for holder, spot in waiting:  # The list grows as we walk it.
        if id(holder) in ids:
            found[id(holder)] = spot
        elif len(found) < len(ids):
            for step, part in _steps(holder, spot[-1].key, lazy):
                if id(part) not in seen:
                    seen.add(id(part))
                    waiting.append((part, (*spot, step)))
    return found


def _steps(holder: Any, name: Any, lazy: set[str]) -> Iterator[tuple[Step, Any]]:
    kind, parts = type(holder), _parts(holder)
    for key, part in enumerate(parts) if type(parts) in _SEQUENCES else list(parts.items()):
        if parts is holder:
            is_lazy = issubclass(kind, dict) and f"{name}[]" in lazy
        else:
            declared = (vars(base).get(str(key)) for base in kind.__mro__)
            is_lazy = key in lazy or functools.cached_property in map(type, declared)
        if type(key) in _KEYS:
            yield Step(key, is_lazy), part


def _parts(holder: Any) -> Any:
    if type(holder) in _SEQUENCES or issubclass(type(holder), dict):
        return holder
    return {} if issubclass(type(holder), type) else _libraries.attributes_of(holder)


def along(value: Any, spot: Spot) -> list[Any]:
    """Return what a place's value has at each step, with ABSENT for what it lacks."""
    found = [value]
    for key, *_ in spot[1:]:
        parts = _parts(found[-1])
        if type(parts) in _SEQUENCES:
            found.append(parts[key] if type(key) is int and key < len(parts) else ABSENT)
        else:
            found.append(dict.get(parts, key, ABSENT))
    return found


def emptied(value: Any, own: Any, spot: Spot) -> Any:
    """Return the caller's `value`, without what the code is going to make here at this spot."""
    theirs = along(value, spot)
    for at, (step, ours) in enumerate(zip(spot, along(own, spot), strict=True)):
        if step.is_made_on_first_use and (ours is None or ours is ABSENT):
            if at == 0:
                return ours
            parts = _parts(theirs[at - 1])
            if ours is None:
                parts[step.key] = None
            else:
                parts.pop(step.key, None)
            break
    return value
