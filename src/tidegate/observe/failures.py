"""Failed tasks, summed up by what failed and how."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec import Struct

from tidegate.engine.records import TaskRecord

_MAX_GROUPS = 50


class FailureGroup(Struct):
    latest: TaskRecord
    count: int = 0


def grouped(failures: Iterable[TaskRecord]) -> list[FailureGroup]:
    """Keep the order of `failures`. What the program has cancelled is left out."""
    groups: dict[tuple[str, str | None], FailureGroup] = {}
    for task in failures:
        if not task.cancelled:
            groups.setdefault((task.name, task.error_type), FailureGroup(task)).count += 1
    return list(groups.values())[:_MAX_GROUPS]
