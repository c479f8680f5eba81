"""Finds what a `cancel` is about, and stops it."""

from __future__ import annotations

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.model import Client, KillReason, Worker
from tidegate.embedded.ledger.objects.references import Objects
from tidegate.embedded.ledger.work.tasks import Tasks, cancellation
from tidegate.embedded.ledger.workers.processes import Workers


class Cancelling:
    def __init__(self, outbox: Outbox, objects: Objects, workers: Workers, tasks: Tasks) -> None:
        self._outbox, self._objects, self._workers, self._tasks = outbox, objects, workers, tasks

    def on_cancel(self, client: Client, cancel: wire.Cancel) -> None:
        obj, first = self._objects.all.get(cancel.id), cancel.id
        if obj is not None and obj.producer is not None:
            first = obj.producer.id
        elif obj is not None and obj.pending and wire.maker_of(obj.id) != client.number:
            # An actor call, which only its caller can stop. Callers act on a cancel just once.
            self._outbox.send(wire.maker_of(obj.id), wire.CancelCall(obj.id, cancel.recursive))
        ids = [first]
        for task_id in ids:  # The list grows as we walk it.
            if cancel.recursive:
                ids += self._tasks.children.get(task_id, ())
            task = self._tasks.unfinished.get(task_id)
            if task is not None and not task.rerun:
                self._tasks.cancel(task, cancel.force, cancel.recursive)

    def interrupt(self, worker: Worker) -> None:
        """Stop a worker's running task, if that is cancelled. Its line must be taken back first."""
        # All that are left have started, so only the last can still be running.
        running = next(reversed(worker.tasks.values()), None)
        if running is not None and running.cancel is not None:
            if running.cancel.force:
                self._workers.kill(worker, KillReason(cancellation(running)))
            else:
                self._outbox.send(worker.number, running.cancel)
