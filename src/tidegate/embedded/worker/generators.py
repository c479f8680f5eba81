"""A running generator's side of its stream: sending items, and minding its consumer."""

from __future__ import annotations

import itertools
import math
import sys
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

from tidegate.embedded import wire
from tidegate.embedded.client.engine import EmbeddedEngine
from tidegate.embedded.client.refs import WEAK

_WARN_AFTER_S = 5.0

replies_by_package: dict[str, Callable[[float], object]] = {}
"""In these packages' generators, `yield` gives this function of the seconds that storing took."""


class Producer:
    def __init__(
        self, engine: EmbeddedEngine, consumed: dict[int, int], stream: int, name: str, ahead: int
    ) -> None:
        """`consumed` has, by stream, how many items have been taken."""
        self._engine, self._consumed, self._stream = engine, consumed, stream
        self._name, self._run_ahead = name, ahead
        self._made = 0
        self._warn_at: float | None = None
        self._storing_s = 0.0

    def items_of(self, source: Generator[Any, Any, Any]) -> Iterator[Any]:
        frame = getattr(source, "gi_frame", None) if replies_by_package else None
        module = frame.f_globals.get("__name__", "") if frame else ""
        for package, reply in replies_by_package.items():
            if module.startswith(f"{package}."):
                replies = (reply(self._storing_s) for _ in itertools.count())
                return map(source.send, itertools.chain([None], replies))
        return iter(source)

    def send(self, item: Any) -> None:
        began = time.perf_counter()
        head, packed = self._engine.head, self._engine.packer.pack(item, self._name, "item")
        self._storing_s = time.perf_counter() - began
        message = wire.Yielded(self._stream, self._made, next(head.ids), b"", [])
        if isinstance(packed, bytes):
            message.value = packed
            head.send(message)
        else:
            assert packed.value is not None
            message.value, message.contained = packed.value, [r.key for r in packed.contained or ()]
            head.send(message, setattr, packed, "ownership", WEAK)
        self._made += 1

    def may_go_on(self) -> bool:
        return not 0 < self._run_ahead <= self._made - self._consumed.get(self._stream, 0)

    def should_stop(self) -> bool:
        """One that makes items only as they are taken stops when its consumer has dropped it."""
        if self._consumed.get(self._stream) != wire.ABANDONED:
            return False
        if self._run_ahead > 0:
            return True
        self._warn_at = self._warn_at or time.monotonic() + _WARN_AFTER_S
        if time.monotonic() > self._warn_at:
            self._warn_at = math.inf
            print(
                f"(tidegate) {self._name}() goes on yielding, though its generator was dropped "
                "and nothing can read the items. To stop it, cancel() the generator first.",
                file=sys.stderr,
            )
        return False

    def close(self) -> None:
        self._consumed.pop(self._stream, None)
