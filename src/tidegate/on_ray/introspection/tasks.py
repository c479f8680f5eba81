"""Tasks and their counts, from a table that has a row for each attempt, and forgets old ones."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import ray
from msgspec.structs import replace
from ray._private.state import state as ray_state
from ray.core.generated import common_pb2, gcs_pb2, gcs_service_pb2

from tidegate.engine.records import TaskRecord
from tidegate.on_ray import kv
from tidegate.on_ray.introspection import outcomes
from tidegate.on_ray.introspection.logs import read_output
from tidegate.on_ray.introspection.rows import task_record

ENDED = ("FINISHED", "FAILED")
_HEAD_TIMEOUT_S = 5.0
_MARKER = "tidegate-marker"
_MARKER_TIMEOUT_S, _POLL_S = 15.0, 0.1


class TaskTable:
    def __init__(self, rows: Iterable[bytes], recovered: dict[str, int]) -> None:
        """`recovered` is kept from one table to the next."""
        self._attempts: dict[str, list[Any]] = {}
        kinds = common_pb2.NORMAL_TASK, common_pb2.ACTOR_TASK
        for event in map(gcs_pb2.TaskEvents.FromString, rows):
            if event.task_info.name not in ("", _MARKER) and event.task_info.type in kinds:
                self._attempts.setdefault(event.task_id.hex(), []).append(event)
        for attempts in self._attempts.values():
            attempts.sort(key=attrgetter("attempt_number"))
        self._drop_leftovers(recovered)
        errors: dict[str, Any] = {}
        for task_id, attempts in self._attempts.items():
            for event in attempts:
                if event.state_updates.HasField("error_info"):
                    errors[task_id] = event.state_updates.error_info
        died = [task_id for task_id, info in errors.items() if outcomes.is_death(info)]
        reasons = kv.kill_reasons([*died, *map(kv.timeout_key, died)])
        records = (task_record(attempts[-1]) for attempts in self._attempts.values())
        self.records = [
            _with_error(task, errors[task.task_id], reasons) if task.task_id in errors else task
            for task in records
        ]

    def _drop_leftovers(self, recovered: dict[str, int]) -> None:
        """Ray forgets finished attempts first. A task that succeeded on a retry would then seem to
        have failed, so note the number of that attempt while any other is left."""
        for task_id, number in recovered.copy().items():
            if task_id not in self._attempts:
                recovered.pop(task_id, None)
            elif self._attempts[task_id][-1].attempt_number < number:
                del self._attempts[task_id]
        for task_id, attempts in self._attempts.items():
            last = attempts[-1]
            if last.attempt_number and common_pb2.FINISHED in last.state_updates.state_ts_ns:
                recovered[task_id] = last.attempt_number

    def with_output(self, task: TaskRecord) -> TaskRecord:
        lines, is_cut = read_output(
            event.state_updates.task_log_info for event in self._attempts.get(task.task_id, ())
        )
        return replace(task, output=lines, is_output_cut=is_cut)


def _with_error(task: TaskRecord, info: Any, reasons: dict[str, str]) -> TaskRecord:
    is_timeout = kv.timeout_key(task.task_id) in reasons
    error = outcomes.task_error(info, reasons.get(task.task_id), is_timeout)
    return replace(
        task,
        cancelled=task.state == "FAILED" and outcomes.was_brought_about(info, error),
        error_type=error.error_type,
        error=error.summary,
        traceback=error.traceback,
    )


def await_own_reports(at_least_s: float) -> None:
    """Wait until the table has all that this process knows of its tasks.

    Its reports go in order, so that is when the table has a task that we submit now.
    """
    began = time.monotonic()
    marker = ray.remote(num_cpus=0, name=_MARKER)(lambda: None).remote()
    task_id, tables = marker.task_id().binary(), ray_state._connect_and_get_accessor()
    time.sleep(at_least_s)
    name = _MARKER.encode()  # Only our report has it. The worker's may come first.
    while not any(task_id in row and name in row for row in tables.get_task_events()):
        if time.monotonic() > began + _MARKER_TIMEOUT_S:
            return
        time.sleep(_POLL_S)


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
        self._finished = 0
        self._seen: dict[str, set[str]] = {"failed": set(), "cancelled": set()}
        self._forgotten: Counter[str] = Counter()
        self.recovered: dict[str, int] = {}

    def totals(self, read: Callable[[], tuple[list[TaskRecord], int, int, bool]]) -> dict[str, int]:
        """`read` gives the tasks, the number forgotten, the number that owners call pending, and
        whether every node has answered. If not, the finished may be too many, and are not kept."""
        with self._lock:  # Around the reading too, or an older table could follow a newer one.
            tasks, forgotten, pending, is_whole = read()
            tasks = [task for task in tasks if not (task.is_batch and task.state in ENDED)]
            ids = {task.task_id for task in tasks}
            unfinished = max(pending, sum(task.state not in ENDED for task in tasks))
            failed = self._count("failed", ids, (task for task in tasks if task.state == "FAILED"))
            finished = max(self._finished, len(tasks) + forgotten - unfinished - failed)
            self._finished = finished if is_whole else self._finished
            return {
                "tasks": unfinished,
                "tasks_running": sum(task.state == "RUNNING" for task in tasks),
                "tasks_finished": finished,
                "tasks_failed": failed,
                "tasks_cancelled": self._count("cancelled", ids, (t for t in tasks if t.cancelled)),
                "tasks_forgotten": forgotten,
            }

    def _count(self, kind: str, all_ids: set[str], tasks: Iterable[TaskRecord]) -> int:
        self._forgotten[kind] += len(self._seen[kind] - all_ids)
        self._seen[kind] = {task.task_id for task in tasks}
        return self._forgotten[kind] + len(self._seen[kind])
