"""Sorts work into scheduling classes, each of which lasts as long as something refers to it."""

from __future__ import annotations

import weakref

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.model import SchedulingClass, Scope
from tidegate.embedded.ledger.scheduling.groups import Groups
from tidegate.embedded.ledger.scheduling.queues import Queues
from tidegate.engine.specs import UNIT, ActorSpec, Placement, TaskSpec

ANYWHERE = Placement()


class Classes:
    def __init__(self, ids: Ids, queues: Queues, groups: Groups) -> None:
        self._ids, self._queues, self._groups = ids, queues, groups
        self._all: weakref.WeakValueDictionary[object, SchedulingClass]
        self._all = weakref.WeakValueDictionary()

    def find(
        self, scope: Scope, spec: TaskSpec | ActorSpec, depth: int, near: int, colocated: int
    ) -> SchedulingClass:
        needs, for_actor = spec.needs, isinstance(spec, ActorSpec)
        wants_cpu_node = isinstance(spec, ActorSpec) and spec.wants_cpu_node
        may_prefetch = isinstance(spec, TaskSpec) and not spec.max_calls
        key = scope.number, needs, for_actor, wants_cpu_node, may_prefetch, depth, near, colocated
        sched_class = self._all.get(key)
        if sched_class is None:
            placement = needs.placement or ANYWHERE
            group = self._groups.live.get(self._ids.from_hex(placement.group_id or ""))
            threads = max(1, dict(needs.demand).get("CPU", 0) // UNIT)
            runtime_env = needs.runtime_env.under(scope.config.runtime_env)
            kind = wire.WorkerKind(
                scope.number, runtime_env, threads, needs.max_memory_bytes, for_actor
            )
            node_id = placement.node_id
            sched_class = self._all[key] = SchedulingClass(
                scope=scope,
                demand=needs.demand,
                placement=placement,
                worker_kind=wire.encode(kind),
                for_actor=for_actor,
                domain=self._queues.general if group is None else group.domain,
                group=group,
                affinity=None if node_id is None else self._ids.from_hex(node_id),
                depth=depth,
                near=near,
                max_colocated_tasks=colocated,
                wants_cpu_node=wants_cpu_node,
                may_prefetch=may_prefetch,
            )
        return sched_class
