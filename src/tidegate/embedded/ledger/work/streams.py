"""Generators: their items go to the reader, and the reader's progress goes back."""

from __future__ import annotations

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.members.clients import Clients
from tidegate.embedded.ledger.model import Client, ProtocolError, Task, Worker
from tidegate.embedded.ledger.objects.references import Objects
from tidegate.embedded.ledger.objects.results import Results
from tidegate.embedded.ledger.work.tasks import Tasks
from tidegate.engine.specs import STREAMING


class Streams:
    def __init__(
        self, outbox: Outbox, clients: Clients, objects: Objects, results: Results, tasks: Tasks
    ) -> None:
        self._outbox, self._clients = outbox, clients
        self._objects, self._results, self._tasks = objects, results, tasks

    def on_yielded(self, worker: Worker, item: wire.Yielded) -> None:
        task = self._tasks.unfinished.get(item.stream)
        obj, reader = None, None
        self._objects.check_new(item.id, 1, item.contained)
        if worker.actor is not None:
            task, reader = None, self._clients.connected.get(wire.maker_of(item.stream))
        elif task is not None and task.worker is worker:
            if task.definition.spec.is_dynamic:
                self._return_item(worker, task, item)
                return
            in_turn = 0 <= item.index <= task.yielded or task.rerun
            if task.definition.spec.num_returns != STREAMING or not in_turn:
                raise ProtocolError(f"Task {task.id:x} has no item {item.index} to give.")
            if item.index < task.yielded or task.rerun:  # An earlier try got this far.
                obj = task.outputs.get(item.index + 1)
            else:
                task.yielded += 1
                reader = task.owner if task.owner.connected else None
        if reader is not None:
            obj = self._objects.hold(reader, item.id, expected=True)
            self._outbox.send(reader.number, item)
            if task is not None:
                self._results.add_item(task, obj, item)
        self._objects.supply(obj, item.value, item.contained)

    def _return_item(self, worker: Worker, task: Task, item: wire.Yielded) -> None:
        """Give a dynamic generator a hold on its item, to put into its one result.

        A task that runs again for a lost item fills in the objects that it made before.
        """
        if item.index < 0:
            raise ProtocolError(f"Task {task.id:x} has no item {item.index} to give.")
        known = task.outputs.get(item.index + 1)
        if known is not None and not task.rerun:  # From a try that failed.
            self._results.disown_item(task, known)
            known = None
        obj = self._objects.hold(worker, item.id if known is None else known.id, expected=True)
        self._outbox.send(worker.number, wire.Yielded(task.id, item.index, obj.id, b"", []))
        if known is None:
            self._results.add_item(task, obj, item)
        self._objects.supply(obj, item.value, item.contained)

    def on_consumed(self, _: Client, consumed: wire.Consumed) -> None:
        task = self._tasks.unfinished.get(consumed.stream)
        if task is not None:
            self._advance(task, consumed.count)

    def lose_reader(self, departed: Client) -> None:
        """Stop the generators that a client was reading. One whose end is wanted runs to it."""
        for task in departed.bounded_streams:
            end = task.outputs.get(0)
            self._advance(task, wire.UNBOUNDED if end and end.refs else wire.ABANDONED)

    def lose_end(self, task: Task) -> None:
        """Nothing refers to a bounded generator's end any more."""
        if not task.owner.connected:
            self._advance(task, wire.ABANDONED)

    def unbound(self, task: Task) -> None:
        """Let a generator that runs again go to its end. Nobody reads it any more."""
        task.consumed = wire.UNBOUNDED

    def _advance(self, task: Task, count: int) -> None:
        if count > task.consumed:
            task.consumed = count
            if task.worker is not None:
                self._outbox.send(task.worker.number, wire.Consumed(task.id, count))
