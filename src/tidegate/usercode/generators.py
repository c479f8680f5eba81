"""Random generators. A copy of one repeats its numbers, so each copy gets a stream of its own."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from tidegate.serialization.pickler import home_of_generator
from tidegate.usercode.definitions import ABSENT

_KINDS = (
    ("random", "Random"),
    ("numpy.random", "RandomState"),
    ("numpy.random", "Generator"),
    ("numpy.random", "BitGenerator"),
    ("torch", "Generator"),
)
_SEEDS_BELOW = 1 << 96
"""With no seed, NumPy takes 128 bits from the system."""


@functools.lru_cache(1024)
def _is_generator_class(kind: type) -> bool:
    known = (getattr(sys.modules.get(module), name, None) for module, name in _KINDS)
    return kind.__name__ != "SystemRandom" and any(base in kind.__mro__ for base in known)


def is_generator(value: Any) -> bool:
    """Those behind libraries' plain functions do not count: each process has its own."""
    kind: Any = type(value)
    return _is_generator_class(kind) and home_of_generator(value) is None


def seed_of(generator: Any) -> Any:
    """Return the user's seed, None if there was none, or ABSENT if only its state can tell."""
    sequence = getattr(getattr(generator, "bit_generator", None), "_seed_seq", None)
    entropy = getattr(sequence, "entropy", ABSENT)
    if entropy is ABSENT:
        return ABSENT
    is_systems = isinstance(entropy, int) and entropy >= _SEEDS_BELOW
    return None if is_systems else (entropy, getattr(sequence, "spawn_key", ()))


def give_own_stream(generator: Any, seed: int | None = None) -> None:
    seed = int.from_bytes(os.urandom(16)) if seed is None else seed
    if hasattr(generator, "manual_seed"):
        generator.manual_seed(seed >> 65)
    elif hasattr(generator, "getrandbits"):
        generator.seed(seed)
    else:  # Made anew in place, since `spawn` goes by its seed and not by its state.
        bits = getattr(generator, "_bit_generator", generator)
        type(bits).__init__(bits, seed)
        if hasattr(generator, "set_state"):  # A RandomState keeps every second normal for later.
            generator.set_state(generator.get_state(legacy=False) | {"has_gauss": 0, "gauss": 0.0})


class Source(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[..., object]


def process_wide() -> list[Source]:
    """Return those of `random`, NumPy and PyTorch that are loaded."""
    found = []
    if python := sys.modules.get("random"):
        found.append(Source(python.getstate, python.setstate, python.seed))
    if numpy := sys.modules.get("numpy.random"):
        found.append(Source(functools.partial(numpy.get_state, False), numpy.set_state, numpy.seed))
    if torch := getattr(sys.modules.get("torch"), "default_generator", None):
        found.append(Source(torch.get_state, torch.set_state, torch.seed))
    return found


def drawn_on_gpus() -> int:
    """Return a count that a draw by PyTorch changes, and that the start of CUDA does not."""
    found = getattr(sys.modules.get("torch.cuda"), "default_generators", ())
    return sum(generator.get_offset() for generator in found)


def state_of(generator: Any) -> Any:
    """Return what changes with each draw."""
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if hasattr(generator, "manual_seed"):
        return comparable(generator.get_state())
    return comparable(getattr(generator, "_bit_generator", generator).state)


def comparable(state: Any) -> Any:
    if type(state) is dict:
        return list(map(comparable, state.values()))
    if hasattr(state, "numpy"):
        return (
            bytes(state.untyped_storage()) if "numpy" not in sys.modules else bytes(state.numpy())
        )
    return state.tobytes() if hasattr(state, "tobytes") else state
