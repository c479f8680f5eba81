"""Where batches run in processes of their own: a pool's, or those of a class's instances."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from tidegate.api import options as opts
from tidegate.api.actors import kill
from tidegate.api.remote import remote
from tidegate.engine.protocol import Engine
from tidegate.engine.refs import ObjectRef
from tidegate.engine.specs import to_amounts
from tidegate.exceptions import RayActorError, RayError, TidegateWarning, WorkerCrashedError
from tidegate.jobs import packing, processes
from tidegate.jobs.backends import Lanes, Outcome, capacity
from tidegate.jobs.calls import Batch
from tidegate.jobs.journal import MAX_CALLS
from tidegate.jobs.messages import Order, Reply, for_the_engine, managers_authkey
from tidegate.jobs.submitting import name_of

POOL_OPTIONS = tuple(name for name in opts.ACTOR if name in opts.TASK and name != "name")
_LOOK_EVERY_S = 0.25

_PoolProcess: Any = remote(num_cpus=0)(processes.PoolProcess)
_InstanceProcess: Any = remote(num_cpus=0)(processes.InstanceProcess)


def for_actors(options: opts.Options) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in POOL_OPTIONS}


def as_a_tasks(error: BaseException, name: str) -> BaseException:
    """A map's item has no actor that its caller knows of."""
    if not isinstance(error, RayActorError):
        return error
    return WorkerCrashedError(f"The process that ran {name}() died: {error}")


class _Process:
    def __init__(self, actor: Any, calls_left: float) -> None:
        self.actor, self.calls_left = actor, calls_left
        self.ready_ref: ObjectRef[bytes | None] = actor.ready.remote()
        self.ready: Future[bytes | None] = self.ready_ref.future()
        self.is_busy = self.has_journal = False
        self.idle_since, self.setup_s = time.monotonic(), 0.0

    def end(self, at_once: bool = False) -> None:
        """An actor whose last handle goes ends in good order, and flushes its files."""
        actor, self.actor = self.actor, None
        if at_once or not self.ready.done():
            with contextlib.suppress(RayError):
                kill(actor)


class _OwnProcesses(Lanes):
    """Each has one batch at a time. One that dies or is used up is replaced."""

    def __init__(self, engine: Engine, max_calls: int | None) -> None:
        super().__init__()
        self._engine, self._max_calls = engine, max_calls or math.inf
        self._processes: list[_Process] = []

    def _new_actor(self) -> Any:
        raise NotImplementedError

    def _add_process(self) -> None:
        self._processes.append(process := _Process(self._new_actor(), self._max_calls))
        process.ready.add_done_callback(lambda _: self.post(bool))

    def _idle(self) -> _Process | None:
        return next((p for p in self._processes if not p.is_busy and p.ready.done()), None)

    def room(self) -> int:
        process = self._idle()
        return 0 if process is None else int(min(MAX_CALLS, process.calls_left))

    def start(self, batch: Batch, order: Order, refs: list[ObjectRef[Any]]) -> None:
        process = batch.lane = self._idle()
        assert process is not None
        # A batch that the engine sent again would repeat its finished calls.
        again = {} if batch.is_single else {"max_task_retries": 0}
        run = process.actor.run.options(name=order.name, **again)
        self._end_with(run.remote(for_the_engine(order), *refs), batch)
        process.is_busy = True
        self._processes.remove(process)
        self._processes.append(process)  # So that they take turns.

    def finish(self, batch: Batch, outcome: Outcome) -> None:
        process = batch.lane
        process.is_busy, process.idle_since = False, time.monotonic()
        if isinstance(outcome, Reply):
            process.calls_left -= len(outcome.records)
            process.has_journal = outcome.node_without_journals is None
            beside_calls_s = process.idle_since - batch.sent_at - outcome.duration_s
            process.setup_s = process.setup_s or beside_calls_s
        if process.calls_left <= 0 or self._has_died(outcome):
            self._processes.remove(process)
            process.end()
            self._add_process()

    def _has_died(self, outcome: Outcome) -> bool:
        return isinstance(outcome, RayActorError)

    def is_blameless(self, batch: Batch, error: BaseException) -> bool:
        return isinstance(error, RayActorError) and batch.lane.has_journal  # It had not begun.

    def interrupt(self, batch: Batch, force: bool) -> None:
        kill(batch.lane.actor)

    def close(self, at_once: bool) -> None:
        while self._processes:
            self._processes.pop().end(at_once)


