"""Copies what `ray.util.metrics` records to where `tidegate dashboard` finds it.

Processes send their changes to the job's driver, which keeps the sums in the key-value store.
"""

from __future__ import annotations

from typing import Any

import msgspec

from tidegate._import_hooks import when_imported
from tidegate.debugging import recording
from tidegate.engine.metrics import MAX_BOUNDARIES, Kind, Series, Table
from tidegate.on_ray.kv import KeyValueStore

_MAX_JOBS = 20


def listen() -> None:
    when_imported("ray.util.metrics", _wrap)


def _wrap(module: Any) -> None:
    record = module.Metric._record
    kinds: dict[type, Kind] = {module.Counter: "counter", module.Histogram: "histogram"}

    def record_twice(metric: Any, value: float, tags: dict[str, str] | None = None) -> None:
        record(metric, value, tags)
        if not getattr(metric, "_discard_metric", False):
            if (definition := vars(metric).get("_tidegate")) is None:
                kind = next((kinds[cls] for cls in kinds if isinstance(metric, cls)), None)
                boundaries = getattr(metric, "boundaries", ())[:MAX_BOUNDARIES]
                parts = metric._name, kind or "gauge", metric._description or "", boundaries
                definition = metric._tidegate = recording.define(*parts)
            recording.record(definition, metric._default_tags | (tags or {}), value)

    module.Metric._record = record_twice


def publish(kv: KeyValueStore, job_id: str, table: Table) -> None:
    # A job's id is a count with its lowest byte first, and keys are listed in order.
    kv.put("metrics", bytes.fromhex(job_id)[::-1].hex(), msgspec.msgpack.encode(table.all()))
    for old in kv.keys("metrics")[:-_MAX_JOBS]:
        kv.delete("metrics", old)


def read() -> list[Series]:
    table = Table()
    for _, value in sorted(KeyValueStore().read("metrics").items()):
        table.add(msgspec.msgpack.decode(value, type=list[Series]))
    return table.all()
