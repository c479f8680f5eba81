"""The table of tasks, and each change of a task's state."""

from __future__ import annotations

from collections.abc import Sequence

from tidegate import _backoff
from tidegate.debugging.incidents import describe_retry, gist, kind_of
from tidegate.embedded import wire
from tidegate.embedded.ledger.base.agenda import Agenda
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.base.history import History
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.base.runs import Run
from tidegate.embedded.ledger.base.task_log import MAX_UNCHARTED, TaskLog
from tidegate.embedded.ledger.members.nodes import Nodes
from tidegate.embedded.ledger.model import (
    JobClient,
    KillReason,
    Obj,
    ProtocolError,
    SchedulingClass,
    Scope,
    Task,
    TaskDefinition,
    Worker,
)
from tidegate.embedded.ledger.objects.inline import argument_values
from tidegate.embedded.ledger.objects.lineage import Lineage
from tidegate.embedded.ledger.objects.references import MAX_ID, Objects, is_usable
from tidegate.embedded.ledger.objects.results import Results
from tidegate.embedded.ledger.scheduling import memory
from tidegate.embedded.ledger.scheduling.classes import Classes
from tidegate.embedded.ledger.scheduling.queues import Queues
from tidegate.embedded.ledger.states import TaskState
from tidegate.embedded.ledger.work.definitions import Definitions
from tidegate.embedded.ledger.workers.pools import WorkerPools
from tidegate.embedded.ledger.workers.processes import started_tasks
from tidegate.engine.specs import STREAMING

_WAITING, _QUEUED, _SENT, _BACKING_OFF, _DONE = TaskState

_MAX_CACHED_CLASSES = 64
_NOTABLE_BYTES = memory.NOTABLE_BYTES

_LOSSES = "ObjectLostError", "ObjectFreedError", "ObjectReconstructionFailedError"
"""The kinds of failure that already say that an object is gone."""


def cancellation(task: Task) -> wire.Failure:
    return wire.cancelled(task.definition.spec.name)


