"""An actor: an instance, with a queue and threads for each concurrency group, or an event loop."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Literal, NoReturn

from tidegate import _loops
from tidegate.engine.protocol import Submit
from tidegate.engine.specs import STREAMING, ActorSpec, MethodSpec, Needs, Placement, RetryOn
from tidegate.exceptions import (
    ActorDiedError,
    ActorUnavailableError,
    AsyncioActorExit,
    PendingCallsLimitExceeded,
)
from tidegate.inline.calls import Call, Unfinished
from tidegate.inline.refs import reduce_by_id
from tidegate.inline.resources import Lease, Node
from tidegate.inline.session import new_id, running
from tidegate.inline.values import Copy, Failure, Shared
from tidegate.usercode import instances, settings
from tidegate.usercode.function_names import full_name

_EXITED = "it called exit_actor()"


class _Exit(SystemExit):
    """Carries `exit_actor()` out of a method."""


class Client(Shared):
    """All handles of an actor have this one, and so does each of its unfinished calls."""

    def __init__(self, actor: Actor) -> None:
        self.actor, self.actor_id = actor, actor.id
        weakref.finalize(self, actor.drop).atexit = False

    def bind(self, spec: MethodSpec, retry_on: RetryOn) -> Submit:
        return functools.partial(self._submit, spec, retry_on)

    def _submit(self, spec: MethodSpec, retry_on: RetryOn, args: Any, kwargs: Any) -> Any:
        return self.actor.submit(spec, retry_on, args, kwargs)

    def kill(self, no_restart: bool) -> None:
        self.actor.session.check()
        self.actor.die("it was killed by `ray.kill` or `tidegate.kill`", not no_restart)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_by_id(self.actor.session, self.actor_id, self)


class Actor:
    """Its state is guarded by the session's lock."""

    def __init__(
        self, node: Node, unfinished: Unfinished, cls: type, spec: ActorSpec, needs: Needs
    ) -> None:
        self._node, self._unfinished, self.session = node, unfinished, node.session
        self.id, self._cls, self.spec, self.needs = new_id(), cls, spec, needs
        self.state: Literal["PENDING_CREATION", "ALIVE", "RESTARTING", "DEAD"] = "PENDING_CREATION"
        self.restarts, self.interface = 0, b""
        self.death: Failure | None = None
        self.client: Callable[[], Client | None] = lambda: None
        self.lease: Lease = node.request(
            f"Actor {spec.class_name}", needs.demand, needs.placement or Placement()
        )
        self.lease.priority = needs.priority or 0
        self._settings = settings.of_this_thread()
        self._instance: Any = None
        self._arguments: Any = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._calls: dict[str, Client | None] = {}
        """By id, the unfinished calls. Each keeps the actor alive."""
        self._by_caller: dict[str | None, deque[Call]] = {}
        self._ready: dict[str | None, deque[Call]] = {}
        self._busy: dict[str | None, set[Call]] = {}
        self._widths = dict([(None, spec.max_concurrency), *spec.concurrency_groups])

    def start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        spec = MethodSpec("__init__", f"{self.spec.class_name}.__init__")
        call = self._new_call(spec, False, args, kwargs)
        self._arguments = Copy((args, kwargs)) if self.spec.max_restarts else None

        def construct() -> None:
            if self.state != "DEAD":
                self._node.assign_gpus(self.lease)
                self._launch(call)

        def on_inputs() -> None:
            if not call.has_ended:
                self.lease.gpu_ids.clear()
                self._node.enqueue(self.lease, construct)

        with self.session.lock:
            call.results[0].when_ready(functools.partial(self._on_constructed, call.results[0]))
            call.when_inputs_come(on_inputs)

    def _on_constructed(self, result: Any) -> None:
        if self.state == "DEAD":
            return
        if isinstance(result.outcome, Copy):
            self.state = "ALIVE"
            return self._advance()

        def death() -> ActorDiedError:
            cause = result.outcome()
            text = f"Actor {self.spec.class_name} could not start: {cause}"
            error = ActorDiedError(text, actor_id=self.id, actor_init_failed=True)
            vars(error).update(cause=cause, _live_frames=vars(cause).pop("_live_frames", None))
            return error

        self.end(death)

    # Calls

    def _new_call(self, spec: MethodSpec, retry_on: RetryOn, args: Any, kwargs: Any) -> Call:
        call = Call(self.session, self._unfinished, spec, retry_on, args, kwargs)
        call.actor, call.needs, call.lease = self, self.needs, self.lease
        call.function_name = f"{full_name(self._cls)}.{spec.method}"
        with self.session.lock:
            self._calls[call.id] = self.client()
            call.on_end.append(functools.partial(self._calls.pop, call.id))
        return call

    def submit(self, spec: MethodSpec, retry_on: RetryOn, args: Any, kwargs: Any) -> Any:
        pending = len(self._calls) - (self.state != "ALIVE")
        if 0 < self.spec.max_pending_calls <= pending:
            raise PendingCallsLimitExceeded(
                f"Actor {self.spec.class_name} has its max_pending_calls of {pending} unfinished."
            )
        call, caller = self._new_call(spec, retry_on, args, kwargs), running.get()
        key = caller and (caller.actor or caller).id
        with self.session.lock:
            if self.death is not None:
                call.end(self.death)
                return call.returned()
            key = call.id if self.spec.out_of_order else key
            self._by_caller.setdefault(key, deque()).append(call)
            call.on_end.append(lambda: self._admit(key))
            call.when_inputs_come(lambda: self._admit(key))
        return call.returned()

    def _admit(self, caller: str | None) -> None:
        """A call that waits for an argument holds up only its own caller's later ones."""
        line = self._by_caller.get(caller)
        while line and (line[0].has_ended or line[0].has_inputs):
            call = line.popleft()
            self._ready.setdefault(_group_of(call), deque()).append(call)
        if not line:
            self._by_caller.pop(caller, None)
        self._advance()

    def _advance(self) -> None:
        for group, line in self._ready.items() if self.state == "ALIVE" else ():
            busy = self._busy.setdefault(group, set())
            while line and len(busy) < self._widths.get(group, 1):
                if not (call := line.popleft()).has_ended:
                    busy.add(call)
                    self._launch(call)

    def _launch(self, call: Call) -> None:
        if not self.spec.is_async:
            return self._launch_on_thread(call)
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            self.session.spawn(functools.partial(_run_loop, self._loop), self._settings)
        asyncio.run_coroutine_threadsafe(self._run_async(call), self._loop)

    def _launch_on_thread(self, call: Call) -> None:
        """A plain actor keeps to one thread, as an SQLite connection in it demands."""
        if self._widths != {None: 1} or _group_of(call) is not None:
            return self.session.spawn(functools.partial(self._run, call), self._settings)
        if _method_of(call) == "__init__":
            self._next = deque[Call]()
            self.session.spawn(functools.partial(self._serve, self._next), self._settings)
        self._next.append(call)
        self.session.lock.notify_all()

    def _serve(self, calls: deque[Call]) -> None:
        while True:
            with self.session.lock:
                self.session.lock.wait_for(
                    lambda: calls or self.state == "DEAD" or self._next is not calls
                )
                if not calls:
                    return
            self._run(calls.popleft())
            running.set(None)

    def _invoke(self, call: Call) -> Any:
        (args, kwargs), name = call.arguments(), _method_of(call)
        if name == "__init__":
            cls = instances.class_to_run(self._cls, kwargs)
            if self.spec.is_async:
                return self._construct_async(cls, args, kwargs)
            self._instance = cls(*args, **kwargs)
            return None
        if name.startswith("__ray_") and not hasattr(type(self._instance), name):
            if name == "__ray_terminate__":
                self.exit()
            return name == "__ray_ready__" or args[0](self._instance, *args[1:], **kwargs)
        return instances.method_of(self._instance, name)(*args, **kwargs)

    async def _construct_async(self, cls: type, args: Any, kwargs: Any) -> None:
        self._instance = await instances.construct_async(cls, args, kwargs)

    def _run(self, call: Call) -> None:
        while not call.has_ended:
            try:
                call.begin()
                with call.interruptible():
                    outcomes = call.outcomes_of(self._invoke(call))
                call.end(*outcomes)
            except BaseException as error:
                if not self._runs_again(call, error):
                    break
        self._make_room(call)

    async def _run_async(self, call: Call) -> None:
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task is not None
        call.stop_coroutine = functools.partial(loop.call_soon_threadsafe, task.cancel)
        while not call.has_ended:
            try:
                call.begin()
                result = self._invoke(call)
                if inspect.iscoroutine(result):
                    result = await result
                if call.spec.num_returns == STREAMING:
                    await _stream(call, result)
                    result = ()
                call.end(*call.outcomes_of(result))
            except BaseException as error:
                if not self._runs_again(call, error):
                    break
        call.stop_coroutine = None
        self._make_room(call)

    def _runs_again(self, call: Call, error: BaseException) -> bool:
        if call.has_ended:
            return False
        if isinstance(error, _Exit | AsyncioActorExit):
            self.die(_EXITED, is_orderly=True)
        elif isinstance(error, SystemExit):
            self.die("it called sys.exit()", may_restart=True)
        elif (failure := call.failure_for(error)) is None:
            return True
        else:
            call.end(failure)
        return False

    def _make_room(self, call: Call) -> None:
        with self.session.lock:
            self._busy.get(_group_of(call), set()).discard(call)
            self._advance()

    # Its end

    def exit(self) -> NoReturn:
        """The error may never reach us, as from an asyncio task that outlives its call."""

        def leave() -> None:
            self.session.spawn(lambda: self.die(_EXITED, is_orderly=True))

        running.get().results[0].when_ready(leave)
        raise AsyncioActorExit if self.spec.is_async else _Exit

    def drop(self) -> None:
        """The collector may call this anywhere, so another thread does the work."""
        if self.state != "DEAD":
            self.session.spawn(lambda: self.die("its last handle was dropped", is_orderly=True))

    def die(self, why: str, may_restart: bool = False, is_orderly: bool = False) -> None:
        if (
            is_orderly
            and self.state == "ALIVE"
            and hasattr(type(self._instance), "__ray_shutdown__")
        ):
            with contextlib.suppress(Exception):
                self._instance.__ray_shutdown__()
        name, most = f"Actor {self.spec.class_name}", self.spec.max_restarts
        with self.session.lock:
            if may_restart and self.state == "ALIVE" and not 0 <= most <= self.restarts:
                text = f"{name} is restarting: {why}."
                self._restart(functools.partial(ActorUnavailableError, text, actor_id=self.id))
            else:
                text = f"{name} is dead: {why}."
                self.end(functools.partial(ActorDiedError, text, actor_id=self.id))

    def _let_go(self) -> None:
        if let_go := getattr(type(self._instance), instances.LET_GO, None):
            let_go(self._instance)

    def _restart(self, failure: Failure) -> None:
        self.state, self.restarts = "RESTARTING", self.restarts + 1
        self._let_go()
        for group, busy in list(self._busy.items()):
            for call in sorted(busy, key=lambda call: call.submitted_at, reverse=True):
                if call.take_retry():
                    self._ready[group].appendleft(call.successor())
                else:
                    call.abort(failure)
        self._busy = {}
        self.lease.release()
        self.start(*self._arguments.load())

    def end(self, death: Failure) -> None:
        if self.state == "DEAD":
            return
        self.state, self.death = "DEAD", death
        self._let_go()
        self.lease.release()
        for call in [self._unfinished[each] for each in self._calls]:
            call.abort(death)
        self._ready, self._by_caller, self._arguments = {}, {}, None
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
        self.session.spawn(lambda: setattr(self, "_instance", None))  # `__del__` is the user's.
        self.session.lock.notify_all()


def _method_of(call: Call) -> str:
    assert isinstance(call.spec, MethodSpec)
    return call.spec.method


def _group_of(call: Call) -> str | None:
    assert isinstance(call.spec, MethodSpec)
    return call.spec.concurrency_group


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:  # Which cancels what is left.
        asyncio.set_event_loop(runner.get_loop())
        _loops.run_through_exits(loop)
    asyncio.set_event_loop(None)


async def _stream(call: Call, items: Any) -> None:
    async def each_item() -> Any:
        for item in items:
            yield item

    index = 0
    async with contextlib.aclosing(items if inspect.isasyncgen(items) else each_item()) as source:
        async for item in source:
            call.offer(index, item)
            index += 1
            while not call.may_go_on():
                await asyncio.to_thread(call.session.wait, call.may_go_on, 0.1)
            if call.should_stop():
                return
            await asyncio.sleep(0)  # Lets a cancel, and other calls, in.
