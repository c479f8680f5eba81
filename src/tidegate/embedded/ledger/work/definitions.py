"""Functions with their options, and which workers have been sent each."""

from __future__ import annotations

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.model import JobClient, Obj, TaskDefinition, Worker
from tidegate.embedded.ledger.objects.references import Objects
from tidegate.embedded.ledger.scheduling.classes import worker_kind


class Definitions:
    def __init__(self, outbox: Outbox, objects: Objects) -> None:
        self._outbox, self._objects = outbox, objects

    def on_define(self, client: JobClient, define: wire.Define) -> None:
        objects = self._objects
        objects.check_new(define.id)
        objects.check_code(define.code)
        obj = objects.hold(client, define.id, expected=True)
        objects.supply(obj, b"", [define.code])
        code, spec, scope = obj.contained[0], define.spec, client.scope
        count, kind = abs(spec.num_returns), worker_kind(scope, spec.needs, for_actor=False)
        objects.set_role(obj, TaskDefinition(obj, code, spec, define.retry_on, scope, count, kind))

    def load(self, worker: Worker, definition: TaskDefinition) -> int:
        """Send a definition to a worker that does not know it. Return the size of the code sent."""
        code = definition.code
        pickled = None if code.id in worker.known else code.value
        assert pickled is None or isinstance(pickled, bytes)
        load = wire.Load(definition.obj.id, code.id, pickled, definition.spec, definition.retry_on)
        self._outbox.send(worker.number, load)
        for obj in (definition.obj, code):
            worker.known[obj.id] = obj
            obj.known_by = obj.known_by or {}
            obj.known_by[worker.number] = worker
        return len(pickled or b"")

    def is_last_call(self, worker: Worker, definition: TaskDefinition) -> bool:
        """Count a call of a function with `max_calls`, and say whether the worker must now go."""
        calls = worker.calls[definition.code.id] = worker.calls.get(definition.code.id, 0) + 1
        return calls >= definition.spec.max_calls

    def unload(self, obj: Obj) -> None:
        """Have every worker forget this code or definition."""
        for worker in (obj.known_by or {}).values():
            del worker.known[obj.id]
            worker.calls.pop(obj.id, None)
            self._outbox.send(worker.number, wire.Forget(obj.id))
        obj.known_by = None

    def forget_worker(self, ended: Worker) -> None:
        for obj in ended.known.values():
            assert obj.known_by is not None
            del obj.known_by[ended.number]
        ended.known.clear()
