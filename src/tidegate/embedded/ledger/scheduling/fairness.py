"""Sets room aside for work that has waited, so that smaller work cannot keep it out for ever."""

from __future__ import annotations

import math

from tidegate.embedded.ledger.base.agenda import Agenda, DemandWaits, LongWait
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.model import Domain, Group, ResourcePool, SchedulingClass
from tidegate.embedded.ledger.resources import Resources
from tidegate.embedded.ledger.scheduling.groups import Groups
from tidegate.embedded.ledger.scheduling.placement import Placer
from tidegate.embedded.ledger.scheduling.queues import Queues

_REVIEW_S = 0.1
_LONG_WAIT_S = 1.0


def _has_its_turn(waited_s: float) -> bool:
    """Room is set aside for 0.1 to 0.2 s of waiting, 0.4 to 0.8 s, 1.6 to 3.2 s, and so on.

    The turns grow until one outlasts whatever is running, so nothing starves. The gaps between
    them let a running task that depends on later work finish, so nothing deadlocks.
    """
    return waited_s >= _REVIEW_S and int(math.log2(waited_s / _REVIEW_S)) % 2 == 0


def without_tasks(pool: ResourcePool) -> Resources:
    """Return what the pool will have free once its running tasks have ended."""
    resources = pool.resources.copy()
    for lease in pool.leases:
        if not lease.sched_class.for_actor:
            resources.give(lease.held, lease.gpus)
    return resources


class Fairness:
    def __init__(
        self, clock: Clock, agenda: Agenda, queues: Queues, groups: Groups, placer: Placer
    ) -> None:
        self._clock, self._agenda = clock, agenda
        self._queues, self._groups, self._placer = queues, groups, placer
        self._review_is_due = False

    def review_soon(self) -> None:
        """Call this when something is left waiting."""
        if not self._review_is_due:
            self._review_is_due = True
            self._clock.after(_REVIEW_S, self._review)
            self._agenda.news.append(DemandWaits())

    def _review(self) -> None:
        queues = self._queues
        self._review_is_due = False
        for domain in list(queues.domains):
            waiting: list[SchedulingClass | Group] = list(domain.waiting)
            waiting += (next(iter(queue.values())) for queue in domain.waiting_groups.values())
            queues.end_reservation(domain)
            if not waiting:
                queues.note_empty(domain)
                continue
            self.review_soon()
            # Also wakes work that a task in another domain kept out for want of memory.
            queues.wake(domain)
            for stuck in sorted(waiting, key=lambda stuck: stuck.stuck_since):
                waited_s = self._clock.now - stuck.stuck_since
                if domain.reserved_for is None and _has_its_turn(waited_s):
                    self._reserve(domain, stuck)
                if waited_s >= _LONG_WAIT_S:
                    self._agenda.news.append(LongWait(stuck, waited_s))

    def _reserve(self, domain: Domain, stuck: SchedulingClass | Group) -> None:
        room: dict[ResourcePool, set[str]] = {}
        if isinstance(stuck, Group):
            for index, node in (self._groups.plan(stuck, without_tasks) or {}).items():
                room.setdefault(node.pool, set()).update(dict(stuck.spec.bundles[index]))
        else:
            for pool in self._placer.candidates(stuck):
                if without_tasks(pool).fits(stuck.demand):
                    room[pool] = set(dict(stuck.demand))
                    break
        if room:
            self._queues.reserve(domain, stuck, room)
