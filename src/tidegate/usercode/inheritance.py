"""Large globals that a worker has already, because it descends from a copy of the driver.

They are sent all the same. A worker reads its own, and unpickles the caller's only if they differ.
"""

from __future__ import annotations

from typing import Any

from tidegate import _libraries
from tidegate.usercode import definitions
from tidegate.usercode.places import Place
from tidegate.usercode.readings import Reading
from tidegate.usercode.states import Original

in_this_copy: dict[str, object] = {}
"""In a copy of the driver: the user's modules, the script among them."""


def original_of(place: Place) -> Original | None:
    """For a place that shares nothing with others. Only Python's own types equal their pickle."""
    owner, readings = place.space.owner, place.readings
    if owner is None or isinstance(owner, type) or len(readings) != 1 or not readings[0].is_flat:
        return None
    return Original(definitions.name_of(owner), place.name, id(place.value), readings[0].digest)


def find(original: Original) -> Any:
    """Return this process's copy of that very object, if it is still equal, or else None."""
    module = in_this_copy.get(original.module)
    value = module and _libraries.attributes_of(module).get(original.name)
    if id(value) != original.value_id:
        return None
    return value if Reading(value, is_to_compare=True).digest == original.digest else None
