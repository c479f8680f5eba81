"""Finished tasks that are kept so that their results can be made again if lost."""

from __future__ import annotations

from collections import OrderedDict

from tidegate.embedded.ledger.model import Obj, Task
from tidegate.embedded.ledger.states import TaskState

_RECORD_BYTES = 1024


class Lineage:
    """A kept task holds its function and its arguments' records, but not their stored values."""

    def __init__(self) -> None:
        self.budget_bytes = 128 << 20
        self.size_bytes = 0
        self.kept: OrderedDict[int, Task] = OrderedDict()

    def keep(self, task: Task) -> None:
        if task.lineage_bytes:
            return
        inline = (len(obj.value) for obj in task.deps if isinstance(obj.value, bytes))
        task.lineage_bytes = _RECORD_BYTES + len(task.args or b"") + sum(inline)
        self.size_bytes += task.lineage_bytes
        self.kept[task.id] = task
        task.definition.obj.refs += 1
        for obj in (*task.deps, *task.nested):
            obj.lineage_refs += 1

    def drop(self, task: Task, to_unpin: list[Obj]) -> None:
        """Forget a task, and add what it held to `to_unpin`."""
        self.size_bytes -= task.lineage_bytes
        task.lineage_bytes = 0
        del self.kept[task.id]
        if task.state is TaskState.DONE:
            for obj in task.outputs.values():
                obj.producer = None
            task.outputs.clear()
        to_unpin.append(task.definition.obj)
        for obj in (*task.deps, *task.nested):
            # Turned into an ordinary reference, so that the caller's loop frees a long chain.
            obj.lineage_refs -= 1
            obj.refs += 1
            to_unpin.append(obj)
