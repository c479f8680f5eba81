"""Large globals that need not be sent, because the workers descend from a copy of the driver.

The copy has what the driver had at `init`. That is known to be what a map is to see only if the map
itself started the engine. A value of Python's own types alone is then as good as its pickle.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from tidegate import _libraries
from tidegate.usercode import definitions
from tidegate.usercode.functions import Loads
from tidegate.usercode.places import Place

_LEAST_WORK = 1000
"""About 256 KiB of pickle."""


class _Start(threading.local):
    copied: dict[str, object] | None = None
    """While a map begins: the user's modules that were copied meanwhile."""


_start = _Start()
in_this_copy: dict[str, object] = {}
"""In a copy of the driver: the user's modules, the script among them."""


@contextlib.contextmanager
def if_the_engine_starts(options: Mapping[str, Any]) -> Iterator[None]:
    """For a block that runs no code of the user's, and sends a function to be run with options."""
    needs_new_interpreter = options.get("runtime_env") or options.get("num_gpus")
    try:
        _start.copied = None if needs_new_interpreter else {}
        yield
    finally:
        _start.copied = None


def note_copy(users: Mapping[str, object]) -> None:
    """In the driver, once it has been forked."""
    if _start.copied is not None:
        _start.copied.update(users)


def to_send(place: Place) -> Any:
    """Return the value of a place that shares nothing with others, or what loads as that value."""
    copied, owner = _start.copied, place.space.owner
    if not copied or owner is None or isinstance(owner, type) or len(place.readings) != 1:
        return place.value
    module, (reading,) = definitions.name_of(owner), place.readings
    is_there = copied.get(module) is owner and _in(owner, place.name) is place.value
    if is_there and reading.is_plain and reading.work >= _LEAST_WORK:
        return Loads(_inherited, module, place.name)
    return place.value


def _inherited(module: str, name: str) -> Any:
    return _in(in_this_copy[module], name)


def _in(module: object, name: str) -> Any:
    return _libraries.attributes_of(module).get(name)
