"""Finds workers whose `get`s wait on each other, and so can never finish.

A worker says so when a `get` without a timeout has held it up for a second. The last of a cycle
to do that closes it, so that is the only time to look.
"""

from __future__ import annotations

from collections.abc import Iterator

from tidegate.embedded.ledger.autoscaler.planning import Planner
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.model import Actor, Obj, Work, Worker
from tidegate.embedded.ledger.objects.references import Objects
from tidegate.embedded.ledger.resources import describe
from tidegate.embedded.ledger.scheduling.placement import Placer
from tidegate.embedded.ledger.views.names import name_of
from tidegate.embedded.ledger.work.actors import Actors
from tidegate.embedded.ledger.workers.processes import started_tasks

_Party = Worker | Work
_MAX_SHOWN = 12


class Deadlocks:
    def __init__(
        self, ids: Ids, objects: Objects, placer: Placer, actors: Actors, planner: Planner
    ) -> None:
        self._ids, self._objects, self._placer = ids, objects, placer
        self._actors, self._planner = actors, planner

    def describe_cycle(self, origin: Worker) -> str | None:
        came_from: dict[_Party, _Party] = {}
        frontier: list[_Party] = [origin]
        for party in frontier:  # The list grows as we walk it.
            for needed in self._needs(party, origin):
                if needed is origin:
                    return self._tell(origin, party, came_from)
                if needed not in came_from:
                    came_from[needed] = party
                    frontier.append(needed)
        return None

    def _needs(self, party: _Party, origin: Worker) -> Iterator[_Party]:
        """Yield those without whom `party` cannot go on."""
        if isinstance(party, Worker):
            if party.stuck is not None:
                actor = self._actors.living.get(party.stuck.actor)
                yield from [actor] if actor else self._makers(self._objects.all.get(party.stuck.id))
        elif party.worker is not None:
            # What is only in line on a worker will be taken back from it.
            if isinstance(party, Actor) or party in started_tasks(party.worker):
                yield party.worker
        elif party.missing:
            for obj in party.deps:
                yield from self._makers(obj)
        elif self._is_kept_out_by(party, origin):
            yield origin

    def _makers(self, obj: Obj | None) -> list[_Party]:
        if obj is None or obj.value is not None:
            return []
        maker = obj.producer or self._actors.living.get(obj.call_to)
        return [maker] if maker else []

    def _is_kept_out_by(self, work: Work, holder: Worker) -> bool:
        """Say whether `work` fits only where `holder` is, and there only once that has gone."""
        sched_class, lease = work.sched_class, holder.lease
        if sched_class is None or lease is None or work.lease is not None:
            return False
        demand = work.demand
        pools = [p for p in self._placer.candidates(sched_class) if p.resources.could_fit(demand)]
        if pools != [lease.pool]:
            return False
        if sched_class.group is None and self._planner.could_serve(work):
            return False
        total, held = lease.pool.resources.total, dict(lease.held)
        return any(total[name] - held.get(name, 0) < amount for name, amount in demand)

    def _tell(self, origin: Worker, last: _Party, came_from: dict[_Party, _Party]) -> str:
        chain = [last]
        while chain[-1] is not origin:
            chain.append(came_from[chain[-1]])
        steps = [name_of(self._ids, p) for p in reversed(chain) if not isinstance(p, Worker)]
        first = origin.actor or next(iter(origin.tasks.values()), None)
        who = name_of(self._ids, first) if first else f"worker {origin.pid}"
        advice = "Make one of these calls without waiting for it, or give an actor max_concurrency."
        if not isinstance(last, Worker) and last.worker is None and last.sched_class is not None:
            steps.append(f"{describe(last.demand)}, held by {who}")
            advice = "Have the first hold less, or add a node."
        if len(steps) > _MAX_SHOWN:
            steps[_MAX_SHOWN - 1 : -1] = [f"{len(steps) - _MAX_SHOWN} more"]
        waits = ", which waits for ".join(steps)
        return f"A get() can never finish: {who} waits for {waits}. {advice}"
