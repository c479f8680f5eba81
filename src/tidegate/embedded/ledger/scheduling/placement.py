"""Says where the work of a scheduling class may run, and chooses among those places."""

from __future__ import annotations

from collections.abc import Iterable

from tidegate.embedded import wire
from tidegate.embedded.ledger.members.nodes import Nodes
from tidegate.embedded.ledger.model import (
    Group,
    Node,
    Reservation,
    ResourcePool,
    SchedulingClass,
    Task,
    Work,
)
from tidegate.embedded.ledger.resources import Resources, describe, matches
from tidegate.embedded.ledger.scheduling.classes import ANYWHERE
from tidegate.embedded.ledger.scheduling.memory import (
    is_one_too_many,
    lacks_room,
    would_crowd_out_children,
)
from tidegate.embedded.ledger.scheduling.queues import first_of, priority
from tidegate.embedded.ledger.states import GroupState, NodeState
from tidegate.engine.specs import Demand

_ALIVE = NodeState.ALIVE


class Placer:
    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._turn = 0

    def candidates(self, sched_class: SchedulingClass) -> list[ResourcePool]:
        """Return the pools that the class's placement allows, whatever they have."""
        if sched_class.group is not None:
            pools, index = sched_class.group.pools, sched_class.placement.bundle_index
            if index >= 0:
                pools = pools[index : index + 1]
            return [pool for pool in pools if pool and pool.node.state is _ALIVE]
        nodes: Iterable[Node] = self._nodes.schedulable
        if sched_class.affinity is not None and (chosen := self._affine_node(sched_class)):
            nodes = [chosen] if chosen.state is _ALIVE else []
        found = [n.pool for n in nodes if allows(sched_class, n.labels, n.pool.resources.total)]
        return _of_first_selector(sched_class, found) if sched_class.placement.fallbacks else found

    def has_room(self, work: Work, sched_class: SchedulingClass) -> bool:
        return any(_admits(work, sched_class, pool) for pool in self.candidates(sched_class))

    def backfill(self, sched_class: SchedulingClass) -> tuple[Work, ResourcePool] | None:
        """Return other work of a mixed class whose first cannot start, and where to run it."""
        reservation = sched_class.domain.reservation
        holder = reservation and reservation.holder
        is_ours = isinstance(holder, Work) and holder.sched_class is sched_class
        if is_ours and isinstance(holder, Work) and (pool := self.choose(holder, sched_class)):
            return holder, pool
        # The last that is not the holder stands for all: none is less entitled to reserved room.
        others = (work for work in reversed(sched_class.queue.values()) if work is not holder)
        last = next(others, None)
        if last is None:
            return None
        pools = [p for p in self.candidates(sched_class) if may_start(last, sched_class, p, 0)]
        work = first_fitting(sched_class, [pool.resources for pool in pools])
        pool = None if work is None else self.choose(work, sched_class)
        return None if work is None or pool is None else (work, pool)

    def choose(self, work: Work, sched_class: SchedulingClass) -> ResourcePool | None:
        demand = work.demand
        if sched_class.placement is ANYWHERE and not sched_class.wants_cpu_node:
            living = self._nodes.living
            near = living.get(sched_class.near)
            # Work that takes nothing fits everywhere, and must not pile up in one place.
            if near is not None and near.state is _ALIVE and (demand or not near.short_pools):
                pool = near.pool
                if pool.resources.fits(demand) and may_start(work, sched_class, pool, 0):
                    return pool
                if len(living) == 1:
                    return None
        pools = [pool for pool in self.candidates(sched_class) if _admits(work, sched_class, pool)]
        if preferred := sched_class.placement.preferred_labels:
            pools = [pool for pool in pools if matches(preferred, pool.node.labels)] or pools
        if len(pools) < 2:
            return pools[0] if pools else None
        if sched_class.placement.spread or sched_class.group is not None or not demand:
            self._turn += 1
            start = self._turn % len(pools)
            return min(pools[start:] + pools[:start], key=lambda pool: len(pool.leases))
        # Otherwise the oldest node, which leaves the newest idle for the autoscaler to remove.
        wants_gpu = any(name == "GPU" for name, _ in demand)
        return min(
            pools,
            key=lambda pool: (
                pool.node.number != sched_class.near,
                not wants_gpu and "GPU" in pool.resources.total,
            ),
        )

    def is_tied_to_a_node(self, sched_class: SchedulingClass) -> bool:
        if sched_class.affinity is None:
            return False
        return not sched_class.placement.soft or self._affine_node(sched_class) is not None

    def _affine_node(self, sched_class: SchedulingClass) -> Node | None:
        node = self._nodes.living.get(sched_class.affinity or 0)
        if node is None or sched_class.is_too_large:
            return None
        return None if node.state is NodeState.DRAINING and sched_class.placement.soft else node

    def why_hopeless(self, work: Work, sched_class: SchedulingClass) -> wire.Failure | None:
        """Return the error for work that can never run. Then nor can any other of its class."""
        placement, group = sched_class.placement, sched_class.group
        who = "Actor" if sched_class.for_actor else "Task"
        kind = f"{who}UnschedulableError"
        if sched_class.scope.ended:
            kind, why = wire.JOB_ENDED, "its job has ended"
        elif placement.group_id is not None:
            if group is None or group.state is GroupState.REMOVED:
                kind, why = f"{who}PlacementGroupRemoved", "its placement group was removed"
            elif sched_class.is_too_large:
                why = f"it needs {describe(work.demand)}, more than its bundle holds"
            else:
                return None
        elif sched_class.affinity is None or placement.soft or self._affine_node(sched_class):
            return None
        else:
            where = f"node {placement.node_id}, which is gone or has less"
            why = f"it needs {describe(work.demand)} on {where}"
        return wire.Failure(kind, f"The {who.lower()} cannot run: {why}.")


