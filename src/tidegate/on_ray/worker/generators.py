"""A running generator's side of its stream: its items, for as long as they are wanted."""

from __future__ import annotations

import contextlib
import inspect
import math
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import msgspec
import ray

from tidegate.engine import current
from tidegate.engine.refs import DynamicObjectRefGenerator
from tidegate.on_ray import dropped
from tidegate.on_ray.kv import Drop, KeyValueStore
from tidegate.on_ray.payloads import as_result
from tidegate.on_ray.refs import RayRef

_WARN_AFTER_S = 5.0

_thread = threading.local()


class _Consumer:
    """What the generator knows of the process that reads it."""

    def __init__(self, name: str) -> None:
        self._name, self._began_at = name, time.monotonic()
        self._look_at = self._began_at + dropped.look_gap_s(0)
        self._is_gone = False

    def wants_a_stop(self) -> bool:
        now = time.monotonic()
        if now < self._look_at:
            return False
        if self._is_gone:
            self._look_at = math.inf
            print(
                f"(tidegate) {self._name}() goes on yielding, though its generator was dropped "
                "and nothing can read the items. To stop it, cancel() the generator first.",
                file=sys.stderr,
            )
            return False
        drop = _take_word()
        self._is_gone = drop is not None
        gap_s = _WARN_AFTER_S if self._is_gone else dropped.look_gap_s(now - self._began_at)
        self._look_at = time.monotonic() + gap_s
        return drop is not None and drop.stops


def _take_word() -> Drop | None:
    kv, task_id, drop = KeyValueStore(), ray.get_runtime_context().get_task_id(), None
    with contextlib.suppress(Exception):  # Ray's head is out of reach.
        if word := kv.read("dropped", [task_id]).get(task_id):
            drop = msgspec.msgpack.decode(word, type=Drop)
            kv.delete("dropped", task_id)
    return drop


def results(items: Any, name: str) -> Iterator[Any]:
    """A generator that is to stop is closed at a `yield`, so that no step of it is cut short."""
    consumer = _Consumer(name)
    for item in items:
        if consumer.wants_a_stop():
            if inspect.isgenerator(items):
                items.close()
            return
        yield as_result(item, name)
        del item


@contextlib.contextmanager
def dynamic_result() -> Iterator[None]:
    """Have the list of references that Ray makes next, in this thread, arrive as tidegate's."""
    ray.util.register_serializer(
        ray.DynamicObjectRefGenerator, serializer=_dump_dynamic, deserializer=_load_dynamic
    )
    try:
        yield
    finally:
        _thread.result_is_ours = True


def _dump_dynamic(theirs: Any) -> Any:
    refs = list(theirs._refs)
    if not vars(_thread).pop("result_is_ours", False):
        return refs
    session = current.engine.session  # type: ignore[union-attr]
    return DynamicObjectRefGenerator([RayRef(session, ref) for ref in refs])


def _load_dynamic(dumped: Any) -> Any:
    return ray.DynamicObjectRefGenerator(dumped) if isinstance(dumped, list) else dumped


def carrying(items: Any, name: str, failure: Callable[[Exception], Exception]) -> Iterator[Any]:
    """For a generator that a plain function returned. Ray makes results of its items."""
    try:
        yield from results(items, name)
    except Exception as error:
        raise failure(error) from None


async def results_async(items: Any, name: str) -> AsyncIterator[Any]:
    if not inspect.isasyncgen(items):
        for result in results(items, name):
            yield result
        return
    consumer = _Consumer(name)
    async for item in items:
        if consumer.wants_a_stop():
            await items.aclose()
            return
        yield as_result(item, name)
