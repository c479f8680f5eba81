"""What task workers and actors share: joining, turning results into values, and leaving."""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import msgspec

from tidegate import _backoff
from tidegate._locks import RLock
from tidegate._os import files, processes
from tidegate.debugging import bars, breakpoints, stacks, user_tools
from tidegate.embedded import wire
from tidegate.embedded.client.codec import PLAIN
from tidegate.embedded.client.context import ExecutionContext
from tidegate.embedded.client.engine import EmbeddedEngine
from tidegate.embedded.client.refs import WEAK, Ref
from tidegate.embedded.forking.birth import Imports
from tidegate.embedded.transport import folder, sockets
from tidegate.embedded.transport.link import Link
from tidegate.embedded.worker import deadlines, unrolling
from tidegate.embedded.worker.generators import Producer
from tidegate.embedded.worker.output_tags import Marks
from tidegate.engine import current
from tidegate.engine.specs import MethodSpec, Needs, Placement, TaskSpec, to_amounts
from tidegate.serialization.errors import earns_retry

NONE = pickle.dumps(None, 5)
_BUSY_AFTER_S = 0.1

Packed = Sequence[bytes | Ref]
"""One for each result, as `Packer.pack` returns them."""


def _followed_by(method: Callable[..., Any], after: Callable[[], None]) -> Callable[..., Any]:
    def both(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        finally:
            after()

    return both


class Host(ExecutionContext):
    title, is_worker = "worker", True

    def __init__(self, start: wire.WorkerStart, job: wire.JobConfig, kind: wire.WorkerKind) -> None:
        super().__init__(job)
        self.kind = kind
        self.needs = Needs()
        self.stopwatch = functools.cache(
            functools.partial(deadlines.watched_stopwatch, start.folder, start.identity)
        )
        self.retiring = False
        self.retry_after_s = 0.0
        """What the last error that earned a retry has asked for."""
        self.consumed: dict[int, int] = {}
        """By generator, how many of its items have been taken."""
        self._blocked: dict[object, int] = {}
        self._blocked_lock = RLock()
        link = Link(sockets.connect_patiently(start.folder, folder.HEAD_SOCKET))
        self.engine = current.engine = EmbeddedEngine(link, start.identity, start.folder, self)
        self.head, self.reactor = self.engine.head, self.engine.reactor
        self.head.handlers[wire.Retire] = self._on_retire
        self.head.handlers[wire.Flush] = self._on_flush
        self.head.handlers[wire.StdoutClosed] = lambda _: self.marks.break_stdout()
        self._exit_handlers = atexit._ncallbacks()
        self._is_dismissed = self._is_flushing = self._has_begun_exit = False
        self.reactor.after_end.append(lambda: os._exit(1))
        self.marks = Marks(lambda: (self.running_id(), self.label()))
        breakpoints.enter_worker(start.folder)
        bars.enter_worker()
        if save := user_tools.start_coverage():
            for name in ("pack_results", "pack_error", "unroll"):  # One of these ends each call.
                setattr(self, name, _followed_by(getattr(self, name), save))
        self.imports = Imports()

    def report_imports(self) -> None:
        """Call this when `sys.modules` is no longer of the length `imports.count`."""
        modules = self.imports.take_new()
        if modules and self.job and self.job.warm_start.way in ("driver", "template"):
            self.head.post(wire.Imported(modules))

    def print_bare(self, is_bare: bool) -> None:
        self.marks.set_bare(is_bare)

    def label(self) -> str:
        raise NotImplementedError

    def join(self, descriptor: wire.Descriptor | None) -> None:
        self.head.send(wire.Attach(self.head.identity.number, os.getpid(), descriptor))
        responder = stacks.Responder(self.reactor.start())
        with self.reactor.lock:
            self.reactor.poller.register(responder.fd, responder.answer)

    # Leaving

    def _on_retire(self, _: wire.Retire) -> None:
        self.retiring = self._is_dismissed = True

    def has_last_words(self) -> bool:
        """Say whether anything would be lost if we were killed now."""
        return atexit._ncallbacks() > self._exit_handlers or bool(files.open_for_writing())

    def _on_flush(self, _: wire.Flush) -> None:
        is_needed = self.retiring or self.has_last_words()
        self.head.post(wire.Flushed(is_done=not is_needed))
        if is_needed:
            self.retiring = self._is_flushing = True
            self.reactor.after(_BUSY_AFTER_S, self._flush_if_busy)

    def _flush_if_busy(self) -> None:
        """A call that is cut off gets no exit handlers, but what it has written is kept."""
        if not self._has_begun_exit:
            files.flush_all(finish=False)
            self.head.post(wire.Flushed(is_done=True))

    def begin_exit(self) -> None:
        self._has_begun_exit = True

    def exit(self) -> NoReturn:
        """Leave in good order. Our actor calls go first: nobody else could deliver them."""
        try:
            self.begin_exit()
            self.reactor.wait(lambda: not self.engine.actors.calls or self._is_flushing)
            if self._is_flushing and (pools := sys.modules.get("multiprocessing.util")):
                atexit.unregister(pools._exit_function)  # It waits for children that are to die.
            if atexit._ncallbacks() > self._exit_handlers:
                files.flush_all(finish=False)  # A handler may never return.
            atexit._run_exitfuncs()
            files.flush_all(finish=True)
            processes.flush_c_streams()
            if self._is_flushing:  # To exit unasked would count as a death, and earn a restart.
                self.head.send(wire.Flushed(is_done=True))
                self.reactor.wait(lambda: self._is_dismissed)
        finally:
            os._exit(0)

    @staticmethod
    def crash(error: SystemExit) -> NoReturn:
        """The user's code called `sys.exit`, which counts as the worker's death."""
        files.flush_all(finish=True)
        if not isinstance(error.code, int | None):
            print(error.code, file=sys.stderr)
        os._exit(error.code or 0 if isinstance(error.code, int | None) else 1)

    # What children inherit

    def inheritance(self) -> tuple[str | None, int | None]:
        placement = self.needs.placement
        group = placement.group_id if placement and placement.capture_children else None
        return group, self.needs.priority

    def inherit(self, needs: Needs) -> Needs:
        placement, (group, priority) = needs.placement, self.inheritance()
        if placement is None and group is not None:
            placement = Placement(group_id=group, capture_children=True)
        runtime_env = needs.runtime_env.under(self.kind.runtime_env)
        priority = priority if needs.priority is None else needs.priority
        return msgspec.structs.replace(
            needs, placement=placement, runtime_env=runtime_env, priority=priority
        )

    def describe(self) -> dict[str, Any]:
        placement, running = self.needs.placement or Placement(), self.running_id()
        return {
            "runtime_env": self.kind.runtime_env.as_dict(),
            "task_id": wire.to_hex(self.head.identity.cluster, running) if running else None,
            "task_name": self.label() if running else None,
            "group_id": placement.group_id,
            "captures_children": placement.capture_children,
            "resources": to_amounts(self.needs.demand),
            "gpu_ids": list(self.kind.gpu_devices),
        }

    @contextlib.contextmanager
    def blocked(self) -> Iterator[None]:
        # By task: a thread that an earlier task left waiting must not speak for this one.
        task, wait = self.running_id() if self.lends_cpu else 0, object()
        try:
            with self._blocked_lock:
                if task and task not in self._blocked.values():
                    self.head.post(wire.Blocked(True))
                self._blocked[wait] = task
            yield
        finally:
            with self._blocked_lock:
                self._blocked.pop(wait, None)
                if task and task == self.running_id() and task not in self._blocked.values():
                    self.head.post(wire.Blocked(False))

    # Results

    def pack_results(self, result: Any, count: int, name: str, tight: bool = False) -> Packed:
        if count == 1 and type(result) in PLAIN:  # What follows comes to the same, in two calls.
            return [pickle.dumps(result, 5)]
        pack = self.engine.packer.pack
        if count == 1:
            return [pack(result, name, "result", tight)]
        if count < 1:
            return [NONE]
        try:
            results = list(result)
        except TypeError:
            if hasattr(result, "__iter__"):
                raise
            results = [result]
        if len(results) != count:
            raise ValueError(f"{name}() returned {len(results)} values, but num_returns={count}.")
        packed, room = [], wire.MAX_INLINE_ARGUMENTS_BYTES
        for index, each in enumerate(results):
            packed.append(last := pack(each, name, f"result[{index}]", tight or room < 0))
            room -= len(last) if isinstance(last, bytes) else 0
        return packed

    def unroll(
        self, items: Any, spec: TaskSpec | MethodSpec, retry_on: bytes, task: int | None = None
    ) -> Packed:
        """Return the results of a generator that does not stream, or raise `Unfinished`."""
        pack_error = functools.partial(self.pack_error, name=spec.name, retry_on=retry_on)
        if spec.is_dynamic:
            return unrolling.dynamic(self.engine, items, task, spec.name, pack_error)
        return unrolling.fixed(self.engine, items, spec.num_returns, spec.name, pack_error)

    def pack_error(self, error: BaseException, name: str, retry_on: bytes) -> tuple[Ref, bool]:
        """Return what the user's code raised, and whether it earns a retry."""
        self.marks.fail()
        wants_retry = bool(retry_on) and earns_retry(error, pickle.loads(retry_on))
        if wants_retry:
            self.retry_after_s = _backoff.retry_after_s(error)
        return self.engine.packer.pack_error(error, name), wants_retry

    def run_generator(self, stream: int, items: Any, name: str, run_ahead: int) -> None:
        producer = Producer(self.engine, self.consumed, stream, name, run_ahead)

        def may_go_on() -> bool:
            return producer.may_go_on() or self.is_cancelled(stream)

        try:
            for item in producer.items_of(items):
                producer.send(item)
                del item
                if not may_go_on():
                    self.head.wait(may_go_on, math.inf, lend_after_s=0.01)
                if self.is_cancelled(stream):
                    raise KeyboardInterrupt
                if producer.should_stop():
                    getattr(items, "close", bool)()
                    return
        finally:
            producer.close()

    def is_cancelled(self, work_id: int) -> bool:
        raise NotImplementedError


def hand_over(packed: Packed) -> tuple[list[wire.Value], list[list[int]] | None]:
    """Return the values, and the references inside each. Keep `packed` until they are sent."""
    values: list[Any] = []
    contained: list[list[int]] = []
    for each in packed:
        if isinstance(each, bytes):
            values.append(each)
            contained.append([])
        else:
            each.ownership = WEAK  # From here on, only the head frees what is in the store.
            values.append(each.value)
            contained.append([ref.key for ref in each.contained or ()])
    return values, contained if any(contained) else None
