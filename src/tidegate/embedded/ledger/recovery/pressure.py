"""A node runs short of memory: one sort key, `Cost`, chooses the worker that gives way."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import NamedTuple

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
"""To free less than this is not worth going before the largest."""
_MAX_STOPS_OF_OLDER = 8
_NEARLY_AS_LARGE = 0.5
_CROWDING_SHARE = 0.05
"""If its like hold less than this share of the memory, an actor is too large by itself."""
_MAX_SHOWN = 5


class Loss(enum.IntEnum):
    """What a stop loses, from least to most."""

    NOTHING = enum.auto()
    ONE_TRY = enum.auto()
    ONE_TURN = enum.auto()
    THE_WORK = enum.auto()


_IN_WORDS = {
    Loss.NOTHING: "has no work",
    Loss.ONE_TRY: "can run again",
    Loss.ONE_TURN: "takes turns with its like",
    Loss.THE_WORK: "would lose its work, or free little",
}


class Cost(NamedTuple):
    """Of stopping a worker. The least goes first."""

    loss: Loss
    is_bystander: bool
    """Whether it runs another function than the largest does."""
    times_stopped: int
    """A task that is stopped twice runs among far fewer, which leaves the other CPUs idle."""
    tie_breaker: int
    """Of work that runs again the youngest goes first, and of the rest the largest."""


class Pressure:
    def __init__(
        self, history: History, nodes: Nodes, queues: Queues, workers: Workers, tasks: Tasks
    ) -> None:
        self._history, self._nodes, self._queues = history, nodes, queues
        self._workers, self._tasks = workers, tasks
        self._last_node: int | None = None
        self._last_order: list[str] = []
        """The first workers in the last ranking, for `explain`."""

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
        costs = self._costs(usage, pressure.limit_bytes)
        if not (ranked := sorted(costs, key=costs.__getitem__)):
            return
        self._last_node, self._last_order = (
            node.number,
            [
                f"{title_of(w)} (pid {w.pid}) held {format_size(usage[w])}, and "
                f"{_IN_WORDS[costs[w].loss]}"
                for w in ranked[:_MAX_SHOWN]
            ],
        )
        victim, loss = ranked[0], costs[ranked[0]].loss
        if loss is Loss.ONE_TURN:
            self._preempt(victim, usage[victim], pressure)
        else:
            self._stop(victim, usage[victim], pressure, gives_way=loss is Loss.ONE_TRY)

    def explain(self, node: Node) -> Iterator[str]:
        if node.number == self._last_node:
            yield "When it last ran short of memory, the first of these was stopped:"
            yield from (f"{place}. {words}." for place, words in enumerate(self._last_order, 1))

    def _costs(self, usage: dict[Worker, int], limit_bytes: int) -> dict[Worker, Cost]:
        excess = {
            worker: used_bytes - _declared_bytes(worker) if worker.lease else used_bytes
            for worker, used_bytes in usage.items()
            if worker.lease is not None or used_bytes > _SMALL_BYTES
        }
        if not excess:
            return {}
        largest = max(excess, key=excess.__getitem__)
        losses = dict.fromkeys(excess, Loss.THE_WORK)
        losses |= dict.fromkeys(_crowd_of(largest, usage, limit_bytes), Loss.ONE_TURN)
        losses |= dict.fromkeys(self._able_to_give_way(largest, excess), Loss.ONE_TRY)
        losses |= {worker: Loss.NOTHING for worker in excess if worker.lease is None}
        culprit = _running_in(largest)

        def cost(worker: Worker) -> Cost:
            loss, task = losses[worker], _running_in(worker)
            if loss is Loss.ONE_TRY and task is not None:
                is_alike = culprit is not None and task.definition.code is culprit.definition.code
                return Cost(loss, not is_alike, task.times_stopped, -task.order)
            if loss is Loss.ONE_TURN and worker.actor is not None:
                return Cost(loss, False, 0, -worker.actor.order)
            return Cost(loss, False, 0, -excess[worker])

        return {worker: cost(worker) for worker in excess}

    def _able_to_give_way(self, largest: Worker, excess: dict[Worker, int]) -> list[Worker]:
        """Return the workers whose tasks could run again, and would then find more room.

        Among several that run, one must be nearly as large as the largest. The only task that runs
        would find no more, nor would its ancestors. A task that waits and is older than those gives
        way only a few times, so that stops end.
        """
        tasks = {
            worker: task
            for worker, size_bytes in excess.items()
            if size_bytes > _SMALL_BYTES
            and (task := _running_in(worker))
            and task.retries_left != 0
        }
        if largest.node.active_tasks > 1:
            rivals = [*tasks] if largest.actor else [largest]
            enough_bytes = max((excess[w] for w in rivals), default=0) * _NEARLY_AS_LARGE
            return [worker for worker in tasks if excess[worker] >= enough_bytes]
        line, task = set(), _running_in(next(filter(_is_active, excess), largest))
        while task is not None:
            line.add(task)
            task = self._tasks.unfinished.get(task.parent)
        oldest = min((each.order for each in line), default=0)
        return [
            worker
            for worker, task in tasks.items()
            if line and task not in line
            if task.order > oldest or task.times_stopped < _MAX_STOPS_OF_OLDER
        ]

    def _preempt(self, victim: Worker, used_bytes: int, pressure: wire.Pressure) -> None:
        assert victim.actor is not None
        text = (
            f"{title_of(victim)} (pid {victim.pid}) was preempted: its node was using "
            f"{format_size(pressure.used_bytes)} of {format_size(pressure.limit_bytes)}. Fewer "
            "like it now run together. Declare its need of memory, so that no work is lost."
        )
        self._history.record("kill", text, subject_of(victim))
        memory.note_preempted(victim.actor, victim.node)
        failure = wire.Failure(wire.ACTOR_PREEMPTED, text)
        self._workers.kill(victim, KillReason(failure, is_blameless=True, used_bytes=used_bytes))

    def _stop(
        self, victim: Worker, used_bytes: int, pressure: wire.Pressure, gives_way: bool
    ) -> None:
        declared_bytes = _declared_bytes(victim)
        share = f"it held {format_size(used_bytes)}"
        if 0 < declared_bytes < used_bytes:
            share = (
                f"at {format_size(used_bytes)} it was among those furthest over the "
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


def _crowd_of(largest: Worker, usage: dict[Worker, int], limit_bytes: int) -> list[Worker]:
    """If it is a preemptible actor that others of its class crowd, return them all."""
    if largest.actor is None or not largest.actor.spec.preemptible:
        return []
    alike = [
        worker
        for worker, used_bytes in usage.items()
        if worker.actor and memory.are_alike(largest.actor, worker.actor)
        if used_bytes > _SMALL_BYTES
    ]
    others_bytes = sum(usage[worker] for worker in alike if worker is not largest)
    return alike if others_bytes >= limit_bytes * _CROWDING_SHARE else []


def _active_beside(worker: Worker) -> int:
    return worker.node.active_tasks - _is_active(worker)


def _is_active(worker: Worker) -> bool:
    return worker.lease is not None and not worker.lease.blocked


def _running_in(worker: Worker) -> Task | None:
    return next(iter(worker.tasks.values()), None)


def _declared_bytes(worker: Worker) -> int:
    work = worker.actor or _running_in(worker)
    reserved = memory_of(work.demand) if work else 0
    return reserved or worker.worker_pool.kind.max_memory_bytes or 0
