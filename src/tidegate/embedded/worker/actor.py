"""A worker that is one actor, and takes calls straight from its callers."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import gc
import inspect
import itertools
import math
import mmap
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from time import time
from types import GeneratorType
from typing import Any, NoReturn

import cloudpickle

from tidegate._os import processes
from tidegate.embedded import wire
from tidegate.embedded.client import codec
from tidegate.embedded.client.failures import to_failure
from tidegate.embedded.client.refs import Ref
from tidegate.embedded.transport import call_ring, fileio, sockets
from tidegate.embedded.transport.link import Link
from tidegate.embedded.worker import setup_hook
from tidegate.embedded.worker.callers import Caller, Callers
from tidegate.embedded.worker.concurrency_groups import AsyncLane, ThreadLane
from tidegate.embedded.worker.generators import Producer
from tidegate.embedded.worker.host import Host, Packed, hand_over
from tidegate.embedded.worker.unrolling import Unfinished
from tidegate.engine import current
from tidegate.engine.specs import STREAMING, SYSTEM_GROUP
from tidegate.exceptions import AsyncioActorExit
from tidegate.serialization.error_text import shortened
from tidegate.usercode import applying, instances
from tidegate.usercode.function_names import full_name


class _Exit(SystemExit):
    """Carries `exit_actor()` out of a method."""


class _Job:
    __slots__ = ("call", "caller", "cancelled", "entry", "method", "started", "task", "wake")

    def __init__(self, caller: Caller, call: wire.Call, method: wire.Method) -> None:
        self.caller, self.call, self.method = caller, call, method
        self.started, self.cancelled = 0.0, False
        """When it did, or 0."""
        self.entry = 0
        """Its place in the ring."""
        self.task: Any = None
        self.wake: Callable[[], object] | None = None


_job: contextvars.ContextVar[_Job | None] = contextvars.ContextVar("job", default=None)


class ActorHost(Host):
    def __init__(self, start: wire.WorkerStart, job: wire.JobConfig, kind: wire.WorkerKind) -> None:
        super().__init__(start, job, kind)
        self._instance: Any = None
        self._name = self._full_name = self._label = ""
        self._jobs: dict[int, _Job] = {}
        self._inbox: deque[_Job] = deque()
        self._lanes: dict[str | None, Any] = {None: self._inbox}
        self._callers = Callers(self.reactor)
        self._ring = call_ring.RingWriter(_map_ring(start))
        self._exiting = False
        self._exits_next = False
        """`exit_actor()` was called outside any call, so the main thread is to see to it."""
        self._constructing: object = None
        self.head.handlers[wire.StartActor] = functools.partial(setattr, self, "actor")
        listener = sockets.Listener(
            self.reactor.poller, start.folder, start.identity.number, "The actor", self._accept
        )
        self.head.handlers[wire.Relisten] = lambda _: listener.restore()

    def serve(self) -> None:
        self.join(None)
        inbox, wait = self._inbox, self.reactor.wait
        wait(lambda: self.actor or self.retiring)
        if self.actor is not None:
            self._start(self.actor)

        def has_news() -> object:
            return inbox or self.retiring

        while (inbox or wait(has_news, math.inf, math.inf)) and not self.retiring:
            self._run(inbox.popleft())
        if self._exits_next:
            self._leave()
        self._shut_down()

    # Starting and ending

    def _start(self, order: wire.StartActor) -> None:
        spec = order.spec
        self._name, self.needs, self.title = spec.class_name, spec.needs, f"actor {spec.class_name}"
        processes.set_process_name(f"tg:{spec.class_name}")
        processes.set_process_title(f"tidegate: actor {spec.class_name} {spec.name or ''}".rstrip())
        widths = [(None, spec.max_concurrency), *spec.concurrency_groups]
        if spec.is_async or widths != [(None, 1)]:
            self._lanes = {group: self._new_lane(group, width) for group, width in widths}
        if spec.is_async:
            # On the loop, so that the constructor can make tasks and locks that belong to it.
            self._constructing = self._lanes[None].run_apart(self._construct_async(order))
        else:
            self._construct(order)

    def _new_lane(self, group: str | None, width: int) -> AsyncLane[_Job] | ThreadLane[_Job]:
        if self.actor and self.actor.spec.is_async:
            return AsyncLane(group or "actor", width, self._run_async)
        return ThreadLane(group or "actor", width, self._run)

    def _construct(self, order: wire.StartActor) -> None:
        with self._reporting_start():
            cls, args, kwargs = self._load(order)
            self._instance = cls(*args, **kwargs)

    async def _construct_async(self, order: wire.StartActor) -> None:
        with self._reporting_start():
            self._instance = await instances.construct_async(*self._load(order))

    def _load(self, order: wire.StartActor) -> tuple[Any, Any, dict[str, Any]]:
        setup_hook.ensure_run(self.kind.runtime_env.setup_hook)
        cls = codec.load(order.code_value).enter()
        args, kwargs = self.engine.loader.unpack_arguments(order.args, order.deps, order.values)
        applying.keep_as_own()
        self._full_name = full_name(cls)
        order.code_value, order.args, order.values = b"", None, []
        return instances.class_to_run(cls, kwargs), args, kwargs

    @contextlib.contextmanager
    def _reporting_start(self) -> Iterator[None]:
        failure = None
        try:
            yield
        except BaseException as error:
            if self._exits_next:
                return
            if isinstance(error, SystemExit):
                self.crash(error)
            failure = to_failure(error, f"{self._name}.__init__", cloudpickle.dumps)
        if failure is None and instances.has_own_repr(self._instance):
            with contextlib.suppress(Exception):  # As in Ray, it is asked once.
                self._label = repr(self._instance).partition("\n")[0]
        if len(sys.modules) != self.imports.count:
            self.report_imports()
        self.head.send(wire.ActorStarted(failure))

    def exit_actor(self) -> NoReturn:
        job, is_async = _job.get(), bool(self.actor and self.actor.spec.is_async)
        if job is not None and job.call.id in self._jobs:
            self._exiting = True
            raise AsyncioActorExit if is_async else _Exit
        self._exits_next = self.retiring = True
        self.reactor.ring()
        is_on_loop = is_async and sys.modules["asyncio"]._get_running_loop() is not None
        raise AsyncioActorExit if is_on_loop else SystemExit  # Which ends a thread in silence.

    def _leave(self) -> None:
        """Hand over the answers that are due, and have the head fail all other calls."""
        with self.reactor.lock:
            self._callers.drain()
            self.head.post(wire.ActorExiting())
            self.retiring = True
        self.reactor.ring()

    def has_last_words(self) -> bool:
        return hasattr(type(self._instance), "__ray_shutdown__") or super().has_last_words()

    def _shut_down(self) -> None:
        try:
            self.begin_exit()
            if hasattr(type(self._instance), "__ray_shutdown__"):
                self._instance.__ray_shutdown__()
            has_finalizer, self._instance = hasattr(type(self._instance), "__del__"), None
            if has_finalizer:
                gc.collect()
        finally:
            self.exit()

    # Callers

    def _accept(self, link: Link) -> None:
        caller, jobs = self._callers.add(link), self._jobs
        methods: dict[int, wire.Method] = {}

        def on_method(method: wire.Method) -> None:
            if method.spec.concurrency_group == SYSTEM_GROUP and SYSTEM_GROUP not in self._lanes:
                self._lanes[SYSTEM_GROUP] = self._new_lane(SYSTEM_GROUP, 1)
            methods.setdefault(method.number, method)

        def on_call(call: wire.Call) -> None:
            method = methods[call.method]
            job = jobs[call.id] = _Job(caller, call, method)
            self._lanes[method.spec.concurrency_group].append(job)

        def on_end() -> None:
            self._callers.remove(caller)
            for job in [job for job in jobs.values() if job.caller is caller]:
                self._on_consumed(wire.Consumed(job.call.id, wire.ABANDONED))

        handlers: Any = {
            wire.Call: on_call,
            wire.Method: on_method,
            wire.Cancel: self._on_cancel,
            wire.Consumed: self._on_consumed,
            wire.InlineLimit: caller.on_inline_limit,
        }
        self.reactor.add(link, handlers, on_end)

    def _on_consumed(self, consumed: wire.Consumed) -> None:
        job = self._jobs.get(consumed.stream)
        if job is not None and job.method.spec.num_returns == STREAMING:
            self.consumed[consumed.stream] = consumed.count
            if job.wake is not None:
                job.wake()

    def _on_cancel(self, cancel: wire.Cancel) -> None:
        job = self._jobs.get(cancel.id)
        if job is None:
            return
        job.cancelled = True
        if not job.started:
            self._answer_cancelled(job)
            return
        if cancel.recursive:
            self.head.post(cancel)
            self.engine.actors.cancel_children(cancel.id)
        if job.task is not None:
            job.task.get_loop().call_soon_threadsafe(job.task.cancel)

    # Calls

    def _begin(self, job: _Job) -> bool:
        job.started = started_at = time()
        if job.cancelled or self._exiting or self._exits_next:
            if job.cancelled:
                self._answer_cancelled(job)
            return False
        _job.set(job)
        job.entry = self._ring.begin(job.call.id, job.method.spec.name.encode(), started_at)
        if self.kind.max_memory_bytes is not None:
            self._report_running(job.method.spec.method)
        return True

    def _report_running(self, method: str) -> None:
        with self.reactor.lock:
            jobs: Iterable[_Job] = self._jobs.values()
            if self._lanes[None] is self._inbox:  # In order, so only the first can have started.
                jobs = itertools.islice(jobs, 1)
            running = [job.call.id for job in jobs if job.started]
            self.head.post(wire.Running(running, method))

    def _invoke(self, job: _Job) -> Any:
        call, name = job.call, job.method.spec.method
        args, kwargs = self.engine.loader.unpack_arguments(call.args, call.deps, call.values)
        call.args, call.values = None, []
        if name.startswith("__ray_") and not hasattr(type(self._instance), name):
            if name == "__ray_terminate__":
                self.exit_actor()
            return name == "__ray_ready__" or args[0](self._instance, *args[1:], **kwargs)
        method = instances.method_of(self._instance, name)
        if current.profiler:
            method, args = current.profiler.around(method, args)
        return method(*args, **kwargs)

    def _run(self, job: _Job) -> None:
        if not self._begin(job):
            return
        spec = job.method.spec
        if self.marks.starts_left and self._lanes[spec.concurrency_group] is self._inbox:
            self.marks.begin(job.call.id, self.label())
        try:
            result = self._invoke(job)
            if spec.num_returns == STREAMING:
                self.run_generator(job.call.id, result, spec.name, spec.run_ahead)
            results = self._pack(job, result)
            del result
        except BaseException as error:
            self._on_error(job, error)
        else:
            self._succeed(job, results)
        _job.set(None)

    async def _run_async(self, job: _Job) -> None:
        import asyncio

        job.task = asyncio.current_task()
        if not self._begin(job):
            return
        spec = job.method.spec
        try:
            result = self._invoke(job)
            if inspect.iscoroutine(result):
                result = await result
            if spec.num_returns == STREAMING:
                await self._run_async_generator(job, result)
            results = self._pack(job, result)
        except BaseException as error:
            self._on_error(job, error)
        else:
            self._succeed(job, results)
        job.task = None

    async def _run_async_generator(self, job: _Job, items: Any) -> None:
        import asyncio

        spec, woken = job.method.spec, asyncio.Event()
        producer = Producer(self.engine, self.consumed, job.call.id, spec.name, spec.run_ahead)
        job.wake = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set)
        items = items if inspect.isasyncgen(items) else _as_async(items)
        try:
            async for item in items:
                producer.send(item)
                del item
                while not producer.may_go_on():
                    await woken.wait()
                    woken.clear()
                if producer.should_stop():
                    await items.aclose()
                await asyncio.sleep(0)  # Lets a cancel, and other calls, in.
        finally:
            producer.close()

    # Answers

    def _pack(self, job: _Job, result: Any) -> Packed:
        spec = job.method.spec
        if spec.is_dynamic or (type(result) is GeneratorType and spec.num_returns > 0):
            return self.unroll(result, spec, job.method.retry_on)
        return self.pack_results(result, spec.num_returns, spec.name, job.caller.is_behind())

    def _on_error(self, job: _Job, error: BaseException) -> None:
        spec = job.method.spec
        if self._exiting or (self._exits_next and isinstance(error, SystemExit)):
            self._leave()
        elif isinstance(error, Unfinished):
            self._answer_unfinished(job, error)
        elif isinstance(error, SystemExit):
            self.crash(error)
        elif job.cancelled and not isinstance(error, Exception):
            self._answer_cancelled(job, has_run=True)
        else:
            self._answer_error(job, *self.pack_error(error, spec.name, job.method.retry_on))

    def _answer_error(self, job: _Job, failure: Ref, wants_retry: bool) -> None:
        if wants_retry:  # The head keeps nothing of it, though it may be the last try.
            self.engine.refs.kept_for_good.update(failure.contained or ())
        self._answer(job, [failure] * max(job.method.spec.num_returns, 1), wants_retry)

    def _answer_unfinished(self, job: _Job, partial: Unfinished) -> None:
        if partial.wants_retry:  # So the head would keep none of its items.
            self._answer_error(job, partial.failure, True)
        else:
            self._answer(job, partial.results)

    def _answer_cancelled(self, job: _Job, has_run: bool = False) -> None:
        spec = job.method.spec
        why = wire.cancelled(spec.name)
        failure = self.engine.packer.keep(wire.in_task(why, spec.name) if has_run else why, [])
        self._answer(job, [failure] * max(spec.num_returns, 1))

    def _succeed(self, job: _Job, packed: Packed) -> None:
        if self.marks.open_lines:
            self.marks.end_lines()
        if self._exiting:  # The method caught what `exit_actor` raised.
            self._leave()
        else:
            self._answer(job, packed)

    def _answer(self, job: _Job, packed: Any, wants_retry: bool = False) -> None:
        head, call_id, link = self.head, job.call.id, job.caller.link
        if len(packed) == 1 and type(packed[0]) is bytes:
            values, contained, by_head = packed, None, False
        else:
            values, contained = hand_over(packed)
            by_head = contained is not None or wire.Stored in map(type, values)
        if job.started:
            if len(sys.modules) != self.imports.count:
                self.report_imports()
            # A generator's end must follow its items, which go by way of the head.
            by_head = by_head or job.method.spec.num_returns == STREAMING
            if not by_head and head.synced < head.relied_on:
                head.sync()  # Our holds must count before the caller drops its own.
        with self.reactor.lock:
            if self._jobs.pop(call_id, None) is None:  # A cancel came just as it was to start.
                return
            if job.call.attempt == 1 and type(values[-1]) is not wire.Failure:
                if self._ring.succeed(job.entry):
                    self.marks.note_slow_task()
            else:
                self._report_end(job, values[-1], wants_retry)
            if by_head:
                head.post(wire.Publish(call_id, values, contained, wants_retry))
            elif not link.ended and not link.send([wire.Answer(call_id, values, wants_retry)]):
                self.reactor.poller.flush_later(link)
        if job.started:
            if head.link.out:
                self.reactor.drain(head.link)
            if self.kind.max_memory_bytes is not None:
                self._report_running("")

    def _report_end(self, job: _Job, value: wire.Value, wants_retry: bool) -> None:
        call, spec, failure = job.call, job.method.spec, None
        if isinstance(value, wire.Failure):
            failure = wire.Failure(value.kind, shortened(value.text, wire.INLINE_BYTES))
        is_final = not wants_retry or job.cancelled or 0 <= spec.max_retries < call.attempt
        peak_bytes = call_ring.peak_bytes(time() - job.started) if job.started else 0
        self._ring.strike_out(job.entry)
        self.head.post(
            wire.CallEnded(
                call.id, spec.name, call.attempt, job.started or None, peak_bytes, failure, is_final
            )
        )

    # The role

    def is_cancelled(self, work_id: int) -> bool:
        job = self._jobs.get(work_id)
        return job is not None and job.cancelled

    def is_held_up_by_caller(self) -> bool:
        assert self.actor is not None
        job, spec = _job.get(), self.actor.spec
        if job is None:  # The constructor, or a thread of the user's own.
            return threading.current_thread() is threading.main_thread()
        if job.method.spec.concurrency_group is not None:
            return False
        if spec.is_async:  # A `get` on the loop stops all its calls, but one in a thread does not.
            return sys.modules["asyncio"]._get_running_loop() is not None
        return spec.max_concurrency == 1

    def running_id(self) -> int:
        job = _job.get()
        return 0 if job is None else job.call.id

    def label(self) -> str:
        return self._label or self._name

    def describe(self) -> dict[str, Any]:
        actor, job = self.actor, _job.get()
        assert actor is not None
        described, actor_id = super().describe(), wire.to_hex(self.head.identity.cluster, actor.id)
        if job is not None:
            described["task_name"] = job.method.spec.name
            described["function_name"] = f"{self._full_name}.{job.method.spec.method}"
        elif self._instance is None:
            names = {"task_name": self._name, "function_name": self._full_name}
            described |= {key: f"{name}.__init__" for key, name in names.items()}
            described["task_id"] = actor_id
        else:
            described["task_name"] = None
        return described | {
            "cancelled": job is not None and job.cancelled,
            "actor_id": actor_id,
            "actor_name": actor.spec.name,
            "restarted": actor.restarted,
        }


def _map_ring(start: wire.WorkerStart) -> memoryview:
    if start.call_ring is None:  # Then nobody reads it.
        return memoryview(bytearray(call_ring.RING_BYTES))
    file, offset = start.call_ring
    with fileio.borrowed(file) as fd:
        return memoryview(mmap.mmap(fd, call_ring.RING_BYTES, offset=offset))


async def _as_async(items: Any) -> Any:
    for item in items:
        yield item
