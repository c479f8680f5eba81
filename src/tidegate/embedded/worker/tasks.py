"""A worker that runs tasks, one at a time, on its main thread."""

from __future__ import annotations

import contextvars
import math
import os
import signal
import struct
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from types import FrameType, GeneratorType
from typing import Any

from tidegate._interrupts import interrupt_main_thread
from tidegate._os import descriptors, meminfo, processes
from tidegate.embedded import wire
from tidegate.embedded.client import codec
from tidegate.embedded.client.loading import ArgumentLost
from tidegate.embedded.client.refs import Ref
from tidegate.embedded.transport import fileio
from tidegate.embedded.worker import recursion, setup_hook
from tidegate.embedded.worker.host import Host, Packed, hand_over
from tidegate.embedded.worker.leftovers import Leftovers
from tidegate.embedded.worker.unrolling import Unfinished
from tidegate.engine import current
from tidegate.engine.specs import STREAMING
from tidegate.usercode.calls import Call
from tidegate.usercode.function_names import full_name

_COLLECT_IF_IDLE_S = 1.0
_IMPORT_POLL_S = 0.01
_MAX_ASKED = 8
_MEASURED_FROM_S = 0.005
"""A shorter task cannot touch much new memory, and measuring would slow it down."""

_unpack_ticket = struct.Struct("Q").unpack


