"""Where a map's `async` calls run: many at once, in a few actors."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from tidegate.api import options as opts
from tidegate.api.actors import kill
from tidegate.api.remote import remote
from tidegate.engine.protocol import Engine
from tidegate.engine.refs import ObjectRef
from tidegate.exceptions import (
    OutOfMemoryError,
    RayActorError,
    RayError,
    TaskTimeoutError,
    WorkerCrashedError,
)
from tidegate.jobs.backends import POOL_OPTIONS, capacity
from tidegate.jobs.calls import Batch
from tidegate.jobs.counting import is_death
from tidegate.jobs.loop_process import GRACE_S, LoopProcess
from tidegate.jobs.messages import Order, Reply, for_the_engine

DEFAULT_CONCURRENCY = 100
_CALLS_A_PROCESS = 128

_LoopProcess: Any = remote(num_cpus=0)(LoopProcess)


class _Process:
    def __init__(self, actor: Any) -> None:
        self.actor = actor
        self.ready: Future[None] | None = None
        self.open: set[Batch] = set()
        self.open_at_death = 0

    @property
    def is_ready(self) -> bool:
        return self.ready is not None and self.ready.done()


class LoopLanes:
    """When a process dies, its calls run again half as many at once, until one is alone."""

    learns_memory = False

    def __init__(
        self, engine: Engine, options: opts.Options, width: int, max_workers: int | None
    ) -> None:
        if options.get("max_calls"):
            raise ValueError("max_calls cannot go with an async function, whose calls overlap.")
        spec, self.retry_on = opts.task_spec("run", False, options)
        self.max_retries, self._timeout_s = spec.max_retries, spec.timeout_s
        self._engine, self.width, self._name = engine, width, options.get("name")
        shared = {name: value for name, value in options.items() if name in POOL_OPTIONS}
        self._class = _LoopProcess.options(**shared, max_concurrency=width + 1)
        fitting = max(1, capacity(engine, self._class._spec.needs.demand)[0])
        self._count = min(max_workers or fitting, fitting, -(-width // _CALLS_A_PROCESS))
        self._processes: list[_Process] = []
        self._open, self._most = 0, width
        self._suspects: set[int] = set()
        self.on_room: Callable[[], object] = bool

    def _with_room(self) -> _Process | None:
        """Until it has loaded the function it gets one call, or many would start in a burst."""
        fitting = [p for p in self._processes if len(p.open) < (self._most if p.is_ready else 1)]
        return min(fitting, key=lambda process: len(process.open), default=None)

    def room(self) -> int:
        has_room = len(self._processes) < self._count or self._with_room() is not None
        return int(has_room and self._open < self.width)

    def start(self, batch: Batch, order: Order, refs: list[ObjectRef[Any]]) -> None:
        process = self._with_room()
        if process is None or (process.open and len(self._processes) < self._count):
            process = _Process(self._class.remote(self._timeout_s))
            self._processes.append(process)
        run = process.actor.run.options(name=self._name or order.name)
        batch.ref, batch.lane = run.remote(for_the_engine(order), *refs), process
        process.open.add(batch)
        self._open += 1
        if process.ready is None:
            process.ready = ready = process.actor.ready.remote().future()
            ready.add_done_callback(lambda _: self.on_room())

    def is_blameless(self, batch: Batch, error: BaseException) -> bool:
        if not is_death(error):
            return False
        process = batch.lane
        if not process.open_at_death:
            process.open_at_death = len(process.open)
            self._processes.remove(process)
            if len(process.open) > 1:
                self._most = min(self._most, (len(process.open) + 1) // 2)
                self._suspects.update(each.first_index for each in process.open)
        return bool(process.open_at_death > 1)

    def cause(self, batch: Batch, error: BaseException) -> BaseException:
        if isinstance(error, OutOfMemoryError) or not isinstance(error, RayActorError):
            return error
        name, timeout_s = batch.work.name, self._timeout_s
        if timeout_s is not None and time.monotonic() > batch.sent_at + timeout_s + GRACE_S:
            return TaskTimeoutError(
                f"{name}() blocked its event loop, or could not be cancelled, past its "
                f"timeout_s={timeout_s:g}. Its stack is printed above."
            )
        return WorkerCrashedError(f"The process that ran {name}() died: {error}")

    def finish(self, batch: Batch, outcome: Reply | BaseException) -> None:
        batch.lane.open.discard(batch)
        self._open -= 1
        if isinstance(outcome, Reply) or batch.lane.open_at_death <= 1:
            self._suspects.discard(batch.first_index)
        if not self._suspects:
            self._most = self.width

    def interrupt(self, batch: Batch, force: bool) -> None:
        if force:
            kill(batch.lane.actor)
        else:
            self._engine.cancel(batch.ref, False, True)

    def close(self, at_once: bool) -> None:
        processes, self._processes = self._processes, []
        for process in processes:
            with contextlib.suppress(RayError):
                if process.is_ready:  # It ends after this, as its last handle goes.
                    process.actor.close.remote()
                else:
                    kill(process.actor)
