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
from tidegate.embedded.ledger.model import Lease, SchedulingClass, Task, Work, Worker
from tidegate.embedded.ledger.objects.inline import inline_bytes
from tidegate.embedded.ledger.objects.references import Objects, is_usable
from tidegate.embedded.ledger.resources import memory_of, with_memory
from tidegate.embedded.ledger.scheduling.leases import Leases
from tidegate.embedded.ledger.scheduling.memory import is_heavy
from tidegate.embedded.ledger.scheduling.placement import Placer, first_fitting, may_start
from tidegate.embedded.ledger.scheduling.queues import Queues, first_of, own_priority, priority
from tidegate.embedded.ledger.states import NodeState, WorkerState
from tidegate.embedded.ledger.work.tasks import Tasks
from tidegate.engine.specs import Demand

_HORIZON_S = 0.029
"""A worker is given about this much work beyond its running task."""
_MAX_AHEAD = 1024
_MAX_LINE_BYTES = 4 << 20
_LINES_SHARE_OF_STORE = 1 / 8
_CHECK_S = 0.01
_STALL_S = 0.03

_line_bytes, _demand = attrgetter("line_bytes"), attrgetter("demand")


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
            if not queue or (room_bytes := _room_bytes(worker)) <= 0:
                continue
            if not self._may_keep(lease, first_of(sched_class)):
                continue
            is_mixed, first_ticket = sched_class.sizes is not None, worker.next_ticket
            for _ in range(min(share, room, len(queue))):
                task = next(iter(queue.values()))
                assert type(task) is Task
                if task.definition.code.footprint is not None and is_heavy(task, worker.node):
                    break  # Whether it fits is known only when its turn comes.
                if is_mixed and not self._stretch_lease(lease, task):
                    break
                pop(sched_class)
                send_to(worker, task)
                room_bytes -= task.line_bytes
                if room_bytes <= 0:
                    break
            if worker.next_ticket > first_ticket:
                worker.last_prefetched = worker.next_ticket - 1
                self._note_loaded(worker)

    def send_followers(self) -> None:
        """Call this once all queued work is placed. A follower goes ahead of none of it."""
        for worker in self._agenda.leading:
            lease = worker.lease
            if lease is None or worker.state is not WorkerState.BUSY or not worker.tasks:
                continue
            sched_class = lease.sched_class
            if sched_class.may_prefetch and not sched_class.placement.spread:
                self._send_chain(worker, lease)
        self._agenda.leading.clear()

    def _send_chain(self, worker: Worker, lease: Lease) -> None:
        sched_class, room = lease.sched_class, _room(worker)
        task = next(reversed(worker.tasks.values()))
        if sched_class.domain.waiting or not room or not self._may_keep(lease, task):
            return
        tasks, room_bytes, first_ticket = self._tasks, _room_bytes(worker), worker.next_ticket
        for _ in range(room):
            follower = _follower_of(task) if room_bytes > 0 else None
            # With nothing in any queue, its generation makes no difference.
            if not follower or tasks.class_of(follower, sched_class.generation) is not sched_class:
                break
            if follower.definition.code.footprint is not None and is_heavy(follower, worker.node):
                break
            if sched_class.sizes is not None and not self._stretch_lease(lease, follower):
                break
            task = follower
            self._objects.stop_awaiting(task)
            tasks.send_to(worker, task, follows=True)
            room_bytes -= task.line_bytes
        if worker.next_ticket > first_ticket:
            self._note_loaded(worker)

    def _may_keep(self, lease: Lease, next_task: Work) -> bool:
        """Say whether the lease may go on, rather than go to work that ranks higher."""
        sched_class, pool = lease.sched_class, lease.pool
        if lease.held is not lease.demand or lease.blocked or pool.owed:
            return False
        if pool.node.state is not NodeState.ALIVE or not may_start(next_task, sched_class, pool, 1):
            return False
        if not _others_wait(sched_class) or not lease.demand:
            return True
        freed, rank = pool.resources.copy(), priority(sched_class)
        freed.give(lease.held, lease.gpus)
        for other in sched_class.domain.waiting:
            rival = first_fitting(other, [freed]) if priority(other) < rank else None
            if rival is None or priority(other, rival) > rank or pool.resources.fits(rival.demand):
                continue
            if pool in self._placer.candidates(other):
                return False
        return True

    # The tasks in one line may differ in their memory. Its lease has that of the largest.

    def _stretch_lease(self, lease: Lease, task: Work) -> bool:
        """Have a lease cover one more task of its mixed class, and say whether it could."""
        if task.worker_kind != lease.worker_kind:
            return False
        if task.demand == lease.demand:
            return True
        size_bytes = memory_of(task.demand)
        if task.demand != with_memory(lease.demand, size_bytes):
            return False
        more_bytes = size_bytes - memory_of(lease.demand)
        if more_bytes > lease.pool.resources.free["memory"]:
            return False
        if more_bytes > 0:
            self._leases.resize(lease, size_bytes)
        return True

    def shrink_lease(self, worker: Worker, gone: Demand | None = None) -> None:
        """Call this when tasks have left a line. If just one, `gone` is its demand."""
        lease, line = worker.lease, worker.tasks.values()
        if lease is None or gone not in (None, lease.demand):
            return
        if next(reversed(line)).demand != lease.demand:  # Or else we can save the search.
            largest = max(map(_demand, line))
            if largest != lease.demand:
                self._leases.resize(lease, memory_of(largest))

    # Taking back

    def make_way(self, urgent: SchedulingClass) -> None:
        """Take back the lines that stand between a class's first work and its room."""
        work, pools = first_of(urgent), self._placer.candidates(urgent)
        for worker in self._loaded.values() if own_priority(work) > 0 else ():
            lease = worker.lease
            if lease is not None and len(worker.tasks) > 1 and lease.pool in pools:
                freed = lease.pool.resources.copy()
                freed.give(lease.held, lease.gpus)
                if freed.fits(work.demand) and not lease.pool.resources.fits(work.demand):
                    self._outbox.send(wire.HEAD, wire.TakeBack(worker.number))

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
        if sched_class.queue or next(iter(worker.tasks)) >= worker.last_prefetched:
            return False
        _, next_in_line, *_ = worker.tasks.values()
        return self._placer.has_room(next_in_line, sched_class)


def _others_wait(sched_class: SchedulingClass) -> bool:
    return len(sched_class.domain.waiting) > bool(sched_class.queue)


def _room(worker: Worker) -> int:
    """Return how many tasks to add to a worker's line."""
    if worker.suspended:
        return 0
    window = min(_MAX_AHEAD, int(_HORIZON_S / (worker.pace_s + 1e-9)))
    if window < 2 and worker.pace_s < _STALL_S / 2:
        window = 2  # One in line saves such a worker the wait for us between tasks.
    # Topping up only when half has run makes for few and large writes.
    return 0 if worker.stalled or 2 * len(worker.tasks) > window else window - len(worker.tasks)


def _room_bytes(worker: Worker) -> int:
    """Return how much more a worker's line may weigh. The task that reaches that is the last.

    Stored values count too, or the store would fill while their consumers stood in line.
    """
    node = worker.node
    share_bytes = int(node.config.store_bytes * _LINES_SHARE_OF_STORE / (node.cpus or 1))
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
