"""Finds what a `cancel` is about, and stops it."""

from __future__ import annotations

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.members.clients import Clients
from tidegate.embedded.ledger.model import Client, JobClient, KillReason, Task, Worker
from tidegate.embedded.ledger.objects.references import Objects
from tidegate.embedded.ledger.work.tasks import Tasks, cancellation
from tidegate.embedded.ledger.workers.processes import Workers


class Cancelling:
    def __init__(
        self, outbox: Outbox, clients: Clients, objects: Objects, workers: Workers, tasks: Tasks
    ) -> None:
        self._outbox, self._clients, self._objects = outbox, clients, objects
        self._workers, self._tasks = workers, tasks

    def on_cancel(self, client: Client, cancel: wire.Cancel) -> None:
        obj, first = self._objects.all.get(cancel.id), cancel.id
        if obj is not None and obj.producer is not None:
            first = obj.producer.id
        elif obj is not None and obj.pending:
            # An actor call, which only its caller can stop. Callers act on a cancel just once.
            caller = self._clients.connected.get(wire.maker_of(obj.id))
            if caller is not None and caller is not client:
                self._outbox.send(caller.number, wire.CancelCall(obj.id, cancel.recursive))
        ids = [first]
        for task_id in ids:  # The list grows as we walk it.
            if cancel.recursive:
                # Each has one parent, so a circle of them could only close at the first.
                ids += (child for child in self._tasks.children.get(task_id, ()) if child != first)
            task = self._tasks.unfinished.get(task_id)
            if task is not None and not task.rerun:
                self._tasks.cancel(task, cancel.force, cancel.recursive)

    def on_cancel_all(self, client: JobClient, ask: wire.CancelAll) -> None:
        for task in reversed(list(client.scope.tasks)):
            if task.id in self._tasks.unfinished and not task.rerun:
                self._tasks.cancel(task, ask.force, recursive=True)
        self._outbox.reply(client.number, ask.request)

    def kill_children(self, worker: Worker, parent: Task) -> None:
        for child in list(self._tasks.children.get(parent.id, ())):
            self.on_cancel(worker, wire.Cancel(child, force=True, recursive=True))

    def interrupt(self, worker: Worker) -> None:
        """Stop a worker's running task, if that is cancelled. Its line must be taken back first."""
        # All that are left have started, so only the last can still be running.
        running = next(reversed(worker.tasks.values()), None)
        if running is not None and running.cancel is not None:
            if running.cancel.force:
                self._workers.kill(worker, KillReason(cancellation(running)))
            else:
                self._outbox.send(worker.number, running.cancel)
        for _, parent in worker.suspended:  # Without force, it is told when it runs again.
            if parent.cancel is not None and parent.cancel.force:
                reason = KillReason(cancellation(parent), may_retry=True, is_blameless=True)
                self._workers.kill(worker, reason)
