"""What is known of actors' calls, which go straight from caller to actor.

Nodes bring the actors' rings when someone looks in, and when an actor ends. A call that fails or is
tried again is told at once: by its actor, or if that gave no answer, by its caller.
"""

from __future__ import annotations

from collections import OrderedDict

from msgspec import Struct

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.call_batches import CallBatch, ids_in
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.base.runs import Run
from tidegate.embedded.ledger.base.task_log import MAX_ENDED, TaskLog
from tidegate.embedded.ledger.model import JobClient, KillReason, Node, ProtocolError, Worker
from tidegate.engine.records import BATCH_ACTORS


class ActorUse(Struct, gc=False):
    last_call: str | None = None
    last_call_at: float | None = None
    peak_bytes: int = 0


class Calls:
    def __init__(self, clock: Clock, log: TaskLog) -> None:
        self._clock, self._log = clock, log
        self.running: dict[Worker, list[Run]] = {}
        """As of the last report."""
        self.uses: OrderedDict[int, ActorUse] = OrderedDict()
        """By actor, for the last that were heard of."""

    def on_ring(self, node: Node, ring: wire.RingNews) -> None:
        if len(ring.entries) % wire.CALL_ENTRY.size:
            raise ProtocolError("The entries of a ring are cut short.")
        worker = node.workers.get(ring.worker)
        if worker is None:
            return
        where = worker.scope.job, node.number, worker.pid, worker.actor_id
        ids = ids_in(ring.entries)
        now, is_batch = self._clock.now, worker.actor_name in BATCH_ACTORS
        batch = CallBatch(ring.entries, ids, now, *where, ring.inherited_bytes, is_batch)
        self.running[worker] = running = batch.running()
        for run in running:
            run.attempts += before.attempts if (before := self._log.failure(run.id)) else 0
        if not running:
            del self.running[worker]
        if ring.succeeded > 0 or len(ids) > len(running):
            self._log.add_calls(batch, max(0, ring.succeeded))
        if ids:
            self._note_call(batch.run(len(ids) - 1))
            self.note_memory(worker, batch.peak_bytes())

    def on_ended(self, worker: Worker, ended: wire.CallEnded) -> None:
        run = self._started(worker, ended.id, ended.name)
        run.attempts, run.started_at, run.peak_bytes = ended.attempt, ended.at, ended.peak_bytes
        if ended.failure is None:
            before = self._log.failure(run.id)
            self._log.add_recovered(run, before.error if before else None)
        else:
            self._log.add_failure(run, ended.failure, ended.at is not None, ended.is_final)
        self._note_call(run)
        self.note_memory(worker, run.peak_bytes)

    def on_unanswered(self, caller: JobClient, call: wire.CallUnanswered) -> None:
        if call.name.partition(".")[0] in BATCH_ACTORS:  # A map counts its items itself.
            return
        run = self._log.failure(call.id)
        if run is not None and run.attempts >= call.attempt:  # Its actor's end was told first.
            self._log.count_failure(run)
            return
        now, job = self._clock.now, caller.scope.job
        run = run or Run(call.id, call.name, job, 0, None, now, actor=call.actor)
        self._log.add_failure(run, call.failure, is_own=run.attempts > 0)

    def cut_off(self, worker: Worker, reason: KillReason) -> None:
        """Fail the calls that an actor was running. Their callers say whether that is final."""
        self.note_memory(worker, reason.used_bytes)
        death = worker.actor_death
        failure = death if death and death.kind == wire.ACTOR_ENDED else reason.failure
        if failure.kind == "WorkerCrashedError":  # Name it as its callers will.
            failure = wire.Failure("ActorDiedError", failure.text)
        for run in self.running.pop(worker, ()):
            before = self._log.failure(run.id)
            run.attempts = before.attempts + 1 if before else 1
            run.ended_at, run.peak_bytes = self._clock.now, reason.used_bytes
            self._log.add_failure(run, failure, is_own=True, is_final=worker.scope.ended)

    def cut_off_all(self) -> None:
        for worker in list(self.running):
            self.cut_off(worker, KillReason(wire.Failure(wire.JOB_ENDED, "The cluster ended.")))

    def forget(self, worker: Worker) -> None:
        """With its node gone, nobody can say which of its calls were still running."""
        self.running.pop(worker, None)

    def note_memory(self, worker: Worker, used_bytes: int) -> None:
        if worker.actor_id and used_bytes:
            use = self._use(worker.actor_id)
            use.peak_bytes = max(use.peak_bytes, used_bytes)

    def _started(self, worker: Worker, call: int, name: str) -> Run:
        where = worker.node.number, worker.pid
        job, now = worker.scope.job, self._clock.now
        is_batch = worker.actor_name in BATCH_ACTORS
        return Run(call, name, job, 1, None, now, *where, is_batch=is_batch, actor=worker.actor_id)

    def _note_call(self, run: Run) -> None:
        use = self._use(run.actor)
        if run.started_at is not None and run.started_at >= (use.last_call_at or 0):
            use.last_call, use.last_call_at = run.name, run.started_at

    def _use(self, actor: int) -> ActorUse:
        use = self.uses.setdefault(actor, ActorUse())
        self.uses.move_to_end(actor)
        if len(self.uses) > MAX_ENDED:
            self.uses.popitem(last=False)
        return use
