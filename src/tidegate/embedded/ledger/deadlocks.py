"""Finds workers whose `get`s wait on each other, and so can never finish.

A worker says so when a `get` without a timeout has held it up for a second. The last of a cycle
to do that closes it, so that is the only time to look.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tidegate.embedded import wire
from tidegate.embedded.ledger.model import Actor, Obj, Task, Worker
from tidegate.embedded.ledger.pool import describe

if TYPE_CHECKING:
    from tidegate.embedded.ledger.core import Ledger

_Party = Worker | Task | Actor
_MAX_SHOWN = 12


def on_stuck(ledger: Ledger, worker: Worker, stuck: wire.Stuck) -> None:
    worker.stuck = stuck if stuck.id else None
    if worker.scope is not None and (text := describe_cycle(ledger, worker)):
        ledger.warn(worker.scope, text)


def describe_cycle(ledger: Ledger, origin: Worker) -> str | None:
    came_from: dict[_Party, _Party] = {}
    frontier: list[_Party] = [origin]
    for party in frontier:  # The list grows as we walk it.
        for needed in _needs(ledger, party, origin):
            if needed is origin:
                return _tell(ledger, origin, party, came_from)
            if needed not in came_from:
                came_from[needed] = party
                frontier.append(needed)
    return None


def _needs(ledger: Ledger, party: _Party, origin: Worker) -> Iterator[_Party]:
    """Yield those without whom `party` cannot go on."""
    if isinstance(party, Worker):
        if party.stuck is not None:
            actor = ledger.actors.living.get(party.stuck.actor)
            yield from [actor] if actor else _makers(ledger, ledger.objects.all.get(party.stuck.id))
    elif party.worker is not None:
        # What is only queued on a worker will be taken back from it.
        if isinstance(party, Actor) or party is next(iter(party.worker.tasks.values())):
            yield party.worker
    elif party.missing:
        for obj in party.deps:
            yield from _makers(ledger, obj)
    elif _is_kept_out_by(ledger, party, origin):
        yield origin


def _makers(ledger: Ledger, obj: Obj | None) -> list[_Party]:
    if obj is None or obj.value is not None:
        return []
    maker = obj.producer or ledger.actors.living.get(obj.call_to)
    return [maker] if maker else []


def _is_kept_out_by(ledger: Ledger, work: Task | Actor, holder: Worker) -> bool:
    """Say whether `work` fits only where `holder` is, and there only once that has gone."""
    shape, lease = work.shape, holder.lease
    if shape is None or lease is None or work.lease is not None:
        return False
    pools = [p for p in ledger.scheduler.candidates(shape) if p.resources.could_fit(shape.demand)]
    if pools != [lease.pool] or (shape.group is None and ledger.autoscaler.could_serve(shape)):
        return False
    total, held = lease.pool.resources.total, dict(lease.held)
    return any(total[name] - held.get(name, 0) < amount for name, amount in shape.demand)


def _tell(ledger: Ledger, origin: Worker, last: _Party, came_from: dict[_Party, _Party]) -> str:
    chain = [last]
    while chain[-1] is not origin:
        chain.append(came_from[chain[-1]])
    steps = [name_of(ledger, party) for party in reversed(chain) if not isinstance(party, Worker)]
    first = origin.actor or next(iter(origin.tasks.values()), None)
    who = name_of(ledger, first) if first else f"worker {origin.pid}"
    advice = "Make one of these calls without waiting for it, or give an actor max_concurrency."
    if not isinstance(last, Worker) and last.worker is None and last.shape is not None:
        steps.append(f"{describe(last.shape.demand)}, held by {who}")
        advice = "Have the first hold less, or add a node."
    if len(steps) > _MAX_SHOWN:
        steps[_MAX_SHOWN - 1 : -1] = [f"{len(steps) - _MAX_SHOWN} more"]
    return f"A get() can never finish: {who} waits for {', which waits for '.join(steps)}. {advice}"


def name_of(ledger: Ledger, work: Task | Actor) -> str:
    if isinstance(work, Task):
        return f"task {work.template.spec.name} ({ledger.hex(work.id)})"
    return f"actor {work.spec.class_name} ({ledger.hex(work.id)})"
