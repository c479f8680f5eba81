"""Maps and their failed items, of which Ray knows nothing, in the key-value store of its head."""

from __future__ import annotations

import os
import time

from msgspec import msgpack, structs

from tidegate.engine.records import MAX_MAPS, MapNews, MapRecord, TaskRecord
from tidegate.engine.selection import LAST_LIMIT
from tidegate.on_ray.kv import KeyValueStore

_MAX_PROCESSES = 10_000

_counts: dict[tuple[str, str], tuple[str, int, int]] = {}
"""By our node and our id, which for a driver is the same on each new Ray: our key, and the items
that are done and that have failed."""


def publish(news: MapNews, node_id: str, worker_id: str) -> None:
    kv, now = KeyValueStore(), f"{time.time_ns():016x}"
    if failures := news.failures[-LAST_LIMIT:]:
        named = [structs.replace(each, task_id=os.urandom(24).hex()) for each in failures]
        kv.put("failed_items", f"{now}-{worker_id[:8]}-{len(named)}", msgpack.encode(named))
        kept = 0
        for key in reversed(kv.keys("failed_items")):
            if kept >= LAST_LIMIT:
                kv.delete("failed_items", key)
            kept += int(key.rpartition("-")[2])
    is_first = (us := (node_id, worker_id)) not in _counts
    key, done, failed = _counts.get(us, (f"{now}-{worker_id[:8]}", 0, 0))
    _counts.clear()
    _counts[us] = key, done + news.done, failed + news.failed
    kv.put("items", key, msgpack.encode(_counts[us][1:]))
    for old in kv.keys("items")[:-_MAX_PROCESSES] if is_first else ():
        kv.delete("items", old)
    for record in news.maps[-MAX_MAPS:]:
        kv.put("map", record.map_id, msgpack.encode(record))
    if len(kv.keys("map")) > 2 * MAX_MAPS:
        for record in sorted(read(), key=lambda each: each.updated_at)[:-MAX_MAPS]:
            kv.delete("map", record.map_id)


def read() -> list[MapRecord]:
    return [msgpack.decode(note, type=MapRecord) for note in KeyValueStore().read("map").values()]


def count_items() -> tuple[int, int]:
    """Return how many are done, and how many have failed."""
    counts = [msgpack.decode(note) for note in KeyValueStore().read("items").values()]
    return sum(done for done, _ in counts), sum(failed for _, failed in counts)


def failed_items() -> list[TaskRecord]:
    notes = KeyValueStore().read("failed_items").values()
    return [task for note in notes for task in msgpack.decode(note, type=list[TaskRecord])]
