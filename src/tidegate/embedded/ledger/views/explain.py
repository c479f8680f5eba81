"""Says in plain words what a task, actor, group, node or object is doing, and why."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tidegate._sizes import format_size
from tidegate.debugging.wording import listed, sentence
from tidegate.embedded import wire
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.base.history import History
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.base.task_log import TaskLog
from tidegate.embedded.ledger.members.clients import Clients
from tidegate.embedded.ledger.members.nodes import Nodes
from tidegate.embedded.ledger.model import Actor, Group, Node, Obj, Work, Worker
from tidegate.embedded.ledger.objects.references import Objects
from tidegate.embedded.ledger.recovery.pressure import Pressure
from tidegate.embedded.ledger.scheduling.groups import Groups
from tidegate.embedded.ledger.scheduling.queues import Queues
from tidegate.embedded.ledger.states import ActorState, NodeState, TaskState
from tidegate.embedded.ledger.views.deadlocks import Deadlocks
from tidegate.embedded.ledger.views.holders import Holders
from tidegate.embedded.ledger.views.names import function_of, group_name, name_of
from tidegate.embedded.ledger.views.shortages import Shortages
from tidegate.embedded.ledger.work.actors import Actors
from tidegate.embedded.ledger.work.tasks import Tasks
from tidegate.embedded.ledger.workers.processes import Workers
from tidegate.engine.records import Explanation, Running

_MAX_SUBJECTS = 10


class Explainer:
    """Each method but `explain` yields sentences."""

    def __init__(
        self,
        ids: Ids,
        clock: Clock,
        history: History,
        log: TaskLog,
        nodes: Nodes,
        clients: Clients,
        objects: Objects,
        queues: Queues,
        groups: Groups,
        workers: Workers,
        tasks: Tasks,
        actors: Actors,
        deadlocks: Deadlocks,
        shortages: Shortages,
        holders: Holders,
        pressure: Pressure,
    ) -> None:
        self._ids, self._clock, self._history, self._log = ids, clock, history, log
        self._nodes, self._clients, self._objects = nodes, clients, objects
        self._queues, self._groups, self._workers = queues, groups, workers
        self._tasks, self._actors = tasks, actors
        self._deadlocks, self._shortages, self._holders = deadlocks, shortages, holders
        self._pressure = pressure
        self._running: list[Running] = []
        """What the sentences so far have placed in a process."""

    def explain(self, an_id: int | None) -> Explanation:
        self._running = []
        return Explanation(
            list(self.overview() if an_id is None else self.about(an_id)), self._running
        )

    def about(self, an_id: int) -> Iterator[str]:
        """Yield nothing if the head knows nothing of that id."""
        text, obj = self._ids.hex(an_id), self._objects.all.get(an_id)
        history, log = self._history, self._log
        task = self._tasks.unfinished.get(an_id) or (obj.producer if obj and obj.pending else None)
        if an_id in self._nodes.all:
            yield from self._node(self._nodes.all[an_id])
        elif task is not None:
            yield from self._work(task)
        elif an_id in self._actors.living:
            yield from self._work(self._actors.living[an_id])
        elif an_id in self._groups.live:
            yield from self._shortages.group(self._groups.live[an_id])
        elif dead := [
            a for a in (*history.failed_actors, *history.ended_actors) if a.actor_id == text
        ]:
            yield f"Actor {dead[0].class_name} ({text}) is dead. {dead[0].death_cause}"
        elif obj is not None:
            yield from self._object(obj)
        elif any(an_id in c.scope.removed_groups for c in self._clients.drivers.values()):
            yield f"Placement group {text} was removed."
        elif (failed := log.failure(an_id)) and failed.error:
            yield f"Task {failed.name} ({text}) has failed: {failed.error.summary}"
        elif past := [run for run in (*log.tasks, *log.calls()) if run.id == an_id]:
            yield f"Task {past[-1].name} ({text}) has finished."

    def overview(self) -> Iterator[str]:
        """Explain the first of each kind of work that waits, and each deadlock."""
        stuck = (worker for worker in self._workers.all.values() if worker.stuck)
        cycles = map(self._deadlocks.describe_cycle, itertools.islice(stuck, 100))
        yield from itertools.islice(filter(None, cycles), 1)
        work = [each.queue for domain in self._groups.domains() for each in domain.waiting]
        for queue in work[:_MAX_SUBJECTS]:
            yield " ".join(self._work(next(iter(queue.values())))) + _more(len(queue))
        groups = [each.queue for each in self._queues.general.waiting_groups.values()]
        for line in groups[:_MAX_SUBJECTS]:
            yield " ".join(self._shortages.group(next(iter(line.values())))) + _more(len(line))
        if left_out := len(work[_MAX_SUBJECTS:]) + len(groups[_MAX_SUBJECTS:]):
            yield f"{left_out:,} other kinds of work wait too."
        lacking: dict[str, list[Work]] = {}
        everything: list[Work] = [*self._tasks.unfinished.values(), *self._actors.living.values()]
        for each in everything:
            if each.missing:
                lacking.setdefault(function_of(each), []).append(each)
        for alike in itertools.islice(lacking.values(), _MAX_SUBJECTS):
            yield " ".join(self._work(alike[0])) + _more(len(alike))
        if len(lacking) > _MAX_SUBJECTS:
            yield f"{len(lacking) - _MAX_SUBJECTS:,} other kinds of work wait for arguments too."

    def _work(self, work: Work) -> Iterator[str]:
        for depth in itertools.count():
            name, worker = sentence(name_of(self._ids, work)), work.worker
            if isinstance(work, Actor) and work.restarts:
                times = "once" if work.restarts == 1 else f"{work.restarts:,} times"
                yield f"{name} has been restarted {times}. The last cause: {work.restart_cause}"
            if worker is not None:
                yield from self._on_worker(name, work, worker)
            elif isinstance(work, Actor) and work.state is ActorState.BACKING_OFF:
                wait_s = work.restart_at - self._clock.now
                yield f"It keeps dying soon after its start, and starts again in {wait_s:.1f} s."
            elif work.state is TaskState.BACKING_OFF:
                yield f"{name} has failed, and pauses before its retry, by its retry_backoff_s."
            elif work.lease is not None:
                yield f"{name} has its resources, and waits for a worker to start."
            elif not work.missing and work.sched_class is not None:
                yield from self._shortages.queued(name, work, work.sched_class)
            missing = [(n, obj) for n, obj in enumerate(work.deps, 1) if obj.value is None]
            if not (work.missing and missing):
                return
            position, obj = missing[0]
            others = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
            if depth < 2:
                which = f"reference {position} of {len(work.deps)} among its arguments"
                yield f"{name} waits for {which}, object {self._ids.hex(obj.id)}{others}."
            elif depth == 2:
                yield "That chain of arguments goes on, and ends at this:"
            if obj.producer is None:
                yield from self._object(obj)
                return
            work = obj.producer

    def _on_worker(self, name: str, work: Work, worker: Worker) -> Iterator[str]:
        ids = self._ids
        where = f"pid {worker.pid} on node {ids.hex(worker.node.number)}"
        self._running.append(
            Running(worker.pid, ids.hex(work.id) if isinstance(work, Actor) else None)
        )
        if isinstance(work, Actor):
            doing = "is alive" if work.state is ActorState.ALIVE else "runs its constructor"
            yield f"{name} {doing} in {where}."
            if work.spec.detached:
                yield "What keeps it: its lifetime is 'detached'."
            else:
                yield f"What keeps it: {self._holders.describe(work.handle)}."
        elif work in dict(worker.suspended).values():
            yield f"{name} waits in {where}, which runs a child of it meanwhile."
            return
        elif work is (running := next(iter(worker.tasks.values()))):
            running_s = self._clock.now - worker.progress_at
            yield f"{name} has been running for {running_s:.1f} s in {where}."
            if work.cancel is not None:
                yield (
                    "It was cancelled, and has not stopped: it may be in C code, or have caught "
                    "the KeyboardInterrupt. cancel(force=True) kills its worker."
                )
        else:
            yield f"{name} is next in line in {where}, after {name_of(ids, running)}."
            return
        if worker.stuck is not None:
            actor = self._actors.living.get(worker.stuck.actor)
            what = f"a call to {name_of(ids, actor)}" if actor else ids.hex(worker.stuck.id)
            yield self._deadlocks.describe_cycle(worker) or f"It is held up in a get() of {what}."

    def _node(self, node: Node) -> Iterator[str]:
        to_hex = self._ids.hex
        name = f"Node {to_hex(node.number)}"
        if node.state is not NodeState.ALIVE:
            state = "gone" if node.state is NodeState.DEAD else node.state.name.lower()
            yield f"{name} is {state}: {node.reason or 'it was added by hand'}."
        elif node is self._nodes.head:
            yield f"{name} holds the head, and stays as long as the cluster does."
        elif node.node_type is None:
            yield f"{name} was added by hand, and stays until it is drained or removed."
        else:
            yield f"{name} has not been removed: {node.reason}."
        if node.state is NodeState.DEAD:
            return
        yield from self._pressure.explain(node)
        if node.leases:
            yield f"It runs {listed(map(self._shortages.lessee, node.leases))}."
        if groups := dict.fromkeys(bundle.group for bundle in node.bundles if bundle.group):
            yield f"It holds bundles of {listed(group_name(self._ids, each) for each in groups)}."
        if node.originals:
            objects = (f"{to_hex(o.id)} from {o.made_at or '?'}" for o in node.originals.values())
            yield f"It holds the lasting copy of object {listed(objects)}."

    def _object(self, obj: Obj) -> Iterator[str]:
        ids, value = self._ids, obj.value
        name = f"Object {ids.hex(obj.id)}"
        actor = self._actors.living.get(obj.call_to)
        if isinstance(obj.role, Group):
            yield from self._shortages.group(obj.role)
        elif isinstance(value, wire.Stored):
            yield f"{name} takes {format_size(value.size_bytes)} on node {ids.hex(value.node)}."
        elif isinstance(value, bytes):
            yield f"{name} is ready, and takes {format_size(len(value))}."
        elif value is not None:
            yield f"{name} holds an error: {value.text.strip().rpartition(chr(10))[2]}"
        elif not obj.pending:
            yield f"{name} has no value: {obj.loss}."
        elif actor is None:
            yield f"{name} is the result of an actor's call, which has not been answered."
        else:
            yield f"{name} is the result of a call that {name_of(ids, actor)} has not answered."
            if not actor.missing:  # Its arguments might lead back here.
                yield from self._work(actor)
        if obj.made_at:
            yield f"It was made at {obj.made_at}."
        if value is not None:
            yield f"What keeps it: {self._holders.describe(obj)}."


def _more(count: int) -> str:
    return f" {count - 1:,} more like it wait." if count > 1 else ""