class ActorLanes(_OwnProcesses):
    """A pool's fixed number of processes."""

    def __init__(
        self,
        engine: Engine,
        options: opts.Options,
        count: int,
        initializer: Callable[[], object] | None,
        max_calls: int | None,
    ) -> None:
        super().__init__(engine, max_calls)
        self.width, self._numbers = count, itertools.count(1)
        self._class, self._name = _PoolProcess.options(**options), name_of(initializer)
        self._initializer = None
        if initializer is not None:
            self._initializer = packing.ship(
                packing.InputPacker(engine, True, True), initializer, self._name
            )
        self.initializer_has_failed = False
        demand = self._class._spec.needs.demand
        self._fitting = min(count, max(1, capacity(engine, demand)[1])) if demand else count
        for _ in range(count):
            self._add_process()

    def _new_actor(self) -> Any:
        shipped = self._initializer
        refs = shipped.refs if shipped else ()
        number, ref_ids = next(self._numbers), [ref.hex() for ref in refs]
        return self._class.remote(number, managers_authkey(), self._name, shipped, ref_ids, *refs)

    def wait_until_ready(self) -> None:
        """Wait for as many as the cluster has room for. Raise what the initializer raised."""
        refs = [process.ready_ref for process in self._processes]
        ready, _ = self._engine.wait(refs, self._fitting, None, True)
        for record in filter(None, self._engine.get(ready, None)):
            raise packing.load_error(record)

    def finish(self, batch: Batch, outcome: Outcome) -> None:
        ready = batch.lane.ready
        if isinstance(outcome, Reply) and not ready.exception() and ready.result():
            self.initializer_has_failed = True
        super().finish(batch, outcome)


class InstanceLanes(_OwnProcesses):
    """Each instance holds its GPU share and memory for as long as it lives, and no CPU.

    A map asks for one as it begins, so each stage of a chain has one before any has two. More are
    added while they fit. So that nothing deadlocks, an idle one ends if other work needs its room.
    """

    engine_retries, tick_s = False, _LOOK_EVERY_S

    def __init__(
        self, engine: Engine, options: opts.Options, name: str, max_workers: int | None
    ) -> None:
        spec, retry_on = opts.task_spec(name, False, options)
        super().__init__(engine, spec.max_calls)
        self.max_retries, self.retry_on = spec.max_retries, retry_on
        self._arguments, own = (name, spec.timeout_s), for_actors({**options, "num_cpus": 0})
        if (threads := int(options.get("num_cpus", 1))) > 1 and "OMP_NUM_THREADS" not in os.environ:
            env = dict(options.get("runtime_env", {}))
            env["env_vars"] = {"OMP_NUM_THREADS": str(threads)} | env.get("env_vars", {})
            own["runtime_env"] = env
        self._class = _InstanceProcess.options(**own)
        self._demand = self._class._spec.needs.demand
        self.width = max_workers or max(1, capacity(engine, spec.needs.demand)[0])
        self._look_at, self._has_warned = 0.0, False

    def _new_actor(self) -> Any:
        return self._class.remote(*self._arguments)

    def open(self) -> None:
        self._add_process()

    def room(self) -> int:
        room = super().room()
        if not self._processes:
            self._add_process()
        elif not room and len(self._processes) < self.width and self._may_look():
            are_placed = all(process.ready.done() for process in self._processes)
            free = capacity(self._engine, self._demand)[1] if are_placed else 0
            for _ in range(min(free, self.width - len(self._processes))):
                self._add_process()
        return room

    def _may_look(self) -> bool:
        if is_due := time.monotonic() >= self._look_at:
            self._look_at = time.monotonic() + _LOOK_EVERY_S
        return is_due

    def flush(self) -> None:
        """An instance is kept for at least as long as it took to make."""
        idle, now = self._idle(), time.monotonic()
        if idle is None or now < idle.idle_since + max(_LOOK_EVERY_S, idle.setup_s):
            return
        if self._may_look() and self._is_in_the_way():
            unplaced = [process for process in self._processes if not process.ready.done()]
            for process in unplaced or [idle]:
                self._processes.remove(process)
                process.end()
            self._look_at += 2 * _LOOK_EVERY_S + self._engine.snapshot_lag_s
            if not self._processes and idle.setup_s and not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"Other work needs the GPU or memory that {self._arguments[0]} holds, so they "
                    "take turns, and it is built again for each. Give both shares that fit "
                    "together, such as num_gpus=0.5.",
                    TidegateWarning,
                    stacklevel=1,
                )

    def _is_in_the_way(self) -> bool:
        held, seen = to_amounts(self._demand).keys(), self._engine.snapshot(["nodes", "demand"])
        free = [node.available for node in seen.nodes if node.state == "ALIVE"]
        return any(
            all(room.get(name, 0) < bundle[name] for room in free)
            for waiting in seen.demand
            if waiting.feasible and waiting.kind != "request"
            for bundle in waiting.bundles
            for name in held & bundle.keys()
        )

    def _has_died(self, outcome: Outcome) -> bool:
        return isinstance(outcome, BaseException) and not hasattr(outcome, "traceback_str")

    def cause(self, batch: Batch, error: BaseException) -> BaseException:
        return as_a_tasks(error, batch.work.name)

    def close(self, at_once: bool) -> None:
        """Only one that was interrupted has been killed. The others get to drop their instances."""
        super().close(False)
