"""Recent tasks in the trace format of Chrome and Perfetto."""

from __future__ import annotations

import os
from typing import Any

from tidegate.api.watching import snapshot

_OPTIONAL = "actor_id", "attempts", "error"


def timeline(filename: str | os.PathLike[str] | None = None) -> list[dict[str, Any]] | None:
    """Write running and recent tasks and calls to a file, or else return them as trace events."""
    taken = snapshot("tasks", "history")
    events = [
        {
            "name": task.name,
            "cat": f"task::{task.name}",
            "ph": "X",
            "pid": f"node {task.node_id}",
            "tid": f"worker {task.pid}",
            "ts": task.started_at * 1e6,
            "dur": 1e6
            * (taken.taken_at - task.started_at if task.duration_s is None else task.duration_s),
            "args": {"task_id": task.task_id, "job_id": task.job_id, "state": task.state}
            | {name: value for name in _OPTIONAL if (value := getattr(task, name))},
        }
        for task in (*reversed(taken.history), *taken.tasks)
        if task.started_at is not None
    ]
    if filename is None:
        return events
    import json

    with open(filename, "w", encoding="utf-8") as file:
        json.dump(events, file)
    return None
