"""Where work waits for resources, and what has it tried again."""

from __future__ import annotations

from tidegate.embedded.ledger.base.agenda import Agenda
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.model import Domain, Node, Reservation, SchedulingClass, Task, Work


def first_of(sched_class: SchedulingClass) -> Work:
    return next(iter(sched_class.queue.values()))


def own_priority(work: Work) -> int:
    return (work.definition.spec if isinstance(work, Task) else work.spec).needs.priority or 0


def is_outranked(work: Work, domain: Domain) -> bool:
    """Say whether work of a higher priority waits."""
    own = own_priority(work)
    return any(own_priority(first_of(other)) > own for other in domain.waiting)


def priority(sched_class: SchedulingClass, work: Work | None = None) -> tuple[int, ...]:
    """Return the rank of work in a class, by default of its first. Lower goes first.

    A job's priority comes first, and then the work's own. Then children go before their parents'
    siblings, so few parents wait at once. Then tasks that take new stored results go before those
    that made them, so little data is held at once. Then by age.
    """
    work = work or first_of(sched_class)
    jobs, own = sched_class.scope.config.priority, sched_class.is_ranked and own_priority(work)
    return -jobs, -own, -sched_class.depth, -sched_class.generation, work.order


class Queues:
    def __init__(self, clock: Clock, agenda: Agenda) -> None:
        self._clock, self._agenda = clock, agenda
        self.general = Domain()
        """For groups, and for all work outside them."""
        self.domains: dict[Domain, None] = {self.general: None}
        """That one, and those of the placed groups in which work was lately found not to fit."""

    def enqueue(self, work: Work, sched_class: SchedulingClass, first: bool = False) -> None:
        work.sched_class = sched_class
        queue = sched_class.queue
        if not queue:
            sched_class.stuck_since = self._clock.now
            sched_class.domain.waiting[sched_class] = None
        queue[work.id] = work
        if first:
            queue.move_to_end(work.id, last=False)
        if sched_class.sizes is not None:
            sched_class.sizes.add(work, work.demand, first)
        self._agenda.woken[sched_class] = None

    def pop(self, sched_class: SchedulingClass) -> Work:
        """Take the first out of a queue, to run it."""
        work = sched_class.queue.popitem(last=False)[1]
        sched_class.stuck_since = self._clock.now
        if not sched_class.queue:
            del sched_class.domain.waiting[sched_class]
        if sched_class.sizes is not None or sched_class.domain.reservation is not None:
            self._note_gone(work, sched_class)
        return work

    def remove(self, work: Work) -> None:
        """Take work out of its queue, wherever it is in there."""
        sched_class = work.sched_class
        assert sched_class is not None
        del sched_class.queue[work.id]
        if not sched_class.queue:
            del sched_class.domain.waiting[sched_class]
        self._note_gone(work, sched_class)

    def _note_gone(self, work: Work, sched_class: SchedulingClass) -> None:
        if sched_class.sizes is not None:
            sched_class.sizes.remove(work)
        reservation = sched_class.domain.reservation
        if reservation is not None and reservation.holder is work:
            self.end_reservation(sched_class.domain)

    def note_busy(self, domain: Domain) -> None:
        self.domains[domain] = None

    def note_empty(self, domain: Domain) -> None:
        if domain is not self.general:
            del self.domains[domain]

    # Waking

    def wake(self, domain: Domain) -> None:
        """Have everything that waits in `domain` tried again."""
        if domain.waiting:
            self._agenda.woken.update(domain.waiting)
        if domain.waiting_groups:
            self._agenda.groups_woken = True

    def wake_node(self, node: Node) -> None:
        """Have everything tried again that could run on `node`."""
        self.wake(self.general)
        for pool in node.bundles:
            assert pool.group is not None
            self.wake(pool.group.domain)

    def wake_all(self) -> None:
        for domain in self.domains:
            self.wake(domain)

    # Room that is set aside

    def reserve(self, domain: Domain, reservation: Reservation) -> None:
        domain.reservation = reservation

    def end_reservation(self, domain: Domain) -> None:
        if domain.reservation is not None:
            domain.reservation = None
            self.wake(domain)
