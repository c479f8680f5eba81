"""A worker that is one actor, and takes calls straight from its callers."""

from __future__ import annotations

import contextvars
import functools
import gc
import inspect
import itertools
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from tidegate._os import processes
from tidegate.embedded import folder, wire
from tidegate.embedded.client import codec
from tidegate.embedded.client.failures import to_failure
from tidegate.embedded.link import Link
from tidegate.embedded.worker.host import Host, Results, failure_of, keys_of
from tidegate.embedded.worker.lanes import AsyncLane, ThreadLane
from tidegate.engine.specs import STREAMING
from tidegate.exceptions import AsyncioActorExit


class _Exit(SystemExit):
    """Carries `exit_actor()` out of a method."""


class _Job:
    __slots__ = ("call", "caller", "cancelled", "method", "started", "task", "wake")

    def __init__(self, caller: Link, call: wire.Call, method: wire.Method) -> None:
        self.caller, self.call, self.method = caller, call, method
        self.started = self.cancelled = False
        self.task: Any = None
        self.wake: Callable[[], object] | None = None


_job: contextvars.ContextVar[_Job | None] = contextvars.ContextVar("job", default=None)


class ActorHost(Host):
    def __init__(self, start: wire.WorkerStart, job: wire.JobConfig, kind: wire.WorkerKind) -> None:
        super().__init__(start, job, kind)
        self._listener = folder.listen(start.folder, start.identity.number)
        self._instance: Any = None
        self._name = ""
        self._jobs: dict[int, _Job] = {}
        self._inbox: deque[_Job] = deque()
        self._lanes: dict[str | None, Any] = {None: self._inbox}
        self._callers: set[Link] = set()
        self._exiting = False
        self.session.handlers[wire.StartActor] = functools.partial(setattr, self, "actor")
        self.session.reactor.board.watch(self._listener.fileno(), self._accept)

    def serve(self) -> None:
        self.join(None)
        inbox, wait = self._inbox, self.session.reactor.wait
        wait(lambda: self.actor or self.retiring)
        if self.actor is not None:
            self._become(self.actor)

        def has_news() -> object:
            return inbox or self.retiring

        while (inbox or wait(has_news)) and not self.retiring:
            self._run(inbox.popleft())
        self._shut_down()

    # Starting and ending

    def _become(self, become: wire.StartActor) -> None:
        spec = become.spec
        self._name, self.needs, self.title = spec.class_name, spec.needs, f"actor {spec.class_name}"
        processes.set_process_name(f"tg:{spec.class_name}")
        processes.set_process_title(f"tidegate: actor {spec.class_name} {spec.name or ''}".rstrip())
        widths = [(None, spec.max_concurrency), *spec.concurrency_groups]
        if spec.is_async:
            self._lanes = {g: AsyncLane(g or "actor", n, self._run_async) for g, n in widths}
            # On the loop, so that the constructor can make tasks and locks that belong to it.
            self._lanes[None].loop.call_soon_threadsafe(self._construct, become)
            return
        if widths != [(None, 1)]:
            self._lanes = {g: ThreadLane(g or "actor", n, self._run) for g, n in widths}
        self._construct(become)

    def _construct(self, become: wire.StartActor) -> None:
        failure = None
        try:
            cls = codec.load(become.code_value)
            values = self.session.values
            args, kwargs = values.unpack_arguments(become.args, become.deps, become.values)
            become.code_value, become.args, become.values = b"", None, []
            self._instance = cls(*args, **kwargs)
        except BaseException as error:
            if self._exiting:
                self._leave()
                return
            if isinstance(error, SystemExit):
                self.crash(error)
            failure = to_failure(error, f"{self._name}.__init__")
        self.session.send(wire.ActorStarted(failure))

    def exit_actor(self) -> NoReturn:
        self._exiting = True
        raise AsyncioActorExit if self.actor and self.actor.spec.is_async else _Exit

    def _leave(self) -> None:
        """Hand over the answers that are due, and have the head fail all other calls."""
        with self.session.lock:
            for caller in self._callers:
                caller.drain(timeout_s=1.0)
            self.session.send(wire.ActorExiting())
            self.retiring = True
        self.session.reactor.ring()

    def _shut_down(self) -> None:
        try:
            if hasattr(self._instance, "__ray_shutdown__"):
                self._instance.__ray_shutdown__()
            has_finalizer, self._instance = hasattr(self._instance, "__del__"), None
            if has_finalizer:
                gc.collect()
        finally:
            self.exit()

    # Callers

    def _accept(self) -> None:
        connection = folder.accept(self._listener)
        if connection is None:
            return
        caller, jobs = Link(connection), self._jobs
        methods: dict[int, wire.Method] = {}

        def on_call(call: wire.Call) -> None:
            method = methods[call.method]
            job = jobs[call.id] = _Job(caller, call, method)
            self._lanes[method.spec.concurrency_group].append(job)

        def on_end() -> None:
            self.session.reactor.board.hang_up(caller)
            self._callers.discard(caller)
            for job in [job for job in jobs.values() if job.caller is caller]:
                self._on_consumed(wire.Consumed(job.call.id, wire.UNBOUNDED))

        handlers: Any = {
            wire.Call: on_call,
            wire.Method: lambda method: methods.setdefault(method.number, method),
            wire.Cancel: self._on_cancel,
            wire.Consumed: self._on_consumed,
        }
        self._callers.add(caller)
        self.session.reactor.add(caller, handlers, on_end)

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
            self._fail(job, wire.cancelled(job.method.spec.name))
            return
        if cancel.recursive:
            self.session.post(cancel)
            self.engine.actors.cancel_children(cancel.id)
        if job.task is not None:
            job.task.get_loop().call_soon_threadsafe(job.task.cancel)

    # Calls

    def _begin(self, job: _Job) -> bool:
        job.started = True
        if job.cancelled or self._exiting:
            if job.cancelled:
                self._fail(job, wire.cancelled(job.method.spec.name))
            return False
        _job.set(job)
        if self.kind.max_memory_bytes is not None:
            self._report_running(job.method.spec.method)
        return True

    def _report_running(self, method: str) -> None:
        with self.session.lock:
            jobs: Iterable[_Job] = self._jobs.values()
            if self._lanes[None] is self._inbox:  # In order, so only the first can have started.
                jobs = itertools.islice(jobs, 1)
            running = [job.call.id for job in jobs if job.started]
            self.session.post(wire.Running(running, method))

    def _invoke(self, job: _Job) -> Any:
        call, name = job.call, job.method.spec.method
        args, kwargs = self.session.values.unpack_arguments(call.args, call.deps, call.values)
        if name.startswith("__ray_") and not hasattr(self._instance, name):
            if name == "__ray_terminate__":
                self.exit_actor()
            return name == "__ray_ready__" or args[0](self._instance, *args[1:], **kwargs)
        return getattr(self._instance, name)(*args, **kwargs)

    def _run(self, job: _Job) -> None:
        if not self._begin(job):
            return
        spec = job.method.spec
        try:
            result = self._invoke(job)
            if spec.num_returns == STREAMING:
                self.run_generator(job.call.id, result, spec.name, spec.run_ahead)
            results = self.pack_results(result, spec.num_returns, spec.name)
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
            results = self.pack_results(result, spec.num_returns, spec.name)
        except BaseException as error:
            self._on_error(job, error)
        else:
            self._succeed(job, results)
        job.task = None

    async def _run_async_generator(self, job: _Job, items: Any) -> None:
        import asyncio

        stream, spec, made = job.call.id, job.method.spec, 0
        woken = asyncio.Event()
        job.wake = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set)
        try:
            async for item in items if inspect.isasyncgen(items) else _as_async(items):
                self.send_item(stream, made, item, spec.name)
                made += 1
                while self.is_too_far_ahead(stream, made, spec.run_ahead):
                    await woken.wait()
                    woken.clear()
                await asyncio.sleep(0)  # Lets a cancel, and other calls, in.
        finally:
            self.consumed.pop(stream, None)

    # Answers

    def _on_error(self, job: _Job, error: BaseException) -> None:
        name = job.method.spec.name
        if self._exiting:
            self._leave()
        elif isinstance(error, SystemExit):
            self.crash(error)
        elif job.cancelled and not isinstance(error, Exception):
            self._fail(job, wire.cancelled(name))
        else:
            self._fail(job, *failure_of(error, name, job.method.retry_on))

    def _succeed(self, job: _Job, results: Results) -> None:
        if self._exiting:  # The method caught what `exit_actor` raised.
            self._leave()
            return
        values, contained = results
        spec = job.method.spec
        direct = contained is None and type(values[0]) is bytes and spec.num_returns != STREAMING
        if spec.num_returns > 1:
            direct = not any(contained or ()) and all(type(value) is bytes for value in values)
        self._answer(job, values, keys_of(contained), direct, False)

    def _fail(self, job: _Job, failure: wire.Failure, wants_retry: bool = False) -> None:
        count = job.method.spec.num_returns
        # A generator's end must follow its items, which go by way of the head.
        after_items = count == STREAMING and job.started
        self._answer(job, [failure] * max(count, 1), None, not after_items, wants_retry)

    def _answer(
        self,
        job: _Job,
        values: list[wire.Value],
        contained: list[list[int]] | None,
        direct: bool,
        wants_retry: bool,
    ) -> None:
        session, call_id = self.session, job.call.id
        if direct and job.started and session.unsynced:
            session.sync()  # Our holds must count before the caller drops its own.
        with session.lock:
            if self._jobs.pop(call_id, None) is None:
                return
            if not direct:
                session.send(wire.Publish(call_id, values, contained, wants_retry))
            elif not job.caller.ended:
                session.reactor.board.send(job.caller, [wire.Answer(call_id, values, wants_retry)])
        if self.kind.max_memory_bytes is not None and job.started:
            self._report_running("")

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
        return self._name

    def describe(self) -> dict[str, Any]:
        actor, job = self.actor, _job.get()
        assert actor is not None
        return super().describe() | {
            "task_name": job and job.method.spec.name,
            "cancelled": job is not None and job.cancelled,
            "actor_id": wire.to_hex(self.session.identity.cluster, actor.id),
            "actor_name": actor.spec.name,
            "restarted": actor.restarted,
        }


async def _as_async(items: Any) -> Any:
    for item in items:
        yield item
