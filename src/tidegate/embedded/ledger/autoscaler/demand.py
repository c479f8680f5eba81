"""What waiting work asks of the autoscaler, from a bounded sample of each queue."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterator

from tidegate.embedded.ledger.autoscaler.planning import Planner, Want
from tidegate.embedded.ledger.model import Group, GroupQueue, SchedulingClass
from tidegate.embedded.ledger.resources import Resources
from tidegate.embedded.ledger.scheduling.placement import allows
from tidegate.embedded.ledger.scheduling.queues import first_of
from tidegate.engine.specs import Demand

_MAX_OF_A_CLASS = 10_000
_SAMPLE_OF_A_CLASS = 64
_MAX_GROUPS_OF_A_QUEUE = 100


def class_wants(planner: Planner, sched_class: SchedulingClass) -> list[Want]:
    """In a mixed class, the first that some node could take stand for the rest."""
    total, sizes = min(len(sched_class.queue), _MAX_OF_A_CLASS), sched_class.sizes
    if sizes is None:
        return [Want(first_of(sched_class).demand, total, sched_class)]
    rooms = [room for room, labels in planner.sizes() if allows(sched_class, labels, room.total)]
    feasible = sizes.fitting(functools.partial(_fits_any, rooms))
    sample = [work.demand for work in itertools.islice(feasible, _SAMPLE_OF_A_CLASS)]
    counts = Counter(sample)
    if len(sample) == _SAMPLE_OF_A_CLASS:
        rounds, rest = divmod(total, len(sample))
        counts = Counter({demand: count * rounds for demand, count in counts.items()})
        counts.update(sample[:rest])
    if sizes.largest is not None:  # It may need a type of node that no other does.
        counts.setdefault(sizes.largest.demand, 1)
    return [Want(demand, count, sched_class) for demand, count in counts.items()]


def servable_groups(planner: Planner, waiting: GroupQueue) -> Iterator[Group]:
    rooms = [room for room, _ in planner.sizes()]

    def has_no_amount_too_large(laid_out: Demand) -> bool:
        return all(_fits_any(rooms, (amount,)) for amount in laid_out)

    can_serve: dict[object, bool] = {}
    plausible = waiting.sizes.fitting(has_no_amount_too_large)
    for group in itertools.islice(plausible, _MAX_GROUPS_OF_A_QUEUE):
        if group.spec.bundles not in can_serve:
            can_serve[group.spec.bundles] = planner.could_serve(group)
        if can_serve[group.spec.bundles]:
            yield group


def _fits_any(rooms: list[Resources], demand: Demand) -> bool:
    return any(room.could_fit(demand) for room in rooms)
