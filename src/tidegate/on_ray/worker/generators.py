"""A running generator's side of its stream: its items, for as long as they are wanted."""

from __future__ import annotations

import contextlib
import inspect
import math
import sys
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

import msgspec
import ray

from tidegate.on_ray import dropped
from tidegate.on_ray.kv import Drop, KeyValueStore
from tidegate.on_ray.payloads import as_result

_WARN_AFTER_S = 5.0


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
