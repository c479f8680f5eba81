"""Where a map's `async` calls run: many at once, in a few actors.

Each is a batch of its own. Those that start together share one call of their actor, and those that
end together share one reply, since a call for each would cost more than a request to a server does.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import time
import traceback
import warnings
from typing import Any

from tidegate.api import lifecycle
from tidegate.api import options as opts
from tidegate.api.actors import kill
from tidegate.api.remote import remote
from tidegate.engine.protocol import Engine
from tidegate.engine.refs import ObjectRef
from tidegate.exceptions import RayActorError, RayError, TaskTimeoutError, TidegateWarning
from tidegate.jobs.actor_lanes import as_a_tasks, for_actors
from tidegate.jobs.backends import Lanes, Outcome, capacity
from tidegate.jobs.calls import Batch
from tidegate.jobs.counting import is_death
from tidegate.jobs.loop_process import GRACE_S, LoopProcess
from tidegate.jobs.messages import Order, Reply, for_the_engine
from tidegate.jobs.shares import LOOK_EVERY_S, Share

DEFAULT_CONCURRENCY = 100
_CALLS_A_PROCESS = 128

_LoopProcess: Any = remote(num_cpus=0)(LoopProcess)


class _Process:
    def __init__(self, actor: Any) -> None:
        self.actor = actor
        self.has_begun = self.is_ready = self.is_asked = self.has_given_way = False
        self.used_at = time.monotonic()
        self.open: dict[int, Batch] = {}
        """By serial."""
        self.unsent: list[tuple[list[ObjectRef[Any]], Order]] = []
        self.open_at_death = 0


class LoopLanes(Lanes):
    """When a process dies, its calls run again half as many at once, until one is alone.

    One that holds a resource, and has nothing that it can run, ends if other work needs its room.
    """

    def __init__(
        self,
        engine: Engine,
        options: opts.Options,
        width: int,
        max_workers: int | None,
        closes: bool,
    ) -> None:
        if options.get("max_calls"):
            raise ValueError("max_calls cannot go with an async function, whose calls overlap.")
        super().__init__()
        self.closes_instances = closes
        spec, self.retry_on = opts.task_spec("run", False, options)
        self.max_retries, self._timeout_s = spec.max_retries, spec.timeout_s
        self._engine, self.width, self._name = engine, width, options.get("name")
        own = for_actors(engine, options)
        self._class = _LoopProcess.options(**own, max_concurrency=2 * width + 3)
        needs = self._class._spec.needs
        self._share, self.tick_s = Share(engine, needs), LOOK_EVERY_S if needs.demand else None
        fitting = max(1, capacity(engine, needs.demand)[0])
        self._count = min(max_workers or fitting, fitting, -(-width // _CALLS_A_PROCESS))
        self._processes: list[_Process] = []
        self._open, self._most = 0, width
        self._suspects: set[int] = set()
        self._closing: list[ObjectRef[None]] = []

    def _with_room(self) -> _Process | None:
        """Until it has loaded the function it gets one call, or many would start in a burst."""
        found = None
        for each in self._processes:
            has_room = len(each.open) < (self._most if each.is_ready else 1)
            if has_room and (found is None or len(each.open) < len(found.open)):
                found = each
        return found

    def room(self) -> int:
        if self._open >= self.width or not self._share.may_take():
            return 0
        return int(len(self._processes) < self._count or self._with_room() is not None)

    def start(self, batch: Batch, order: Order, refs: list[ObjectRef[Any]]) -> None:
        process = self._with_room()
        if process is None or (process.open and len(self._processes) < self._count):
            process = _Process(self._class.remote(self._timeout_s))
            self._processes.append(process)
        batch.lane, process.open[order.ticket.serial] = process, batch
        process.unsent.append((refs, order))
        self._open += 1

    def _give_way(self, process: _Process) -> None:
        if time.monotonic() < process.used_at + LOOK_EVERY_S:
            return
        if self._share.all_wait(process.open.values()) and self._share.is_in_the_way():
            self._share.note_giving_way(process.open.values())
            self._processes.remove(process)
            process.has_given_way = True
            self._end(process, at_once=bool(process.open))

    def flush(self) -> None:
        for process in self._processes[:]:
            # First, or a call that blocks the loop would keep others' results from being asked for.
            self._ask(process)
            unsent, process.unsent = process.unsent, []
            for refs, together in itertools.groupby(unsent, lambda each: each[0]):
                self._send(process, [order for _, order in together], refs)
            if not process.has_begun:
                process.has_begun = True
                note = functools.partial(self._note_ready, process)
                self._after(process.actor.ready.remote(), note)
            if self.tick_s:
                self._give_way(process)

    def _ask(self, process: _Process) -> None:
        """For a dead process, the error of this ends the calls whose replies it had not sent."""
        if process.open and not process.is_asked and process.actor is not None:
            process.is_asked = True
            self._after(process.actor.ended.remote(), functools.partial(self._take, process))

    def _send(self, process: _Process, orders: list[Order], refs: list[ObjectRef[Any]]) -> None:
        serials = [order.ticket.serial for order in orders]
        order = orders[0]._replace(inputs=[each.inputs[0] for each in orders])
        fail = functools.partial(self._fail, process, serials)
        try:
            run = process.actor.run.options(name=self._name or order.name)
            ref = run.remote(for_the_engine(order), serials, *refs)
        except Exception as error:  # Such as a store that is full.
            self.post(functools.partial(fail, None, error))
            return
        for serial in serials:
            process.open[serial].ref = ref
        self._after(ref, fail)

    def _note_ready(self, process: _Process, *_: object) -> None:
        process.is_ready = True

    def _take(self, process: _Process, ended: Any, error: BaseException | None) -> None:
        process.is_asked = False
        process.is_ready |= bool(ended)  # These can overtake the word that it is.
        self._fail(process, list(process.open) if error else [], None, error)
        for serial, *parts in ended or ():
            if serial in process.open:
                self.end(process.open[serial], Reply(*parts))
        if process.open_at_death and error is None:
            self._ask(process)

    def _fail(
        self, process: _Process, serials: list[int], _: object, error: BaseException | None
    ) -> None:
        for serial in serials:
            if error is not None and serial in process.open:
                self.end(process.open[serial], copy.copy(error))

    def is_blameless(self, batch: Batch, error: BaseException) -> bool:
        if not is_death(error):
            return False
        process = batch.lane
        if process.has_given_way:
            return True
        if not process.open_at_death:
            process.open_at_death = len(process.open)
            self._processes.remove(process)
            self._ask(process)
            if len(process.open) > 1:
                self._most = min(self._most, (len(process.open) + 1) // 2)
                self._suspects.update(each.first_index for each in process.open.values())
        return bool(process.open_at_death > 1)

    def cause(self, batch: Batch, error: BaseException) -> BaseException:
        if not isinstance(error, RayActorError):
            return error
        name, timeout_s = batch.work.name, self._timeout_s
        if timeout_s is not None and time.monotonic() > batch.sent_at + timeout_s + GRACE_S / 2:
            return TaskTimeoutError(
                f"{name}() blocked its event loop, or could not be cancelled, past its "
                f"timeout_s={timeout_s:g}. Its stack is printed above."
            )
        return as_a_tasks(error, name)

    def finish(self, batch: Batch, outcome: Outcome) -> None:
        del batch.lane.open[batch.ticket.serial]
        self._open, batch.lane.used_at = self._open - 1, time.monotonic()
        if isinstance(outcome, Reply) or batch.lane.open_at_death <= 1:
            self._suspects.discard(batch.first_index)
        if not self._suspects:
            self._most = self.width

    def interrupt(self, batch: Batch, force: bool) -> None:
        if force and self.closes_instances and batch.lane.is_ready:  # A kill would cost `aclose`.
            text = f"A cancelled call of {batch.work.name} goes on, and aclose() waits for it."
            warnings.warn(f"{text} Ctrl-C ends the wait.", TidegateWarning, stacklevel=1)
        elif force and not batch.lane.has_given_way:
            kill(batch.lane.actor)
        elif batch.ref is not None:
            self._engine.cancel(batch.ref, False, True)

    def close(self, at_once: bool) -> None:
        processes, self._processes = self._processes, []
        for process in processes:
            self._end(process, at_once=False)

    def _end(self, process: _Process, at_once: bool) -> None:
        actor, process.actor = process.actor, None  # A traceback may keep the process for long.
        with contextlib.suppress(RayError):
            if process.is_ready and not at_once:  # It ends after this, as its last handle goes.
                closed = actor.close.options(name="aclose").remote()
                if self.closes_instances:
                    self._closing.append(closed)
                    lifecycle.before_shutdown.add(self._await_at_shutdown)
            else:
                kill(actor)

    def await_closing(self) -> None:
        lifecycle.before_shutdown.discard(self._await_at_shutdown)
        closing, self._closing = self._closing, []
        if closing:
            self._engine.wait(closing, len(closing), None, False)  # For all, though one may fail.
            try:
                self._engine.get(closing, None)
            except RayActorError as error:
                raise as_a_tasks(error, "aclose") from None

    def _await_at_shutdown(self) -> None:
        try:
            self.await_closing()
        except Exception:
            traceback.print_exc()
