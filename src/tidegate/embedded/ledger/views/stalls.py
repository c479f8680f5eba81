"""Warns a driver, once, of work that has waited long and that nothing is about to help."""

from __future__ import annotations

import weakref

from tidegate.embedded.ledger.autoscaler.planning import Planner
from tidegate.embedded.ledger.base.agenda import LongWait
from tidegate.embedded.ledger.base.history import History
from tidegate.embedded.ledger.members.nodes import Nodes
from tidegate.embedded.ledger.model import Group, SchedulingClass
from tidegate.embedded.ledger.resources import describe
from tidegate.embedded.ledger.scheduling.fairness import without_tasks
from tidegate.embedded.ledger.scheduling.groups import Groups
from tidegate.embedded.ledger.scheduling.placement import Placer
from tidegate.embedded.ledger.views.names import function_of, needs_of

_WARN_IF_HELD_AFTER_S = 15.0


class Stalls:
    def __init__(
        self, history: History, nodes: Nodes, groups: Groups, placer: Placer, planner: Planner
    ) -> None:
        self._history, self._nodes = history, nodes
        self._groups, self._placer, self._planner = groups, placer, planner
        self._warned: weakref.WeakSet[SchedulingClass | Group] = weakref.WeakSet()

    def on_long_wait(self, wait: LongWait) -> None:
        stuck = wait.stuck
        if stuck in self._warned:
            return
        text = self._group(stuck) if isinstance(stuck, Group) else self._work(stuck, wait.waited_s)
        if text:
            self._warned.add(stuck)
            self._history.warn(stuck.scope, text)

    def _group(self, group: Group) -> str | None:
        if self._groups.is_feasible(group) or self._planner.could_serve(group):
            return None
        bundles = ", ".join(map(describe, group.spec.bundles[:8]))
        return self._infeasible(f"A {group.spec.strategy} placement group needs [{bundles}]")

    def _work(self, stuck: SchedulingClass, waited_s: float) -> str | None:
        if stuck.group is not None or self._planner.could_serve(stuck):
            return None
        name = function_of(next(iter(stuck.queue.values())))
        what = f"{'Actor' if stuck.for_actor else 'Task'} {name} needs {needs_of(stuck)}"
        pools, demand = self._placer.candidates(stuck), stuck.demand
        if any(pool.node.short_of_memory and pool.resources.fits(demand) for pool in pools):
            return f"{name} waits for running tasks to end, because memory is short."
        if not any(pool.resources.could_fit(demand) for pool in pools):
            return self._infeasible(what)
        if waited_s < _WARN_IF_HELD_AFTER_S or any(without_tasks(p).fits(demand) for p in pools):
            return None
        return (
            f"{what}, which actors or placement groups hold. It waits until one of them ends. "
            "Start fewer of them, or add resources."
        )

    def _infeasible(self, what: str) -> str:
        have = sorted({describe(node.config.total) for node in self._nodes.schedulable})
        return (
            f"{what}, which the nodes cannot give: they have {', '.join(have[:8])}. It waits "
            "until such a node joins. Ask for less, or add a node."
        )
