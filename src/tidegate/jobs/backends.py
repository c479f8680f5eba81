"""Where batches run: as tasks, or in the actors of a pool."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

import msgspec

from tidegate._bounded import cached
from tidegate.api import options as opts
from tidegate.api.actors import kill
from tidegate.api.remote import remote
from tidegate.engine.protocol import Code, Engine, Submit
from tidegate.engine.refs import ObjectRef
from tidegate.engine.specs import (
    STAGE_VARIABLE,
    Demand,
    Placement,
    RetryOn,
    TaskSpec,
    to_amounts,
    to_demand,
)
from tidegate.exceptions import RayActorError, RayError
from tidegate.jobs import packing, ray_memory, worker
from tidegate.jobs.calls import Batch
from tidegate.jobs.journal import MAX_CALLS
from tidegate.jobs.messages import Order, Reply, for_the_engine, managers_authkey
from tidegate.jobs.submitting import name_of

_LOOK_EVERY_S, _MAX_LOOK_GAP_S = 0.25, 5.0
_MAX_BINDINGS = 256

POOL_OPTIONS = tuple(name for name in opts.ACTOR if name in opts.TASK and name != "name")

_PoolProcess: Any = remote(num_cpus=0)(worker.PoolProcess)
_widths: dict[object, tuple[int, float]] = {}


class Lanes(Protocol):
    """Once a runner has them, only its thread calls these."""

    width: int
    """How many calls can run at once."""
    max_retries: int
    retry_on: RetryOn
    learns_memory: bool
    """Each reply should have its worker's peak."""
    on_room: Callable[[], object]
    """Called, on any thread, when there is new room other than by a batch's end."""

    def room(self) -> int:
        """Return how many calls a batch may have that starts now."""

    def start(self, batch: Batch, order: Order, refs: list[ObjectRef[Any]]) -> None:
        """Set the batch's `ref` and `lane`."""

    def finish(self, batch: Batch, outcome: Reply | BaseException) -> None: ...

    def is_blameless(self, batch: Batch, error: BaseException) -> bool:
        """Say whether a batch that has failed, and that no journal knows, runs again for free."""

    def cause(self, batch: Batch, error: BaseException) -> BaseException:
        """Return what the engine's error for a batch means for its call."""

    def interrupt(self, batch: Batch, force: bool) -> None: ...

    def close(self, at_once: bool) -> None: ...


def capacity(engine: Engine, demand: Demand) -> tuple[int, int, int]:
    """Return how many of a demand the cluster holds, how many more fit now, and its nodes."""
    needs = to_amounts(demand or to_demand({"CPU": 1}))
    nodes = [node for node in engine.snapshot(["nodes"]).nodes if node.state == "ALIVE"]

    def fitting(amounts: dict[str, float]) -> int:
        return int(min(amounts.get(name, 0) / need for name, need in needs.items()) + 1e-6)

    totals = [fitting(node.total) for node in nodes]
    return sum(totals), sum(fitting(node.available) for node in nodes), sum(map(bool, totals))


def default_processes(engine: Engine) -> int:
    return max(1, capacity(engine, ())[0])


def cpu_share(engine: Engine, workers: int) -> float:
    """Return the `num_cpus` with which so many tasks can run at once, as a pool's processes do."""
    nodes = [node for node in engine.snapshot(["nodes"]).nodes if node.state == "ALIVE"]
    if not any(node.total.get("CPU") for node in nodes):  # An autoscaler may bring some.
        return 1.0
    free = sum(node.available.get("CPU", 0) for node in nodes)
    return min(1.0, math.floor(100 * free / workers) / 100)


@functools.lru_cache(_MAX_BINDINGS)
def _code_named(name: str) -> Code:
    """An engine learns memory and counts `max_calls` by code, so each function has its own."""
    code = Code(worker.run_batch, name)
    code.is_carrier = True
    return code


def _in_stage(spec: TaskSpec, stage: str) -> TaskSpec:
    """The workers of different environments are kept apart."""
    replace, own = msgspec.structs.replace, spec.needs.runtime_env
    marked = replace(own, env_vars=tuple(sorted((*own.env_vars, (STAGE_VARIABLE, stage)))))
    return replace(spec, needs=replace(spec.needs, runtime_env=marked))


