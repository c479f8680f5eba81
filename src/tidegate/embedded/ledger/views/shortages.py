"""Says in plain words why queued work or a placement group has no resources yet."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from tidegate._sizes import format_size
from tidegate.debugging.wording import listed, sentence
from tidegate.embedded.ledger.autoscaler.planning import Planner
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.members.nodes import Nodes
from tidegate.embedded.ledger.model import Group, Lease, Node, ResourcePool, SchedulingClass, Work
from tidegate.embedded.ledger.resources import describe
from tidegate.embedded.ledger.scheduling.groups import Groups
from tidegate.embedded.ledger.scheduling.memory import (
    is_one_too_many,
    lacks_room,
    learned_bytes,
    would_crowd_out_children,
)
from tidegate.embedded.ledger.scheduling.placement import Placer, may_start
from tidegate.embedded.ledger.states import GroupState, NodeState
from tidegate.embedded.ledger.views.names import group_name, name_of, needs_of


def _is_tight(node: Node, sched_class: SchedulingClass) -> bool:
    is_limited = node.short_of_memory or bool(node.colocation_limits)
    return is_limited or would_crowd_out_children(sched_class, node)


def lacks_only_memory(work: Work, sched_class: SchedulingClass, pool: ResourcePool) -> bool:
    node, resources = pool.node, pool.resources
    if resources.fits(work.demand):
        return _is_tight(node, sched_class) or lacks_room(work, node) or is_one_too_many(work, node)
    return resources.fits(tuple(each for each in work.demand if each[0] != "memory"))


class Shortages:
    def __init__(
        self, ids: Ids, nodes: Nodes, groups: Groups, placer: Placer, planner: Planner
    ) -> None:
        self._ids, self._nodes = ids, nodes
        self._groups, self._placer, self._planner = groups, placer, planner

    def queued(self, name: str, work: Work, sched_class: SchedulingClass) -> Iterator[str]:
        group, demand = sched_class.group, work.demand
        ahead = next((n for n, other in enumerate(sched_class.queue) if other == work.id), 0)
        inside = f" in {group_name(self._ids, group)}" if group else ""
        behind = f", behind {ahead:,} like it" if ahead else ""
        yield f"{name} waits for {needs_of(work, sched_class)}{inside}{behind}."
        if group is not None and group.state is not GroupState.CREATED:
            yield from self.group(group)
            return
        pools = [p for p in self._placer.candidates(sched_class) if p.resources.could_fit(demand)]
        if not pools:
            yield self._no_such_node()
        elif roomy := [pool for pool in pools if pool.resources.fits(demand)]:
            if any(_is_tight(pool.node, sched_class) for pool in roomy):
                yield "That is free, but memory is short, so running tasks must end first."
            elif all(lacks_room(work, pool.node) for pool in roomy):
                need = format_size(learned_bytes(work))
                yield (
                    f"That is free, but tasks like it have taken {need} of memory, so running "
                    "tasks must end first. Declare memory= if it needs less."
                )
            elif all(is_one_too_many(work, pool.node) for pool in roomy):
                yield "That is free, but more like it ran out of memory, so one must end first."
            elif not any(may_start(work, sched_class, pool, 0) for pool in roomy):
                yield "That is free, but set aside for larger work that has waited longer."
            else:
                yield "That is free, and workers are being started for those before it."
            return
        else:
            yield self._held(pools, {resource for resource, _ in demand})
        if group is None:
            yield self._outlook(work)

    def group(self, group: Group) -> Iterator[str]:
        to_hex, spec = self._ids.hex, group.spec
        name = sentence(group_name(self._ids, group))
        if group.state is GroupState.CREATED:
            nodes = dict.fromkeys(to_hex(pool.node.number) for pool in group.pools if pool)
            yield f"{name} is placed, on node {listed(nodes)}. It stays until it is removed."
            return
        lost = "has lost a node, and " if group.state is GroupState.RESCHEDULING else ""
        yield f"{name} {lost}waits for {listed(map(describe, spec.bundles))}, as {spec.strategy}."
        if self._groups.is_feasible(group):
            wanted = {resource for bundle in spec.bundles for resource, _ in bundle}
            yield self._held((node.pool for node in self._nodes.schedulable), wanted)
        else:
            yield self._no_such_node()
        yield self._outlook(group)

    def lessee(self, lease: Lease) -> str:
        worker = lease.worker
        work = lease.work or (worker and (worker.actor or next(iter(worker.tasks.values()), None)))
        return name_of(self._ids, work) if work else "a worker that is leaving"

    def _no_such_node(self) -> str:
        totals = Counter(describe(node.config.total) for node in self._nodes.schedulable)
        have = (f"{count} x {total}" for total, count in totals.items())
        return f"The nodes cannot give that: they are {listed(have)}."

    def _held(self, pools: Iterable[ResourcePool], wanted: set[str]) -> str:
        holders: dict[str, None] = {}
        for pool in pools:
            for lease in pool.leases:
                if wanted.intersection(dict(lease.held)):
                    holders[self.lessee(lease)] = None
            for bundle in pool.node.bundles if pool.group is None else ():
                if bundle.group is not None and wanted.intersection(bundle.resources.total):
                    holders[group_name(self._ids, bundle.group)] = None
        return f"That is held by {listed(holders)}." if holders else "That is being given back."

    def _outlook(self, stuck: Work | Group) -> str:
        starting = [n for n in self._nodes.living.values() if n.state is NodeState.STARTING]
        if starting:
            return f"A node is coming: {listed(self._ids.hex(node.number) for node in starting)}."
        if self._planner.config is None:
            return "No node is coming: this cluster has no autoscaler."
        if self._planner.could_serve(stuck):
            return "The autoscaler is about to start a node for it."
        return "No node is coming: no node type would fit it, or each is at its max_workers."
