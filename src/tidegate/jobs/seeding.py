"""`seed`: an item's random numbers follow from the seed and its index, wherever it runs."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from xxhash import xxh3_128_intdigest

from tidegate import _import_hooks
from tidegate.usercode import bytecode, generators
from tidegate.usercode.places import Places

_SEEDERS: dict[str, Callable[[Any, int], object]] = {
    "random": lambda module, seed: module.seed(seed),
    # Words, since of 100,000 seeds of 32 bits two would be equal.
    "numpy.random": lambda module, seed: module.seed(list(memoryview(seed.to_bytes(16)).cast("I"))),
    "torch": lambda module, seed: module.manual_seed(seed >> 65),
}
_present: bytes | None = None


class Seeded(NamedTuple):
    seed: int
    place: int
    item: Any


class _AllPlaces(Places):
    """What is found must not depend on the user's modules that this worker has imported so far."""

    def follow_unloaded(self, name: str, statement: bytecode.Import) -> None:
        with contextlib.suppress(Exception):  # A call that imports it will meet that itself.
            __import__(name, fromlist=statement.names or ("__name__",))


class Seeder:
    """For one function in a worker: the libraries' generators, and those that it reaches."""

    def __init__(self, function: Any) -> None:
        found = _AllPlaces()
        found.add_root(function)
        places = sorted(found.places.values(), key=lambda place: place.name)
        self._generators = [each for place in places for each in place.found("generators")]
        for name in _SEEDERS:  # A call may be the first to import one.
            _import_hooks.when_imported(name, functools.partial(_seed_library, name), "seed")

    def around(self, function: Callable[[Any], Any]) -> Callable[[Seeded], Any]:
        def call(given: Seeded) -> Any:
            self._seed(b"%d/%d" % (given.seed, given.place))
            return function(given.item)

        return call

    def end(self) -> None:
        """Or what runs here next would draw the same numbers in each run."""
        self._seed(os.urandom(16))

    def _seed(self, text: bytes) -> None:
        global _present
        _present = text
        for name in _SEEDERS.keys() & sys.modules.keys():
            _seed_library(name, sys.modules[name])
        for number, generator in enumerate(self._generators):
            generators.give_own_stream(generator, xxh3_128_intdigest(b"%s/%d" % (text, number)))


def _seed_library(name: str, module: Any) -> None:
    if _present is not None:
        _SEEDERS[name](module, xxh3_128_intdigest(_present + name.encode()))
