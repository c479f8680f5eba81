"""What has befallen nodes, actors and tasks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from tidegate.debugging.wording import actor_title
from tidegate.engine.records import ActorRecord, EventRecord
from tidegate.on_ray.kv import KeyValueStore, Kill

_MAX_KILLS = 1000


def events(nodes: Iterable[dict[str, Any]], actors: Iterable[ActorRecord]) -> Iterator[EventRecord]:
    kv, killed = KeyValueStore(), set()
    for at, value in kv.read("kill", kv.keys("kill")[-_MAX_KILLS:]).items():
        kill = msgspec.msgpack.decode(value, type=Kill)
        killed.update(kill.keys)
        yield EventRecord(float(at), "kill", kill.reason.decode(), next(iter(kill.keys), None))
    for node in nodes:
        if not node["Alive"]:
            text = f"Node {node['NodeID']} died: {node.get('DeathReasonMessage')}"
            yield EventRecord(node.get("EndTimeMs", 0) / 1000, "death", text)
    for actor in actors:
        if actor.failed and actor.actor_id not in killed:
            text = f"{actor_title(actor.class_name, actor.name)} died. {actor.death_cause}"
            yield EventRecord(actor.ended_at or 0.0, "death", text, actor.actor_id)
