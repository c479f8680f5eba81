"""Takes resources from pools as leases, lends a waiting task's CPU out, and gives them back."""

from __future__ import annotations

from tidegate.embedded.ledger.members.nodes import Nodes
from tidegate.embedded.ledger.model import (
    Domain,
    Lease,
    ResourcePool,
    SchedulingClass,
    Work,
    Worker,
)
from tidegate.embedded.ledger.resources import memory_of, with_memory
from tidegate.embedded.ledger.scheduling.queues import Queues


class Leases:
    def __init__(self, nodes: Nodes, queues: Queues) -> None:
        self._nodes, self._queues = nodes, queues

    def grant(self, work: Work, sched_class: SchedulingClass, pool: ResourcePool) -> Lease:
        node, demand, gpus = pool.node, work.demand, pool.resources.take(work.demand)
        lease = work.lease = Lease(sched_class, pool, gpus, work.worker_kind, demand, demand, work)
        pool.leases[lease] = node.leases[lease] = None
        if not sched_class.for_actor:
            node.active_tasks += 1
            if sched_class.max_colocated_tasks:
                node.colocation_limits[lease] = sched_class.max_colocated_tasks
        return lease

    def bind(self, lease: Lease, worker: Worker) -> Work:
        """Give a lease its worker, and return the work that waited for that."""
        work = lease.work
        assert work is not None
        lease.worker, worker.lease = worker, lease
        lease.work = work.lease = None
        if lease.sched_class.may_prefetch:
            lease.sched_class.prefetch_targets[worker.number] = worker
        return work

    def release(self, lease: Lease) -> None:
        pool, sched_class, worker = lease.pool, lease.sched_class, lease.worker
        node = pool.node
        del pool.leases[lease], node.leases[lease]
        if worker is not None:
            sched_class.prefetch_targets.pop(worker.number, None)
            worker.lease = None
        elif lease.work is not None:
            lease.work.lease = None
        if lease.blocked:
            node.blocked_tasks -= 1
        elif not sched_class.for_actor:
            node.active_tasks -= 1
            if lease.held is not lease.demand:
                pool.owed.remove(lease)
        pool.resources.give(lease.held, lease.gpus)
        self.offer_room(pool, sched_class.domain)
        if sched_class.for_actor and sched_class.scope.max_alike:
            self._queues.wake_node(node)  # Its like wait in groups of their own.
        if sched_class.max_colocated_tasks:
            node.colocation_limits.pop(lease, None)
        if not node.leases:
            self._nodes.note_idle(node)

    def resize(self, lease: Lease, size_bytes: int) -> None:
        """Change how much memory a lease has. The caller has seen that there is that much."""
        more_bytes, is_whole = size_bytes - memory_of(lease.demand), lease.held is lease.demand
        lease.demand = with_memory(lease.demand, size_bytes)
        lease.held = lease.demand if is_whole else with_memory(lease.held, size_bytes)
        lease.pool.resources.take((("memory", more_bytes),))
        if more_bytes < 0:
            self.offer_room(lease.pool, lease.sched_class.domain)

    def release_early(self, dying: Worker) -> None:
        """Free a dying worker's resources now, unless they are memory, which it still has."""
        lease = dying.lease
        if lease is not None and not lease.gpus and "memory" not in dict(lease.held):
            self.release(lease)

    def offer_room(self, pool: ResourcePool, domain: Domain) -> None:
        """Call this when a pool has been given resources back."""
        node = pool.node
        if pool.owed:
            self._repay(pool)
        if node.short_of_memory or node.colocation_limits:
            self._queues.wake_node(node)
        else:
            self._queues.wake(domain)

    # Which workers may be sent more

    def add_prefetch_target(self, lease: Lease, worker: Worker) -> None:
        lease.sched_class.prefetch_targets[worker.number] = worker

    def drop_prefetch_target(self, lease: Lease, worker: Worker) -> None:
        lease.sched_class.prefetch_targets.pop(worker.number, None)

    # A task that waits lends its CPU out, and goes on without it if it must.

    def block(self, lease: Lease) -> None:
        pool, demand, node = lease.pool, lease.demand, lease.pool.node
        lease.blocked = True
        node.blocked_tasks += 1
        node.active_tasks -= 1
        if lease.held is not demand:
            pool.owed.remove(lease)
        elif cpu := tuple(item for item in demand if item[0] == "CPU"):
            lease.held = tuple(item for item in demand if item[0] != "CPU")
            pool.resources.give(cpu)
        self.offer_room(pool, lease.sched_class.domain)

    def unblock(self, lease: Lease) -> None:
        pool, node = lease.pool, lease.pool.node
        lease.blocked = False
        node.blocked_tasks -= 1
        node.active_tasks += 1
        if lease.held is not lease.demand:
            pool.owed.append(lease)
            self._repay(pool)

    def _repay(self, pool: ResourcePool) -> None:
        for lease in list(pool.owed):
            cpu = tuple(item for item in lease.demand if item[0] == "CPU")
            if pool.resources.fits(cpu):
                pool.resources.take(cpu)
                lease.held = lease.demand
                pool.owed.remove(lease)
