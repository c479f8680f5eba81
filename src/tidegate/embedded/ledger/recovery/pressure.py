"""A node runs short of memory: chooses what gives way."""

from __future__ import annotations

from tidegate._sizes import format_size
from tidegate.embedded import wire
from tidegate.embedded.ledger.base.history import History
from tidegate.embedded.ledger.members.nodes import Nodes
from tidegate.embedded.ledger.model import KillReason, Node, Task, Worker
from tidegate.embedded.ledger.resources import memory_of
from tidegate.embedded.ledger.scheduling import memory
from tidegate.embedded.ledger.scheduling.queues import Queues
from tidegate.embedded.ledger.work.tasks import Tasks
from tidegate.embedded.ledger.workers.processes import Workers, subject_of, title_of

_SMALL_BYTES = 32 << 20
"""A worker with no work is stopped first only if it has kept more than this."""
_MAX_STOPS_OF_OLDER = 8
_NEARLY_AS_LARGE = 0.5
"""To stop a task in place of the largest, it must free this share of what that would."""
_CROWDING_SHARE = 0.05
"""If its like hold less than this share of the memory, an actor is too large by itself."""


class Pressure:
    def __init__(
        self, history: History, nodes: Nodes, queues: Queues, workers: Workers, tasks: Tasks
    ) -> None:
        self._history, self._nodes, self._queues = history, nodes, queues
        self._workers, self._tasks = workers, tasks

    def on_pressure(self, node: Node, pressure: wire.Pressure) -> None:
        was_short = node.short_of_memory
        self._nodes.note_memory(node, pressure.short)
        if pressure.short:
            self._workers.retire_idle(node)
        elif was_short:
            self._queues.wake_node(node)
        usage = {node.workers[n]: used for n, used in pressure.usage.items() if n in node.workers}
        if any(worker.kill_reason is not None for worker in usage):
            return  # One is on its way out already, and that may be enough.
        unused = [w for w, used in usage.items() if w.lease is None and used > _SMALL_BYTES]
        if suspects := unused or [worker for worker in usage if worker.lease is not None]:
            excess = {worker: usage[worker] - _declared_bytes(worker) for worker in suspects}
            victim, stranger = max(suspects, key=excess.__getitem__), None
            if victim.actor is not None and node.active_tasks > 1:
                # A task can run again among fewer, where an actor's state would be lost.
                cheap = [w for w in suspects if excess[w] > _SMALL_BYTES and _can_run_again(w)]
                victim = max(cheap, key=excess.__getitem__, default=victim)
            elif _active_beside(victim) <= 0:
                stranger = self._waiting_stranger(victim, excess)
            elif not _declared_bytes(victim):
                victim = _cheapest_like(victim, excess)
            if not self._preempt_like(victim, usage, pressure):
                self._stop(stranger or victim, usage[stranger or victim], pressure, bool(stranger))

    def _preempt_like(
        self, largest: Worker, usage: dict[Worker, int], pressure: wire.Pressure
    ) -> bool:
        """If preemptible actors of one class crowd each other, have the youngest give way."""
        if largest.actor is None or not largest.actor.spec.preemptible:
            return False
        alike = {
            worker: actor
            for worker, used_bytes in usage.items()
            if (actor := worker.actor) and memory.are_alike(largest.actor, actor)
            if used_bytes > _SMALL_BYTES
        }
        if (
            sum(usage[w] for w in alike if w is not largest)
            < pressure.limit_bytes * _CROWDING_SHARE
        ):
            return False
        victim = max(alike, key=lambda worker: alike[worker].order)
        text = (
            f"{title_of(victim)} (pid {victim.pid}) was preempted: its node was using "
            f"{format_size(pressure.used_bytes)} of {format_size(pressure.limit_bytes)}. Fewer "
            "like it now run together. Declare its need of memory, so that no work is lost."
        )
        self._history.record("kill", text, subject_of(victim))
        memory.note_preempted(alike[victim], victim.node)
        failure = wire.Failure(wire.ACTOR_PREEMPTED, text)
        self._workers.kill(victim, KillReason(failure, is_blameless=True, used_bytes=usage[victim]))
        return True

    def _waiting_stranger(self, alone: Worker, excess: dict[Worker, int]) -> Worker | None:
        """Return the youngest task that holds memory while it waits, and is no ancestor of the one
        in `alone`. One that is older than those gives way only a few times, so that stops end."""
        line, task = set(), _running_in(alone)
        while task is not None:
            line.add(task)
            task = self._tasks.unfinished.get(task.parent)
        oldest = min((each.order for each in line), default=0)
        waiting = {
            task.order: worker
            for worker, size_bytes in excess.items()
            if size_bytes > _SMALL_BYTES and _can_run_again(worker)
            if (task := _running_in(worker)) and task not in line
            if task.order > oldest or task.times_stopped < _MAX_STOPS_OF_OLDER
        }
        return waiting[max(waiting)] if waiting and line else None

    def _stop(
        self, victim: Worker, used_bytes: int, pressure: wire.Pressure, gives_way: bool
    ) -> None:
        declared_bytes = _declared_bytes(victim)
        share = f"it held {format_size(used_bytes)}"
        if 0 < declared_bytes < used_bytes:
            share = (
                f"at {format_size(used_bytes)} it was furthest over the "
                f"{format_size(declared_bytes)} that it declared"
            )
        text = (
            f"{title_of(victim)} (pid {victim.pid}) was stopped: its node was using "
            f"{format_size(pressure.used_bytes)} of {format_size(pressure.limit_bytes)}, "
            f"and {share}."
        )
        self._history.record("kill", text, subject_of(victim))
        beside = _active_beside(victim)
        if running := _running_in(victim):
            # What we learn from a first stop is mostly enough. This makes sure that stops end.
            if beside > 0 and (running.stopped_at_bytes or memory_of(running.demand)):
                among = min(running.max_colocated_tasks or beside + 1, beside + 1)
                self._tasks.limit_colocation(running, max(1, among // 2))
            memory.note_stopped(running, max(1, used_bytes))
        # With no other task beside it, a later try would find no more room than this one did.
        alone = beside <= 0 and not gives_way
        advice = " Hold less, or declare its need with memory= so that fewer run beside it."
        if alone and running:
            advice = " No other task ran there. Hold less, or give the node more: init(memory=)."
        if waiting := victim.node.blocked_tasks:
            advice += f" Tasks that wait in get() keep their memory too: its node has {waiting}."
        failure = wire.Failure("OutOfMemoryError", text + advice)
        reason = KillReason(
            failure,
            may_retry=not alone,
            is_blameless=True,
            is_own_memory=alone,
            used_bytes=used_bytes,
        )
        self._workers.kill(victim, reason)


def _cheapest_like(largest: Worker, excess: dict[Worker, int]) -> Worker:
    """Of a function's tasks that are nearly as large, return the youngest of the least stopped.

    A task that is stopped twice runs among far fewer, which leaves the other CPUs idle.
    """
    running = _running_in(largest)
    if running is None or not _is_active(largest):  # Another may be the only one that runs.
        return largest
    costs = {
        worker: (task.times_stopped, -task.order)
        for worker, size_bytes in excess.items()
        if size_bytes >= excess[largest] * _NEARLY_AS_LARGE and _can_run_again(worker)
        if _is_active(worker) and (task := _running_in(worker))
        if task.definition.code is running.definition.code
    }
    return min(costs, key=costs.__getitem__, default=largest)


def _active_beside(worker: Worker) -> int:
    return worker.node.active_tasks - _is_active(worker)


def _is_active(worker: Worker) -> bool:
    return worker.lease is not None and not worker.lease.blocked


def _running_in(worker: Worker) -> Task | None:
    return next(iter(worker.tasks.values()), None)


def _can_run_again(worker: Worker) -> bool:
    running = _running_in(worker)
    return running is not None and running.retries_left != 0


def _declared_bytes(worker: Worker) -> int:
    work = worker.actor or _running_in(worker)
    reserved = memory_of(work.demand) if work else 0
    return reserved or worker.worker_pool.kind.max_memory_bytes or 0
