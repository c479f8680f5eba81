"""Sets room aside for work that has waited, so that smaller work cannot keep it out for ever."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from tidegate.embedded.ledger.base.agenda import Agenda, DemandWaits, LongWait
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.model import (
    Domain,
    Group,
    Reservation,
    ResourcePool,
    SchedulingClass,
    Work,
)
from tidegate.embedded.ledger.resources import Resources
from tidegate.embedded.ledger.scheduling.groups import Groups
from tidegate.embedded.ledger.scheduling.placement import Placer, consumes_for, first_fitting
from tidegate.embedded.ledger.scheduling.queues import Queues, first_of, own_priority
from tidegate.embedded.ledger.states import GroupState

_REVIEW_S = 0.1
_LONG_WAIT_S = 1.0
_HOLD_PRODUCERS_S = 12.8
"""After this, a consumer that still cannot start has turns and gaps like any other work."""

_Waiter = Work | Group
_Sample = tuple[_Waiter, float, _Waiter | None, tuple[_Waiter | None, ...]]
"""Of one queue: the first, and since when it has waited; the first that could start once running
tasks have ended; and others that may deserve a warning."""


def _has_its_turn(waited_s: float) -> bool:
    """Room is set aside for 0.1 to 0.2 s of waiting, 0.4 to 0.8 s, 1.6 to 3.2 s, and so on.

    The turns grow until one outlasts whatever is running, so nothing starves. The gaps between
    them let a running task that depends on later work finish, so nothing deadlocks.
    """
    return waited_s >= _REVIEW_S and int(math.log2(waited_s / _REVIEW_S)) % 2 == 0


def _job_priority(waiter: _Waiter) -> int:
    holder = waiter if isinstance(waiter, Group) else waiter.sched_class
    return holder.scope.config.priority if holder else 0


def without_tasks(pool: ResourcePool, but_waiting: bool = False) -> Resources:
    """Return what the pool will have free once its running tasks have ended."""
    resources = pool.resources.copy()
    for lease in pool.leases:
        if not (lease.sched_class.for_actor or (but_waiting and lease.blocked)):
            resources.give(lease.held, lease.gpus)
    return resources


class _Wait(NamedTuple):
    since: float
    horizon: int
    """The `order` of the first submission after we noticed it."""


def _most_urgent_and_oldest(item: tuple[_Waiter, _Wait]) -> tuple[int, _Wait]:
    return 0 if isinstance(item[0], Group) else -own_priority(item[0]), item[1]


class Fairness:
    def __init__(
        self, ids: Ids, clock: Clock, agenda: Agenda, queues: Queues, groups: Groups, placer: Placer
    ) -> None:
        self._ids, self._clock, self._agenda = ids, clock, agenda
        self._queues, self._groups, self._placer = queues, groups, placer
        self._review_is_due = False
        self._next_up: dict[_Waiter, _Wait] = {}
        """At the last review, the one of each queue for which room could be set aside."""
        self._seen_since: dict[_Waiter, float] = {}
        """At the last review, the few of each queue that might deserve a warning."""

    def note_waiting(self, sched_class: SchedulingClass) -> None:
        """Call this when a class is left with work in its queue."""
        domain, group = sched_class.domain, sched_class.group
        if group is not None and group.state is GroupState.PENDING:
            return  # There is nothing to set aside, and placing the group wakes the class.
        self._queues.note_busy(domain)
        self.review_soon()
        if domain.reservation is None and self._holds_producers_back(sched_class):
            holder = first_of(sched_class)
            if room := self._room_for(holder):
                self._queues.reserve(domain, Reservation(holder, room, bars_only_producers=True))

    def _holds_producers_back(self, sched_class: SchedulingClass) -> bool:
        """A consumer cannot wait for its turn: smaller producers would fill the store by then."""
        waited_s = self._clock.now - sched_class.stuck_since
        return sched_class.generation > 0 and waited_s < _HOLD_PRODUCERS_S

    def review_soon(self) -> None:
        if not self._review_is_due:
            self._review_is_due = True
            self._clock.after(_REVIEW_S, self._review)
            self._agenda.news.append(DemandWaits())

    def _review(self) -> None:
        queues, now, horizon = self._queues, self._clock.now, self._ids.next_order()
        were_next, were_seen = self._next_up, self._seen_since
        self._next_up, self._seen_since, self._review_is_due = {}, {}, False
        for domain in list(queues.domains):
            queues.end_reservation(domain)
            if not domain.waiting and not domain.waiting_groups:
                queues.note_empty(domain)
                continue
            self.review_soon()
            # Also wakes work that a task in another domain kept out for want of memory.
            queues.wake(domain)
            next_up: dict[_Waiter, _Wait] = {}
            for first, since, servable, others in self._samples(domain):
                for each in filter(None, (first, *others)):
                    self._seen_since[each] = were_seen.get(each, since if each is first else now)
                if servable is not None:
                    new = _Wait(since if servable is first else now, horizon)
                    next_up[servable] = were_next.get(servable, new)
            self._give_turn(domain, next_up)
            self._next_up |= next_up
        for each, since in self._seen_since.items():
            if now - since >= _LONG_WAIT_S:
                self._agenda.news.append(LongWait(each, now - since))

    def _give_turn(self, domain: Domain, next_up: dict[_Waiter, _Wait]) -> None:
        highest = max(map(_job_priority, next_up), default=0)
        for each, wait in sorted(next_up.items(), key=_most_urgent_and_oldest):
            has_turn = _job_priority(each) == highest and _has_its_turn(
                self._clock.now - wait.since
            )
            if (
                has_turn
                and not self._is_held_back(each, wait, domain)
                and (room := self._room_for(each))
            ):
                self._queues.reserve(domain, Reservation(each, room, wait.horizon))
                return

    def _is_held_back(self, waiter: _Waiter, wait: _Wait, domain: Domain) -> bool:
        own = None if isinstance(waiter, Group) else waiter.sched_class
        return own is not None and any(
            consumes_for(other, own)
            and self._holds_producers_back(other)
            and first_of(other).order < wait.horizon
            for other in domain.waiting
        )

    def _samples(self, domain: Domain) -> Iterator[_Sample]:
        for sched_class in domain.waiting:
            first, since, sizes = first_of(sched_class), sched_class.stuck_since, sched_class.sizes
            if sizes is None:
                yield first, since, first, ()
            else:
                rooms = list(map(without_tasks, self._placer.candidates(sched_class)))
                last = next(reversed(sched_class.queue.values()))
                yield first, since, first_fitting(sched_class, rooms), (sizes.largest, last)
        for waiting in domain.waiting_groups.values():
            groups = waiting.queue.values()
            servable = next(self._groups.fitting(waiting, without_tasks), None)
            oldest, newest = next(iter(groups)), next(reversed(groups))
            yield oldest, oldest.stuck_since, servable, (waiting.sizes.largest, newest)

    def _room_for(self, holder: _Waiter) -> dict[ResourcePool, set[str]]:
        room: dict[ResourcePool, set[str]] = {}
        if isinstance(holder, Group):
            for index, node in (self._groups.plan(holder, without_tasks) or {}).items():
                room.setdefault(node.pool, set()).update(dict(holder.spec.bundles[index]))
        else:
            assert holder.sched_class is not None
            for pool in self._placer.candidates(holder.sched_class):
                if without_tasks(pool).fits(holder.demand):
                    room[pool] = set(dict(holder.demand))
                    break
        return room
