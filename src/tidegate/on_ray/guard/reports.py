"""What a guard writes to the key-value store, and how that stays bounded as guards come and go."""

from __future__ import annotations

import time

import msgspec

from tidegate._sizes import format_size
from tidegate.debugging.incidents import gist, kind_of
from tidegate.on_ray import driver_messages
from tidegate.on_ray.guard.status import Status
from tidegate.on_ray.kv import KeyValueStore, Kill, Usage, excuse_key, timeout_key

MAX_KILLS = 5000
_JOB_ID_DIGITS = 8
_STALE_AFTER_S = 3600.0
"""Long, because the clocks of nodes may differ."""


def record_kill(kv: KeyValueStore, status: Status, text: str, is_timeout: bool) -> None:
    keys = [key for key in (status.actor_id, *status.task_ids) if key]
    if is_timeout:
        keys += map(timeout_key, status.task_ids)
    elif status.leftover_bytes:
        text += f" Other tasks had left {format_size(status.leftover_bytes)} in its worker."
        keys += map(excuse_key, status.task_ids)
    reason = text.encode(errors="replace")
    for key in reversed(keys):
        kv.put("kill_reason", key, reason)
    kv.put("kill", f"{time.time():.6f}", msgspec.msgpack.encode(Kill(reason, keys)))
    if keys and not is_timeout:  # The id of a task or an actor ends with that of its job.
        job_id = (status.actor_id or status.task_ids[0])[-_JOB_ID_DIGITS:]
        driver_messages.post(driver_messages.Incident(kind_of(text), gist(text)), job_id, kv)


def forget_old_kills(kv: KeyValueStore) -> None:
    for at, value in kv.read("kill", kv.keys("kill")[:-MAX_KILLS]).items():
        kill = msgspec.msgpack.decode(value, type=Kill)
        for key, reason in kv.read("kill_reason", kill.keys).items():
            if reason == kill.reason:  # Or else it has been stopped again since.
                kv.delete("kill_reason", key)
        kv.delete("kill", at)


def record_usage(
    kv: KeyValueStore, node_id: str, actors: dict[str, tuple[int, int | None]]
) -> None:
    kv.put("usage", node_id, msgspec.msgpack.encode(Usage(time.time(), actors)))


def forget_stale_usage(kv: KeyValueStore) -> None:
    kv.delete_older("usage", Usage, _STALE_AFTER_S)
