"""A driver leaves or a detached actor dies: ends all that was in its scope."""

from __future__ import annotations

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.agenda import Agenda, ScopeEnded
from tidegate.embedded.ledger.members.clients import Clients
from tidegate.embedded.ledger.model import KillReason, Scope
from tidegate.embedded.ledger.recovery.evictions import Evictions
from tidegate.embedded.ledger.scheduling.groups import Groups
from tidegate.embedded.ledger.scheduling.leases import Leases
from tidegate.embedded.ledger.work.actors import Actors
from tidegate.embedded.ledger.work.tasks import Tasks
from tidegate.embedded.ledger.workers.processes import Workers


class JobEndings:
    def __init__(
        self,
        agenda: Agenda,
        clients: Clients,
        leases: Leases,
        groups: Groups,
        workers: Workers,
        tasks: Tasks,
        actors: Actors,
        evictions: Evictions,
    ) -> None:
        self._agenda, self._clients, self._leases, self._groups = agenda, clients, leases, groups
        self._workers, self._tasks, self._actors = workers, tasks, actors
        self._evictions = evictions

    def end(self, scope: Scope, why: str) -> None:
        self._clients.mark_ended(scope)
        failure = wire.Failure(wire.JOB_ENDED, f"The job behind this object is gone: {why}.")
        self._actors.end_scope(scope, why)
        for worker in self._workers.all.values():
            if worker.scope is scope and not worker.worker_pool.kind.for_actor:
                self._workers.kill(worker, KillReason(failure))
                self._leases.release_early(worker)
        self._tasks.end_scope(scope, failure)
        for group in list(scope.groups.values()):
            self._evictions.remove(group)
        self._groups.forget_removed(scope)
        self._agenda.news.append(ScopeEnded(scope))
