"""Lists of what is in the cluster, in the form of Ray's state API. `tidegate.state` has more."""

from __future__ import annotations

import fnmatch
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tidegate._names import suggest
from tidegate.api import checks
from tidegate.api.watching import snapshot
from tidegate.engine.records import LogRecord, Section, Snapshot, TaskRecord

__all__ = [
    "get_actor",
    "get_job",
    "get_log",
    "get_node",
    "get_objects",
    "get_placement_group",
    "get_task",
    "get_worker",
    "list_actors",
    "list_cluster_events",
    "list_jobs",
    "list_logs",
    "list_nodes",
    "list_objects",
    "list_placement_groups",
    "list_tasks",
    "list_workers",
    "summarize_actors",
    "summarize_objects",
    "summarize_tasks",
]

_Filters = Sequence[tuple[str, str, Any]] | None
_Rows = Callable[[Snapshot], Iterable[dict[str, Any]]]
_ALL = 1 << 60
_FOLLOW_EVERY_S = 0.2
_TASK_STATES = {"WAITING_FOR_ARGUMENTS": "PENDING_ARGS_AVAIL", "QUEUED": "PENDING_NODE_ASSIGNMENT"}
_ERROR_TYPES = {
    "ActorDiedError": "ACTOR_DIED",
    "ActorUnavailableError": "ACTOR_UNAVAILABLE",
    "NodeDiedError": "NODE_DIED",
    "ObjectLostError": "OBJECT_LOST",
    "OutOfMemoryError": "OUT_OF_MEMORY",
    "OwnerDiedError": "OWNER_DIED",
    "RuntimeEnvSetupError": "RUNTIME_ENV_SETUP_FAILED",
    "TaskCancelledError": "TASK_CANCELLED",
    "TaskPlacementGroupRemoved": "TASK_PLACEMENT_GROUP_REMOVED",
    "TaskUnschedulableError": "TASK_UNSCHEDULABLE_ERROR",
    "WorkerCrashedError": "WORKER_DIED",
}


