"""A task's life: submitted, sent to a worker, finished, retried or cancelled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tidegate.embedded import wire
from tidegate.embedded.ledger.model import (
    Client,
    Obj,
    Scope,
    Shape,
    Task,
    TaskState,
    Template,
    Worker,
)
from tidegate.engine.specs import STREAMING

if TYPE_CHECKING:
    from tidegate.embedded.ledger.core import Ledger

_WAITING, _QUEUED, _SENT, _DONE = TaskState


class Tasks:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.unfinished: dict[int, Task] = {}
        self.children: dict[int, dict[int, Task]] = {}
        self.bounded_streams: dict[int, Task] = {}
        self.finished_count = self.failed_count = 0

    # Submission

    def on_define(self, client: Client, define: wire.Define) -> None:
        assert client.scope is not None
        objects = self._ledger.objects
        objects.check_new(define.id)
        obj = objects.hold(client, define.id, expected=True)
        objects.supply(obj, b"", [define.code])
        obj.role = Template(obj, obj.contained[0], define.spec, define.retry_on, client.scope)

    def on_submit(self, client: Client, submit: wire.Submit) -> None:
        ledger = self._ledger
        objects, task_id = ledger.objects, submit.id
        template = objects.all[submit.template].role
        assert isinstance(template, Template)
        spec = template.spec
        objects.check_new(task_id, abs(spec.num_returns), submit.deps + submit.nested)
        template.obj.refs += 1
        lease = client.lease if isinstance(client, Worker) else None
        task = self.unfinished[task_id] = Task(
            task_id,
            template,
            submit.args,
            objects.pin(submit.deps) if submit.deps else (),
            objects.pin(submit.nested) if submit.nested else (),
            client,
            submit.parent,
            0 if lease is None or lease.shape.for_actor else lease.shape.depth + 1,
            ledger.next_order(),
            spec.max_retries,
            {},
        )
        made_at = client.sites.get(submit.site, "")
        for index in range(abs(spec.num_returns)):  # A stream has one: its end.
            obj = Obj(task_id + index, 1, task, index, client, made_at)
            task.outputs[index] = objects.all[obj.id] = obj
            client.holds[obj.id] = 1
        if submit.parent:
            self.children.setdefault(submit.parent, {})[task_id] = task
        if spec.run_ahead > 0:
            self.bounded_streams[task_id] = task
        if task.deps:
            objects.await_arguments(task)
            for obj in task.deps:
                if obj.producer is not None and obj.producer.worker is not None:
                    ledger.lookahead.leading[obj.producer.worker] = None
        elif ledger.ready:  # Not ahead of those that were submitted before it.
            ledger.ready.append(task)
        else:
            self.enqueue(task)

    def run_again(self, task: Task) -> None:
        """Run a finished task once more, for the results that were lost."""
        task.state, task.rerun, task.consumed = _WAITING, True, wire.UNBOUNDED
        self.unfinished[task.id] = task
        for obj in (task.template.obj, *task.deps, *task.nested):
            obj.refs += 1
        self._ledger.objects.await_arguments(task)

    def arguments_ready(self, task: Task) -> None:
        if task.state is not _WAITING or task.missing:
            return
        for obj in task.deps:
            if type(obj.value) is wire.Failure:
                self.fail(task, obj.value)
                return
        self.enqueue(task)

    def enqueue(self, task: Task, first: bool = False) -> None:
        if task.cancel is not None:
            self.fail(task, _cancelled(task))
            return
        task.state = _QUEUED
        self._ledger.scheduler.enqueue(task, self.shape_of(task), first)

    def shape_of(self, task: Task) -> Shape:
        ledger, template = self._ledger, task.template
        near = task.owner.node.number
        if task.deps and len(ledger.nodes.living) > 1:
            near = _node_with_most_of(task.deps) or near
        key = task.depth, near, task.crowd
        shape = template.shapes.get(key)
        if shape is None:
            shape = template.shapes[key] = ledger.scheduler.shape_for(
                template.scope, template.spec, *key
            )
        return shape

    def _take_up_again(self, task: Task) -> None:
        """Put a task that has left its worker first in line, or have it await its arguments."""
        task.worker = None
        if task.cancel is None and not all(map(is_usable, task.deps)):
            task.state = _WAITING
            self._ledger.objects.await_arguments(task)
        else:
            self.enqueue(task, first=True)

    # On a worker

    def send_to(self, worker: Worker, task: Task, follows: bool = False) -> None:
        template, out = task.template, self._ledger.out[worker.number]
        if template.obj.id not in worker.known:
            code = None if template.code.id in worker.known else template.code.value
            assert code is None or isinstance(code, bytes)
            out.append(
                wire.Load(template.obj.id, template.code.id, code, template.spec, template.retry_on)
            )
            for obj in (template.obj, template.code):
                worker.known[obj.id] = obj
                obj.known_by = obj.known_by or {}
                obj.known_by[worker.number] = worker
        ticket = worker.next_ticket
        worker.next_ticket = ticket + 1
        worker.tasks[ticket] = task
        worker.label = template.spec.name
        task.state, task.worker = _SENT, worker
        if task.deps:
            deps, values = [obj.id for obj in task.deps], [obj.value for obj in task.deps]
            run = wire.Run(ticket, task.id, template.obj.id, task.args, deps, values, follows)
        else:
            run = wire.Run(ticket, task.id, template.obj.id, task.args, [], [])
        if task.needs_clean_worker or (
            not task.retries_left and template.spec.needs.max_memory_bytes is not None
        ):
            run.needs_clean_worker = True
        out.append(run)
        if task.consumed:
            out.append(wire.Consumed(task.id, task.consumed))
        if 0 in task.outputs and task.outputs[0].dependents:
            self._ledger.lookahead.leading[worker] = None

    def on_done(self, worker: Worker, done: wire.Done) -> None:
        ledger = self._ledger
        task = worker.tasks.pop(done.ticket, None)
        if task is None:  # We ended it ourselves in the meantime.
            for value in done.values:
                ledger.objects.supply(None, value)
            return
        task.worker = worker.stuck = None
        template = task.template
        failed = bool(done.values) and type(done.values[0]) is wire.Failure
        name, job, node = template.spec.name, template.scope.job, worker.node.number
        ledger.reports.history.append(
            (task.id, name, job, node, worker.pid, done.started_at, done.duration_s, failed)
        )
        if done.wants_retry and task.retries_left:
            task.retries_left -= task.retries_left > 0
            self._take_up_again(task)
        else:
            self._finish(task, done.values, done.contained, failed)
        ledger.workers.after_task(worker, template, done.duration_s)

    def must_give_back(self, reader: Client, lost: Obj) -> bool:
        """Say whether a task that is loading this argument must give its worker up to wait for it.

        A task lends out only its CPU, and making the argument again may take its GPU.
        """
        task = next(iter(reader.tasks.values()), None) if isinstance(reader, Worker) else None
        # If the worker has a reference, it may be the running function that asks.
        if task is None or lost not in task.deps or lost.id in reader.holds:
            return False
        return any(resource != "CPU" for resource, _ in task.template.spec.needs.demand)

    def on_gave_back(self, worker: Worker, gave: wire.GaveBack) -> None:
        task = worker.tasks.pop(gave.ticket, None)
        if gave.has_leftovers:
            self._ledger.workers.retire(worker)
        if task is not None:
            self._take_up_again(task)
            self._ledger.workers.after_take_back(worker, took_any=True)

    def on_took_back(self, worker: Worker, took: wire.TookBack) -> None:
        for ticket in reversed(took.tickets):
            task = worker.tasks.pop(ticket, None)
            if task is not None:
                self._take_up_again(task)
        # All that are left have started, so only the last can still be running.
        running = next(reversed(worker.tasks.values()), None)
        if running is not None and running.cancel is not None:
            if running.cancel.force:
                self._ledger.workers.kill(worker, _cancelled(running))
            else:
                self._ledger.send(worker.number, running.cancel)
        self._ledger.workers.after_take_back(worker, bool(took.tickets))

    def retry_on_clean_worker(self, task: Task) -> bool:
        """Run again, at no cost, a task that may have been stopped for what others left behind."""
        if task.needs_clean_worker or not task.template.spec.max_retries:
            return False
        task.needs_clean_worker = True
        self._take_up_again(task)
        return True

    def interrupted(self, task: Task, failure: wire.Failure, retry: bool, free: bool) -> None:
        """The task's worker died under it. A `free` retry is not counted."""
        task.worker = None
        if retry and task.retries_left:
            task.retries_left -= task.retries_left > 0 and not free
            self._take_up_again(task)
        else:
            self.fail(task, failure if task.cancel is None else _cancelled(task))

    # Generators

    def on_yielded(self, worker: Worker, item: wire.Yielded) -> None:
        ledger, task = self._ledger, self.unfinished.get(item.stream)
        obj, consumer = None, None
        if worker.actor is not None:
            consumer = ledger.clients.connected.get(wire.maker_of(item.stream))
        elif task is not None and task.worker is worker:
            if item.index < task.yielded or task.rerun:  # An earlier try got this far.
                obj = task.outputs.get(item.index + 1)
            else:
                task.yielded += 1
                consumer = task.owner if task.owner.connected else None
        if consumer is not None:
            obj = ledger.objects.hold(consumer, item.id, expected=True)
            if task is not None and 0 in task.outputs:
                obj.made_at = task.outputs[0].made_at
            ledger.send(consumer.number, item)
            if task is not None and (item.contained or type(item.value) is wire.Stored):
                obj.producer, obj.index = task, item.index + 1
                task.outputs[obj.index] = obj
        ledger.objects.supply(obj, item.value, item.contained)

    def on_consumed(self, _: Client, consumed: wire.Consumed) -> None:
        task = self.unfinished.get(consumed.stream)
        if task is not None and consumed.count > task.consumed:
            task.consumed = consumed.count
            if task.worker is not None:
                self._ledger.send(task.worker.number, consumed)

    def unbind_streams(self, client: Client) -> None:
        """Let the generators that a departed client was reading run to their end."""
        for task in self.bounded_streams.values():
            if task.owner is client:
                self.on_consumed(client, wire.Consumed(task.id, wire.UNBOUNDED))

    # Endings

    def on_cancel(self, client: Client, cancel: wire.Cancel) -> None:
        ledger = self._ledger
        obj = ledger.objects.all.get(cancel.id)
        first = cancel.id
        if obj is not None and obj.producer is not None:
            first = obj.producer.id
        elif obj is not None and obj.pending and wire.maker_of(obj.id) != client.number:
            # An actor call, which only its caller can stop. Callers act on a cancel just once.
            ledger.send(wire.maker_of(obj.id), wire.CancelCall(obj.id, cancel.recursive))
        ids = [first]
        for task_id in ids:  # The list grows as we walk it.
            if cancel.recursive:
                ids += self.children.get(task_id, ())
            task = self.unfinished.get(task_id)
            if task is None or task.rerun:
                continue
            task.cancel = wire.Cancel(task_id, cancel.force, cancel.recursive)
            if task.worker is None:
                self.fail(task, _cancelled(task))
            else:
                ledger.send(wire.HEAD, wire.TakeBack(task.worker.number))

    def end_scope(self, scope: Scope, failure: wire.Failure) -> None:
        for task in [task for task in self.unfinished.values() if task.template.scope is scope]:
            self.fail(task, failure)

    def fail(self, task: Task, failure: wire.Failure) -> None:
        """End a task, wherever it is, with an error in place of each result."""
        ledger = self._ledger
        if task.state is _WAITING:
            ledger.objects.stop_awaiting(task)
        elif task.worker is not None:
            worker, task.worker = task.worker, None
            worker.tasks = {key: other for key, other in worker.tasks.items() if other is not task}
        elif task.state is _QUEUED:
            ledger.scheduler.withdraw(task)
        if task.rerun and not failure.kind.startswith("Object"):
            failure = wire.Failure(
                "ObjectReconstructionFailedError",
                f"A result of {task.template.spec.name}() was lost, and running it again failed: "
                f"{failure.text}",
            )
        self._finish(task, [failure] * abs(task.template.spec.num_returns), None, True)

    def _finish(
        self,
        task: Task,
        values: Sequence[wire.Value],
        contained: list[list[int]] | None,
        failed: bool,
    ) -> None:
        ledger, outputs = self._ledger, task.outputs
        objects = ledger.objects
        task.state = _DONE
        del self.unfinished[task.id]
        self.finished_count += 1
        self.failed_count += failed
        if task.parent:
            siblings = self.children.get(task.parent, {})
            if siblings.pop(task.id, None) and not siblings:
                del self.children[task.parent]
        for index, value in enumerate(values):
            obj = outputs.get(index)
            objects.supply(obj, value, contained[index] if contained else ())
            if obj is not None and type(obj.value) is bytes and not obj.contained:
                obj.producer = None  # The head has the value, and so it cannot be lost.
                del outputs[index]
        to_unpin = [task.template.obj, *task.deps, *task.nested]
        if task.template.spec.num_returns == STREAMING:
            self.bounded_streams.pop(task.id, None)
        if outputs or task.lineage_bytes:
            self._settle_lineage(task, values[0], to_unpin)
        objects.unpin(to_unpin)
        if outputs:
            ledger.lineage.trim()

    def _settle_lineage(self, task: Task, first: wire.Value, to_unpin: list[Obj]) -> None:
        ledger = self._ledger
        for obj in list(task.outputs.values()):
            if obj.pending:  # A generator's item that was lost after this try had passed it.
                if isinstance(first, wire.Failure):
                    ledger.objects.supply(obj, first)
                ledger.lineage.wanted.append(obj)
            if isinstance(obj.value, wire.Failure) or not task.template.spec.max_retries:
                obj.producer = None
                del task.outputs[obj.index]
        if task.outputs:
            ledger.lineage.keep(task)
        elif task.lineage_bytes:
            ledger.lineage.drop(task, to_unpin)


def is_usable(argument: Obj) -> bool:
    return argument.value is not None and type(argument.value) is not wire.Failure


def _cancelled(task: Task) -> wire.Failure:
    return wire.cancelled(task.template.spec.name)


def _node_with_most_of(deps: tuple[Obj, ...]) -> int:
    bytes_by_node: dict[int, int] = {}
    for obj in deps:
        if type(obj.value) is wire.Stored:
            node = obj.value.node
            bytes_by_node[node] = bytes_by_node.get(node, 0) + obj.value.size_bytes
    return max(bytes_by_node, key=bytes_by_node.__getitem__, default=0)
