"""The table of workers: each one's start, and the ways in which it is told to go."""

from __future__ import annotations

from itertools import islice

from tidegate.debugging.wording import actor_title
from tidegate.embedded import wire
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.base.history import History
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.members.clients import Clients
from tidegate.embedded.ledger.model import (
    JobClient,
    KillReason,
    Node,
    ProtocolError,
    Task,
    Worker,
    WorkerPool,
)
from tidegate.embedded.ledger.objects.inline import InlineBudget
from tidegate.embedded.ledger.scheduling.leases import Leases
from tidegate.embedded.ledger.states import WorkerState

_STARTING, _IDLE, _BUSY, _LEAVING = WorkerState

_EXIT_TIMEOUT_S = 5.0
_OVERDUE = KillReason(wire.Failure("WorkerCrashedError", "It did not exit when told to."))


def title_of(worker: Worker) -> str:
    """Name a worker by what it runs, for the start of a sentence."""
    if worker.tasks:
        return f"Task {next(iter(worker.tasks.values())).definition.spec.name}"
    spec = worker.actor and worker.actor.spec
    return actor_title(spec.class_name, spec.name) if spec else "A worker"


def subject_of(worker: Worker) -> int:
    """Return the id of what `title_of` names."""
    return next(iter(worker.tasks.values())).id if worker.tasks else worker.actor_id


def started_tasks(worker: Worker) -> list[Task]:
    """Return the running task, after any that wait beneath it."""
    return [task for _, task in worker.suspended] + list(islice(worker.tasks.values(), 1))


class Workers:
    def __init__(
        self,
        ids: Ids,
        clock: Clock,
        outbox: Outbox,
        history: History,
        clients: Clients,
        inline: InlineBudget,
        leases: Leases,
    ) -> None:
        self._ids, self._clock, self._outbox, self._history = ids, clock, outbox, history
        self._clients, self._inline, self._leases = clients, inline, leases
        self.all: dict[int, Worker] = {}

    def spawn(self, pool: WorkerPool) -> None:
        number, node, scope = self._ids.new_number(), pool.node, pool.scope
        worker = Worker(number=number, node=node, scope=scope, worker_pool=pool)
        self.all[number] = node.workers[number] = worker
        self._clients.expect(worker)
        pool.size += 1
        pool.starting += 1
        node.starting += 1
        if not pool.kind.for_actor:
            node.task_workers += 1
            node.last_spawn_at = self._clock.now
        spawn = wire.Spawn(number, scope.job, scope.encoded_config, pool.key)
        preload = scope.preload
        if len(preload.modules) > (sent := preload.sent.get(node.number, 0)):
            spawn.modules = list(preload.modules)[sent:]
            preload.sent[node.number] = len(preload.modules)
        self._outbox.send(node.number, spawn)

    def attach(self, worker: Worker, pid: int) -> bool:
        """Take in a worker that has started, and say whether it is still wanted."""
        if worker.pid or pid <= 0:
            raise ProtocolError("A worker attaches once, with its process id.")
        self._clients.attach(worker, pid)
        self._inline.greet(worker)
        if not worker.scope.has_stdout:
            self._outbox.send(worker.number, wire.StdoutClosed())
        if worker.state is _STARTING:
            self._set_state(worker, _IDLE)
            worker.worker_pool.failed_starts = 0
            return True
        if worker.kill_reason is None:
            self._outbox.send(worker.number, wire.Retire())
        return False

    def on_leftovers(self, worker: Worker, leftovers: wire.Leftovers) -> None:
        worker.leftover_bytes = leftovers.size_bytes

    def on_stdout_closed(self, driver: JobClient, closed: wire.StdoutClosed) -> None:
        driver.scope.has_stdout = False
        for worker in self.all.values():
            if worker.scope is driver.scope and worker.pid:
                self._outbox.send(worker.number, closed)

    def on_warning(self, node: Node, warning: wire.WorkerWarning) -> None:
        worker = node.workers.get(warning.worker)
        if worker is not None:
            text = f"{title_of(worker)} (pid {worker.pid}) {warning.text}"
            self._history.warn(worker.scope, text)

    # Endings

    def retire(self, worker: Worker, deadline: bool = False) -> None:
        """Have a worker exit in good order; with `deadline`, kill it if that takes long."""
        if worker.state is not _LEAVING:
            self._set_state(worker, _LEAVING)
            self._outbox.send(worker.number, wire.Retire())
        if deadline and worker.number in self.all:
            self._clock.after(_EXIT_TIMEOUT_S, lambda: self.kill(worker, _OVERDUE), worker)

    def retire_idle(self, node: Node) -> None:
        for pool in node.worker_pools.values():
            for worker in list(pool.idle.values()):
                self.retire(worker)

    def kill(self, worker: Worker, reason: KillReason) -> None:
        if worker.kill_reason is None and worker.number in self.all:
            worker.kill_reason = reason
            self.cut_off(worker)

    def cut_off(self, worker: Worker) -> None:
        """Have a worker's node see that it is gone. The node will say how it ended."""
        self._set_state(worker, _LEAVING)
        self._outbox.send(worker.node.number, wire.Kill(worker.number))

    def strike_off(self, ended: Worker) -> None:
        self._clock.cancel(ended)
        del self.all[ended.number], ended.node.workers[ended.number]

    def _set_state(self, worker: Worker, state: WorkerState) -> None:
        """For all but the changes between idle and busy, which its pool makes."""
        pool = worker.worker_pool
        if worker.state is _STARTING:
            pool.starting -= 1
            worker.node.starting -= 1
        pool.idle.pop(worker.number, None)
        if worker.lease is not None:
            self._leases.drop_prefetch_target(worker.lease, worker)
        worker.state = state
