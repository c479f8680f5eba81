"""Takes queued work to workers, and hears how they get on with it."""

from __future__ import annotations

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.agenda import Agenda
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.model import Actor, Lease, Node, SchedulingClass, Task, Work, Worker
from tidegate.embedded.ledger.scheduling.classes import ANYWHERE
from tidegate.embedded.ledger.scheduling.fairness import Fairness
from tidegate.embedded.ledger.scheduling.groups import Groups
from tidegate.embedded.ledger.scheduling.leases import Leases
from tidegate.embedded.ledger.scheduling.memory import lacks_room
from tidegate.embedded.ledger.scheduling.placement import Placer
from tidegate.embedded.ledger.scheduling.queues import Queues, first_of, own_priority, priority
from tidegate.embedded.ledger.states import WorkerState
from tidegate.embedded.ledger.work.actors import Actors
from tidegate.embedded.ledger.work.cancelling import Cancelling
from tidegate.embedded.ledger.work.definitions import Definitions
from tidegate.embedded.ledger.work.prefetch import Prefetcher
from tidegate.embedded.ledger.work.tasks import Tasks
from tidegate.embedded.ledger.workers.pools import WorkerPools
from tidegate.embedded.ledger.workers.processes import Workers

_BUSY, _LEAVING = WorkerState.BUSY, WorkerState.LEAVING

_MAX_UNASSIGNED = 8
"""Leases of one class that may wait for workers. It keeps work that takes nothing in the queue."""
_MAX_PASSED = 64
"""Tasks of one class that may step aside at one time, for want of the memory that they need."""
_START_TIMEOUT_S = 2.0
"""A worker that starts no task for so long is frozen, or a leftover thread holds its GIL."""


def _is_followed_by_lower(work: Work, sched_class: SchedulingClass) -> bool:
    return own_priority(first_of(sched_class)) < own_priority(work)