class TaskHost(Host):
    lends_cpu = True

    def __init__(self, start: wire.WorkerStart, job: wire.JobConfig, kind: wire.WorkerKind) -> None:
        super().__init__(start, job, kind)
        self._tickets = descriptors.two_way_pipe()
        self._inbox: deque[wire.Run | wire.Load | wire.Forget] = deque()
        self._definitions: dict[int, wire.Load] = {}
        self._code: dict[int, bytes] = {}
        self._functions: dict[bytes, tuple[Call, bool]] = {}
        """By their pickles, so that each is loaded once, with whether it calls itself."""
        self._name = ""
        self._leftovers, self._unwatched_s = Leftovers(kind.max_memory_bytes), 0.0
        self._peak = meminfo.PeakGauge()
        self._running = self._cancelled = self._ticket_read = self._ticket_begun = 0
        self._ticket = 0
        """The running task's."""
        self._recursive: Call | None = None
        """The running task's, if its function calls itself."""
        self._depth = 0
        """How many tasks wait beneath the running one."""
        self._interruptible = False
        self._last: tuple[int, list[wire.Value]] = 0, []
        """The id and the results of the task that ran last, for one that follows it."""
        self.head.handlers |= {
            wire.Run: self._inbox.append,
            wire.Load: self._inbox.append,
            wire.Forget: self._inbox.append,
            wire.Cancel: self._on_cancel,
            wire.Consumed: self._on_consumed,
        }
        signal.signal(signal.SIGINT, self._on_interrupt)

    def serve(self) -> None:
        processes.set_process_name("tidegate-worker")
        self.join(fileio.describe(self._tickets))
        inbox, wait = self._inbox, self.reactor.wait

        def has_news() -> object:
            return inbox or self.retiring

        while inbox or not self.retiring:
            if inbox:
                self._work_off_inbox()
            elif not self._leftovers.may_have_garbage:
                wait(has_news, math.inf, math.inf)
            elif not wait(has_news, time.monotonic() + _COLLECT_IF_IDLE_S):
                self._mind_memory(self._leftovers.collect)
        self.exit()

    def _work_off_inbox(self, last_ticket: int = 0) -> None:
        inbox, tickets, read = self._inbox, self._tickets, os.read
        while inbox:
            order = inbox.popleft()
            if type(order) is not wire.Run:
                self._update_code(order)  # type: ignore[arg-type]
                continue
            if self._ticket_read < order.ticket:
                try:
                    (self._ticket_read,) = _unpack_ticket(read(tickets, 8))
                except BlockingIOError:
                    pass
            # Or else the head has taken the task back, or a cancel has had its handler run twice.
            if self._ticket_read == order.ticket > self._ticket_begun:
                self._ticket_begun = self._ticket = order.ticket
                self._run(order)
            if order.ticket == last_ticket:
                return
            del order
            if self._unwatched_s > self._leftovers.look_after_s and not last_ticket:
                self._mind_memory(self._leftovers.look)

    def _mind_memory(self, step: Callable[[], None]) -> None:
        leftovers, self._unwatched_s = self._leftovers, 0.0
        had_any = bool(leftovers.size_bytes)
        step()
        self._peak.lower_base(leftovers.resident_bytes)
        if bool(leftovers.size_bytes) != had_any:
            self.head.send(wire.Leftovers(leftovers.size_bytes))

    def _update_code(self, order: wire.Load | wire.Forget) -> None:
        if isinstance(order, wire.Load):
            self._definitions[order.id] = order
            if order.code_value is not None:
                self._code[order.code], order.code_value = order.code_value, None
            return
        self._definitions.pop(order.id, None)
        code = self._code.pop(order.id, None)
        if code is not None and code not in self._code.values():
            self._functions.pop(code, None)

    def _hand_on(self, run: wire.Run) -> bool:
        """Fill in the arguments that the task before was to make. Say whether it made them."""
        first, results = self._last
        for slot, key in enumerate(run.deps):
            if run.values[slot] is None:
                if not 0 <= key - first < len(results) or type(results[-1]) is wire.Failure:
                    return False
                run.values[slot] = results[key - first]
        return True

    def _run(self, run: wire.Run) -> None:
        if run.follows and not self._hand_on(run):
            self.head.send(wire.GaveBack(run.ticket))
            return
        if run.needs_clean_worker and self._leftovers.size_bytes:
            self._mind_memory(self._leftovers.collect)
            if self._leftovers.size_bytes:
                self.head.send(wire.GaveBack(run.ticket, has_leftovers=True))
                return
        definition = self._definitions[run.template]
        spec = definition.spec
        if spec.name != self._name:
            self.marks.set_bare(False)
            processes.set_process_title(f"tidegate: worker, {spec.name}")
        self._name, self.needs = spec.name, spec.needs
        if self.marks.starts_left:
            self.marks.begin(run.id, spec.name)
        started_at, began, wants_retry = time.time(), time.monotonic(), False
        packed: Any
        try:
            try:
                self._running, self._interruptible = run.id, True
                packed = self._call(run, definition)
            finally:
                self._interruptible = False
                if spec.timeout_s is not None:  # A cancel may have cut its own `stop` short.
                    self.stopwatch().stop()
        except ArgumentLost:
            self._running = 0
            self.head.send(wire.GaveBack(run.ticket))
            return
        except Unfinished as partial:
            packed, wants_retry = partial.results, partial.wants_retry
        except SystemExit as error:
            self.crash(error)
        except BaseException as error:
            failure, wants_retry = self.pack_error(error, spec.name, definition.retry_on)
            assert isinstance(failure.value, wire.Failure)
            if self._cancelled == run.id:
                failure.value = wire.in_task(wire.cancelled(spec.name), spec.name)
                wants_retry = False
            elif not spec.num_returns:
                descriptors.write_all(2, failure.value.text.encode(errors="replace"))
            packed = [failure] * abs(spec.num_returns)
        self._running = 0
        if self.marks.open_lines:
            self.marks.end_lines()
        is_plain = len(packed) == 1 and type(packed[0]) is bytes
        values, contained = (packed, None) if is_plain else hand_over(packed)
        self._last = run.id, values if len(values) <= wire.MAX_HANDED_ON else []
        duration_s = time.monotonic() - began
        self._unwatched_s += duration_s
        peak_bytes = 0
        if duration_s > _MEASURED_FROM_S:
            peak_bytes = self._peak.take()
            self.marks.note_slow_task()
        if len(sys.modules) != self.imports.count:
            self.report_imports()
        self.head.send(
            wire.Done(
                run.ticket,
                values,
                contained,
                wants_retry,
                started_at,
                duration_s,
                peak_bytes,
                self.retry_after_s,
            )
        )

    def _call(self, run: wire.Run, definition: wire.Load) -> Packed:
        if self._cancelled == run.id:
            raise KeyboardInterrupt
        spec, code = definition.spec, self._code[definition.code]
        if code not in self._functions:
            setup_hook.ensure_run(self.kind.runtime_env.setup_hook)
            call = codec.load(code)
            self._functions[code] = call, recursion.calls_itself(call.enter())
        call, is_recursive = self._functions[code]
        function, self._recursive = call.enter(), call if is_recursive else None
        args, kwargs = self.engine.loader.unpack_arguments(run.args, run.deps, run.values)
        if current.profiler:
            function, args = current.profiler.around(function, args)
        if spec.timeout_s is None:
            result = function(*args, **kwargs)
        else:
            result = self.stopwatch().run(spec.timeout_s, function, args, kwargs)
        del args, kwargs  # Their room in the store may be what the result needs.
        if spec.num_returns == STREAMING:
            self.run_generator(run.id, result, spec.name, spec.run_ahead)
        elif spec.is_dynamic or (type(result) is GeneratorType and spec.num_returns):
            return self.unroll(result, spec, definition.retry_on, run.id)
        return self.pack_results(result, spec.num_returns, spec.name)

    def _on_consumed(self, consumed: wire.Consumed) -> None:
        self.consumed[consumed.stream] = consumed.count
        for stream in list(self.consumed)[:-1000]:  # Word that came after its generator's end.
            if stream != self._running:
                del self.consumed[stream]

    # Running the task's own children

    def run_children(self, refs: Sequence[Ref]) -> None:
        call = self._recursive
        if not (call and self._interruptible and self.is_held_up_by_caller()):
            return
        wanted = [ref for ref in refs if ref.value is None and ref.call is None]
        if not wanted or not recursion.is_plain_wait(sys._getframe(), self._call.__code__):
            return
        self._interruptible = False  # The head must know which of us is running.
        parent = self._running, self._ticket, self._name, self.needs, self._last
        try:
            with recursion.apart(call, self._depth):
                while (
                    wanted and self._cancelled != parent[0] and self._run_child(parent[1], wanted)
                ):
                    self._running, self._ticket, self._name, self.needs, self._last = parent
                    while wanted and wanted[-1].value is not None:
                        wanted.pop()
        finally:
            self._running, self._ticket, self._name, self.needs, self._last = parent
            self._recursive, self._interruptible = call, True
        if self._cancelled == self._running:
            self._interruptible = False
            raise KeyboardInterrupt

    def _run_child(self, ticket: int, wanted: list[Ref]) -> bool:
        """We take the last, since other workers take the first. Return whether to ask again."""
        asked = wanted[: -_MAX_ASKED - 1 : -1]
        answer = self.head.request(wire.RunChild(0, ticket, [ref.key for ref in asked]), int)
        if answer <= 0:
            return bool(answer)
        self._depth, self._last = self._depth + 1, (0, [])
        try:
            contextvars.Context().run(self._work_off_inbox, answer)
        finally:
            self._depth -= 1
        key, values = self._last
        if any(type(value) is not bytes for value in values):
            self.head.sync()  # The head says what comes of it. If that is an error, we are done.
            return not any(type(ref.value) is wire.Failure for ref in asked)
        with self.reactor.lock:  # Which saves waiting for the head to send it back.
            for ref in [ref for ref in asked if ref.key == key and ref.value is None and values]:
                self.engine.refs.resolve(ref, values[0])
        return True

    # Cancelling

    def _on_cancel(self, cancel: wire.Cancel) -> None:
        if self._cancelled != cancel.id:
            self._cancelled = cancel.id
            if cancel.recursive:
                self.engine.actors.cancel_children(cancel.id)
            interrupt_main_thread()

    def _on_interrupt(self, _: int, frame: FrameType | None) -> None:
        if not self._interruptible or self._cancelled != self._running:
            return
        while frame is not None and not frame.f_code.co_filename.startswith("<frozen importlib"):
            frame = frame.f_back
        if frame is not None:  # A library that is half imported may never work in this process.
            self.reactor.after(_IMPORT_POLL_S, interrupt_main_thread)
            return
        self._interruptible = False
        raise KeyboardInterrupt

    # The role

    def expect_interrupt(self) -> None:
        self._interruptible = True  # It was, or our handler would not have raised.

    def is_cancelled(self, work_id: int) -> bool:
        return self._cancelled == work_id

    def is_held_up_by_caller(self) -> bool:
        return threading.current_thread() is threading.main_thread()

    def running_id(self) -> int:
        return self._running

    def label(self) -> str:
        return self._name

    def describe(self) -> dict[str, Any]:
        return super().describe() | {
            "cancelled": self._cancelled == self._running != 0,
            "function_name": self._function_name() if self._running else None,
        }

    def _function_name(self) -> str | None:
        for definition in list(self._definitions.values()):
            if definition.spec.needs is self.needs:
                loaded = self._functions.get(self._code.get(definition.code, b""))
                return loaded and full_name(loaded[0].loaded.root)
        return None