class Row(dict[str, Any]):
    """Its fields are both keys and attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The row has no {name!r}. {suggest(name, self)}")
        return self[name]


def _matches(row: Row, filters: _Filters) -> bool:
    for key, predicate, value in filters or ():
        if key.lower() not in row:
            raise ValueError(f"There is no {key!r} to filter by. {suggest(key, row)}")
        if (str(row[key.lower()]).lower() == str(value).lower()) != (predicate == "="):
            return False
    return True


def _lister(*sections: Section) -> Callable[[_Rows], Callable[..., list[Row]]]:
    def wrap(rows: _Rows) -> Callable[..., list[Row]]:
        def list_rows(
            address: str | None = None,
            filters: _Filters = None,
            limit: int = 100,
            timeout: float = 30,
            detail: bool = False,
            raise_on_missing_output: bool = True,
        ) -> list[Row]:
            """Return up to `limit` rows that pass each `(key, "=" or "!=", value)`, in full detail.

            A node that does not answer within seconds is left out.
            """
            if any(predicate not in ("=", "!=") for _, predicate, _ in filters or ()):
                raise ValueError("A filter's predicate must be '=' or '!='.")
            found = map(Row, rows(snapshot(*sections, address=address)))
            return [row for row in found if _matches(row, filters)][: checks.count(limit, "limit")]

        list_rows.__name__ = list_rows.__qualname__ = rows.__name__
        return list_rows

    return wrap


def _getter(list_rows: Callable[..., list[Row]], key: str) -> Callable[..., Row | None]:
    def get_row(id: Any, address: str | None = None, timeout: float = 30) -> Row | None:
        """Return the row with that id, or None."""
        wanted = id if isinstance(id, str) else id.hex()
        return next(iter(list_rows(address, [(key, "=", wanted)])), None)

    return get_row


@_lister("actors")
def list_actors(taken: Snapshot) -> Iterator[dict[str, Any]]:
    for actor in taken.actors:
        yield {
            "actor_id": actor.actor_id,
            "class_name": actor.class_name,
            "state": actor.state,
            "job_id": actor.job_id,
            "name": actor.name or "",
            "node_id": actor.node_id,
            "pid": actor.pid or 0,
            "ray_namespace": actor.namespace,
            "required_resources": actor.resources,
            "num_restarts": actor.restarts,
            "death_cause": actor.death_cause,
        }


@_lister("tasks", "history")
def list_tasks(taken: Snapshot) -> Iterator[dict[str, Any]]:
    for task in (*taken.tasks, *taken.history):
        yield {
            "task_id": task.task_id,
            "name": task.name,
            "func_or_class_name": task.name,
            "state": _TASK_STATES.get(task.state, task.state),
            "type": "ACTOR_TASK" if task.actor_id else "NORMAL_TASK",
            "job_id": task.job_id,
            "actor_id": task.actor_id,
            "node_id": task.node_id,
            "worker_pid": task.pid,
            "required_resources": task.resources,
            "attempt_number": max(0, task.attempts - 1),
            "creation_time_ms": _ms(task.submitted_at),
            "start_time_ms": _ms(task.started_at),
            "end_time_ms": _ms(task.ended_at),
            "error_type": _error_type(task),
            "error_message": task.traceback if task.state == "FAILED" else None,
        }


def _ms(at: float | None) -> int | None:
    return None if at is None else int(at * 1000)


def _error_type(task: TaskRecord) -> str | None:
    if task.state != "FAILED":
        return None
    return _ERROR_TYPES.get(task.error_type or "", "TASK_EXECUTION_EXCEPTION")


@_lister("nodes")
def list_nodes(taken: Snapshot) -> Iterator[dict[str, Any]]:
    for node in (node for node in taken.nodes if node.state != "STARTING"):
        yield {
            "node_id": node.node_id,
            "node_ip": node.host,
            "node_name": node.host,
            "is_head_node": node.is_head,
            "state": "DEAD" if node.state == "DEAD" else "ALIVE",
            "state_message": node.reason or None,
            "resources_total": node.total,
            "labels": node.labels,
        }


@_lister("groups")
def list_placement_groups(taken: Snapshot) -> Iterator[dict[str, Any]]:
    for group in taken.groups:
        placed = zip(group.bundles, group.bundle_nodes, strict=True)
        yield {
            "placement_group_id": group.group_id,
            "name": group.name,
            "creator_job_id": group.job_id,
            "state": group.state,
            "bundles": [{"unit_resources": b, "node_id": node or ""} for b, node in placed],
        }


@_lister("objects")
def list_objects(taken: Snapshot) -> Iterator[dict[str, Any]]:
    for row in taken.objects:
        yield {
            "object_id": row.object_id,
            "object_size": -1 if row.size_bytes is None else row.size_bytes,
            "reference_type": row.kind,
            "call_site": row.made_at or "disabled",
            "type": "DRIVER" if row.holder == "driver" else "WORKER",
            "pid": row.pid,
            "node_id": row.node_id,
            "task_status": "PENDING_NODE_ASSIGNMENT" if row.place == "pending" else "FINISHED",
        }


@_lister("clients")
def list_jobs(taken: Snapshot) -> Iterator[dict[str, Any]]:
    for client in taken.clients:
        yield {
            "job_id": client.job_id,
            "type": "DRIVER",
            "status": "RUNNING",
            "entrypoint": client.name,
            "driver_info": Row(id=client.job_id, pid=str(client.pid)),
        }


@_lister("workers")
def list_workers(taken: Snapshot) -> Iterator[dict[str, Any]]:
    for worker in taken.workers:
        yield {
            "worker_id": worker.worker_id,
            "is_alive": True,
            "worker_type": "WORKER",
            "node_id": worker.node_id,
            "pid": worker.pid,
        }


@_lister("events")
def list_cluster_events(taken: Snapshot) -> Iterator[dict[str, Any]]:
    for event in taken.events:
        severity = "INFO" if event.kind in ("scaling", "exit") else "WARNING"
        yield {"time": event.at, "severity": severity, "message": event.message}


get_actor = _getter(list_actors, "actor_id")
get_job = _getter(list_jobs, "job_id")
get_node = _getter(list_nodes, "node_id")
get_placement_group = _getter(list_placement_groups, "placement_group_id")
get_task = _getter(list_tasks, "task_id")
get_worker = _getter(list_workers, "worker_id")


def get_objects(id: str, address: str | None = None, timeout: float = 30) -> list[Row]:
    """Return each holder's row for one object."""
    return list_objects(address, [("object_id", "=", id)])


