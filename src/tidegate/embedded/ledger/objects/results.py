"""The objects that a task holds and makes, from its submission until lineage lets it go."""

from __future__ import annotations

from collections.abc import Sequence

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.agenda import Agenda
from tidegate.embedded.ledger.model import Obj, Task
from tidegate.embedded.ledger.objects.inline import MIN_COUNTED_BYTES, InlineBudget
from tidegate.embedded.ledger.objects.lineage import Lineage, needed_again
from tidegate.embedded.ledger.objects.references import Objects

MAX_GENERATION = 16
"""After that a chain of stored results goes to the back of the line, and others have a turn."""


class Results:
    def __init__(
        self, agenda: Agenda, inline: InlineBudget, lineage: Lineage, objects: Objects
    ) -> None:
        self._agenda, self._inline = agenda, inline
        self._lineage, self._objects = lineage, objects

    def open(self, task: Task, count: int, made_at: str) -> None:
        """Have a new task hold its definition, and make its results, which its owner holds."""
        task.definition.obj.refs += 1
        if task.args and len(task.args) >= MIN_COUNTED_BYTES:
            task.args_bytes = len(task.args)
            self._inline.add(task.args_bytes)
        if task.deps:
            _inherit_generation(task)
        owner, object_id, index = task.owner, task.id, 0
        while index < count:  # Mostly once, for which a `range` would double the cost.
            obj = Obj(object_id, 1, task, index, owner, made_at)
            task.outputs[index] = self._objects.all[object_id] = obj
            owner.holds[object_id] = 1
            index += 1
            object_id = task.id + index

    def reopen(self, task: Task) -> None:
        """Have a task that lineage has kept hold all that it needs to run again."""
        self._inline.add(task.args_bytes)
        for obj in needed_again(task):
            obj.refs += 1

    def add_item(self, task: Task, obj: Obj, item: wire.Yielded) -> None:
        """Note that a generator task has made `obj`."""
        if 0 in task.outputs:
            obj.made_at = task.outputs[0].made_at
        if item.contained or type(item.value) is wire.Stored:  # Or else it cannot be lost.
            obj.producer, obj.index = task, item.index + 1
            task.outputs[obj.index] = obj

    def disown_item(self, task: Task, obj: Obj) -> None:
        obj.producer = None
        del task.outputs[obj.index]

    def close(
        self, task: Task, values: Sequence[wire.Value], contained: list[list[int]] | None
    ) -> None:
        """Supply a finished task's results, and keep it as long as any of them could be lost."""
        objects, outputs, index = self._objects, task.outputs, 0
        for value in values:
            obj = outputs.get(index)
            if type(value) is wire.Stored and obj is not None:
                _hand_down_generation(task, obj)
            objects.supply(obj, value, contained[index] if contained else ())
            if obj is not None and type(obj.value) is bytes and not obj.contained:
                obj.producer = None  # The head has the value, and so it cannot be lost.
                del outputs[index]
            index += 1  # noqa: SIM113  `enumerate` costs more than all else in this loop.
        if task.args_bytes:
            self._inline.remove(task.args_bytes)
        defined = task.definition.obj
        if defined.refs > 1 and not (task.deps or task.nested or outputs or task.rerun):
            defined.refs -= 1  # All that the rest would come to.
            return
        to_unpin = [defined, *task.deps, *task.nested]
        if task.rerun:
            to_unpin.append(task.definition.code)
        if outputs or task.lineage_bytes:
            self._keep_or_drop(task, values[0], to_unpin)
        objects.unpin(to_unpin)

    def _keep_or_drop(self, task: Task, first: wire.Value, to_unpin: list[Obj]) -> None:
        for obj in list(task.outputs.values()):
            if obj.pending:  # A generator's item that was lost after this try had passed it.
                if isinstance(first, wire.Failure):
                    self._objects.supply(obj, first)
                self._agenda.wanted.append(obj)
            if isinstance(obj.value, wire.Failure) or not task.definition.spec.max_retries:
                obj.producer = None
                del task.outputs[obj.index]
        if task.outputs:
            self._lineage.keep(task)
        elif task.lineage_bytes:
            self._lineage.drop(task, to_unpin)


def _hand_down_generation(producer: Task, result: Obj) -> None:
    """Have the tasks that take a stored result, and so may free it, go before those that make more.

    Each result does this for a finite number of tasks, so those behind them do not starve.
    """
    generation = (producer.generation + 1) % (MAX_GENERATION + 1)
    if not result.dependents:
        result.next_generation = generation
    for work in result.dependents or ():
        if isinstance(work, Task) and work.generation < generation:
            work.generation = generation


def _inherit_generation(task: Task) -> None:
    for obj in task.deps:
        if obj.next_generation:
            task.generation = max(task.generation, obj.next_generation)
            obj.next_generation = 0
