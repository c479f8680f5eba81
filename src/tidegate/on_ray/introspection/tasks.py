"""Tasks and their counts, from a table that has a row for each attempt, and forgets old ones."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any

import ray
from ray.core.generated import common_pb2, gcs_pb2, gcs_service_pb2

from tidegate.engine.records import TaskRecord
from tidegate.on_ray.introspection.rows import task_record

ENDED = ("FINISHED", "FAILED")
_HEAD_TIMEOUT_S = 5.0


def last_attempts(rows: Iterable[bytes]) -> list[TaskRecord]:
    last: dict[bytes, Any] = {}
    for event in map(gcs_pb2.TaskEvents.FromString, rows):
        if event.attempt_number >= last.setdefault(event.task_id, event).attempt_number:
            last[event.task_id] = event
    kinds = common_pb2.NORMAL_TASK, common_pb2.ACTOR_TASK
    return [task_record(e) for e in last.values() if e.task_info.name and e.task_info.type in kinds]


def count_forgotten() -> int:
    """Return how many attempts Ray's head has dropped from its table, or 0 if it does not say."""
    try:
        from ray._private.gcs_utils import create_gcs_channel
        from ray.core.generated.gcs_service_pb2_grpc import TaskInfoGcsServiceStub

        with create_gcs_channel(ray.get_runtime_context().gcs_address) as channel:
            request = gcs_service_pb2.GetTaskEventsRequest(limit=0)
            reply = TaskInfoGcsServiceStub(channel).GetTaskEvents(request, timeout=_HEAD_TIMEOUT_S)
    except Exception:
        return 0
    # The rows that the limit has cut from this reply are among those called dropped.
    return max(0, int(reply.num_status_task_events_dropped - reply.num_truncated))


class Counts:
    """Counts of tasks that do not fall as Ray forgets. It holds no more ids than Ray does."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._finished = self._failed_and_forgotten = 0
        self._failed: set[str] = set()

    def totals(self, read: Callable[[], tuple[list[TaskRecord], int, int]]) -> dict[str, int]:
        """`read` gives the tasks, the number forgotten, and the number that owners call pending."""
        with self._lock:  # Around the reading too, or an older table could follow a newer one.
            tasks, forgotten, pending = read()
            unfinished = max(pending, sum(task.state not in ENDED for task in tasks))
            self._finished = max(self._finished, len(tasks) + forgotten - unfinished)
            self._failed_and_forgotten += len(self._failed - {task.task_id for task in tasks})
            self._failed = {task.task_id for task in tasks if task.state == "FAILED"}
            failed = self._failed_and_forgotten + len(self._failed)
            return {"tasks": unfinished, "tasks_finished": self._finished, "tasks_failed": failed}
