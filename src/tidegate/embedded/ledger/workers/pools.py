"""Matches leases with workers of their kind, and keeps each pool at the size that this needs."""

from __future__ import annotations

import msgspec

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.agenda import Agenda
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.base.history import History
from tidegate.embedded.ledger.members.nodes import Nodes
from tidegate.embedded.ledger.model import Lease, Node, Scope, Work, Worker, WorkerPool
from tidegate.embedded.ledger.scheduling.leases import Leases
from tidegate.embedded.ledger.scheduling.queues import Queues
from tidegate.embedded.ledger.states import NodeState, WorkerState
from tidegate.embedded.ledger.workers.processes import Workers

_STARTING, _IDLE, _BUSY, _LEAVING = WorkerState
_ALIVE = NodeState.ALIVE

_MAX_STARTING = 8
_MAX_FAILED_STARTS = 3
_MAX_IDLE_LIFE_S = 64.0
_SPARE_ACTOR_LIFE_S = 2.0
_IN_A_ROW_S = 0.1

_decode_kind = msgspec.msgpack.Decoder(wire.WorkerKind).decode


class WorkerPools:
    def __init__(
        self,
        max_workers: int,
        clock: Clock,
        agenda: Agenda,
        history: History,
        nodes: Nodes,
        queues: Queues,
        leases: Leases,
        workers: Workers,
    ) -> None:
        self._max_workers = max_workers
        self._clock, self._agenda, self._history = clock, agenda, history
        self._nodes, self._queues, self._leases, self._workers = nodes, queues, leases, workers
        self._quiet_until = 0.0

    # Matching

    def assign_worker(self, lease: Lease) -> Worker | None:
        """Return an idle worker for a lease. With none, the lease waits for an `offer`."""
        node, sched_class = lease.pool.node, lease.sched_class
        key = lease.worker_kind
        if lease.gpus:
            devices = tuple(node.config.gpu_devices[index] for index, _ in lease.gpus)
            key = wire.encode(msgspec.structs.replace(_decode_kind(key), gpu_devices=devices))
        pool = node.worker_pools.get(key) or _new_pool(node, sched_class.scope, key)
        if pool.idle:
            worker = pool.idle.popitem()[1]  # The last used, so that others age.
            worker.state = _BUSY
            return worker
        lease.waits_in = pool
        pool.unassigned[lease] = node.short_pools[pool] = None
        sched_class.unassigned += 1
        self.grow(node)
        return None

    def offer(self, worker: Worker) -> Lease | None:
        """Return the lease that has waited longest for this free worker, or let it idle."""
        pool, node = worker.worker_pool, worker.node
        if pool.unassigned:
            lease = next(iter(pool.unassigned))
            self._stop_waiting(lease)
            worker.state = _BUSY
            return lease
        if node.short_of_memory or node.state is not _ALIVE:
            self._workers.retire(worker)
        else:
            worker.state, worker.idle_since = _IDLE, self._clock.now
            pool.idle[worker.number] = worker
            if worker.is_unused:
                pool.idle.move_to_end(worker.number, last=False)
            if pool.size > node.cpus or len(node.worker_pools) > 1 or pool.kind.for_actor:
                self._clock.after(_SPARE_ACTOR_LIFE_S, self._shrink)
        return None

    def withdraw(self, work: Work) -> None:
        """Take work that has no worker yet out of its queue, or give up its lease."""
        lease = work.lease
        if lease is None:
            self._queues.remove(work)
        else:
            self._stop_waiting(lease)
            self._leases.release(lease)

    def _stop_waiting(self, lease: Lease) -> None:
        pool, lease.waits_in = lease.waits_in, None
        assert pool is not None
        del pool.unassigned[lease]
        lease.sched_class.unassigned -= 1
        self._agenda.woken[lease.sched_class] = None
        if not pool.unassigned:
            del pool.node.short_pools[pool]
            _drop_if_empty(pool)

    # Growing

    def prestart(self, scope: Scope, node: Node) -> None:
        """Start the workers that a new job's first plain tasks will want."""
        key = wire.encode(wire.WorkerKind(scope.number, scope.config.runtime_env, 1, None, False))
        for _ in range(min(node.cpus, _MAX_STARTING // 2)):
            self._workers.spawn(node.worker_pools.get(key) or _new_pool(node, scope, key))

    def expect_another_actor(self, pool: WorkerPool) -> None:
        """Where actors start one after another, have a process ready for the next."""
        node, now = pool.node, self._clock.now
        in_a_row, node.last_actor_at = now - node.last_actor_at < _IN_A_ROW_S, now
        if not in_a_row or pool.idle or pool.starting or pool.kind.gpu_devices:
            return
        if not node.short_of_memory and 2 * len(self._workers.all) < self._max_workers:
            self._workers.spawn(pool)

    def grow(self, node: Node) -> None:
        """Start workers for the leases that wait, as fast as the machine can bear."""
        for pool in list(node.short_pools):
            while pool.starting < len(pool.unassigned) and node.starting < _MAX_STARTING:
                if len(self._workers.all) >= self._max_workers:
                    self._make_way(pool)
                    return
                allowed_at = node.last_spawn_at + _spawn_gap_s(pool)
                if allowed_at > self._clock.now:
                    self._grow_at(allowed_at, node)
                    break
                if not pool.kind.for_actor:
                    self._keep_spares_longer(node)
                self._workers.spawn(pool)
                node.short_pools.move_to_end(pool)

    def _grow_at(self, when: float, node: Node) -> None:
        self._clock.at(when, lambda: self.grow(node), ("grow", node.number))

    def _make_way(self, pool: WorkerPool) -> None:
        """There are no descriptors for another worker. Wait for one to go, and say so."""
        now = self._clock.now
        for node in self._nodes.schedulable:
            self._workers.retire_idle(node)
        self._grow_at(now + 0.1, pool.node)
        if now >= self._quiet_until:
            self._quiet_until = now + 60
            self._history.warn(
                pool.scope,
                f"Work waits for a worker: {len(self._workers.all)} are all that the limit on open "
                "files allows. Raise the hard limit (`ulimit -Hn`), or use fewer actors.",
            )

    # Shrinking

    def _shrink(self) -> None:
        """Keep as many idle task workers on a node as it has CPUs; let older ones go."""
        for node in self._nodes.schedulable:
            idle = [worker for pool in node.worker_pools.values() for worker in pool.idle.values()]
            idle.sort(key=lambda w: (w.worker_pool.kind.for_actor, w.is_unused, -w.idle_since))
            for rank, worker in enumerate(idle):
                if rank < node.cpus and not worker.worker_pool.kind.for_actor:
                    continue
                for_actor = worker.worker_pool.kind.for_actor
                life_s = _SPARE_ACTOR_LIFE_S if for_actor else node.idle_life_s
                if worker.idle_since + life_s > self._clock.now:
                    self._clock.at(worker.idle_since + life_s + 0.5, self._shrink)
                    continue
                self._workers.retire(worker)
                if not for_actor:
                    node.last_shrink_at = self._clock.now

    def _keep_spares_longer(self, node: Node) -> None:
        """A worker is needed soon after one was let go, so outlast such a pause from now on."""
        pause_s = self._clock.now - node.last_shrink_at + node.idle_life_s
        if pause_s < _MAX_IDLE_LIFE_S:
            node.idle_life_s, node.last_shrink_at = min(2 * pause_s, _MAX_IDLE_LIFE_S), -1e9

    def note_failed_start(self, pool: WorkerPool) -> Work | None:
        """Return work to give up on, if the pool's workers keep dying before they attach."""
        pool.failed_starts += 1
        if pool.failed_starts >= _MAX_FAILED_STARTS and pool.unassigned:
            return next(iter(pool.unassigned)).work
        return None

    def remove(self, ended: Worker) -> None:
        pool, node = ended.worker_pool, ended.node
        pool.size -= 1
        node.task_workers -= not pool.kind.for_actor
        _drop_if_empty(pool)
        if node.state is not NodeState.DEAD:
            self.grow(node)
            self._nodes.note_use(node)


def _new_pool(node: Node, scope: Scope, key: bytes) -> WorkerPool:
    pool = node.worker_pools[key] = WorkerPool(key, _decode_kind(key), scope, node)
    return pool


def _drop_if_empty(pool: WorkerPool) -> None:
    if not pool.size and not pool.unassigned:
        del pool.node.worker_pools[pool.key]


def _spawn_gap_s(pool: WorkerPool) -> float:
    """Beyond two task workers a CPU, each new one waits longer than the last, up to 0.1 s."""
    if pool.kind.for_actor:
        return 0.0
    node = pool.node
    extra = node.task_workers - node.blocked_tasks - max(4, 2 * node.cpus)
    return min(0.1, max(0, extra) * 0.004 + node.blocked_tasks * 0.0001)
