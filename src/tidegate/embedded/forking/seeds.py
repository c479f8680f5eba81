"""Gives a forked worker its own random numbers wherever a new interpreter would have its own."""

from __future__ import annotations

import inspect
import os
import re
import sys
from collections.abc import Container
from types import ModuleType
from typing import Any

from tidegate.embedded.forking.libraries import Bookmark

_KINDS = (
    ("random", "Random"),
    ("numpy.random.mtrand", "RandomState"),
    ("numpy.random._generator", "Generator"),
)

searched = Bookmark()
_unseeded: dict[int, Any] = {}


def find_generators(skipped: Container[str] = ()) -> None:
    """Before a fork: note those that libraries keep in globals, and have made with no seed."""
    if searched.count == len(sys.modules):
        return
    kinds = {getattr(sys.modules[home], name) for home, name in _KINDS if home in sys.modules}
    for name in searched.take_new():
        module = None if name == "random" or name in skipped else sys.modules.get(name)
        # A lazy module would load itself if it were asked for its globals.
        members = object.__getattribute__(module, "__dict__") if _is_module(module) else {}
        if not kinds.isdisjoint(map(type, members.values())):
            held = {key: value for key, value in members.items() if type(value) in kinds}
            _unseeded.update(
                (id(held[key]), held[key]) for key in held if _has_no_seed(module, key)
            )


def _is_module(module: object) -> bool:
    return issubclass(type(module), ModuleType)


def _has_no_seed(module: Any, name: str) -> bool:
    """A generator's state does not tell, but the line that made it does."""
    try:
        source = inspect.getsource(module)
    except (OSError, TypeError):
        return False
    return bool(re.search(rf"(?m)^\s*{re.escape(name)}\b[^=\n]*= *[\w.]+\((None)?\)", source))


def reseed() -> None:
    """After a fork. Python's `random` does this by itself."""
    if "numpy.random" in sys.modules:
        # With no seed it gathers its own, which takes a tenth of a worker's whole start.
        sys.modules["numpy.random"].seed(sys.modules["numpy"].frombuffer(os.urandom(32), "u4"))
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    for generator in _unseeded.values():
        if hasattr(generator, "seed"):
            generator.seed()
        else:
            generator.bit_generator.state = type(generator.bit_generator)().state
