"""Queues short tasks on busy workers, and takes them back when that was the wrong bet.

Such a task comes from the queue, or else follows the task whose results are all that it waits for.
A worker hands those on by itself, so a chain does not wait for the head at each link.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tidegate.embedded import wire
from tidegate.embedded.ledger.model import Lease, NodeState, Shape, Task, Worker, WorkerState
from tidegate.embedded.ledger.scheduler import priority
from tidegate.embedded.ledger.tasks import is_usable

if TYPE_CHECKING:
    from tidegate.embedded.ledger.core import Ledger

_HORIZON_S = 0.004
"""A worker is given about this much work beyond its running task."""
_MAX_AHEAD = 256
_CHECK_S = 0.005
_STALL_S = 0.03


class Lookahead:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._loaded: dict[int, Worker] = {}
        self.leading: dict[Worker, None] = {}
        """Workers whose last task another may follow."""

    def feed(self, shape: Shape) -> None:
        """Share the front of the shape's queue among the workers that already run its tasks."""
        ledger, queue = self._ledger, shape.queue
        scheduler, send_to = ledger.scheduler, ledger.tasks.send_to
        share = -(-len(queue) // len(shape.hungry))
        for worker in list(shape.hungry.values()):
            lease = worker.lease
            assert lease is not None
            room = _room(worker)
            if not room:
                del shape.hungry[worker.number]
                continue
            if not queue or not self._may_keep(lease):
                continue
            for _ in range(min(share, room, len(queue))):
                task = scheduler.pop(shape)
                assert isinstance(task, Task)
                send_to(worker, task)
            worker.last_fed = worker.next_ticket - 1
            self._watch(worker)

    def send_followers(self) -> None:
        """Call this once all queued work is placed. A follower goes ahead of none of it."""
        ledger = self._ledger
        for worker in list(self.leading):
            lease = worker.lease
            if lease is None or worker.state is not WorkerState.BUSY or not worker.tasks:
                continue
            shape, room = lease.shape, _room(worker)
            if not shape.may_queue_ahead or shape.placement.spread or shape.domain.waiting:
                continue
            task = next(reversed(worker.tasks.values()))
            for _ in range(room if room and self._may_keep(lease) else 0):
                follower = _follower_of(task)
                if follower is None or ledger.tasks.shape_of(follower) is not shape:
                    break
                task = follower
                ledger.objects.stop_awaiting(task)
                ledger.tasks.send_to(worker, task, follows=True)
                self._watch(worker)
        self.leading.clear()

    def _watch(self, worker: Worker) -> None:
        if not self._loaded:
            self._ledger.timers.at(self._ledger.now + _CHECK_S, self._check)
        self._loaded[worker.number] = worker

    def _may_keep(self, lease: Lease) -> bool:
        """Say whether the lease may go on, rather than go to work that ranks higher."""
        shape, pool, scheduler = lease.shape, lease.pool, self._ledger.scheduler
        if lease.held is not shape.demand or lease.blocked or pool.owed:
            return False
        if pool.node.state is not NodeState.ALIVE or not scheduler.may_start(shape, pool, 1):
            return False
        if not _others_wait(shape) or not shape.demand:
            return True
        freed, rank = pool.resources.copy(), priority(shape)
        freed.give(lease.held, lease.gpus)
        return not any(
            priority(other) < rank
            and not pool.resources.fits(other.demand)
            and freed.fits(other.demand)
            and pool in scheduler.candidates(other)
            for other in shape.domain.waiting
        )

    def _check(self) -> None:
        ledger = self._ledger
        for worker in list(self._loaded.values()):
            lease = worker.lease
            if lease is None or len(worker.tasks) < 2:
                del self._loaded[worker.number]
            elif self._was_a_wrong_bet(worker, lease.shape):
                ledger.send(wire.HEAD, wire.TakeBack(worker.number))
        if self._loaded:
            ledger.timers.at(ledger.now + _CHECK_S, self._check)

    def _was_a_wrong_bet(self, worker: Worker, shape: Shape) -> bool:
        if self._ledger.now - worker.progress_at >= _STALL_S:
            return True
        if _others_wait(shape) and (len(worker.tasks) - 1) * worker.pace_s >= _STALL_S:
            return True
        could_move = next(iter(worker.tasks)) < worker.last_fed
        return could_move and not shape.queue and self._ledger.scheduler.has_room(shape)


def _others_wait(shape: Shape) -> bool:
    return len(shape.domain.waiting) > bool(shape.queue)


def _room(worker: Worker) -> int:
    """Return how many tasks to add to a worker's line."""
    window = min(_MAX_AHEAD, int(_HORIZON_S / (worker.pace_s + 1e-9)))
    if window < 2 and worker.pace_s < _STALL_S / 2:
        window = 2  # One in line spares such a worker the wait for us between tasks.
    # Topping up only when half has run makes for few and large writes.
    return 0 if worker.stalled or 2 * len(worker.tasks) > window else window - len(worker.tasks)


def _follower_of(task: Task) -> Task | None:
    """Return the first task that waits for `task`, if it waits for nothing else."""
    first = task.outputs.get(0)
    if first is None or not first.dependents or task.rerun:
        return None
    if not 0 < task.template.spec.num_returns <= wire.MAX_HANDED_ON:
        return None
    follower = next(iter(first.dependents))
    if not isinstance(follower, Task) or follower.missing > len(task.outputs):
        return None
    for obj in follower.deps:
        if obj.producer is not task and not is_usable(obj):
            return None
    return follower
