"""Where work waits for resources, and what has it tried again."""

from __future__ import annotations

from tidegate.embedded.ledger.base.agenda import Agenda
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.model import Domain, Group, Node, ResourcePool, SchedulingClass, Work


def priority(sched_class: SchedulingClass) -> tuple[int, int]:
    """Children go before their parents' siblings, so few parents wait at once; then by age."""
    return -sched_class.depth, next(iter(sched_class.queue.values())).order


class Queues:
    def __init__(self, clock: Clock, agenda: Agenda) -> None:
        self._clock, self._agenda = clock, agenda
        self.general = Domain()
        """For groups, and for all work outside them."""
        self.domains: dict[Domain, None] = {self.general: None}
        """That one, and those of the groups in which work was lately found not to fit."""

    def enqueue(self, work: Work, sched_class: SchedulingClass, first: bool = False) -> None:
        work.sched_class = sched_class
        queue = sched_class.queue
        if not queue:
            sched_class.stuck_since = self._clock.now
            sched_class.domain.waiting[sched_class] = None
        queue[work.id] = work
        if first:
            queue.move_to_end(work.id, last=False)
        self._agenda.woken[sched_class] = None

    def pop(self, sched_class: SchedulingClass) -> Work:
        work = sched_class.queue.popitem(last=False)[1]
        sched_class.stuck_since = self._clock.now
        if not sched_class.queue or sched_class.domain.reserved:
            self._note_progress(sched_class)
        return work

    def remove(self, work: Work) -> None:
        sched_class = work.sched_class
        if sched_class is not None and sched_class.queue.pop(work.id, None) is not None:
            self._note_progress(sched_class)

    def _note_progress(self, sched_class: SchedulingClass) -> None:
        domain = sched_class.domain
        if not sched_class.queue:
            del domain.waiting[sched_class]
        if domain.reserved_for is sched_class:
            self.end_reservation(domain)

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

    def reserve(
        self, domain: Domain, stuck: SchedulingClass | Group, room: dict[ResourcePool, set[str]]
    ) -> None:
        domain.reserved_for, domain.reserved = stuck, room

    def end_reservation(self, domain: Domain) -> None:
        if domain.reserved_for is not None:
            domain.reserved_for, domain.reserved = None, {}
            self.wake(domain)
