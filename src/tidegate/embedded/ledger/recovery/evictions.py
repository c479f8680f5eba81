"""A placement group is removed: stops what runs in its bundles, and gives them back."""

from __future__ import annotations

from tidegate.embedded import wire
from tidegate.embedded.ledger.model import Client, Group, KillReason, Lease
from tidegate.embedded.ledger.scheduling.groups import Groups
from tidegate.embedded.ledger.scheduling.leases import Leases
from tidegate.embedded.ledger.scheduling.queues import Queues
from tidegate.embedded.ledger.states import GroupState
from tidegate.embedded.ledger.work.dispatch import Dispatcher
from tidegate.embedded.ledger.workers.processes import Workers


class Evictions:
    def __init__(
        self,
        queues: Queues,
        leases: Leases,
        groups: Groups,
        workers: Workers,
        dispatcher: Dispatcher,
    ) -> None:
        self._queues, self._leases, self._groups = queues, leases, groups
        self._workers, self._dispatcher = workers, dispatcher

    def on_remove(self, _: Client, remove: wire.RemoveGroup) -> None:
        if remove.id in self._groups.live:
            self.remove(self._groups.live[remove.id])

    def remove(self, group: Group) -> None:
        if group.state is GroupState.REMOVED:
            return
        self._groups.close(group)
        for bundle in filter(None, group.pools):
            while bundle.leases:
                self._evict(next(iter(bundle.leases)))
            self._groups.give_back(bundle)
        self._queues.wake(group.domain)  # Which fails what is queued there.

    def _evict(self, lease: Lease) -> None:
        worker = lease.worker
        who = "Actor" if lease.sched_class.for_actor else "Task"
        failure = wire.Failure(
            f"{who}PlacementGroupRemoved",
            f"The {who.lower()} was stopped: its placement group was removed.",
        )
        if worker is None:
            assert lease.work is not None
            self._dispatcher.fail(lease.work, failure)
            return
        if not lease.sched_class.for_actor:
            failure = wire.Failure(wire.GROUP_REMOVED_WHILE_RUNNING, failure.text)
        self._workers.kill(worker, KillReason(failure))
        self._leases.release(lease)
        for work in (worker.actor, *worker.tasks.values(), *dict(worker.suspended).values()):
            if work is not None:
                self._dispatcher.fail(work, failure)
