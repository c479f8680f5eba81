"""Finished tasks that are kept so that their results can be made again if lost."""

from __future__ import annotations

from collections import OrderedDict, deque
from typing import TYPE_CHECKING

from tidegate.embedded import wire
from tidegate.embedded.ledger.model import Obj, Task, TaskState

if TYPE_CHECKING:
    from tidegate.embedded.ledger.core import Ledger

_RECORD_BYTES = 1024


class Lineage:
    """A kept task holds its function and its arguments' records, but not their stored values."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.budget_bytes = 128 << 20
        self.size_bytes = 0
        self.kept: OrderedDict[int, Task] = OrderedDict()
        self.wanted: deque[Obj] = deque()

    def keep(self, task: Task) -> None:
        if task.lineage_bytes:
            return
        inline = (len(obj.value) for obj in task.deps if isinstance(obj.value, bytes))
        task.lineage_bytes = _RECORD_BYTES + len(task.args or b"") + sum(inline)
        self.size_bytes += task.lineage_bytes
        self.kept[task.id] = task
        task.template.obj.refs += 1
        for obj in (*task.deps, *task.nested):
            obj.lineage_refs += 1

    def trim(self) -> None:
        """Forget the oldest tasks until the rest fit the budget."""
        while self.size_bytes > self.budget_bytes:
            to_unpin: list[Obj] = []
            self.drop(next(iter(self.kept.values())), to_unpin)
            self._ledger.objects.unpin(to_unpin)

    def drop(self, task: Task, to_unpin: list[Obj]) -> None:
        self.size_bytes -= task.lineage_bytes
        task.lineage_bytes = 0
        del self.kept[task.id]
        if task.state is TaskState.DONE:
            for obj in task.outputs.values():
                obj.producer = None
            task.outputs.clear()
        to_unpin.append(task.template.obj)
        for obj in (*task.deps, *task.nested):
            # Turned into an ordinary reference, so that the caller's loop frees a long chain.
            obj.lineage_refs -= 1
            obj.refs += 1
            to_unpin.append(obj)

    def want(self, obj: Obj) -> None:
        """Note that someone waits for `obj`, and so have it made again if it is lost."""
        if obj.value is None and not obj.pending:
            obj.pending = True
            self.wanted.append(obj)

    def recover(self, obj: Obj) -> None:
        ledger, task = self._ledger, obj.producer
        if obj.value is not None or ledger.objects.all.get(obj.id) is not obj:
            return
        if not obj.refs:  # Whoever wanted it has left since.
            obj.pending = False
            return
        if task is not None and task.state is not TaskState.DONE:
            return
        kind = "ObjectReconstructionFailedError"
        if task is None:
            kind = "ObjectLostError"
            why = (
                "it came from put, an actor or a task with max_retries=0, or its task is too old "
                "to be remembered"
            )
        elif task.template.scope.ended:
            why = "the job that made it has ended"
        elif not task.retries_left:
            why = f"{task.template.spec.name}() has used up its max_retries"
        else:
            task.retries_left -= task.retries_left > 0
            ledger.tasks.run_again(task)
            return
        text = f"Object {ledger.hex(obj.id)} was lost ({obj.loss}) and cannot be made again: {why}."
        ledger.objects.supply(obj, wire.Failure(kind, text))
