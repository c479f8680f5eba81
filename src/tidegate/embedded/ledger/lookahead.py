"""Queues short tasks on busy workers, and takes them back when that was the wrong bet."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tidegate.embedded import wire
from tidegate.embedded.ledger.model import Lease, NodeState, Shape, Task, Worker
from tidegate.embedded.ledger.scheduler import priority

if TYPE_CHECKING:
    from tidegate.embedded.ledger.core import Ledger

_HORIZON_S = 0.004
"""A worker is given about this much work beyond its running task."""
_MOST_AHEAD = 256
_CHECK_S = 0.005
_STALL_S = 0.03


class Lookahead:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._loaded: dict[int, Worker] = {}

    def feed(self, shape: Shape) -> None:
        """Share the front of the shape's queue among the workers that already run its tasks."""
        ledger, queue = self._ledger, shape.queue
        scheduler, send_to = ledger.scheduler, ledger.tasks.send_to
        share = -(-len(queue) // len(shape.hungry))
        for worker in list(shape.hungry.values()):
            lease = worker.lease
            assert lease is not None
            window = min(_MOST_AHEAD, int(_HORIZON_S / (worker.pace_s + 1e-9)))
            if window < 2 and worker.pace_s < _STALL_S / 2:
                window = 2  # One in line spares such a worker the wait for us between tasks.
            # Topping up only when half has run makes for few and large writes.
            if worker.stalled or 2 * len(worker.tasks) > window:
                del shape.hungry[worker.number]
                continue
            if not queue or not self._may_keep(lease):
                continue
            for _ in range(min(share, window - len(worker.tasks), len(queue))):
                task = scheduler.pop(shape)
                assert isinstance(task, Task)
                send_to(worker, task)
            if not self._loaded:
                ledger.timers.at(ledger.now + _CHECK_S, self._check)
            self._loaded[worker.number] = worker

    def _may_keep(self, lease: Lease) -> bool:
        """Say whether the lease may go on, rather than go to work that ranks higher."""
        shape, pool, scheduler = lease.shape, lease.pool, self._ledger.scheduler
        if lease.held is not shape.demand or lease.blocked or pool.owed:
            return False
        if pool.node.state is not NodeState.ALIVE or not scheduler.may_start(shape, pool, 1):
            return False
        if len(shape.domain.waiting) == 1 or not shape.demand:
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
            elif ledger.now - worker.progress_at >= _STALL_S or (
                not lease.shape.queue and ledger.scheduler.has_room(lease.shape)
            ):
                ledger.send(wire.HEAD, wire.TakeBack(worker.number))
        if self._loaded:
            ledger.timers.at(ledger.now + _CHECK_S, self._check)
