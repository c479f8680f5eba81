"""Sorts work into scheduling classes, each of which lasts as long as something refers to it."""

from __future__ import annotations

import weakref
from collections import OrderedDict

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.fit_index import FitIndex
from tidegate.embedded.ledger.members.nodes import Nodes
from tidegate.embedded.ledger.model import Group, SchedulingClass, Scope
from tidegate.embedded.ledger.ranked_queue import RankedQueue
from tidegate.embedded.ledger.resources import outline
from tidegate.embedded.ledger.scheduling.groups import Groups
from tidegate.embedded.ledger.scheduling.queues import Queues, own_priority
from tidegate.engine.specs import UNIT, ActorSpec, Demand, Needs, Placement, RuntimeEnv, TaskSpec

ANYWHERE = Placement()
_NO_ENVIRONMENT = RuntimeEnv()


def worker_kind(scope: Scope, needs: Needs, for_actor: bool) -> bytes:
    threads = max(1, dict(needs.demand).get("CPU", 0) // UNIT)
    runtime_env = needs.runtime_env.under(scope.config.runtime_env)
    return wire.encode(
        wire.WorkerKind(scope.number, runtime_env, threads, needs.max_memory_bytes, for_actor)
    )


class Classes:
    def __init__(self, ids: Ids, nodes: Nodes, queues: Queues, groups: Groups) -> None:
        self._ids, self._nodes, self._queues, self._groups = ids, nodes, queues, groups
        self._all: weakref.WeakValueDictionary[object, SchedulingClass]
        self._all = weakref.WeakValueDictionary()

    def find(
        self,
        scope: Scope,
        spec: TaskSpec | ActorSpec,
        near: int,
        depth: int = 0,
        generation: int = 0,
        max_colocated_tasks: int = 0,
        weight: int = 0,
    ) -> SchedulingClass:
        needs, for_actor = spec.needs, isinstance(spec, ActorSpec)
        wants_cpu_node = isinstance(spec, ActorSpec) and spec.wants_cpu_node
        is_ranked = bool(needs.priority)
        may_prefetch = isinstance(spec, TaskSpec) and not spec.max_calls and not is_ranked
        placement, demand = needs.placement or ANYWHERE, outline(needs.demand)
        is_mixed = demand != needs.demand or not _wants_plain_worker(scope, needs)
        group, affinity, is_too_large = None, None, False
        if placement.group_id is not None:
            group = self._groups.live.get(self._ids.from_hex(placement.group_id))
            is_too_large = group is not None and not _fits_a_bundle(needs.demand, placement, group)
        elif placement.node_id is not None:
            affinity = self._ids.from_hex(placement.node_id)
            node = self._nodes.living.get(affinity)
            is_too_large = node is not None and not node.pool.resources.could_fit(needs.demand)
        key = (
            (scope.number, demand, is_mixed, placement, is_too_large, weight, is_ranked),
            (for_actor, wants_cpu_node, may_prefetch, near, depth, generation, max_colocated_tasks),
        )
        sched_class = self._all.get(key)
        if sched_class is None:
            sched_class = self._all[key] = SchedulingClass(
                scope=scope,
                placement=placement,
                for_actor=for_actor,
                domain=self._queues.general if group is None else group.domain,
                group=group,
                affinity=affinity,
                is_too_large=is_too_large,
                depth=depth,
                generation=generation,
                near=near,
                max_colocated_tasks=max_colocated_tasks,
                wants_cpu_node=wants_cpu_node,
                may_prefetch=may_prefetch,
                is_ranked=is_ranked,
                sizes=FitIndex() if is_mixed else None,
                queue=RankedQueue(own_priority) if is_ranked else OrderedDict(),
            )
        return sched_class


def _wants_plain_worker(scope: Scope, needs: Needs) -> bool:
    own, jobs = needs.runtime_env, scope.config.runtime_env
    is_the_jobs = own == _NO_ENVIRONMENT or own.under(jobs) == _NO_ENVIRONMENT.under(jobs)
    return is_the_jobs and needs.max_memory_bytes is None


def _fits_a_bundle(demand: Demand, placement: Placement, group: Group) -> bool:
    bundles, index = group.spec.bundles, placement.bundle_index
    return any(
        all(dict(bundle).get(name, 0) >= amount for name, amount in demand)
        for bundle in (bundles[index : index + 1] or bundles)
    )