class TaskLanes:
    """Each batch is a task with the user's options, named after the user's function."""

    def __init__(
        self,
        engine: Engine,
        options: opts.Options,
        limit: int | None = None,
        is_elastic: bool = False,
        stage: str | None = None,
        queues: bool = True,
    ) -> None:
        """If it `queues` and has no `limit`, one batch waits in the engine for each that can run.

        If `is_elastic`, more are sent whenever there is room, as when calls lend out their CPUs.
        The workers of a `stage` run nothing else, so no other work's timeout or crash ends them.
        """
        self._engine, self._limit, self._is_elastic = engine, limit, is_elastic
        self._name, self._depth = options.get("name"), 2 if queues else 1
        self._spec, self.retry_on = opts.task_spec("run_batch", False, options)
        self._spec = msgspec.structs.replace(self._spec, is_batch=True)
        if stage is not None and engine.name == "embedded":  # Ray soon ends workers that idle.
            self._spec = _in_stage(self._spec, stage)
        self.max_retries = self._spec.max_retries
        self._max_calls = 1 if options.get("max_calls") else MAX_CALLS
        self._bindings: dict[object, Submit] = {}
        self.learns_memory = ray_memory.can_learn(engine, self._spec.needs)
        self._memory = self.learns_memory and ray_memory.LearnedMemory(engine, self._spec.needs)
        self.on_room: Callable[[], object] = bool
        self._open, self._spreads = 0, False
        self.width = self._max_open = limit or 0
        self._look_at = math.inf
        if limit is None and not self._recall():
            self._look()
        self._binding(self._spec.name, 0)  # So that the engine refuses bad options here.

    def _recall(self) -> bool:
        """Short maps in a row need not each ask how large the cluster is."""
        width, look_at = _widths.get((id(self._engine), self._spec.needs.demand), (0, 0.0))
        self.width, self._max_open, self._look_at = width, self._depth * width, look_at
        return not self._is_elastic and self._engine.name != "ray" and time.monotonic() < look_at

    def _look(self) -> None:
        demand, began = self._spec.needs.demand, time.monotonic()
        total, free, nodes = capacity(self._engine, demand)
        # Ray keeps the workers that it has for as long as tasks are short, and asks for no others.
        self._spreads = nodes > 1 and self._engine.name == "ray"
        self.width = max(1, total)
        beyond = (free if demand else self._open) if self._is_elastic else 0
        self._max_open = max(self._depth * self.width, self._open + beyond if beyond else 0)
        now = time.monotonic()
        gap_s = (
            0 if beyond else min(100 * (now - began), _MAX_LOOK_GAP_S)
        )  # A hundredth of our time.
        self._look_at = now + max(_LOOK_EVERY_S, gap_s)
        _widths.clear()
        _widths[id(self._engine), demand] = self.width, now + _LOOK_EVERY_S / 5

    def room(self) -> int:
        if self._open >= self._max_open and time.monotonic() >= self._look_at:
            self._look()
        return self._max_calls if self._open < self._max_open else 0

    def _binding(self, name: str, max_retries: int) -> Submit:
        memory_bytes = self._memory.size_bytes if self._memory else 0
        spreads = self._spreads and self._engine.is_driver  # A task's map may belong in its group.

        def bind() -> Submit:
            replace, needs = msgspec.structs.replace, self._spec.needs
            if memory_bytes:
                amounts = to_amounts(needs.demand) | {"memory": memory_bytes}
                needs = replace(needs, demand=to_demand(amounts))
            if spreads and needs.placement is None:
                needs = replace(needs, placement=Placement(spread=True))
            spec = replace(self._spec, name=name, needs=needs, max_retries=max_retries)
            return self._engine.bind(_code_named(name), spec, self.retry_on)

        return cached(
            self._bindings, (name, max_retries, memory_bytes, spreads), bind, _MAX_BINDINGS
        )

    def start(self, batch: Batch, order: Order, refs: list[ObjectRef[Any]]) -> None:
        most = self.max_retries
        left = most if most < 0 else max(0, most - batch.calls[0].retries)
        submit = self._binding(self._name or order.name, left if batch.is_single else 0)
        batch.ref, batch.lane = submit((for_the_engine(order), *refs), {}), None
        self._open += 1

    def finish(self, batch: Batch, outcome: Reply | BaseException) -> None:
        self._open -= 1
        if self._memory and isinstance(outcome, Reply):
            self._memory.note_peak(outcome.peak_bytes)

    def is_blameless(self, batch: Batch, error: BaseException) -> bool:
        return False

    def cause(self, batch: Batch, error: BaseException) -> BaseException:
        return error

    def interrupt(self, batch: Batch, force: bool) -> None:
        self._engine.cancel(batch.ref, force, True)

    def close(self, at_once: bool) -> None:
        self._bindings.clear()


