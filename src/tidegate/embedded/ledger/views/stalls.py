"""Warns a driver, once, of work that has waited long and that nothing is about to help."""

from __future__ import annotations

import weakref

from tidegate._sizes import format_size
from tidegate.embedded.ledger.autoscaler.planning import Planner
from tidegate.embedded.ledger.base.agenda import LongWait
from tidegate.embedded.ledger.base.history import History
from tidegate.embedded.ledger.members.nodes import Nodes
from tidegate.embedded.ledger.model import Group, SchedulingClass, Scope, Work
from tidegate.embedded.ledger.resources import describe
from tidegate.embedded.ledger.scheduling.fairness import without_tasks
from tidegate.embedded.ledger.scheduling.groups import Groups
from tidegate.embedded.ledger.scheduling.memory import lacks_room, learned_bytes
from tidegate.embedded.ledger.scheduling.placement import Placer
from tidegate.embedded.ledger.views.names import function_of, needs_of
from tidegate.engine.specs import Demand

_WARN_IF_HELD_AFTER_S = 15.0
_MAX_WARNINGS_OF_A_CLASS = 8
_NO_GPU = " A GPU is found only if `nvidia-smi -L` lists it, and CUDA_VISIBLE_DEVICES allows it."


class Stalls:
    def __init__(
        self, history: History, nodes: Nodes, groups: Groups, placer: Placer, planner: Planner
    ) -> None:
        self._history, self._nodes = history, nodes
        self._groups, self._placer, self._planner = groups, placer, planner
        self._warned: weakref.WeakKeyDictionary[SchedulingClass | Group, set[Demand]]
        self._warned = weakref.WeakKeyDictionary()
        """The demands of each class that its driver has been told about."""
        self._told_of_memory: weakref.WeakSet[Scope] = weakref.WeakSet()

    def on_long_wait(self, wait: LongWait) -> None:
        stuck = wait.stuck
        subject = stuck if isinstance(stuck, Group) else stuck.sched_class
        assert subject is not None
        demand, warned = (
            () if isinstance(stuck, Group) else stuck.demand,
            self._warned.get(subject, set()),
        )
        if demand in warned or len(warned) >= _MAX_WARNINGS_OF_A_CLASS:
            return
        if not isinstance(stuck, Group) and subject.scope not in self._told_of_memory:
            self._warn_of_memory(stuck, wait.waited_s)
        text = self._group(stuck) if isinstance(stuck, Group) else self._work(stuck, wait.waited_s)
        if text:
            self._warned[subject] = warned | {demand}
            self._history.warn(subject.scope, text)

    def _warn_of_memory(self, work: Work, waited_s: float) -> None:
        assert work.sched_class is not None
        pools = self._placer.candidates(work.sched_class)
        nodes = [pool.node for pool in pools if pool.resources.fits(work.demand)]
        if any(node.short_of_memory for node in nodes):
            why = "memory is short."
        elif waited_s >= _WARN_IF_HELD_AFTER_S and any(lacks_room(work, node) for node in nodes):
            need = format_size(learned_bytes(work))
            why = f"tasks like it have taken {need} of memory. Declare memory= if it needs less."
        else:
            return
        self._told_of_memory.add(work.sched_class.scope)
        text = f"{function_of(work)} waits for running tasks to end, because {why}"
        self._history.warn(work.sched_class.scope, text)

    def _group(self, group: Group) -> str | None:
        if self._groups.is_feasible(group) or self._planner.could_serve(group):
            return None
        bundles = ", ".join(map(describe, group.spec.bundles[:8]))
        return self._infeasible(f"A {group.spec.strategy} placement group needs [{bundles}]")

    def _work(self, work: Work, waited_s: float) -> str | None:
        sched_class, name = work.sched_class, function_of(work)
        if sched_class is None or sched_class.group is not None or self._planner.could_serve(work):
            return None
        who = "Actor" if sched_class.for_actor else "Task"
        what = f"{who} {name} needs {needs_of(work, sched_class)}"
        pools, demand = self._placer.candidates(sched_class), work.demand
        if not any(pool.resources.could_fit(demand) for pool in pools):
            has_gpus = any("GPU" in dict(node.config.total) for node in self._nodes.schedulable)
            return self._infeasible(what) + _NO_GPU * ("GPU" in dict(demand) and not has_gpus)
        if waited_s < _WARN_IF_HELD_AFTER_S:
            return None
        if not any(without_tasks(pool).fits(demand) for pool in pools):
            return (
                f"{what}, which actors or placement groups hold. It waits until one of them ends. "
                "Start fewer of them, or add resources."
            )
        could_start = any(without_tasks(pool, but_waiting=True).fits(demand) for pool in pools)
        if could_start or not sched_class.depth:
            return None
        return (
            f"{what}, which tasks hold while they wait in get(): they lend out only their CPUs. "
            "If they wait for this one, it never starts. Have them hold less, or add resources."
        )

    def _infeasible(self, what: str) -> str:
        have = sorted({describe(node.config.total) for node in self._nodes.schedulable})
        return (
            f"{what}, which the nodes cannot give: they have {', '.join(have[:8])}. It waits "
            "until such a node joins. Ask for less, or add a node."
        )
