"""Looks after work that has waited: sets room aside for it, or says that it cannot run."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from tidegate.embedded.ledger.model import Domain, Group, Pool, Shape, Task
from tidegate.embedded.ledger.pool import Resources, describe

if TYPE_CHECKING:
    from tidegate.embedded.ledger.core import Ledger

_REVIEW_S = 0.1
_WARN_AFTER_S = 1.0
_WARN_IF_HELD_AFTER_S = 15.0


def _has_its_turn(waited_s: float) -> bool:
    """Room is set aside for 0.1 to 0.2 s of waiting, 0.4 to 0.8 s, 1.6 to 3.2 s, and so on.

    The turns grow until one outlasts whatever is running, so nothing starves. The gaps between
    them let a running task that depends on later work finish, so nothing deadlocks.
    """
    return waited_s >= _REVIEW_S and int(math.log2(waited_s / _REVIEW_S)) % 2 == 0


def without_tasks(pool: Pool) -> Resources:
    """Return what the pool will have free once its running tasks have ended."""
    resources = pool.resources.copy()
    for lease in pool.leases:
        if not lease.shape.for_actor:
            resources.give(lease.held, lease.gpus)
    return resources


class Fairness:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._watching = False

    def keep_watch(self) -> None:
        if not self._watching:
            self._watching = True
            self._ledger.timers.at(self._ledger.now + _REVIEW_S, self._review)
            self._ledger.autoscaler.reconsider()

    def end_reservation(self, domain: Domain) -> None:
        if domain.reserved_for is not None:
            domain.reserved_for, domain.reserved = None, {}
            self._ledger.scheduler.wake(domain)

    def _review(self) -> None:
        ledger, scheduler = self._ledger, self._ledger.scheduler
        self._watching = False
        for domain in list({scheduler.general: None, **scheduler.busy_domains}):
            waiting: list[Shape | Group] = list(domain.waiting)
            if domain is scheduler.general:
                waiting += ledger.groups.first_pending()
            self.end_reservation(domain)
            if not waiting:
                scheduler.busy_domains.pop(domain, None)
                continue
            self.keep_watch()
            # Also wakes work that a task in another domain kept out for want of memory.
            scheduler.wake(domain)
            for stuck in sorted(waiting, key=lambda stuck: stuck.stuck_since):
                waited_s = ledger.now - stuck.stuck_since
                if domain.reserved_for is None and _has_its_turn(waited_s):
                    self._reserve(domain, stuck)
                if waited_s >= _WARN_AFTER_S and not stuck.warned:
                    self._warn_if_stuck(stuck, waited_s)

    def _reserve(self, domain: Domain, stuck: Shape | Group) -> None:
        reserved: dict[Pool, set[str]] = {}
        if isinstance(stuck, Group):
            plan = self._ledger.groups.plan(stuck, without_tasks)
            for index, node in (plan or {}).items():
                reserved.setdefault(node.pool, set()).update(dict(stuck.spec.bundles[index]))
        else:
            for pool in self._ledger.scheduler.candidates(stuck):
                if without_tasks(pool).fits(stuck.demand):
                    reserved[pool] = set(dict(stuck.demand))
                    break
        if reserved:
            domain.reserved_for, domain.reserved = stuck, reserved

    def _warn_if_stuck(self, stuck: Shape | Group, waited_s: float) -> None:
        ledger = self._ledger
        if isinstance(stuck, Group):
            if ledger.groups.is_feasible(stuck) or ledger.autoscaler.could_serve(stuck):
                return
            bundles = ", ".join(map(describe, stuck.spec.bundles[:8]))
            what = f"A {stuck.spec.strategy} placement group needs [{bundles}]"
        else:
            if stuck.group is not None or ledger.autoscaler.could_serve(stuck):
                return
            first = next(iter(stuck.queue.values()))
            name = first.template.spec.name if isinstance(first, Task) else first.spec.class_name
            demand = describe(stuck.demand) if not stuck.wants_cpu_node else "a node with CPUs"
            labels = f" and labels {dict(stuck.placement.labels)}" if stuck.placement.labels else ""
            what = f"{'Actor' if stuck.for_actor else 'Task'} {name} needs {demand}{labels}"
            pools = list(ledger.scheduler.candidates(stuck))
            if any(p.node.short_of_memory and p.resources.fits(stuck.demand) for p in pools):
                stuck.warned = True
                text = f"{name} waits for running tasks to end, because memory is short."
                ledger.warn(stuck.scope, text)
                return
            if any(pool.resources.could_fit(stuck.demand) for pool in pools):
                held = not any(without_tasks(pool).fits(stuck.demand) for pool in pools)
                if held and waited_s >= _WARN_IF_HELD_AFTER_S:
                    stuck.warned = True
                    ledger.warn(
                        stuck.scope,
                        f"{what}, which actors or placement groups hold. It waits until one of "
                        "them ends. Start fewer of them, or add resources.",
                    )
                return
        stuck.warned = True
        have = sorted({describe(node.config.total) for node in ledger.nodes.schedulable})
        ledger.warn(
            stuck.scope,
            f"{what}, which the nodes cannot give: they have {', '.join(have[:8])}. It waits "
            "until such a node joins. Ask for less, or add a node.",
        )
