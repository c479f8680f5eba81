"""What Ray Data asks about objects, generators, tasks and actor handles."""

from __future__ import annotations

from typing import Any

import tidegate
from tidegate.compat._ray.libraries.connection import embedded
from tidegate.embedded.client.streams import Stream
from tidegate.util.state import Row


def get_local_object_locations(obj_refs: list[Any]) -> dict[Any, dict[str, Any]]:
    """`did_spill` feeds one statistic. Only a node knows it, and this must not wait for one."""
    return {
        ref: {
            "node_ids": [found.node_id] if found and found.node_id else [],
            "object_size": found and found.size_bytes,
            "did_spill": False,
        }
        for ref, found in zip(obj_refs, embedded().services.locate(obj_refs), strict=True)
    }


def get_object_locations(obj_refs: list[Any], timeout_ms: int = -1) -> dict[Any, dict[str, Any]]:
    answers = get_local_object_locations(obj_refs)
    rows = embedded().snapshot(["objects"]).objects
    on_disk = {row.object_id for row in rows if row.place == "disk"}
    return {ref: answer | {"did_spill": ref.hex() in on_disk} for ref, answer in answers.items()}


def _next_sync(stream: Stream, timeout_s: float | None = None) -> tidegate.ObjectRef[Any]:
    timeout_s = None if timeout_s == -1 else timeout_s
    if stream.next_ready() or tidegate.wait([stream], timeout=timeout_s, fetch_local=False)[0]:
        return next(stream)
    return tidegate.ObjectRef.nil()


def _get_local_state(handle: Any) -> int:
    from ray.core.generated.gcs_pb2 import ActorTableData

    client, state = handle._tidegate_client, "ALIVE"
    if not embedded().actors.knows_address(client):
        rows = embedded().snapshot(["actors"]).actors
        state = next((row.state for row in rows if row.actor_id == client.actor_id), "DEAD")
    return int(ActorTableData.ActorState.Value(state))


def _events(task: Row) -> list[dict[str, Any]]:
    """The engine times only these three of Ray's states."""
    times_ms = {"PENDING_ARGS_AVAIL": task.creation_time_ms, "RUNNING": task.start_time_ms}
    if task.end_time_ms is not None:
        times_ms[task.state] = task.end_time_ms
    return [{"state": state, "created_ms": at} for state, at in times_ms.items() if at is not None]


METHODS: dict[type, dict[str, object]] = {
    Row: {"events": property(_events)},
    Stream: {
        "_generator_ref": property(lambda stream: stream.end),
        "_next_sync": _next_sync,
        "_stream_exhausted": Stream.is_exhausted,
    },
    tidegate.actor.ActorHandle: {"_get_local_state": _get_local_state},
}
"""Ray's private methods, which our classes get once a library is loaded."""
