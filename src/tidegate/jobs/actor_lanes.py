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
from tidegate.exceptions import RayActorError, RayError, TidegateWarning, WorkerCrashedError
from tidegate.jobs import packing, processes
from tidegate.jobs.backends import Lanes, Outcome, capacity
from tidegate.jobs.calls import Batch
from tidegate.jobs.journal import MAX_CALLS
from tidegate.jobs.messages import Order, Reply, for_the_engine, managers_authkey
from tidegate.jobs.shares import LOOK_EVERY_S, Share
from tidegate.usercode.function_names import name_of

POOL_OPTIONS = tuple(name for name in opts.ACTOR if name in opts.TASK and name != "name")

_PoolProcess: Any = remote(num_cpus=0)(processes.PoolProcess)
_InstanceProcess: Any = remote(num_cpus=0)(processes.InstanceProcess)


def for_actors(engine: Engine, options: opts.Options) -> dict[str, Any]:
    if options.get("priority") and engine.name == "ray":
        raise ValueError(
            "This work runs in actors, which Ray starts in its own order, so it cannot have a "
            "priority. Leave that out, or reserve room with a placement group."
        )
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
        self.batch: Batch | None = None
        self.has_journal = self.has_given_way = False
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
        return next((p for p in self._processes if not p.batch and p.ready.done()), None)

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
        process.batch = batch
        self._processes.remove(process)
        self._processes.append(process)  # So that they take turns.

    def finish(self, batch: Batch, outcome: Outcome) -> None:
        process = batch.lane
        process.batch, process.idle_since = None, time.monotonic()
        if isinstance(outcome, Reply):
            process.calls_left -= len(outcome.records)
            process.has_journal = outcome.node_without_journals is None
            beside_calls_s = process.idle_since - batch.sent_at - outcome.duration_s
            process.setup_s = process.setup_s or beside_calls_s
        if process.calls_left <= 0 or process.has_given_way or self._has_died(outcome):
            self._processes.remove(process)
            process.end()
            if not process.has_given_way:
                self._add_process()

    def _has_died(self, outcome: Outcome) -> bool:
        return isinstance(outcome, RayActorError)

    def is_blameless(self, batch: Batch, error: BaseException) -> bool:
        had_not_begun = batch.lane.has_journal or batch.lane.has_given_way
        return isinstance(error, RayActorError) and had_not_begun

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
    added while they fit. So that nothing deadlocks, one that is idle or waits for an input ends
    if other work needs its room.
    """

    engine_retries, needs_signal, tick_s = False, True, LOOK_EVERY_S

    def __init__(
        self, engine: Engine, options: opts.Options, name: str, max_workers: int | None
    ) -> None:
        spec, retry_on = opts.task_spec(name, False, options)
        super().__init__(engine, spec.max_calls)
        self.max_retries, self.retry_on = spec.max_retries, retry_on
        self._arguments = name, spec.timeout_s
        own = for_actors(engine, {**options, "num_cpus": 0})
        if (threads := int(options.get("num_cpus", 1))) > 1 and "OMP_NUM_THREADS" not in os.environ:
            env = dict(options.get("runtime_env", {}))
            env["env_vars"] = {"OMP_NUM_THREADS": str(threads)} | env.get("env_vars", {})
            own["runtime_env"] = env
        self._class = _InstanceProcess.options(**own)
        self._share = Share(engine, self._class._spec.needs)
        self.width = max_workers or max(1, capacity(engine, spec.needs.demand)[0])
        self._has_warned = False

    def _new_actor(self) -> Any:
        return self._class.remote(*self._arguments)

    def open(self) -> None:
        self._add_process()

    def room(self) -> int:
        room, count = super().room(), len(self._processes)
        if not count and self._share.may_take():
            self._add_process()
        elif not room and count < self.width and all(p.ready.done() for p in self._processes):
            busy_with = [each.batch for each in self._processes if each.batch]
            for _ in range(min(self._share.more_that_fit(busy_with), self.width - count)):
                self._add_process()
        return room

    def flush(self) -> None:
        """An instance is kept for at least as long as it took to make."""
        now = time.monotonic()
        due = [
            each
            for each in self._processes
            if each.ready.done()
            and not each.has_given_way  # On Ray, its call fails only once it has its inputs.
            and now >= each.idle_since + max(LOOK_EVERY_S, each.setup_s)
            and (not each.batch or self._share.all_wait([each.batch]))
        ]
        if not (due and self._share.is_in_the_way()):
            return
        unplaced = [process for process in self._processes if not process.ready.done()]
        for process in unplaced or [each for each in due if each.batch] or due[:1]:
            process.has_given_way = True
            if process.batch:
                kill(process.actor)
            else:
                self._processes.remove(process)
                process.end()
        self._share.note_giving_way(p.batch for p in due if p.batch and p.has_given_way)
        is_gone = all(process.has_given_way for process in self._processes)
        if is_gone and due[0].setup_s and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Other work needs the GPU or memory that {self._arguments[0]} holds, so they "
                "take turns, and it is built again for each. Give both shares that fit "
                "together, such as num_gpus=0.5.",
                TidegateWarning,
                stacklevel=1,
            )

    def interrupt(self, batch: Batch, force: bool) -> None:
        if force:
            kill(batch.lane.actor)
        elif batch.ref is not None:
            self._engine.cancel(batch.ref, False, True)

    def _has_died(self, outcome: Outcome) -> bool:
        return isinstance(outcome, BaseException) and not hasattr(outcome, "traceback_str")

    def cause(self, batch: Batch, error: BaseException) -> BaseException:
        return as_a_tasks(error, batch.work.name)

    def close(self, at_once: bool) -> None:
        """Only one that ignored its interrupt has been killed. The others drop their instances."""
        super().close(False)
