"""Puts short tasks in line on busy workers, and takes them back when that was the wrong bet.

Such a task comes from the queue, or else follows the task whose results are all that it waits for.
A worker hands those on by itself, so a chain does not wait for the head at each link.
"""

from __future__ import annotations

from operator import attrgetter

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.agenda import Agenda
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.model import Lease, SchedulingClass, Task, Worker
from tidegate.embedded.ledger.objects.inline import inline_bytes
from tidegate.embedded.ledger.objects.references import Objects, is_usable
from tidegate.embedded.ledger.scheduling.leases import Leases
from tidegate.embedded.ledger.scheduling.placement import Placer, may_start
from tidegate.embedded.ledger.scheduling.queues import Queues, priority
from tidegate.embedded.ledger.states import NodeState, WorkerState
from tidegate.embedded.ledger.work.tasks import Tasks
from tidegate.engine.specs import UNIT

_HORIZON_S = 0.004
"""A worker is given about this much work beyond its running task."""
_MAX_AHEAD = 256
_MAX_LINE_BYTES = 4 << 20
_LINES_SHARE_OF_STORE = 1 / 8
_CHECK_S = 0.005
_STALL_S = 0.03

_line_bytes = attrgetter("line_bytes")


class Prefetcher:
    def __init__(
        self,
        clock: Clock,
        outbox: Outbox,
        agenda: Agenda,
        objects: Objects,
        queues: Queues,
        leases: Leases,
        placer: Placer,
        tasks: Tasks,
    ) -> None:
        self._clock, self._outbox, self._agenda, self._objects = clock, outbox, agenda, objects
        self._queues, self._leases, self._placer, self._tasks = queues, leases, placer, tasks
        self._loaded: dict[int, Worker] = {}
        """The workers that may have tasks in line."""

    def feed(self, sched_class: SchedulingClass) -> None:
        """Share the front of the class's queue among the workers that already run its tasks."""
        queue, pop, send_to = sched_class.queue, self._queues.pop, self._tasks.send_to
        share = -(-len(queue) // len(sched_class.prefetch_targets))
        for worker in list(sched_class.prefetch_targets.values()):
            lease = worker.lease
            assert lease is not None
            room = _room(worker)
            if not room:
                self._leases.drop_prefetch_target(lease, worker)
                continue
            if not queue or (room_bytes := _room_bytes(worker)) <= 0 or not self._may_keep(lease):
                continue
            for _ in range(min(share, room, len(queue))):
                task = pop(sched_class)
                assert type(task) is Task
                send_to(worker, task)
                room_bytes -= task.line_bytes
                if room_bytes <= 0:
                    break
            worker.last_prefetched = worker.next_ticket - 1
            self._note_loaded(worker)

    def send_followers(self) -> None:
        """Call this once all queued work is placed. A follower goes ahead of none of it."""
        leading, tasks = self._agenda.leading, self._tasks
        for worker in list(leading):
            lease = worker.lease
            if lease is None or worker.state is not WorkerState.BUSY or not worker.tasks:
                continue
            sched_class, room = lease.sched_class, _room(worker)
            if not sched_class.may_prefetch or sched_class.placement.spread:
                continue
            if sched_class.domain.waiting or not room or not self._may_keep(lease):
                continue
            task, room_bytes = next(reversed(worker.tasks.values())), _room_bytes(worker)
            for _ in range(room):
                follower = _follower_of(task) if room_bytes > 0 else None
                if follower is None or tasks.class_of(follower) is not sched_class:
                    break
                task = follower
                self._objects.stop_awaiting(task)
                tasks.send_to(worker, task, follows=True)
                room_bytes -= task.line_bytes
                self._note_loaded(worker)
        leading.clear()

    def _may_keep(self, lease: Lease) -> bool:
        """Say whether the lease may go on, rather than go to work that ranks higher."""
        sched_class, pool = lease.sched_class, lease.pool
        if lease.held is not sched_class.demand or lease.blocked or pool.owed:
            return False
        if pool.node.state is not NodeState.ALIVE or not may_start(sched_class, pool, 1):
            return False
        if not _others_wait(sched_class) or not sched_class.demand:
            return True
        freed, rank = pool.resources.copy(), priority(sched_class)
        freed.give(lease.held, lease.gpus)
        return not any(
            priority(other) < rank
            and not pool.resources.fits(other.demand)
            and freed.fits(other.demand)
            and pool in self._placer.candidates(other)
            for other in sched_class.domain.waiting
        )

    # Taking back

    def _note_loaded(self, worker: Worker) -> None:
        if not self._loaded:
            self._clock.after(_CHECK_S, self._check)
        self._loaded[worker.number] = worker

    def _check(self) -> None:
        for worker in list(self._loaded.values()):
            lease = worker.lease
            if lease is None or len(worker.tasks) < 2:
                del self._loaded[worker.number]
            elif self._was_a_wrong_bet(worker, lease.sched_class):
                self._outbox.send(wire.HEAD, wire.TakeBack(worker.number))
        if self._loaded:
            self._clock.after(_CHECK_S, self._check)

    def _was_a_wrong_bet(self, worker: Worker, sched_class: SchedulingClass) -> bool:
        if self._clock.now - worker.progress_at >= _STALL_S:
            return True
        if _others_wait(sched_class) and (len(worker.tasks) - 1) * worker.pace_s >= _STALL_S:
            return True
        could_move = next(iter(worker.tasks)) < worker.last_prefetched
        return could_move and not sched_class.queue and self._placer.has_room(sched_class)


def _others_wait(sched_class: SchedulingClass) -> bool:
    return len(sched_class.domain.waiting) > bool(sched_class.queue)


def _room(worker: Worker) -> int:
    """Return how many tasks to add to a worker's line."""
    window = min(_MAX_AHEAD, int(_HORIZON_S / (worker.pace_s + 1e-9)))
    if window < 2 and worker.pace_s < _STALL_S / 2:
        window = 2  # One in line saves such a worker the wait for us between tasks.
    # Topping up only when half has run makes for few and large writes.
    return 0 if worker.stalled or 2 * len(worker.tasks) > window else window - len(worker.tasks)


def _room_bytes(worker: Worker) -> int:
    """Return how much more a worker's line may weigh. The task that reaches that is the last.

    Results count too, or quick tasks would fill the store before their consumers got a turn.
    """
    node = worker.node
    cpus = max(1, node.pool.resources.total.get("CPU", 0) // UNIT)
    share_bytes = int(node.config.store_bytes * _LINES_SHARE_OF_STORE / cpus)
    used_bytes: int = sum(map(_line_bytes, worker.tasks.values()))
    return min(_MAX_LINE_BYTES, share_bytes) - used_bytes


def _follower_of(task: Task) -> Task | None:
    """Return the first task that waits for `task`, if it waits for nothing else."""
    first = task.outputs.get(0)
    if first is None or not first.dependents or task.rerun:
        return None
    if not 0 < task.definition.spec.num_returns <= wire.MAX_HANDED_ON:
        return None
    follower = next(iter(first.dependents))
    if not isinstance(follower, Task) or follower.missing > len(task.outputs):
        return None
    values_bytes = 0
    for obj in follower.deps:
        if obj.producer is not task and not is_usable(obj):
            return None
        if obj.value is not None:
            values_bytes += inline_bytes(obj.value)
    # A value that is left out would look like one that is to be handed on.
    return follower if values_bytes <= wire.MAX_INLINE_ARGUMENTS_BYTES else None
