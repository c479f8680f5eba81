"""Gives a script's functions one set of globals in a pool's process, as they have after a fork.

cloudpickle sends each such function with a copy of the globals that it uses. Here they all go
into one dict for each module. A global keeps its value in the process, unless the caller's has
changed since it was last sent; and what the initializer has set stays even then.
"""

from __future__ import annotations

import pickle
from types import FunctionType, ModuleType
from typing import Any

_modules: dict[str, dict[str, Any]] = {}
_arrived: list[tuple[str, str, Any]] = []
_as_sent: dict[tuple[str, str], object] = {}
"""The fingerprint of the caller's value that came last."""
_initialized: set[tuple[str, str]] = set()


class _Globals:
    def __init__(self, basics: dict[str, Any]) -> None:
        self._basics = basics

    def __reduce__(self) -> tuple[Any, ...]:
        return _globals_of, (self._basics,)


def with_shared_globals(reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Change how cloudpickle would send a function."""
    make, (code, basics, *rest), state, _, _, set_state = reduced
    if "__name__" not in basics:
        return reduced
    return make, (code, _Globals(basics), *rest), (set_state, state), None, None, _set_state


def _globals_of(basics: dict[str, Any]) -> dict[str, Any]:
    return _modules.setdefault(basics["__name__"], basics)


def _set_state(function: FunctionType, how: tuple[Any, Any]) -> None:
    set_state, (attributes, slots) = how
    namespace, sent = function.__globals__, slots["__globals__"]
    _arrived.extend((namespace["__name__"], name, value) for name, value in sent.items())
    missing = {name: value for name, value in sent.items() if name not in namespace}
    set_state(function, (attributes, {**slots, "__globals__": missing}))


def take_arrivals() -> None:
    """Call this after each load, when the values are whole."""
    arrived = {(module, name): value for module, name, value in _arrived}
    _arrived.clear()
    for place, value in arrived.items():
        if place not in _initialized and (found := _fingerprint(value)) != _as_sent.get(place):
            _modules[place[0]][place[1]], _as_sent[place] = value, found


def has_arrivals() -> bool:
    return bool(_arrived)


def note_initialized() -> None:
    for module, namespace in _modules.items():
        for name, value in namespace.items():
            if not name.startswith("__") and _fingerprint(value) != _as_sent.get((module, name)):
                _initialized.add((module, name))


def _fingerprint(value: Any) -> object:
    import xxhash

    from tidegate.serialization.pickler import Pickler

    class Fingerprinter(Pickler):
        def reducer_override(self, obj: Any) -> Any:
            if obj is not id and isinstance(obj, FunctionType | type | ModuleType):
                return id, (id(obj),)
            return super().reducer_override(obj)

    class Sink:
        def write(self, data: Any) -> None:
            digest.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)

    digest = xxhash.xxh3_128()
    try:
        Fingerprinter(Sink(), 5).dump(value)
    except Exception:
        return object()
    return digest.digest()