def first_fitting(sched_class: SchedulingClass, rooms: list[Resources]) -> Work | None:
    """Return the first in a class's queue that fits one of `rooms`."""

    def fits(demand: Demand) -> bool:
        return any(room.fits(demand) for room in rooms)

    first = first_of(sched_class)
    if fits(first.demand):
        return first
    return None if sched_class.sizes is None else next(sched_class.sizes.fitting(fits), None)


def _admits(work: Work, sched_class: SchedulingClass, pool: ResourcePool) -> bool:
    return pool.resources.fits(work.demand) and may_start(work, sched_class, pool, 0)


def may_start(work: Work, sched_class: SchedulingClass, pool: ResourcePool, own_tasks: int) -> bool:
    """Say whether memory and fairness let `work` start, with `own_tasks` to run before it."""
    node, reservation = pool.node, sched_class.domain.reservation
    if node.short_of_memory or node.colocation_limits or sched_class.max_colocated_tasks:
        others = node.active_tasks - own_tasks
        limits = [*node.colocation_limits.values(), sched_class.max_colocated_tasks or others + 1]
        if others and (node.short_of_memory or others >= min(limits)):
            return False
    if type(work) is Task and work.definition.code.footprint is not None and lacks_room(work, node):
        return False
    if sched_class.for_actor and is_one_too_many(work, node):
        return False
    if node.blocked_tasks and would_crowd_out_children(sched_class, node):
        return False
    if reservation is None or pool not in reservation.room:
        return True
    is_apart = reservation.room[pool].isdisjoint(name for name, _ in work.demand)
    return is_apart or _may_use(reservation, work, sched_class)


def _may_use(reservation: Reservation, work: Work, sched_class: SchedulingClass) -> bool:
    holder = reservation.holder
    if isinstance(holder, Group) or holder.sched_class is None:
        return False
    if priority(sched_class, work)[:2] < priority(holder.sched_class, holder)[:2]:
        return True
    if reservation.bars_only_producers:
        return not consumes_for(holder.sched_class, sched_class)
    if holder.sched_class is sched_class:
        # Its like may stand before it in line, having come back from a worker.
        return work is holder or (work is first_of(sched_class) and work.demand == holder.demand)
    # Consumers do not make way for producers, but those that come later cannot starve them.
    return consumes_for(sched_class, holder.sched_class) and work.order < reservation.horizon


def consumes_for(one: SchedulingClass, other: SchedulingClass) -> bool:
    """Say whether the tasks of `one` may free what those of `other` go on making."""
    is_rival = one.scope is other.scope and one.depth >= other.depth and not other.for_actor
    return is_rival and one.generation > other.generation


def allows(sched_class: SchedulingClass, labels: dict[str, str], total: dict[str, int]) -> bool:
    """Say whether a node with these labels and resources is of the sort that the class wants."""
    if sched_class.wants_cpu_node and not total.get("CPU"):
        return False
    placement = sched_class.placement
    if not placement.labels or matches(placement.labels, labels):
        return True
    return any(matches(selector, labels) for selector in placement.fallbacks)


def _of_first_selector(
    sched_class: SchedulingClass, pools: list[ResourcePool]
) -> list[ResourcePool]:
    """Keep those under the first selector that could serve the class, busy or not."""
    demand = first_of(sched_class).demand if sched_class.queue else ()
    for selector in (sched_class.placement.labels, *sched_class.placement.fallbacks):
        chosen = [pool for pool in pools if matches(selector, pool.node.labels)]
        if any(pool.resources.could_fit(demand) for pool in chosen):
            return chosen
    return pools
