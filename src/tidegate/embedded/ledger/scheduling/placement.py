"""Says where the work of a scheduling class may run, and chooses among those places."""

from __future__ import annotations

from collections.abc import Iterable

from tidegate.embedded import wire
from tidegate.embedded.ledger.members.nodes import Nodes
from tidegate.embedded.ledger.model import Node, ResourcePool, SchedulingClass
from tidegate.embedded.ledger.resources import describe, matches
from tidegate.embedded.ledger.scheduling.classes import ANYWHERE
from tidegate.embedded.ledger.states import GroupState, NodeState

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
        return [n.pool for n in nodes if allows(sched_class, n.labels, n.pool.resources.total)]

    def has_room(self, sched_class: SchedulingClass) -> bool:
        return any(_admits(sched_class, pool) for pool in self.candidates(sched_class))

    def choose(self, sched_class: SchedulingClass) -> ResourcePool | None:
        demand = sched_class.demand
        if sched_class.placement is ANYWHERE and not sched_class.wants_cpu_node:
            living = self._nodes.living
            near = living.get(sched_class.near)
            if near is not None and near.state is _ALIVE:
                # Work that takes nothing fits everywhere, and must not pile up in one place.
                uncrowded = demand or not near.short_pools
                if uncrowded and _admits(sched_class, near.pool):
                    return near.pool
                if len(living) == 1 and uncrowded:
                    return None
        pools = [pool for pool in self.candidates(sched_class) if _admits(sched_class, pool)]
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
        if node is None or not node.pool.resources.could_fit(sched_class.demand):
            return None
        return None if node.state is NodeState.DRAINING and sched_class.placement.soft else node

    def why_hopeless(self, sched_class: SchedulingClass) -> wire.Failure | None:
        """Return the error for a class whose work can never run."""
        placement, group, demand = sched_class.placement, sched_class.group, sched_class.demand
        who = "Actor" if sched_class.for_actor else "Task"
        kind = f"{who}UnschedulableError"
        if sched_class.scope.ended:
            kind, why = "OwnerDiedError", "its job has ended"
        elif placement.group_id is not None:
            index = placement.bundle_index
            if group is None or group.state is GroupState.REMOVED:
                kind, why = f"{who}PlacementGroupRemoved", "its placement group was removed"
            elif any(
                all(dict(bundle).get(name, 0) >= amount for name, amount in demand)
                for bundle in (group.spec.bundles[index : index + 1] or group.spec.bundles)
            ):
                return None
            else:
                why = f"it needs {describe(demand)}, more than its bundle holds"
        elif sched_class.affinity is None or placement.soft or self._affine_node(sched_class):
            return None
        else:
            where = f"node {placement.node_id}, which is gone or has less"
            why = f"it needs {describe(demand)} on {where}"
        return wire.Failure(kind, f"The {who.lower()} cannot run: {why}.")


def _admits(sched_class: SchedulingClass, pool: ResourcePool) -> bool:
    return pool.resources.fits(sched_class.demand) and may_start(sched_class, pool, 0)


def may_start(sched_class: SchedulingClass, pool: ResourcePool, own_tasks: int) -> bool:
    """Say whether memory and fairness let the class start more, with `own_tasks` in place."""
    node, domain = pool.node, sched_class.domain
    if node.short_of_memory or node.colocation_limits or sched_class.max_colocated_tasks:
        others = node.active_tasks - own_tasks
        limits = [*node.colocation_limits.values(), sched_class.max_colocated_tasks or others + 1]
        if others and (node.short_of_memory or others >= min(limits)):
            return False
    if domain.reserved and domain.reserved_for is not sched_class and pool in domain.reserved:
        return domain.reserved[pool].isdisjoint(name for name, _ in sched_class.demand)
    return True


def allows(sched_class: SchedulingClass, labels: dict[str, str], total: dict[str, int]) -> bool:
    """Say whether a node with these labels and resources is of the sort that the class wants."""
    if sched_class.wants_cpu_node and not total.get("CPU"):
        return False
    return not sched_class.placement.labels or matches(sched_class.placement.labels, labels)
