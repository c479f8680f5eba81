"""Gives resources to waiting work, as leases, and takes them back."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tidegate.embedded import wire
from tidegate.embedded.ledger.model import (
    Actor,
    ActorState,
    Domain,
    GroupState,
    Lease,
    Node,
    NodeState,
    Pool,
    Scope,
    Shape,
    Task,
    Worker,
)
from tidegate.embedded.ledger.pool import describe, matches
from tidegate.engine.specs import UNIT, ActorSpec, Placement, TaskSpec

if TYPE_CHECKING:
    from tidegate.embedded.ledger.core import Ledger

_ANYWHERE = Placement()
_MAX_UNSTAFFED = 8
"""Leases of one shape that may wait for workers. It keeps work that takes nothing in the queue."""


def priority(shape: Shape) -> tuple[int, int]:
    """Children go before their parents' siblings, so few parents wait at once; then by age."""
    return -shape.depth, next(iter(shape.queue.values())).order


class Scheduler:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._shapes: weakref.WeakValueDictionary[object, Shape] = weakref.WeakValueDictionary()
        self.general = Domain()
        self.busy_domains: dict[Domain, None] = {}
        self.changed: dict[Shape, None] = {}
        """The shapes that something has happened to since they were last found not to fit."""
        self._turn = 0

    def shape_for(
        self, scope: Scope, spec: TaskSpec | ActorSpec, depth: int, near: int, crowd: int
    ) -> Shape:
        ledger, needs = self._ledger, spec.needs
        for_actor = isinstance(spec, ActorSpec)
        wants_cpu_node = isinstance(spec, ActorSpec) and spec.wants_cpu_node
        may_queue_ahead = isinstance(spec, TaskSpec) and not spec.max_calls
        key = scope.number, needs, for_actor, wants_cpu_node, may_queue_ahead, depth, near, crowd
        shape = self._shapes.get(key)
        if shape is None:
            placement = needs.placement or _ANYWHERE
            group = ledger.groups.live.get(wire.from_hex(ledger.cluster, placement.group_id or ""))
            threads = max(1, dict(needs.demand).get("CPU", 0) // UNIT)
            runtime_env = needs.runtime_env.under(scope.config.runtime_env)
            kind = wire.WorkerKind(
                scope.number, runtime_env, threads, needs.max_memory_bytes, for_actor
            )
            node_id = placement.node_id
            shape = self._shapes[key] = Shape(
                scope=scope,
                demand=needs.demand,
                placement=placement,
                kind=wire.encode(kind),
                for_actor=for_actor,
                domain=self.general if group is None else group.domain,
                group=group,
                affinity=None if node_id is None else wire.from_hex(ledger.cluster, node_id),
                depth=depth,
                near=near,
                crowd=crowd,
                wants_cpu_node=wants_cpu_node,
                may_queue_ahead=may_queue_ahead,
            )
        return shape

    # Queues

    def enqueue(self, work: Task | Actor, shape: Shape, first: bool = False) -> None:
        work.shape = shape
        queue = shape.queue
        if not queue:
            shape.stuck_since = self._ledger.now
            shape.domain.waiting[shape] = None
        queue[work.id] = work
        if first:
            queue.move_to_end(work.id, last=False)
        self.changed[shape] = None

    def withdraw(self, work: Task | Actor) -> None:
        """Take work that has no worker yet out of its queue, or give up its lease."""
        if work.lease is not None:
            self._ledger.workers.stop_staffing(work.lease)
            self.release(work.lease)
            work.lease = None
        elif work.shape is not None and work.shape.queue.pop(work.id, None) is not None:
            self._note_progress(work.shape)

    def pop(self, shape: Shape) -> Task | Actor:
        work = shape.queue.popitem(last=False)[1]
        shape.stuck_since = self._ledger.now
        if not shape.queue or shape.domain.reserved:
            self._note_progress(shape)
        return work

    def wake(self, domain: Domain) -> None:
        """Have everything that waits in `domain` tried again."""
        if domain.waiting:
            self.changed.update(domain.waiting)
        if domain is self.general and self._ledger.groups.pending:
            self._ledger.groups.changed = True

    def wake_node(self, node: Node) -> None:
        """Have everything tried again that could run on `node`."""
        self.wake(self.general)
        for pool in node.bundles:
            assert pool.group is not None
            self.wake(pool.group.domain)

    def wake_all(self) -> None:
        for domain in (self.general, *self.busy_domains):
            self.wake(domain)

    def _note_progress(self, shape: Shape) -> None:
        domain = shape.domain
        if not shape.queue:
            del domain.waiting[shape]
        if domain.reserved_for is shape:
            self._ledger.fairness.end_reservation(domain)

    # Placing

    def place(self) -> None:
        ledger = self._ledger
        if ledger.groups.changed:
            ledger.groups.place()
        shapes = [shape for shape in self.changed if shape.queue]
        self.changed = {}
        if len(shapes) > 1:
            shapes.sort(key=priority)
        for shape in shapes:
            if shape.placement is not _ANYWHERE or shape.scope.ended:
                self._refuse_if_hopeless(shape)
            while shape.queue and shape.unstaffed < _MAX_UNSTAFFED:
                pool = self._choose(shape)
                if pool is None:
                    break
                self._grant(shape, pool)
            if shape.queue and shape.hungry:
                ledger.lookahead.feed(shape)
            if shape.queue:
                self.busy_domains[shape.domain] = None
                ledger.fairness.keep_watch()

    def candidates(self, shape: Shape) -> Iterable[Pool]:
        """Return the pools that the shape's placement allows, whatever they have."""
        ledger, placement = self._ledger, shape.placement
        if shape.group is not None:
            pools = shape.group.pools
            if placement.bundle_index >= 0:
                pools = pools[placement.bundle_index : placement.bundle_index + 1]
            return [pool for pool in pools if pool and pool.node.state is NodeState.ALIVE]
        nodes: Iterable[Node] = ledger.nodes.schedulable
        if shape.affinity is not None and (chosen := self._affine_node(shape)) is not None:
            nodes = [chosen] if chosen.state is NodeState.ALIVE else []
        return [
            node.pool for node in nodes if allows(shape, node.labels, node.pool.resources.total)
        ]

    def has_room(self, shape: Shape) -> bool:
        return any(self._admits(shape, pool) for pool in self.candidates(shape))

    def _choose(self, shape: Shape) -> Pool | None:
        if shape.placement is _ANYWHERE and not shape.wants_cpu_node:
            nodes = self._ledger.nodes
            near = nodes.living.get(shape.near)
            if near is not None and near.state is NodeState.ALIVE:
                # Work that takes nothing fits everywhere, and must not pile up in one place.
                uncrowded = shape.demand or not near.short_crews
                if uncrowded and self._admits(shape, near.pool):
                    return near.pool
                if len(nodes.living) == 1 and uncrowded:
                    return None
        pools = [pool for pool in self.candidates(shape) if self._admits(shape, pool)]
        if len(pools) < 2:
            return pools[0] if pools else None
        if shape.placement.spread or shape.group is not None or not shape.demand:
            self._turn += 1
            start = self._turn % len(pools)
            return min(pools[start:] + pools[:start], key=lambda pool: len(pool.leases))
        # Otherwise the oldest node, which leaves the newest idle for the autoscaler to remove.
        wants_gpu = any(name == "GPU" for name, _ in shape.demand)
        return min(
            pools,
            key=lambda pool: (
                pool.node.number != shape.near,
                not wants_gpu and "GPU" in pool.resources.total,
            ),
        )

    def _admits(self, shape: Shape, pool: Pool) -> bool:
        return pool.resources.fits(shape.demand) and self.may_start(shape, pool, 0)

    def may_start(self, shape: Shape, pool: Pool, own_tasks: int) -> bool:
        """Say whether memory and fairness let the shape start more, with `own_tasks` in place."""
        node, domain = pool.node, shape.domain
        if node.short_of_memory or node.crowd_limits or shape.crowd:
            others = node.active_tasks - own_tasks
            limits = [*node.crowd_limits.values(), shape.crowd or others + 1]
            if others and (node.short_of_memory or others >= min(limits)):
                return False
        if domain.reserved and domain.reserved_for is not shape and pool in domain.reserved:
            return domain.reserved[pool].isdisjoint(name for name, _ in shape.demand)
        return True

    def is_tied_to_a_node(self, shape: Shape) -> bool:
        if shape.affinity is None:
            return False
        return not shape.placement.soft or self._affine_node(shape) is not None

    def _affine_node(self, shape: Shape) -> Node | None:
        node = self._ledger.nodes.living.get(shape.affinity or 0)
        if node is None or not node.pool.resources.could_fit(shape.demand):
            return None
        return None if node.state is NodeState.DRAINING and shape.placement.soft else node

    def _refuse_if_hopeless(self, shape: Shape) -> None:
        placement, group = shape.placement, shape.group
        who = "Actor" if shape.for_actor else "Task"
        kind, needs = f"{who}UnschedulableError", describe(shape.demand)
        if shape.scope.ended:
            kind, why = "OwnerDiedError", "its job has ended"
        elif placement.group_id is not None:
            index = placement.bundle_index
            if group is None or group.state is GroupState.REMOVED:
                kind, why = f"{who}PlacementGroupRemoved", "its placement group was removed"
            elif any(
                all(dict(bundle).get(name, 0) >= amount for name, amount in shape.demand)
                for bundle in (group.spec.bundles[index : index + 1] or group.spec.bundles)
            ):
                return
            else:
                why = f"it needs {needs}, more than its bundle holds"
        elif shape.affinity is None or placement.soft or self._affine_node(shape):
            return
        else:
            why = f"it needs {needs} on node {placement.node_id}, which is gone or has less"
        failure = wire.Failure(kind, f"The {who.lower()} cannot run: {why}.")
        while shape.queue:
            self.refuse(next(iter(shape.queue.values())), failure)

    def refuse(self, work: Task | Actor, failure: wire.Failure) -> None:
        if isinstance(work, Task):
            self._ledger.tasks.fail(work, failure)
        else:
            self._ledger.actors.end(work, failure)

    # Leases

    def _grant(self, shape: Shape, pool: Pool) -> None:
        work, node = self.pop(shape), pool.node
        if isinstance(work, Actor) and any(obj.value is None for obj in work.deps):
            # An actor lends nothing out, and making its lost argument again may take what it holds.
            work.state = ActorState.WAITING
            self._ledger.objects.await_arguments(work)
            return
        lease = Lease(shape, pool, shape.demand, pool.resources.take(shape.demand), work)
        work.lease = lease
        pool.leases[lease] = node.leases[lease] = None
        if not shape.for_actor:
            node.active_tasks += 1
            if shape.crowd:
                node.crowd_limits[lease] = shape.crowd
        self._ledger.workers.staff(lease)

    def release(self, lease: Lease) -> None:
        pool, shape = lease.pool, lease.shape
        node = pool.node
        del pool.leases[lease], node.leases[lease]
        if lease.worker is not None:
            shape.hungry.pop(lease.worker.number, None)
            lease.worker.lease = None
        if lease.blocked:
            node.blocked_tasks -= 1
        elif not shape.for_actor:
            node.active_tasks -= 1
            if lease.held is not shape.demand:
                pool.owed.remove(lease)
        pool.resources.give(lease.held, lease.gpus)
        self.after_giving(pool, shape.domain)
        if shape.crowd:
            node.crowd_limits.pop(lease, None)
        if not node.leases:
            node.needed_at = self._ledger.now
            self._ledger.nodes.touch(node)

    def on_blocked(self, worker: Worker, event: wire.Blocked) -> None:
        """A task that waits lends its CPU out, and goes on without it if it must."""
        lease = worker.lease
        if lease is None or lease.shape.for_actor or lease.blocked == event.blocked:
            return
        pool, shape, node = lease.pool, lease.shape, worker.node
        lease.blocked = event.blocked
        change = 1 if event.blocked else -1
        node.blocked_tasks += change
        node.active_tasks -= change
        if not event.blocked:
            if lease.held is not shape.demand:
                pool.owed.append(lease)
                self._repay(pool)
            return
        if lease.held is not shape.demand:
            pool.owed.remove(lease)
        elif cpu := tuple(item for item in shape.demand if item[0] == "CPU"):
            lease.held = tuple(item for item in shape.demand if item[0] != "CPU")
            pool.resources.give(cpu)
        self.after_giving(pool, shape.domain)
        self._ledger.workers.on_blocked(worker)

    def after_giving(self, pool: Pool, domain: Domain) -> None:
        node = pool.node
        if pool.owed:
            self._repay(pool)
        if node.short_of_memory or node.crowd_limits:
            self.wake_node(node)
        else:
            self.wake(domain)

    def _repay(self, pool: Pool) -> None:
        for lease in list(pool.owed):
            cpu = tuple(item for item in lease.shape.demand if item[0] == "CPU")
            if pool.resources.fits(cpu):
                pool.resources.take(cpu)
                lease.held = lease.shape.demand
                pool.owed.remove(lease)


def allows(shape: Shape, labels: dict[str, str], total: dict[str, int]) -> bool:
    """Say whether a node with these labels and resources is of the sort that the shape wants."""
    if shape.wants_cpu_node and not total.get("CPU"):
        return False
    return not shape.placement.labels or matches(shape.placement.labels, labels)
