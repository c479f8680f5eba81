"""Rows of Ray's tables as tidegate's records."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ray.core.generated import common_pb2

from tidegate.engine import records

_OF_A_BUNDLE = re.compile(r"(.+?)_group_(?:\d+_)?[0-9a-f]{36}")
_OF_BATCHES = {records.BATCH_FUNCTION, *records.BATCH_ACTORS}
_TASK_STATES = {
    "PENDING_ARGS_AVAIL": "WAITING_FOR_ARGUMENTS",
    "RUNNING": "RUNNING",
    "FINISHED": "FINISHED",
    "FAILED": "FAILED",
}


def group_record(row: dict[str, Any]) -> records.GroupRecord:
    group_id = row["placement_group_id"]
    return records.GroupRecord(
        group_id=group_id,
        name=row["name"],
        state="PENDING" if row["state"] == "PREPARED" else row["state"],
        strategy=row["strategy"],
        bundles=[dict(bundle) for _, bundle in sorted(row["bundles"].items())],
        bundle_nodes=[node or None for _, node in sorted(row["bundles_to_node_id"].items())],
        job_id=group_id[-8:],
    )


def own(amounts: Any) -> dict[str, float]:
    """Leave out the resources by which Ray accounts for bundles."""
    return {name: amount for name, amount in amounts.items() if not _OF_A_BUNDLE.fullmatch(name)}


def requested(amounts: Any) -> dict[str, float]:
    """Return a request under its plain names, whether or not it is made within a bundle."""
    plain = {_OF_A_BUNDLE.sub(r"\1", name): amount for name, amount in amounts.items()}
    return {name: amount for name, amount in plain.items() if amount and name != "bundle"}


def task_record(event: Any) -> records.TaskRecord:
    info, updates = event.task_info, event.state_updates
    times = {common_pb2.TaskStatus.Name(k): ns / 1e9 for k, ns in updates.state_ts_ns.items()}
    ended = next((name for name in ("FAILED", "FINISHED") if name in times), None)
    latest = ended or (
        "RUNNING" if "RUNNING" in times else max(times, key=times.__getitem__, default="")
    )
    state: Any = _TASK_STATES.get(latest, "QUEUED")
    started_at = times.get("RUNNING")
    return records.TaskRecord(
        task_id=event.task_id.hex(),
        name=info.name,
        state=state,
        job_id=event.job_id.hex(),
        resources=requested(info.required_resources),
        node_id=updates.node_id.hex() or None,
        pid=updates.worker_pid or None,
        started_at=started_at,
        duration_s=times[ended] - started_at if ended and started_at else None,
        is_batch=info.func_or_class_name.partition(".")[0] in _OF_BATCHES,
        actor_id=info.actor_id.hex() if info.type == common_pb2.ACTOR_TASK else None,
        attempts=event.attempt_number + bool(started_at),
        submitted_at=min(times.values(), default=None),
        ended_at=times[ended] if ended else None,
    )


def reference_records(
    ref: Any, holder: str, pid: int, node_id: str
) -> Iterator[records.ReferenceRecord]:
    object_id, size = ref.object_id.hex(), ref.object_size if ref.object_size > 0 else None
    is_handle = object_id.startswith("f" * 16) and object_id[16:40] != "f" * 24
    claims = {
        "ACTOR_HANDLE" if is_handle else "LOCAL_REFERENCE": ref.local_ref_count
        or ref.pinned_in_memory,
        "USED_BY_PENDING_TASK": ref.submitted_task_ref_count,
        "CAPTURED_IN_OBJECT": ref.contained_in_owned,
    }
    place: Any = "memory" if size else "pending"
    site = "" if ref.call_site == "disabled" else ref.call_site
    kind: Any
    for kind in (kind for kind, claim in claims.items() if claim):
        yield records.ReferenceRecord(object_id, kind, holder, size, place, node_id, pid, site)
