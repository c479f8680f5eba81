"""The pool of workers: starting them, keeping them fed, and what follows when one ends."""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec

from tidegate.embedded import wire
from tidegate.embedded.ledger.model import (
    Crew,
    Lease,
    Node,
    NodeState,
    Scope,
    Task,
    Template,
    Worker,
    WorkerState,
)
from tidegate.engine.specs import UNIT
from tidegate.engine.wording import describe_exit
from tidegate.memory._guard import over_limit_message

if TYPE_CHECKING:
    from tidegate.embedded.ledger.core import Ledger

_STARTING, _IDLE, _BUSY, _LEAVING = WorkerState

_MAX_STARTING = 8
_MAX_FAILED_STARTS = 3
_IDLE_LIFE_S = 2.0
_IN_A_ROW_S = 0.1
_EXIT_GRACE_S = 5.0

_decode_kind = msgspec.msgpack.Decoder(wire.WorkerKind).decode


class Workers:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.all: dict[int, Worker] = {}
        self._quiet_until = 0.0

    # Finding a worker for a lease

    def staff(self, lease: Lease) -> None:
        node, shape = lease.pool.node, lease.shape
        kind = shape.kind
        if lease.gpus:
            devices = tuple(node.config.gpu_devices[index] for index, _ in lease.gpus)
            kind = wire.encode(msgspec.structs.replace(_decode_kind(kind), gpu_devices=devices))
        crew = node.crews.get(kind) or self._new_crew(node, shape.scope, kind)
        if crew.idle:
            self._assign(crew.idle.popitem()[1], lease)  # The last used, so that others age.
            return
        lease.crew = crew
        crew.unstaffed[lease] = node.short_crews[crew] = None
        shape.unstaffed += 1
        self.grow(node)

    def stop_staffing(self, lease: Lease) -> None:
        crew = lease.crew
        assert crew is not None
        lease.crew = None
        del crew.unstaffed[lease]
        lease.shape.unstaffed -= 1
        self._ledger.scheduler.changed[lease.shape] = None
        if not crew.unstaffed:
            del crew.node.short_crews[crew]
            self._drop_if_empty(crew)

    def prestart(self, scope: Scope, node: Node) -> None:
        """Start the workers that a new job's first plain tasks will want."""
        kind = wire.encode(wire.WorkerKind(scope.number, scope.config.runtime_env, 1, None, False))
        for _ in range(min(_cpus(node), _MAX_STARTING // 2)):
            self._spawn(node.crews.get(kind) or self._new_crew(node, scope, kind))

    def grow(self, node: Node) -> None:
        """Start workers for the leases that wait, as fast as the machine can bear."""
        ledger = self._ledger
        for crew in list(node.short_crews):
            while crew.starting < len(crew.unstaffed) and node.starting < _MAX_STARTING:
                if len(self.all) >= ledger.config.max_workers:
                    self._make_way(crew)
                    return
                allowed_at = node.last_spawn_at + _spawn_gap_s(crew)
                if allowed_at > ledger.now:
                    ledger.timers.at(allowed_at, lambda: self.grow(node), ("grow", node.number))
                    break
                self._spawn(crew)
                node.short_crews.move_to_end(crew)

    def _make_way(self, crew: Crew) -> None:
        """There are no descriptors for another worker. Wait for one to go, and say so."""
        ledger, node = self._ledger, crew.node
        for other in ledger.nodes.schedulable:
            self.retire_idle(other)
        ledger.timers.at(ledger.now + 0.1, lambda: self.grow(node), ("grow", node.number))
        if ledger.now >= self._quiet_until:
            self._quiet_until = ledger.now + 60
            ledger.warn(
                crew.scope,
                f"Work waits for a worker: {len(self.all)} are all that the limit on open files "
                "allows. Raise the hard limit (`ulimit -Hn`), or use fewer actors.",
            )

    def _new_crew(self, node: Node, scope: Scope, kind: bytes) -> Crew:
        crew = node.crews[kind] = Crew(kind, _decode_kind(kind), scope, node)
        return crew

    def _drop_if_empty(self, crew: Crew) -> None:
        if not crew.size and not crew.unstaffed:
            del crew.node.crews[crew.kind]

    def _spawn(self, crew: Crew) -> None:
        ledger, node, scope = self._ledger, crew.node, crew.scope
        number = ledger.new_number()
        worker = Worker(number, scope, node, crew=crew)
        self.all[number] = node.workers[number] = ledger.clients.connected[number] = worker
        crew.size += 1
        crew.starting += 1
        node.starting += 1
        if not crew.config.for_actor:
            node.task_workers += 1
            node.last_spawn_at = ledger.now
        ledger.send(node.number, wire.Spawn(number, scope.job, scope.encoded_config, crew.kind))

    def on_attach(self, worker: Worker, attach: wire.Attach) -> None:
        worker.pid = attach.pid
        if worker.state is _STARTING:
            self._set_state(worker, _BUSY)
            worker.crew.failed_starts = 0
            self._offer(worker)
            self.grow(worker.node)
        elif worker.fate is None:
            self._ledger.send(worker.number, wire.Retire())

    def _offer(self, worker: Worker) -> None:
        """Give a free worker to the lease that has waited longest, or let it idle."""
        ledger, crew, node = self._ledger, worker.crew, worker.node
        if crew.unstaffed:
            lease = next(iter(crew.unstaffed))
            self.stop_staffing(lease)
            self._assign(worker, lease)
        elif node.short_of_memory or node.state is not NodeState.ALIVE:
            self.retire(worker)
        else:
            worker.state, worker.progress_at = _IDLE, ledger.now
            crew.idle[worker.number] = worker
            if crew.size > _cpus(node) or len(node.crews) > 1 or crew.config.for_actor:
                ledger.timers.at(ledger.now + _IDLE_LIFE_S, self._reap)

    def _assign(self, worker: Worker, lease: Lease) -> None:
        work, lease.work = lease.work, None
        assert work is not None
        lease.worker, worker.lease, work.lease = worker, lease, None
        worker.state, worker.progress_at, worker.stalled = _BUSY, self._ledger.now, False
        if isinstance(work, Task):
            self._ledger.tasks.send_to(worker, work)
            if lease.shape.may_queue_ahead:
                lease.shape.hungry[worker.number] = worker
        else:
            self._ledger.actors.start(work, worker)
            self._expect_another_actor(worker.crew)

    def _expect_another_actor(self, crew: Crew) -> None:
        """Where actors start one after another, have a process ready for the next."""
        node, ledger = crew.node, self._ledger
        in_a_row, node.last_actor_at = ledger.now - node.last_actor_at < _IN_A_ROW_S, ledger.now
        if not in_a_row or crew.idle or crew.starting or crew.config.gpu_devices:
            return
        if not node.short_of_memory and 2 * len(self.all) < ledger.config.max_workers:
            self._spawn(crew)

    # Between tasks

    def after_task(self, worker: Worker, template: Template, duration_s: float) -> None:
        worker.pace_s = max(duration_s, worker.pace_s / 2)
        worker.progress_at, worker.stalled = self._ledger.now, False
        if template.spec.max_calls:
            calls = worker.calls[template.code.id] = worker.calls.get(template.code.id, 0) + 1
            if calls >= template.spec.max_calls:
                self.retire(worker)
        lease = worker.lease
        if not worker.tasks:
            self._finish_lease(worker)
        elif lease is not None and worker.state is _BUSY:
            lease.shape.hungry[worker.number] = worker
            self._ledger.scheduler.changed[lease.shape] = None
            if worker.last_fed < worker.next_ticket - 1:  # The last in line follows another.
                self._ledger.lookahead.leading[worker] = None

    def after_take_back(self, worker: Worker, took_any: bool) -> None:
        worker.stalled = worker.stalled or took_any
        if not worker.tasks and worker.actor is None:
            self._finish_lease(worker)

    def on_blocked(self, worker: Worker) -> None:
        worker.stalled = True
        if len(worker.tasks) > 1:
            self._ledger.send(wire.HEAD, wire.TakeBack(worker.number))

    def on_leftovers(self, worker: Worker, leftovers: wire.Leftovers) -> None:
        worker.leftover_bytes = leftovers.size_bytes

    def on_warning(self, node: Node, warning: wire.WorkerWarning) -> None:
        worker = node.workers.get(warning.worker)
        if worker is not None:
            text = f"{_name_of(worker)} (pid {worker.pid}) {warning.text}"
            self._ledger.warn(worker.crew.scope, text)

    def _finish_lease(self, worker: Worker) -> None:
        lease = worker.lease
        # A GPU's memory is not free until the process that used it has gone.
        if lease is not None and not (worker.state is _LEAVING and lease.gpus):
            self._ledger.scheduler.release(lease)
            if worker.state is _BUSY:
                self._offer(worker)

    # Endings

    def retire(self, worker: Worker, deadline: bool = False) -> None:
        """Have a worker exit in good order; with `deadline`, kill it if that takes long."""
        ledger = self._ledger
        if worker.state is not _LEAVING:
            self._set_state(worker, _LEAVING)
            ledger.send(worker.number, wire.Retire())
        if deadline:
            overdue = wire.Failure("WorkerCrashedError", "It did not exit when told to.")
            ledger.timers.at(ledger.now + _EXIT_GRACE_S, lambda: self.kill(worker, overdue), worker)

    def retire_idle(self, node: Node) -> None:
        for crew in list(node.crews.values()):
            for worker in list(crew.idle.values()):
                self.retire(worker)

    def kill(self, worker: Worker, fate: wire.Failure) -> None:
        if worker.fate is None and worker.number in self.all:
            worker.fate = fate
            self._set_state(worker, _LEAVING)
            self._ledger.send(worker.node.number, wire.Kill(worker.number))

    def release_early(self, worker: Worker) -> None:
        """Free a dying worker's resources now, unless they are memory, which it still has."""
        lease = worker.lease
        if lease is not None and not lease.gpus and "memory" not in dict(lease.held):
            self._ledger.scheduler.release(lease)

    def cut_off(self, worker: Worker) -> None:
        """The worker's connection ended. Its node will say why, and see that it is gone."""
        self._set_state(worker, _LEAVING)
        self._ledger.send(worker.node.number, wire.Kill(worker.number))

    def _reap(self) -> None:
        """Keep as many idle task workers on a node as it has CPUs; let older ones go."""
        ledger = self._ledger
        for node in ledger.nodes.schedulable:
            idle = [worker for crew in node.crews.values() for worker in crew.idle.values()]
            idle.sort(key=lambda worker: (worker.crew.config.for_actor, -worker.progress_at))
            for rank, worker in enumerate(idle):
                if rank < _cpus(node) and not worker.crew.config.for_actor:
                    continue
                if worker.progress_at + _IDLE_LIFE_S <= ledger.now:
                    self.retire(worker)
                else:
                    ledger.timers.at(ledger.now + _IDLE_LIFE_S / 2, self._reap)

    def _set_state(self, worker: Worker, state: WorkerState) -> None:
        crew = worker.crew
        if worker.state is _STARTING:
            crew.starting -= 1
            worker.node.starting -= 1
        crew.idle.pop(worker.number, None)
        if worker.lease is not None:
            worker.lease.shape.hungry.pop(worker.number, None)
        worker.state = state

    def on_exited(self, node: Node, exited: wire.Exited) -> None:
        worker = node.workers.get(exited.number)
        if worker is None:
            return
        actor, task = worker.actor, next(iter(worker.tasks.values()), None)
        who, limit = _name_of(worker), worker.crew.config.max_memory_bytes
        if exited.used_bytes is not None and limit is not None:
            during = worker.running.method if worker.running else ""
            text = over_limit_message(who, worker.pid, exited.used_bytes, limit, during)
            self._ledger.record("kill", text)
            worker.short_of_memory = True
            retry = task is not None and task.template.spec.retry_over_limit
            self.remove(worker, wire.Failure("OutOfMemoryError", text), retry)
        elif worker.fate is not None:
            self.remove(worker, worker.fate, retry=worker.retry_freely, free=True)
        else:
            text = f"{who} (pid {worker.pid}) {describe_exit(exited.status)}."
            if actor or task:
                self._ledger.record("death", text)
            self.remove(worker, wire.Failure("WorkerCrashedError", text), retry=True)

    def remove(self, worker: Worker, why: wire.Failure, retry: bool, free: bool = False) -> None:
        """Forget a worker that has ended, and retry or fail what it was running."""
        ledger, crew, node = self._ledger, worker.crew, worker.node
        never_started = not worker.pid and worker.state is _STARTING
        ledger.clients.on_closed(worker)
        ledger.timers.cancel(worker)
        del self.all[worker.number], node.workers[worker.number]
        for obj in worker.known.values():
            assert obj.known_by is not None
            del obj.known_by[worker.number]
        worker.known.clear()
        if worker.lease is not None:
            ledger.scheduler.release(worker.lease)
        tasks, worker.tasks = worker.tasks, {}
        for task in reversed(tasks.values()):
            excused = worker.short_of_memory and worker.leftover_bytes > 0
            if not (excused and ledger.tasks.retry_on_clean_worker(task)):
                ledger.tasks.interrupted(task, why, retry, free)
        if worker.actor is not None:
            ledger.actors.on_worker_lost(worker.actor, why)
        if never_started and node.state is not NodeState.DEAD:
            crew.failed_starts += 1
            if crew.failed_starts >= _MAX_FAILED_STARTS and crew.unstaffed:
                work = next(iter(crew.unstaffed)).work
                assert work is not None
                text = f"No worker could be started for it. {why.text} Its output says why."
                ledger.scheduler.refuse(work, wire.Failure("RuntimeEnvSetupError", text))
        crew.size -= 1
        node.task_workers -= not crew.config.for_actor
        self._drop_if_empty(crew)
        if node.state is not NodeState.DEAD:
            self.grow(node)
            ledger.nodes.touch(node)


def _name_of(worker: Worker) -> str:
    if worker.tasks:
        return f"Task {next(iter(worker.tasks.values())).template.spec.name}"
    return f"Actor {worker.actor.spec.class_name}" if worker.actor else "A worker"


def _cpus(node: Node) -> int:
    return -(-node.pool.resources.total.get("CPU", 0) // UNIT)


def _spawn_gap_s(crew: Crew) -> float:
    """Beyond two task workers a CPU, each new one waits longer than the last, up to 0.1 s."""
    node = crew.node
    extra = node.task_workers - node.blocked_tasks - max(4, 2 * _cpus(node))
    if crew.config.for_actor:
        return 0.0
    return min(0.1, max(0, extra) * 0.004 + node.blocked_tasks * 0.0001)
