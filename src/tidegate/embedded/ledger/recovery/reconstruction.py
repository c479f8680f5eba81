"""A lost object is wanted: runs its task again, or says why that cannot be done."""

from __future__ import annotations

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.model import Obj
from tidegate.embedded.ledger.objects.references import Objects
from tidegate.embedded.ledger.states import TaskState
from tidegate.embedded.ledger.work.streams import Streams
from tidegate.embedded.ledger.work.tasks import Tasks


class Reconstruction:
    def __init__(self, ids: Ids, objects: Objects, tasks: Tasks, streams: Streams) -> None:
        self._ids, self._objects, self._tasks, self._streams = ids, objects, tasks, streams

    def recover(self, obj: Obj) -> None:
        task = obj.producer
        if obj.value is not None or self._objects.all.get(obj.id) is not obj:
            return
        if not obj.refs:  # Whoever wanted it has left since.
            self._objects.stop_wanting(obj)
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
        elif task.definition.scope.ended:
            why = "the job that made it has ended"
        elif not task.retries_left:
            why = f"{task.definition.spec.name}() has used up its max_retries"
        else:
            self._streams.unbound(task)
            self._tasks.run_again(task)
            return
        name = f"Object {self._ids.hex(obj.id)}"
        text = f"{name} was lost ({obj.loss}) and cannot be made again: {why}."
        self._objects.supply(obj, wire.Failure(kind, text))