class _Process:
    def __init__(self, actor: Any, calls_left: float) -> None:
        self.actor, self.calls_left = actor, calls_left
        self.ready_ref: ObjectRef[bytes | None] = actor.ready.remote()
        self.ready: Future[bytes | None] = self.ready_ref.future()
        self.is_busy = self.has_journal = False


class ActorLanes:
    """A fixed number of processes. One that dies or is used up is replaced."""

    learns_memory = False

    max_retries = 0
    retry_on: RetryOn = False

    def __init__(
        self,
        engine: Engine,
        options: opts.Options,
        count: int,
        initializer: Callable[[], object] | None,
        max_calls: int | None,
    ) -> None:
        self._engine, self.width, self._numbers = engine, count, itertools.count(1)
        self._class = _PoolProcess.options(**options)
        self._name, self._max_calls = name_of(initializer), max_calls or math.inf
        self._initializer = None
        if initializer is not None:
            self._initializer = packing.ship(
                packing.InputPacker(engine, True, True), initializer, self._name
            )
        self.initializer_has_failed = False
        self.on_room: Callable[[], object] = bool
        demand = self._class._spec.needs.demand
        self._fitting = min(count, max(1, capacity(engine, demand)[1])) if demand else count
        self._processes = [self._new_process() for _ in range(count)]

    def _new_process(self) -> _Process:
        shipped = self._initializer
        refs = shipped.refs if shipped else ()
        number, ref_ids = next(self._numbers), [ref.hex() for ref in refs]
        actor = self._class.remote(number, managers_authkey(), self._name, shipped, ref_ids, *refs)
        process = _Process(actor, self._max_calls)
        process.ready.add_done_callback(lambda _: self.on_room())
        return process

    def wait_until_ready(self) -> None:
        """Wait for as many as the cluster has room for. Raise what the initializer raised."""
        refs = [process.ready_ref for process in self._processes]
        ready, _ = self._engine.wait(refs, self._fitting, None, True)
        for record in filter(None, self._engine.get(ready, None)):
            raise packing.load_error(record)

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
        batch.ref = process.actor.run.options(name=order.name, **again).remote(
            for_the_engine(order), *refs
        )
        process.is_busy = True
        self._processes.remove(process)
        self._processes.append(process)  # So that they take turns.

    def finish(self, batch: Batch, outcome: Reply | BaseException) -> None:
        process = batch.lane
        process.is_busy = False
        if isinstance(outcome, Reply):
            process.calls_left -= len(outcome.records)
            process.has_journal = outcome.node_without_journals is None
            self.initializer_has_failed |= not process.ready.exception() and bool(
                process.ready.result()
            )
        if process.calls_left <= 0 or isinstance(outcome, RayActorError):
            self._processes.remove(process)
            self._processes.append(self._new_process())

    def is_blameless(self, batch: Batch, error: BaseException) -> bool:
        return isinstance(error, RayActorError) and batch.lane.has_journal  # It had not begun.

    def cause(self, batch: Batch, error: BaseException) -> BaseException:
        return error

    def interrupt(self, batch: Batch, force: bool) -> None:
        kill(batch.lane.actor)

    def close(self, at_once: bool) -> None:
        """An actor whose last handle goes ends in good order, and flushes its files."""
        processes, self._processes = self._processes, []
        for process in processes:
            if at_once or not process.ready.done():
                with contextlib.suppress(RayError):
                    kill(process.actor)
