"""Generators that do not stream: their items are the results of one call.

Each item is packed as it comes, so that no more than one is on the heap.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Iterable
from typing import Any

from tidegate.embedded import wire
from tidegate.embedded.client.engine import EmbeddedEngine
from tidegate.embedded.client.refs import WEAK, Ref
from tidegate.embedded.worker.generators import Producer
from tidegate.engine.refs import DynamicObjectRefGenerator

PackError = Callable[[Exception], tuple[Ref, bool]]
"""Returns the error as a value, and whether it earns a retry."""

_END = object()


class Unfinished(Exception):
    """The generator raised. `results` has the items that it had made, and then the error."""

    def __init__(self, results: list[bytes | Ref], failure: Ref, wants_retry: bool) -> None:
        self.results, self.failure, self.wants_retry = results, failure, wants_retry


def fixed(
    engine: EmbeddedEngine,
    items: Generator[Any, Any, Any],
    count: int,
    name: str,
    pack_error: PackError,
) -> list[bytes | Ref]:
    """Return the first `count` items."""
    packed: list[bytes | Ref] = []
    room = wire.MAX_INLINE_ARGUMENTS_BYTES
    try:
        for item in items:
            packed.append(last := engine.packer.pack(item, name, "item", room < 0))
            room -= len(last) if isinstance(last, bytes) else 0
            del item
            if len(packed) == count:
                break
        else:
            raise ValueError(f"{name}() yielded {len(packed)} values, but num_returns={count}.")
    except Exception as error:
        failure, wants_retry = pack_error(error)
        raise Unfinished(packed + [failure] * (count - len(packed)), failure, wants_retry) from None
    _finish(items, count, name)
    return packed


def _finish(items: Generator[Any, Any, Any], count: int, name: str) -> None:
    """Run what follows the last `yield`. No reference is left that could hold its error."""
    try:
        if next(items, _END) is _END:
            return
        items.close()
        what = "yields more, which is dropped. Raise num_returns, or leave it out to stream"
    except Exception as error:
        what = f"raised {error!r}"
    print(f"(tidegate) After its num_returns={count} values, {name}() {what}.", file=sys.stderr)


def dynamic(
    engine: EmbeddedEngine, items: Iterable[Any], task: int | None, name: str, pack_error: PackError
) -> list[bytes | Ref]:
    """Return one result, with a reference to each item. A task's items can be made again."""
    refs: list[Any] = []
    failure, wants_retry = None, False
    if task is not None:  # The head gives each item back to us, with the id that it is to have.
        end = Ref(engine.refs, task, WEAK, b"", False)
        returned = engine.streams.create(end, engine.head.post, False)
        producer = Producer(engine, {}, task, name, -1)
    try:
        for item in items:
            if task is None:
                refs.append(engine.put(item))
            else:
                producer.send(item)
            del item
    except Exception as error:
        failure, wants_retry = pack_error(error)
    if task is not None:
        engine.head.sync()
        refs = list(returned)
    result = DynamicObjectRefGenerator(refs if failure is None else [*refs, failure])
    packed = [engine.packer.pack(result, name, "result")]
    if failure is not None and wants_retry:
        raise Unfinished(packed, failure, True)
    return packed
