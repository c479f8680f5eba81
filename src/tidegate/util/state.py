"""Lists of what is in the cluster, in the form of Ray's state API. `tidegate.state` has more."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tidegate._names import suggest
from tidegate.api import checks
from tidegate.api.watching import snapshot
from tidegate.engine.records import Section, Snapshot

__all__ = [
    "get_actor",
    "get_job",
    "get_node",
    "get_objects",
    "get_placement_group",
    "get_task",
    "get_worker",
    "list_actors",
    "list_cluster_events",
    "list_jobs",
    "list_nodes",
    "list_objects",
    "list_placement_groups",
    "list_tasks",
    "list_workers",
]

_Filters = Sequence[tuple[str, str, Any]] | None
_Rows = Callable[[Snapshot], Iterable[dict[str, Any]]]
_TASK_STATES = {"WAITING_FOR_ARGUMENTS": "PENDING_ARGS_AVAIL", "QUEUED": "PENDING_NODE_ASSIGNMENT"}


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
        }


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
        severity = "INFO" if event.kind == "scaling" else "WARNING"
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
