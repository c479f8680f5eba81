"""Lets a recursive task that waits run its own children in its own process, under its own lease."""

from __future__ import annotations

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.model import Task, Worker
from tidegate.embedded.ledger.scheduling.memory import is_heavy
from tidegate.embedded.ledger.scheduling.queues import is_outranked
from tidegate.embedded.ledger.states import NodeState, TaskState, WorkerState
from tidegate.embedded.ledger.work.tasks import Tasks


class Nesting:
    def __init__(self, outbox: Outbox, tasks: Tasks) -> None:
        self._outbox, self._tasks = outbox, tasks

    def on_run_child(self, worker: Worker, ask: wire.RunChild) -> None:
        parent, answer = worker.tasks.get(ask.ticket), 0
        children = filter(None, map(self._tasks.unfinished.get, ask.ids))
        if parent is not None and _may_host(worker, parent):
            child = next((child for child in children if _fits(child, parent, worker)), None)
            if child is not None and len(worker.tasks) > 1:
                self._outbox.send(wire.HEAD, wire.TakeBack(worker.number))
                answer = -1
            elif child is not None:
                answer = worker.next_ticket
                self._tasks.nest(worker, ask.ticket, child)
        self._outbox.reply(worker.number, ask.request, answer)


def _fits(child: Task, parent: Task, worker: Worker) -> bool:
    ours, theirs = parent.definition.spec, child.definition.spec
    placement = theirs.needs.placement
    return (
        child.parent == parent.id
        and child.state is TaskState.QUEUED
        and (theirs.name, placement) == (ours.name, ours.needs.placement)
        and (child.demand, child.worker_kind) == (parent.demand, parent.worker_kind)
        and not (theirs.max_calls or (placement and placement.spread))
        # The kill at a timeout would hit both.
        and theirs.timeout_s is None
        and ours.timeout_s is None
        and not (child.max_colocated_tasks or child.needs_clean_worker)
        and not is_heavy(child, worker.node)
        and not (child.sched_class and is_outranked(child, child.sched_class.domain))
    )


def _may_host(worker: Worker, parent: Task) -> bool:
    """A child's death takes its parent along, so that must be free to run again."""
    lease = worker.lease
    return (
        lease is not None
        and not (lease.blocked or lease.gpus)
        and worker.state is WorkerState.BUSY
        and worker.node.state is NodeState.ALIVE
        and worker.worker_pool.kind.max_memory_bytes is None
        and parent.cancel is None
        and parent.retries_left != 0
        and parent.definition.spec.name not in worker.scope.died_nested
    )
