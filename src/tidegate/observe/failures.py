"""Failed tasks, summed up by what failed and how."""

from __future__ import annotations

from msgspec import Struct

from tidegate.engine.records import Snapshot, TaskRecord
from tidegate.engine.selection import BRIEF, MAX_KINDS


class FailureGroup(Struct):
    latest: TaskRecord
    count: int


def grouped(taken: Snapshot) -> list[FailureGroup]:
    """What the program has cancelled is left out."""
    counts = {(name, error_type): count for name, error_type, count in taken.failure_counts}
    return [
        FailureGroup(task, counts.pop((task.name, task.error_type)))
        for task in BRIEF.of(taken.failures)
        if (task.name, task.error_type) in counts and not task.cancelled
    ][:MAX_KINDS]
