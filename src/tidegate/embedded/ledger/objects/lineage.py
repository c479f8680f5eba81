"""Finished tasks that are kept so that their results can be made again if lost."""

from __future__ import annotations

from collections import OrderedDict

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.agenda import Agenda, LineageOverBudget
from tidegate.embedded.ledger.model import Obj, Task
from tidegate.embedded.ledger.objects.inline import inline_bytes
from tidegate.embedded.ledger.states import TaskState

_TASK_BYTES, _OBJECT_BYTES = 1024, 256
"""About what their records take."""


def needed_again(task: Task) -> tuple[Obj, ...]:
    return task.definition.code, task.definition.obj, *task.deps, *task.nested


class Lineage:
    """A kept task holds its function and its arguments' records, but not their stored values."""

    def __init__(self, agenda: Agenda) -> None:
        self._agenda = agenda
        self.budget_bytes = 128 << 20
        self.size_bytes = 0
        self.kept: OrderedDict[int, Task] = OrderedDict()
        self.code_bytes: dict[Obj, int] = {}
        """The functions that we have been left to keep, and what each counts for."""

    def keep(self, task: Task) -> None:
        if task.lineage_bytes:
            return
        task.lineage_bytes = _TASK_BYTES + len(task.args or b"")
        for obj in dict.fromkeys(task.deps + task.nested):
            task.lineage_bytes += _OBJECT_BYTES + inline_bytes(obj.value)
        self.kept[task.id] = task
        for obj in needed_again(task):
            obj.lineage_refs += 1
        self._grow(task.lineage_bytes)

    def keep_code(self, code: Obj) -> None:
        """Count a function, with what its closure holds, now that only kept tasks refer to it.

        Until then it costs nothing to keep, and a large one would push other tasks out in vain.
        """
        if code not in self.code_bytes:
            values = [code.value, *(obj.value for obj in code.contained)]
            sizes = (v.size_bytes if type(v) is wire.Stored else inline_bytes(v) for v in values)
            self.code_bytes[code] = sum(sizes)
            self._grow(self.code_bytes[code])

    def _grow(self, size_bytes: int) -> None:
        was_within = self.size_bytes <= self.budget_bytes
        self.size_bytes += size_bytes
        if was_within and self.size_bytes > self.budget_bytes:
            self._agenda.news.append(LineageOverBudget())

    def drop(self, task: Task, to_unpin: list[Obj]) -> None:
        """Forget a task, and add what it held to `to_unpin`."""
        self.size_bytes -= task.lineage_bytes
        task.lineage_bytes = 0
        del self.kept[task.id]
        if task.state is TaskState.DONE:
            for obj in task.outputs.values():
                obj.producer = None
            task.outputs.clear()
        for obj in needed_again(task):
            # Turned into an ordinary reference, so that the caller's loop frees a long chain.
            obj.lineage_refs -= 1
            obj.refs += 1
            to_unpin.append(obj)
            if obj.is_code and not obj.lineage_refs:
                self.size_bytes -= self.code_bytes.pop(obj, 0)
