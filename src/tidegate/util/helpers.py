"""Results in the order of their coming."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tidegate.api import checks
from tidegate.api.objects import get, wait
from tidegate.engine.refs import ObjectRef

__all__ = ["as_completed", "map_unordered"]


def as_completed(
    refs: Sequence[ObjectRef[Any]],
    *,
    chunk_size: int = 10,
    yield_obj_refs: bool = False,
    **kwargs: Any,
) -> Iterator[Any]:
    """Yield the values, or the references, `chunk_size` at a time. `kwargs` go to `wait`."""
    pending = list(refs)
    while pending:
        yield from _take(pending, chunk_size, yield_obj_refs, kwargs)


def map_unordered(
    fn: Any,
    items: Iterable[Any],
    *,
    backpressure_size: int | None = 100,
    chunk_size: int = 10,
    yield_obj_refs: bool = False,
    **kwargs: Any,
) -> Iterator[Any]:
    """Call a remote function on each item, with at most `backpressure_size` results pending."""
    if backpressure_size is not None:
        checks.count(backpressure_size, "backpressure_size", 1)
    pending = []
    for item in items:
        pending.append(fn.remote(item))
        while len(pending) == backpressure_size:
            yield from _take(pending, chunk_size, yield_obj_refs, kwargs)
    yield from as_completed(pending, chunk_size=chunk_size, yield_obj_refs=yield_obj_refs, **kwargs)


def _take(pending: list[Any], most: int, as_refs: bool, options: dict[str, Any]) -> list[Any]:
    if "num_returns" in options:
        raise ValueError("num_returns cannot be given here. Use chunk_size.")
    count = min(checks.count(most, "chunk_size", 1), len(pending))
    ready, pending[:] = wait(pending, num_returns=count, **options)
    return ready if as_refs else get(ready)