class Tasks:
    def __init__(
        self,
        ids: Ids,
        clock: Clock,
        outbox: Outbox,
        agenda: Agenda,
        history: History,
        log: TaskLog,
        nodes: Nodes,
        lineage: Lineage,
        objects: Objects,
        results: Results,
        queues: Queues,
        classes: Classes,
        pools: WorkerPools,
        definitions: Definitions,
    ) -> None:
        self._ids, self._outbox, self._agenda, self._log = ids, outbox, agenda, log
        self._nodes, self._objects, self._results = nodes, objects, results
        self._queues, self._classes, self._pools = queues, classes, pools
        self._lineage, self._definitions, self._clock = lineage, definitions, clock
        self._history = history
        self.unfinished: dict[int, Task] = {}
        self.children: dict[int, dict[int, Task]] = {}
        """The unfinished ones, by their parent."""

    # Waiting and queueing

    def on_submit(self, client: JobClient, submit: wire.Submit) -> None:
        objects, task_id = self._objects, submit.id
        defined = objects.all.get(submit.template)
        definition = defined and defined.role
        if type(definition) is not TaskDefinition:
            raise ProtocolError(f"The function {submit.template:x} is not defined.")
        spec, count = definition.spec, definition.result_count
        if task_id in self.unfinished or task_id in self._lineage.kept:
            raise ProtocolError(f"The id {task_id:x} is in use.")
        is_plain = count == 1 and not submit.deps and not submit.nested
        if not is_plain or task_id in objects.all or not 0 < task_id < MAX_ID:  # Saves a call.
            objects.check_new(task_id, count, submit.deps + submit.nested)
        lease = client.lease if type(client) is Worker else None
        task = self.unfinished[task_id] = Task(
            task_id,
            definition,
            submit.args,
            objects.pin(submit.deps) if submit.deps else (),
            objects.pin(submit.nested) if submit.nested else (),
            client,
            submit.parent,
            0 if lease is None or lease.sched_class.for_actor else lease.sched_class.depth + 1,
            self._ids.next_order(),
            spec.needs.demand,
            definition.worker_kind,
            spec.max_retries,
            self._clock.now,
        )
        definition.scope.tasks[task] = None
        self._results.open(task, count, client.sites.get(submit.site, ""))
        if submit.parent:
            self.children.setdefault(submit.parent, {})[task_id] = task
        if spec.run_ahead > 0 and spec.num_returns == STREAMING:
            client.bounded_streams[task] = None
            objects.set_role(task.outputs[0], task)
        if task.deps:
            objects.await_arguments(task)
            for obj in task.deps:
                if obj.producer is not None and obj.producer.worker is not None:
                    self._agenda.leading[obj.producer.worker] = None
        elif self._agenda.ready:  # Not ahead of those that were submitted before it.
            self._agenda.ready.append(task)
        else:
            self.enqueue(task)

    def run_again(self, task: Task) -> None:
        """Run a finished task once more, for the results that were lost. This uses up a retry."""
        task.retries_left -= task.retries_left > 0
        task.state, task.rerun = _WAITING, True
        line = f"Task {task.definition.spec.name} runs again, since a result of it was lost."
        self._history.tell(task.definition.scope, line, line)
        self.unfinished[task.id] = task
        task.definition.scope.tasks[task] = None
        self._results.reopen(task)
        self._objects.await_arguments(task)

    def arguments_ready(self, task: Task) -> None:
        if task.state is not _WAITING or task.missing:
            return
        for obj in task.deps:
            if type(obj.value) is wire.Failure:
                failure = wire.in_task(obj.value, task.definition.spec.name)
                self.fail(task, failure, [inner.id for inner in obj.contained], is_own=False)
                return
        self.enqueue(task)

    def enqueue(self, task: Task, first: bool = False) -> None:
        if task.cancel is not None:
            self.fail(task, cancellation(task))
            return
        task.state = _QUEUED
        self._queues.enqueue(task, self.class_of(task, task.generation), first)

    def step_aside(self, task: Task) -> bool:
        """Move a queued task among those of like learned need. Say whether it was not there yet."""
        weight = memory.learned_bytes(task).bit_length()
        if weight == task.weight:
            return False
        self._queues.remove(task)
        task.weight = weight
        self._queues.enqueue(task, self.class_of(task, task.generation), task.stopped_at_bytes > 0)
        return True

    def class_of(self, task: Task, generation: int) -> SchedulingClass:
        definition, near = task.definition, task.owner.node.number
        if task.deps and len(self._nodes.living) > 1:
            near = _node_with_most_of(task.deps) or near
        key = near, task.depth, generation, task.max_colocated_tasks, task.weight
        sched_class = definition.classes.get(key)
        if sched_class is None:
            sched_class = self._classes.find(definition.scope, definition.spec, *key)
            if len(definition.classes) >= _MAX_CACHED_CLASSES:
                definition.classes.clear()
            definition.classes[key] = sched_class
        return sched_class

    # On a worker

    def send_to(self, worker: Worker, task: Task, follows: bool = False) -> None:
        """Put a task at the end of a worker's line."""
        definition, ticket = task.definition, worker.next_ticket
        defined, line_bytes = definition.obj.id, task.args_bytes + definition.code.result_bytes
        if defined not in worker.known:
            line_bytes += self._definitions.load(worker, definition)
        worker.next_ticket = ticket + 1
        worker.tasks[ticket] = task
        worker.last_task_name = definition.spec.name
        task.state, task.worker = _SENT, worker
        if task.deps:
            ids, values, values_bytes = argument_values(task.deps)
            task.line_bytes = line_bytes + values_bytes
            if task.generation:
                task.line_bytes += _share_of_stored_bytes(task.deps)
            run = wire.Run(ticket, task.id, defined, task.args, ids, values, follows)
        else:
            task.line_bytes = line_bytes
            run = wire.Run(ticket, task.id, defined, task.args, [], [])
        if task.needs_clean_worker or (
            not task.retries_left and definition.spec.needs.max_memory_bytes is not None
        ):
            run.needs_clean_worker = True
        self._outbox.commands[worker.number].append(run)
        if task.consumed:
            self._outbox.send(worker.number, wire.Consumed(task.id, task.consumed))
        if 0 in task.outputs and task.outputs[0].dependents:
            self._agenda.leading[worker] = None

    def complete(self, worker: Worker, done: wire.Done) -> Task | None:
        """Finish or retry the task that a worker has run, unless we have ended it meanwhile."""
        task, values = worker.tasks.get(done.ticket), done.values
        if task is None:
            for value in values:
                self._objects.supply(None, value)
            return None
        definition, contained = task.definition, done.contained
        if len(values) < definition.result_count or (contained and len(contained) < len(values)):
            raise ProtocolError(f"The results of task {task.id:x} are incomplete.")
        del worker.tasks[done.ticket]
        task.worker = None
        failure = None
        if definition.code.result_bytes or len(values) != 1 or type(values[0]) is not bytes:
            failure = values[-1] if values and type(values[-1]) is wire.Failure else None
            _learn_result_size(definition.code, values)
        if definition.code.footprint is not None or done.peak_bytes >= _NOTABLE_BYTES:
            memory.learn(task, done.peak_bytes, done.duration_s)
        task.attempts += 1
        worker.last_ended_task = task.id
        if done.wants_retry and task.retries_left:
            task.error = self._log.describe(failure) if failure else None
            for value in values:  # A generator's items from before its error.
                self._objects.supply(None, value)
            task.retries_left -= task.retries_left > 0
            if task.cancel is None and values and isinstance(error := values[-1], wire.Failure):
                who = f"Task {definition.spec.name}"
                self._history.tell(definition.scope, *describe_retry(who, error.text))
            self._retry(task, done.retry_after_s)
            return task
        log = self._log
        run = Run(  # As `_run_of` does, without the call.
            task.id,
            definition.spec.name,
            definition.scope.job,
            task.attempts,
            task.submitted_at,
            done.started_at + done.duration_s,
            worker.node.number,
            worker.pid,
            done.started_at,
            done.peak_bytes,
            definition.spec.is_batch,
        )
        if failure is not None:
            log.add_failure(run, failure, is_own=True)
        elif task.attempts > 1:
            log.add_recovered(run, task.error)
        else:
            log.tasks.append(run)
            log.finished_count += 1
            log.batch_count += run.is_batch
            log.uncharted.append(run)
            if len(log.uncharted) > MAX_UNCHARTED:
                log.chart()
        log.finished_by_job[run.job] += not run.is_batch
        self._finish(task, values, contained)
        return task

    def take_back(self, worker: Worker, ticket: int) -> bool:
        """Requeue a task that its worker will not start. Say whether it was still in line."""
        task = worker.tasks.pop(ticket, None)
        if task is not None:
            self._requeue(task)
        return task is not None

    def nest(self, worker: Worker, ticket: int, child: Task) -> None:
        """Have a worker's only task wait, while the worker runs this queued child of it."""
        self._pools.withdraw(child)
        worker.suspended.append((ticket, worker.tasks.pop(ticket)))
        self.send_to(worker, child)

    def resume(self, worker: Worker) -> None:
        """The child has left the worker, and so its parent runs again."""
        ticket, parent = worker.suspended.pop()
        worker.tasks[ticket] = parent
        if parent.cancel is not None:
            self._outbox.send(worker.number, parent.cancel)

    def limit_colocation(self, task: Task, max_tasks: int) -> None:
        task.max_colocated_tasks = max_tasks

    def lose_worker(self, worker: Worker, reason: KillReason) -> None:
        """Retry or fail what a worker was running when it ended."""
        tasks, worker.tasks = worker.tasks, {}
        for task in reversed(tasks.values()):
            task.worker, task.error = None, self._log.describe(reason.failure)
            task.attempts += 1
            excused = reason.is_own_memory and worker.leftover_bytes > 0
            if excused and task.definition.spec.max_retries and not task.needs_clean_worker:
                task.needs_clean_worker = True
                self._requeue(task)
            elif reason.may_retry and task.retries_left:
                task.retries_left -= task.retries_left > 0 and not reason.is_blameless
                (self._requeue if reason.is_blameless else self._retry)(task)
            else:
                failure = reason.failure if task.cancel is None else cancellation(task)
                self.fail(task, failure, run=self._run_of(task, worker, reason.used_bytes))
            self._tell_of_loss(task, reason.failure)
        while worker.suspended:
            parent = worker.suspended.pop()[1]
            parent.attempts += 1
            worker.scope.died_nested.add(parent.definition.spec.name)
            self._requeue(parent)

    def _tell_of_loss(self, task: Task, why: wire.Failure) -> None:
        runs_again = task.state is not _DONE
        if task.cancel is None and (runs_again or why.kind == "OutOfMemoryError"):
            outcome = f" Task {task.definition.spec.name} runs again." if runs_again else ""
            scope = task.definition.scope
            self._history.tell(scope, kind_of(why.text) + outcome, gist(why.text) + outcome)

    def _retry(self, task: Task, least_pause_s: float = 0.0) -> None:
        first_s = task.definition.spec.retry_backoff_s
        if first_s is None or task.cancel is not None:
            self._requeue(task)
            return
        task.state = _BACKING_OFF
        pause_s = _backoff.pause_s(first_s, task.attempts, task.id, least_pause_s)
        self._clock.after(pause_s, lambda: self._requeue(task), task)

    def _requeue(self, task: Task) -> None:
        """Put a task that has left its worker first in line, or have it await its arguments."""
        task.worker = None
        if task.cancel is None and not all(map(is_usable, task.deps)):
            task.state = _WAITING
            self._objects.await_arguments(task)
        else:
            self.enqueue(task, first=True)

    # Endings

    def cancel(self, task: Task, force: bool, recursive: bool) -> None:
        """Fail a task now, or if it is on a worker, once we know whether it has started."""
        task.cancel = wire.Cancel(task.id, force, recursive)
        if task.worker is None:
            self.fail(task, cancellation(task))
        else:
            self._outbox.send(wire.HEAD, wire.TakeBack(task.worker.number))

    def end_scope(self, scope: Scope, failure: wire.Failure) -> None:
        for task in list(scope.tasks):
            self.fail(task, failure)

    def fail(
        self,
        task: Task,
        failure: wire.Failure,
        inside: list[int] | None = None,
        run: Run | None = None,
        is_own: bool = True,
    ) -> None:
        """End a task, wherever it is, with an error, which may have references `inside`."""
        spec = task.definition.spec
        if task.worker is not None and task in started_tasks(task.worker):
            task.attempts += 1
            run = self._run_of(task, task.worker)
        if task.state is _WAITING:
            self._objects.stop_awaiting(task)
        elif task.state is _BACKING_OFF:
            self._clock.cancel(task)
        elif task.worker is not None:
            worker, task.worker = task.worker, None
            worker.tasks = {key: other for key, other in worker.tasks.items() if other is not task}
            worker.suspended = [entry for entry in worker.suspended if entry[1] is not task]
        elif task.state is _QUEUED:
            self._pools.withdraw(task)
        if task.rerun and failure.kind.partition("@")[0] not in _LOSSES:
            failure = wire.Failure(
                "ObjectReconstructionFailedError",
                f"A result of {spec.name}() was lost, and running it again failed: {failure.text}",
            )
        count = task.definition.result_count
        self._log.add_failure(run or self._run_of(task, None), failure, is_own)
        self._finish(task, [failure] * count, [inside] * count if inside else None)

    def _run_of(self, task: Task, worker: Worker | None, peak_bytes: int = 0) -> Run:
        name, job = task.definition.spec.name, task.definition.scope.job
        identity = task.id, name, job, task.attempts, task.submitted_at, self._clock.now
        is_batch = task.definition.spec.is_batch
        if worker is None:
            return Run(*identity, is_batch=is_batch)
        where = worker.node.number, worker.pid
        return Run(*identity, *where, worker.progress_at, peak_bytes, is_batch)

    def _finish(
        self, task: Task, values: Sequence[wire.Value], contained: list[list[int]] | None
    ) -> None:
        task.state, task.error = _DONE, None
        del self.unfinished[task.id], task.definition.scope.tasks[task]
        if task.parent:
            siblings = self.children.get(task.parent, {})
            if siblings.pop(task.id, None) and not siblings:
                del self.children[task.parent]
        if task in task.owner.bounded_streams:
            del task.owner.bounded_streams[task]
            if 0 in task.outputs:
                self._objects.set_role(task.outputs[0], None)
        self._results.close(task, values, contained)


def _learn_result_size(code: Obj, values: list[wire.Value]) -> None:
    stored_bytes = sum(value.size_bytes for value in values if type(value) is wire.Stored)
    code.result_bytes = max(code.result_bytes // 4, stored_bytes)


def _share_of_stored_bytes(deps: tuple[Obj, ...]) -> int:
    stored = ((obj.value, obj.refs) for obj in deps if type(obj.value) is wire.Stored)
    return sum(value.size_bytes // refs for value, refs in stored)


def _node_with_most_of(deps: tuple[Obj, ...]) -> int:
    bytes_by_node: dict[int, int] = {}
    for obj in deps:
        if type(obj.value) is wire.Stored:
            node = obj.value.node
            bytes_by_node[node] = bytes_by_node.get(node, 0) + obj.value.size_bytes
    return max(bytes_by_node, key=bytes_by_node.__getitem__, default=0)
