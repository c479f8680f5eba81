"""The class that Ray runs in place of an actor's own."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pickle
from collections.abc import AsyncIterator, Callable, Iterator
from types import GeneratorType
from typing import Any

import ray

from tidegate.checkpointing.ordering import TooEarly
from tidegate.engine import current
from tidegate.engine.specs import ActorSpec
from tidegate.on_ray.errors import Retryable, carried
from tidegate.on_ray.payloads import Payload, as_result
from tidegate.on_ray.worker import generators, limits, names, retries
from tidegate.usercode import applying, instances

RETRY_KEYWORD = "_tidegate_retry_on"
UNROLL = "_tidegate_unroll"
_INTERFACE = "_tidegate_interface"


class _Actor:
    """The user's instance, and the four ways in which Ray may call it."""

    instance: Any

    def __init__(self, payload: Payload, spec: ActorSpec) -> None:
        self._name, limit_bytes = payload.name, spec.needs.max_memory_bytes
        if spec.max_restarts:
            retries.note_start(payload.name, spec.keeps_state)
        self._guard = limit_bytes and limits.start_actor(payload.name, limit_bytes)

    @contextlib.contextmanager
    def constructing(self, payload: Payload, kwargs: dict[str, Any]) -> Iterator[Any]:
        """Yield the class to call."""
        try:
            cls = pickle.loads(payload.pickled).enter()
            applying.keep_as_own()
            names.note(payload.name, cls)
            yield instances.class_to_run(cls, kwargs)
        except Exception as error:
            raise carried(error, f"{self._name}.__init__", False) from None

    def _start(self, method: str, args: Any, kwargs: Any) -> Any:
        if method.startswith("__ray_") and not hasattr(type(self.instance), method):
            if method == "__ray_terminate__":
                ray.actor.exit_actor()
            return method == "__ray_ready__" or args[0](self.instance, *args[1:], **kwargs)
        target = instances.method_of(self.instance, method)
        if current.profiler:
            target, args = current.profiler.around(target, args)
        return target(*args, **kwargs)

    def run(self, method: str, name: str, args: Any, kwargs: Any) -> Any:
        if not self._guard and not kwargs:  # The usual call, without the cost of a `with`.
            try:
                return _returned(self._start(method, args, kwargs), name)
            except Exception as error:
                raise carried(error, name, False) from None
        with _Call(self._guard, method, name, kwargs):
            return _returned(self._start(method, args, kwargs), name)

    def stream(self, method: str, name: str, args: Any, kwargs: Any) -> Iterator[Any]:
        with _Call(self._guard, method, name, kwargs):
            yield from generators.results(self._start(method, args, kwargs), name)

    async def run_async(self, method: str, name: str, args: Any, kwargs: Any) -> Any:
        with _Call(self._guard, method, name, kwargs):
            result = self._start(method, args, kwargs)
            return _returned(await result if inspect.iscoroutine(result) else result, name)

    async def stream_async(
        self, method: str, name: str, args: Any, kwargs: Any
    ) -> AsyncIterator[Any]:
        with _Call(self._guard, method, name, kwargs):
            async for result in generators.results_async(self._start(method, args, kwargs), name):
                yield result


def _returned(result: Any, name: str) -> Any:
    if type(result) is not GeneratorType:
        return as_result(result, name)
    return generators.carrying(result, name, functools.partial(carried, name=name, retry_on=False))


class _Call:
    __slots__ = ("_guard", "_max_retries", "_name", "_retry_on", "_task_id")

    def __init__(self, guard: Any, method: str, name: str, kwargs: dict[str, Any]) -> None:
        self._guard, self._name = guard, name
        self._retry_on, self._max_retries = kwargs.pop(RETRY_KEYWORD, (False, 0))
        self._task_id = guard and guard.begin(method)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._guard:
            self._guard.end(self._task_id)
        if isinstance(error, TooEarly):
            raise Retryable("It waits for an earlier call.", None) from None
        if isinstance(error, Exception):
            failure = carried(error, self._name, self._retry_on)
            raise retries.note_error(failure, f"Call {self._name}", self._max_retries) from None


def method_name(method: str) -> str:
    """Special methods get other names, or they would act on the class that stands in."""
    return f"_tidegate{method}" if method.startswith("__") else method


def _method(method: str, name: str, is_async: bool, yields: bool) -> Callable[..., Any]:
    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._tidegate.run(method, name, args, kwargs)

    def stream(self: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        yield from self._tidegate.stream(method, name, args, kwargs)

    async def run_async(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await self._tidegate.run_async(method, name, args, kwargs)

    async def stream_async(self: Any, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async for item in self._tidegate.stream_async(method, name, args, kwargs):
            yield item

    host: Any = ((run, stream), (run_async, stream_async))[is_async][yields]
    host.__name__ = host.__qualname__ = method_name(method)
    return host  # type: ignore[no-any-return]


def stand_in(
    payload: Payload,
    methods: dict[str, bool],
    spec: ActorSpec,
    interface: bytes,
    attach: Callable[[], object],
) -> Any:
    """Return Ray's actor class. Its worker calls `attach` before any of the user's code."""

    def construct(self: Any, /, *args: Any, **kwargs: Any) -> None:
        attach()
        actor = self._tidegate = _Actor(payload, spec)
        with actor.constructing(payload, kwargs) as cls:
            actor.instance = cls(*args, **kwargs)

    async def construct_async(self: Any, /, *args: Any, **kwargs: Any) -> None:
        attach()
        actor = self._tidegate = _Actor(payload, spec)
        with actor.constructing(payload, kwargs) as cls:
            actor.instance = await instances.construct_async(cls, args, kwargs)

    def unroll(self: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Runs a generator that does not stream. Ray wants a plain one, even of an async actor."""
        method, is_dynamic, *rest = args
        with generators.dynamic_result() if is_dynamic else contextlib.nullcontext():
            yield from self._tidegate.stream(method, f"{payload.name}.{method}", rest, kwargs)

    def shut_down(self: Any) -> None:
        instance = getattr(getattr(self, "_tidegate", None), "instance", None)
        if hasattr(type(instance), "__ray_shutdown__"):
            instance.__ray_shutdown__()  # type: ignore[union-attr]

    def describe(self: Any, interface: bytes = interface) -> None:
        """Never called. Ray gives each method's defaults to whoever gets a handle."""

    members: dict[str, Callable[..., Any]] = {
        "__init__": construct_async if spec.is_async else construct,
        "__ray_shutdown__": shut_down,
        UNROLL: unroll,
        _INTERFACE: describe,
    }
    for name, member in members.items():
        member.__name__ = name
    for method, yields in methods.items():
        title = f"{payload.name}.{method}"
        members[method_name(method)] = _method(method, title, spec.is_async, yields)
    host = type(payload.name, (), {**members, "__module__": __name__})
    return ray.remote(concurrency_groups=dict(spec.concurrency_groups))(host)


def interface_of(handle: Any) -> bytes | None:
    """Return what `stand_in` was given for this actor, unless plain Ray made it."""
    parameters = handle._ray_method_signatures.get(_INTERFACE)
    return parameters[0].default if parameters else None