def _grouped(rows: list[Row], key: str) -> Iterable[tuple[str, list[Row]]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return groups.items()


def _counts(rows: list[Row], key: str) -> dict[str, int]:
    return dict(Counter(row[key] for row in rows))


def summarize_tasks(
    address: str | None = None, timeout: float = 30, raise_on_missing_output: bool = True
) -> dict[str, Any]:
    """Count what `list_tasks` has, by name and state."""
    rows = list_tasks(address, limit=_ALL)
    summary = {
        name: {
            "func_or_class_name": name,
            "type": like[0].type,
            "state_counts": _counts(like, "state"),
        }
        for name, like in _grouped(rows, "func_or_class_name")
    }
    kinds = Counter(row.type for row in rows)
    totals = {
        "total_tasks": kinds["NORMAL_TASK"],
        "total_actor_tasks": kinds["ACTOR_TASK"],
        "total_actor_scheduled": len(list_actors(address, limit=_ALL)),
    }
    return {"cluster": {"summary": summary, **totals, "summary_by": "func_name"}}


def summarize_actors(
    address: str | None = None, timeout: float = 30, raise_on_missing_output: bool = True
) -> dict[str, Any]:
    """Count actors by class and state."""
    rows = list_actors(address, limit=_ALL)
    summary = {
        name: {"class_name": name, "state_counts": _counts(like, "state")}
        for name, like in _grouped(rows, "class_name")
    }
    return {"cluster": {"summary": summary, "total_actors": len(rows), "summary_by": "class"}}


def summarize_objects(
    address: str | None = None, timeout: float = 30, raise_on_missing_output: bool = True
) -> dict[str, Any]:
    """Count references, and add up their objects' sizes, by the line that made them."""

    def totals(rows: list[Row]) -> dict[str, float]:
        sizes = {row.object_id: max(row.object_size, 0) for row in rows}
        return {"total_objects": len(rows), "total_size_mb": sum(sizes.values()) / (1 << 20)}

    rows = list_objects(address, limit=_ALL)
    summary = {
        site: {
            **totals(like),
            "total_num_workers": len({row.pid for row in like}),
            "total_num_nodes": len({row.node_id for row in like}),
            "task_state_counts": _counts(like, "task_status"),
            "ref_type_counts": _counts(like, "reference_type"),
        }
        for site, like in _grouped(rows, "call_site")
    }
    about = {"callsite_enabled": "disabled" not in summary, "summary_by": "callsite"}
    return {"cluster": {"summary": summary, **totals(rows), **about}}


def _log_name(line: LogRecord) -> str:
    return f"worker-{line.job_id}-{line.pid}.{'err' if line.is_stderr else 'out'}"


def list_logs(
    address: str | None = None,
    node_id: str | None = None,
    node_ip: str | None = None,
    glob_filter: str | None = None,
    timeout: float = 30,
) -> dict[str, list[str]]:
    """Return the names under which `get_log` has workers' output. They are not files."""
    lines = snapshot("logs", address=address).logs
    names = {_log_name(line) for line in lines if node_id in (None, line.node_id)}
    found: dict[str, list[str]] = {}
    for name in fnmatch.filter(sorted(names), glob_filter or "*"):
        found.setdefault(f"worker_{name[-3:]}", []).append(name)
    return found


def get_log(
    address: str | None = None,
    node_id: str | None = None,
    node_ip: str | None = None,
    filename: str | None = None,
    actor_id: str | None = None,
    task_id: str | None = None,
    pid: int | None = None,
    follow: bool = False,
    tail: int = -1,
    timeout: float = 30,
    suffix: str = "out",
    encoding: str | None = "utf-8",
    errors: str = "strict",
    *,
    filter_ansi_code: bool = False,
) -> Iterator[str | bytes]:
    """Yield the recent output of one worker: that with `pid`, or that of an actor or a task.

    `suffix` is "out" or "err". With no `encoding` it yields bytes.
    """
    if actor_id or task_id:
        row = get_actor(actor_id, address) if actor_id else get_task(task_id, address)
        pid = (row and (row.get("pid") or row.get("worker_pid"))) or None
        if pid is None:
            raise ValueError(f"{actor_id or task_id} is unknown, or has no process.")
    if (pid is None and filename is None) or suffix not in ("out", "err"):
        raise ValueError("Give filename, actor_id, task_id or pid, and a suffix 'out' or 'err'.")
    ending, seen = filename or f"-{pid}.{suffix}", 0
    while True:
        lines = snapshot("logs", address=address).logs
        fresh = [line for line in lines if line.number > seen and node_id in (None, line.node_id)]
        fresh = [line for line in fresh if not task_id or line.task_id in (None, task_id)]
        wanted = [line.text for line in fresh if _log_name(line).endswith(ending)]
        text = "".join(f"{line}\n" for line in reversed(wanted if tail < 0 else wanted[:tail]))
        if text:
            text = re.sub(r"\x1b\[[0-9;]*m", "", text) if filter_ansi_code else text
            yield text if encoding else text.encode(errors=errors)
        if not follow:
            return
        seen, tail = lines[0].number if lines else seen, -1
        time.sleep(_FOLLOW_EVERY_S)
