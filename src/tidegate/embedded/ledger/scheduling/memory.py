"""Learns what tasks need that declare no memory, and says whether a node has room for one more.

Nothing is reserved. A task that would not fit only waits for running tasks whose need is known, so
a wrong estimate costs time or a retry, and never keeps a task out for good.
"""

from __future__ import annotations

from collections.abc import Iterator

from tidegate._sizes import MIB
from tidegate.embedded import wire
from tidegate.embedded.ledger.footprint import Estimate, Footprint, likely_peak_bytes
from tidegate.embedded.ledger.model import Actor, Lease, Node, SchedulingClass, Task, Work
from tidegate.embedded.ledger.objects.inline import inline_bytes
from tidegate.embedded.ledger.resources import memory_of

NOTABLE_BYTES = 16 * MIB
"""We begin to learn about a function once one of its tasks has taken this much."""
_LIGHT_SHARE = 1 / 8
"""Tasks start unchecked if one on each CPU would take no more than this share of the room."""


def learn(task: Task, peak_bytes: int, duration_s: float) -> None:
    peak_bytes = max(peak_bytes, task.stopped_at_bytes)
    _footprint_of(task).add(_input_bytes(task), peak_bytes, duration_s)


def note_stopped(task: Task, used_bytes: int) -> None:
    task.times_stopped += 1
    task.stopped_at_bytes = max(task.stopped_at_bytes, used_bytes)
    footprint = _footprint_of(task)
    footprint.guess(_input_bytes(task), int(footprint.need_after_stop(used_bytes)))


def learned_bytes(work: Work) -> int:
    """Return what work is likely to need at most, or 0 if it declares that or we do not know."""
    if type(work) is not Task or work.definition.code.footprint is None or memory_of(work.demand):
        return 0
    return int(likely_peak_bytes([_estimate(work)]))


def is_heavy(work: Work, node: Node) -> bool:
    return learned_bytes(work) * (node.cpus or 1) > node.task_room_bytes * _LIGHT_SHARE


def lacks_room(work: Work, node: Node) -> bool:
    """Say whether work should wait for one of the node's running tasks to end."""
    if type(work) is not Task or not is_heavy(work, node):
        return False
    estimates, can_wait = [_estimate(work)], False
    for lease, task in _running(node):
        estimates.append(_estimate(task))
        # One that is blocked may be waiting for this very task.
        can_wait |= not lease.blocked and (is_heavy(task, node) or memory_of(task.demand) > 0)
    return can_wait and likely_peak_bytes(estimates) > node.task_room_bytes


def note_preempted(actor: Actor, node: Node) -> None:
    """Each time, fewer of its like may run together. So preemptions end."""
    actor.scope.max_alike[actor.spec.class_name, node.number] = max(1, _count_like(actor, node) - 1)


def note_ended(actor: Actor) -> None:
    """A later experiment may need less, and Tune gives its class the same name."""
    scope, name = actor.scope, actor.spec.class_name
    if scope.max_alike and not any(are_alike(actor, other) for other in scope.actors):
        scope.max_alike = {key: most for key, most in scope.max_alike.items() if key[0] != name}


def is_one_too_many(work: Work, node: Node) -> bool:
    """Say whether this is an actor that should wait for one of its like to end."""
    if type(work) is not Actor or not work.spec.preemptible:
        return False
    most = work.scope.max_alike.get((work.spec.class_name, node.number))
    return most is not None and _count_like(work, node) >= most


def are_alike(one: Actor, other: Actor) -> bool:
    is_same = one.scope is other.scope and one.spec.class_name == other.spec.class_name
    return is_same and other.spec.preemptible


def _count_like(actor: Actor, node: Node) -> int:
    holders = (lease.work or (lease.worker and lease.worker.actor) for lease in node.leases)
    return sum(type(each) is Actor and are_alike(actor, each) for each in holders)


def would_crowd_out_children(sched_class: SchedulingClass, node: Node) -> bool:
    """Say whether deeper tasks wait for room. More parents would take it, and then wait too."""
    return not sched_class.for_actor and any(
        other.depth > sched_class.depth
        and other.scope is sched_class.scope
        and lacks_room(next(iter(other.queue.values())), node)
        for other in sched_class.domain.waiting
    )


def _running(node: Node) -> Iterator[tuple[Lease, Task]]:
    for lease in node.leases:
        work = lease.work or (lease.worker and next(iter(lease.worker.tasks.values()), None))
        if type(work) is Task:
            yield lease, work


def _estimate(task: Task) -> Estimate:
    footprint, declared_bytes = task.definition.code.footprint, memory_of(task.demand)
    if declared_bytes or footprint is None:
        return Estimate(declared_bytes)
    usual, own_bytes = footprint.estimate(_input_bytes(task)), task.stopped_at_bytes
    return Estimate(footprint.need_after_stop(own_bytes)) if own_bytes > usual.mean_bytes else usual


def _footprint_of(task: Task) -> Footprint:
    code = task.definition.code
    if code.footprint is None:
        code.footprint = Footprint()
    return code.footprint


def _input_bytes(task: Task) -> int:
    values = (obj.value for obj in (*task.deps, *task.nested))
    sizes = (v.size_bytes if type(v) is wire.Stored else inline_bytes(v) for v in values)
    return len(task.args or b"") + sum(sizes)
