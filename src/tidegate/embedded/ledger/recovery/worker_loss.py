"""A worker's process ends: says why, and retries or fails what it was running."""

from __future__ import annotations

from tidegate.debugging.wording import describe_exit, describe_timeout
from tidegate.embedded import wire
from tidegate.embedded.ledger.base.history import History
from tidegate.embedded.ledger.model import KillReason, Node, Worker
from tidegate.embedded.ledger.recovery.departures import Departures
from tidegate.embedded.ledger.scheduling.leases import Leases
from tidegate.embedded.ledger.states import NodeState, WorkerState
from tidegate.embedded.ledger.work.actors import Actors
from tidegate.embedded.ledger.work.calls import Calls
from tidegate.embedded.ledger.work.cancelling import Cancelling
from tidegate.embedded.ledger.work.definitions import Definitions
from tidegate.embedded.ledger.work.dispatch import Dispatcher
from tidegate.embedded.ledger.work.tasks import Tasks
from tidegate.embedded.ledger.workers.pools import WorkerPools
from tidegate.embedded.ledger.workers.processes import Workers, subject_of, title_of
from tidegate.limits.guard import over_limit_message


class WorkerLoss:
    def __init__(
        self,
        history: History,
        leases: Leases,
        workers: Workers,
        pools: WorkerPools,
        definitions: Definitions,
        tasks: Tasks,
        cancelling: Cancelling,
        actors: Actors,
        calls: Calls,
        dispatcher: Dispatcher,
        departures: Departures,
    ) -> None:
        self._history, self._leases, self._workers, self._pools = history, leases, workers, pools
        self._definitions, self._tasks, self._actors = definitions, tasks, actors
        self._dispatcher, self._departures, self._cancelling = dispatcher, departures, cancelling
        self._calls = calls

    def on_exited(self, node: Node, exited: wire.Exited) -> None:
        worker = node.workers.get(exited.number)
        if worker is None:
            return
        reason, ran = self._why(worker, exited), list(worker.tasks.values())
        self._calls.cut_off(worker, reason)
        self.lose(worker, reason)
        for task in ran if exited.overdue_stack is not None else ():
            self._cancelling.kill_children(worker, task)

    def _why(self, worker: Worker, exited: wire.Exited) -> KillReason:
        who, limit = title_of(worker), worker.worker_pool.kind.max_memory_bytes
        task = next(iter(worker.tasks.values()), None)
        if exited.used_bytes is not None and limit is not None:
            during = worker.running.method if worker.running else ""
            text = over_limit_message(who, worker.pid, exited.used_bytes, limit, during)
            self._history.record("kill", text, subject_of(worker))
            retry = task is not None and task.definition.spec.retry_over_limit
            failure = wire.Failure("OutOfMemoryError", text)
            return KillReason(failure, retry, is_own_memory=True, used_bytes=exited.used_bytes)
        if worker.kill_reason is not None:
            return worker.kill_reason
        spec = None if task is None else task.definition.spec
        if exited.overdue_stack is not None and spec is not None and spec.timeout_s is not None:
            text = describe_timeout(who, worker.pid, spec.timeout_s, exited.overdue_stack)
            self._history.record("kill", text.partition(" It was at")[0], subject_of(worker))
            return KillReason(wire.Failure("TaskTimeoutError", text), spec.retry_timeout)
        if exited.overdue_stack is not None and worker.actor is not None:
            text = describe_timeout("The call", worker.pid, None, exited.overdue_stack)
            return KillReason(wire.Failure("TaskTimeoutError", text), may_retry=False)
        text = f"{who} (pid {worker.pid}) {describe_exit(exited.status)}."
        if worker.actor or task:
            self._history.record("death", text, subject_of(worker))
        return KillReason(wire.Failure("WorkerCrashedError", text), may_retry=True)

    def lose(self, worker: Worker, reason: KillReason) -> None:
        never_started = worker.state is WorkerState.STARTING
        self._departures.on_closed(worker)
        self._workers.strike_off(worker)
        self._definitions.forget_worker(worker)
        self._calls.forget(worker)
        if worker.lease is not None:
            self._leases.release(worker.lease)
        self._tasks.lose_worker(worker, reason)
        if worker.actor is not None:
            self._actors.lose_worker(worker.actor, reason)
        if never_started and worker.node.state is not NodeState.DEAD:
            work = self._pools.note_failed_start(worker.worker_pool)
            if work is not None:
                cause = reason.failure.text
                text = f"No worker could be started for it. {cause} Its output says why."
                self._dispatcher.fail(work, wire.Failure("RuntimeEnvSetupError", text))
        self._pools.remove(worker)