class Dispatcher:
    def __init__(
        self,
        clock: Clock,
        outbox: Outbox,
        agenda: Agenda,
        queues: Queues,
        leases: Leases,
        groups: Groups,
        placer: Placer,
        fairness: Fairness,
        workers: Workers,
        pools: WorkerPools,
        definitions: Definitions,
        tasks: Tasks,
        cancelling: Cancelling,
        actors: Actors,
        prefetcher: Prefetcher,
    ) -> None:
        self._clock, self._outbox, self._agenda = clock, outbox, agenda
        self._queues, self._leases, self._groups = queues, leases, groups
        self._placer, self._fairness, self._workers, self._pools = placer, fairness, workers, pools
        self._definitions, self._tasks, self._cancelling = definitions, tasks, cancelling
        self._actors, self._prefetcher = actors, prefetcher
        self._checks_starts = False

    # Placing

    def place(self) -> None:
        """Give what room there is to the groups and the classes that have been woken."""
        agenda = self._agenda
        if agenda.groups_woken:
            self._groups.place()
        woken, agenda.woken = agenda.woken, {}
        if len(woken) > 1:
            woken = dict.fromkeys(sorted((each for each in woken if each.queue), key=priority))
        for sched_class in woken:
            queue, may_pass = sched_class.queue, _MAX_PASSED
            if sched_class.placement is not ANYWHERE or sched_class.scope.ended:
                self._fail_if_hopeless(sched_class)
            while queue and sched_class.unassigned < _MAX_UNASSIGNED:
                work = next(iter(queue.values()))
                pool = self._placer.choose(work, sched_class)
                if pool is not None:
                    self._queues.pop(sched_class)
                elif may_pass and self._steps_aside(work, sched_class):
                    may_pass -= 1
                    continue
                elif sched_class.sizes is not None and (
                    found := self._placer.backfill(sched_class)
                ):
                    work, pool = found
                    self._queues.remove(work)
                else:
                    break
                if type(work) is Actor and self._actors.awaits_lost_arguments(work):
                    continue
                lease = self._leases.grant(work, sched_class, pool)
                worker = self._pools.assign_worker(lease)
                if worker is not None:
                    self._start(lease, worker)
                if sched_class.is_ranked and queue and _is_followed_by_lower(work, sched_class):
                    agenda.woken |= woken  # To be sorted again.
                    return
            if queue and sched_class.is_ranked:
                self._prefetcher.make_way(sched_class)
            if queue and sched_class.prefetch_targets:
                self._prefetcher.feed(sched_class)
            if queue:
                self._fairness.note_waiting(sched_class)

    def _steps_aside(self, work: Work, sched_class: SchedulingClass) -> bool:
        if type(work) is not Task or work.definition.code.footprint is None:
            return False
        pools = (p for p in self._placer.candidates(sched_class) if p.resources.fits(work.demand))
        return any(lacks_room(work, pool.node) for pool in pools) and self._tasks.step_aside(work)

    def _start(self, lease: Lease, worker: Worker) -> None:
        work = self._leases.bind(lease, worker)
        worker.progress_at, worker.stalled = self._clock.now, False
        if isinstance(work, Task):
            self._tasks.send_to(worker, work)
            if not self._checks_starts:
                self._checks_starts = True
                self._check_starts(self._clock.now - _START_TIMEOUT_S)
        else:
            self._actors.start(work, worker)
            self._pools.expect_another_actor(worker.worker_pool)

    def _check_starts(self, checked_up_to: float) -> None:
        """Try once to take back each task that has gone long without news. One that runs stays."""
        up_to = self._clock.now - _START_TIMEOUT_S
        busy = [worker for worker in self._workers.all.values() if worker.tasks]
        for worker in busy:
            if checked_up_to < worker.progress_at <= up_to:
                self._outbox.send(wire.HEAD, wire.TakeBack(worker.number))
        self._checks_starts = bool(busy)
        if busy:
            self._clock.after(_START_TIMEOUT_S / 2, lambda: self._check_starts(up_to))

    def _fail_if_hopeless(self, sched_class: SchedulingClass) -> None:
        while sched_class.queue:
            work = first_of(sched_class)
            failure = self._placer.why_hopeless(work, sched_class)
            if failure is None:
                return
            self.fail(work, failure)

    def requeue_unassigned(self, node: Node) -> None:
        """Put the work that waits for a worker on a node that is going first in line again."""
        for work in filter(None, [lease.work for lease in reversed(node.leases)]):
            self._pools.withdraw(work)
            if isinstance(work, Task):
                self._tasks.enqueue(work, first=True)
            else:
                self._actors.enqueue(work, first=True)

    def fail(self, work: Work, failure: wire.Failure) -> None:
        if isinstance(work, Task):
            self._tasks.fail(work, failure)
        else:
            self._actors.end(work, failure)

    # What workers say

    def on_attach(self, worker: Worker, attach: wire.Attach) -> None:
        if self._workers.attach(worker, attach.pid):
            if lease := self._pools.offer(worker):
                self._start(lease, worker)
            self._pools.grow(worker.node)

    def on_done(self, worker: Worker, done: wire.Done) -> None:
        task = self._tasks.complete(worker, done)
        if task is None:
            return
        halved_s = worker.pace_s / 2
        worker.pace_s = done.duration_s if done.duration_s > halved_s else halved_s
        worker.progress_at, worker.stalled, worker.stuck = self._clock.now, False, None
        worker.ignored_s = 0.0
        definition, lease = task.definition, worker.lease
        if definition.spec.max_calls and self._definitions.is_last_call(worker, definition):
            self._workers.retire(worker)
        if not worker.tasks:
            self._on_empty_line(worker)
            return
        if lease is not None and lease.sched_class.sizes is not None:
            self._prefetcher.shrink_lease(worker, task.demand)
        if lease is not None and worker.state is _BUSY:
            if worker.number not in lease.sched_class.prefetch_targets:
                self._leases.add_prefetch_target(lease, worker)
            self._agenda.woken[lease.sched_class] = None
            if worker.last_prefetched < worker.next_ticket - 1:  # The last in line follows another.
                self._agenda.leading[worker] = None

    def on_gave_back(self, worker: Worker, gave: wire.GaveBack) -> None:
        if gave.has_leftovers:
            self._workers.retire(worker)
        if self._tasks.take_back(worker, gave.ticket):
            worker.stalled = True
            self._after_taking_back(worker)

    def on_took_back(self, worker: Worker, took: wire.TookBack) -> None:
        for ticket in reversed(took.tickets):
            self._tasks.take_back(worker, ticket)
            worker.stalled = True
        self._cancelling.interrupt(worker)
        if took.tickets and not worker.tasks and not worker.suspended:
            worker.ignored_s += self._clock.now - worker.progress_at
            if worker.ignored_s >= _START_TIMEOUT_S:
                self._workers.retire(worker, deadline=True)
        self._after_taking_back(worker)

    def _after_taking_back(self, worker: Worker) -> None:
        if worker.tasks:
            self._prefetcher.shrink_lease(worker)
        elif worker.actor is None:
            self._on_empty_line(worker)

    def on_blocked(self, worker: Worker, event: wire.Blocked) -> None:
        lease = worker.lease
        if lease is None or lease.sched_class.for_actor or lease.blocked == event.blocked:
            return
        if not event.blocked:
            self._leases.unblock(lease)
            return
        self._leases.block(lease)
        worker.stalled = True
        if len(worker.tasks) > 1:
            self._outbox.send(wire.HEAD, wire.TakeBack(worker.number))

    def note_stuck(self, worker: Worker, stuck: wire.Stuck) -> None:
        worker.stuck = stuck if stuck.id else None

    def _on_empty_line(self, worker: Worker) -> None:
        if worker.suspended:
            self._tasks.resume(worker)
            worker.stalled = True
            return
        lease = worker.lease
        # A GPU's memory is not free until the process that used it has gone.
        if lease is not None and not (worker.state is _LEAVING and lease.gpus):
            self._leases.release(lease)
            if worker.state is _BUSY and (lease := self._pools.offer(worker)):
                self._start(lease, worker)
