"""Where batches run: what all such places have in common, and tasks."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import msgspec

from tidegate._bounded import cached
from tidegate.api import options as opts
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
from tidegate.jobs import ray_memory, worker
from tidegate.jobs.calls import Batch
from tidegate.jobs.journal import MAX_CALLS
from tidegate.jobs.messages import Order, Reply, for_the_engine

_LOOK_EVERY_S, _MAX_LOOK_GAP_S = 0.25, 5.0
_MAX_BINDINGS = 256

Outcome = Reply | BaseException


def _ignore(*_: object) -> None:
    pass


class Lanes:
    """Once a runner has them, only its thread calls these."""

    width: int
    """How many calls can run at once."""
    max_retries = 0
    retry_on: RetryOn = False
    engine_retries = True
    """Whether the engine runs a batch of one call again when its worker dies."""
    needs_signal = False
    """The engine does not interrupt a running batch, so its process gets a signal too."""
    learns_memory = False
    """Each reply should have its worker's peak."""
    tick_s: float | None = None
    """`flush` is called at least so often."""
    closes_instances = False
    """The map must then `await_closing` as it ends, or else the session's end does."""

    def __init__(self) -> None:
        self.post: Callable[[Callable[[], object]], object]
        """Any thread may call this, to have the runner's take a step and then look for room."""
        self.end: Callable[[Batch, Outcome], object]
        self.detach()

    def detach(self) -> None:
        self.post = self.end = _ignore

    def open(self) -> None:
        """The map begins. This alone is called on its reader's thread."""

    def room(self) -> int:
        """Return how many calls a batch may have that starts now."""
        raise NotImplementedError

    def start(self, batch: Batch, order: Order, refs: list[ObjectRef[Any]]) -> None:
        """Set the batch's `lane` and `ref`, and see that `end` is called for it."""
        raise NotImplementedError

    def flush(self) -> None:
        """All that can start for now has been given to `start`."""

    def finish(self, batch: Batch, outcome: Outcome) -> None:
        raise NotImplementedError

    def is_blameless(self, batch: Batch, error: BaseException) -> bool:
        """Say whether a batch that has failed, and that no journal knows, runs again for free."""
        return False

    def cause(self, batch: Batch, error: BaseException) -> BaseException:
        """Return what the engine's error for a batch means for its call."""
        return error

    def interrupt(self, batch: Batch, force: bool) -> None:
        raise NotImplementedError

    def close(self, at_once: bool) -> None:
        raise NotImplementedError

    def await_closing(self) -> None:
        """After `close`, on the reader's thread: wait for each `aclose`, and raise its error."""

    def _after(
        self, ref: ObjectRef[Any], step: Callable[[Any, BaseException | None], object]
    ) -> None:
        """Have the runner's thread call `step` with the reference's value and error."""

        def take(done: Future[Any]) -> None:
            error = Future.exception(done)
            step(Future.result(done) if error is None else None, error)

        ref.future().add_done_callback(lambda done: self.post(functools.partial(take, done)))

    def _end_with(self, ref: ObjectRef[Any], batch: Batch) -> None:
        batch.ref = ref
        self._after(
            ref, lambda parts, error: self.end(batch, Reply(*parts) if error is None else error)
        )


def capacity(engine: Engine, demand: Demand) -> tuple[int, int, int]:
    """Return how many of a demand the cluster holds, how many more fit now, and its nodes."""
    needs = to_amounts(demand or to_demand({"CPU": 1}))
    nodes = [node for node in engine.snapshot(["nodes"]).nodes if node.state == "ALIVE"]
    totals = [fitting(needs, node.total) for node in nodes]
    return sum(totals), sum(fitting(needs, n.available) for n in nodes), sum(map(bool, totals))


def fitting(needs: dict[str, float], room: dict[str, float]) -> int:
    return int(min(room.get(name, 0) / need for name, need in needs.items()) + 1e-6)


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


class TaskLanes(Lanes):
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
        super().__init__()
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
        self._open, self._spreads = 0, False
        self.width = self._max_open = limit or 0
        self._look_at = math.inf
        if limit is None:
            self._look()
        self._binding(self._spec.name, 0)  # So that the engine refuses bad options here.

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
        self._end_with(submit((for_the_engine(order), *refs), {}), batch)
        self._open += 1

    def finish(self, batch: Batch, outcome: Outcome) -> None:
        self._open -= 1
        if self._memory and isinstance(outcome, Reply):
            self._memory.note_peak(outcome.peak_bytes)

    def interrupt(self, batch: Batch, force: bool) -> None:
        assert batch.ref is not None
        self._engine.cancel(batch.ref, force, True)

    def close(self, at_once: bool) -> None:
        self._bindings.clear()
