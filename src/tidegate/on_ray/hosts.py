"""What Ray runs in its workers: functions and classes that stand in for the user's own.

They connect the worker to this engine, keep the memory guard informed, and pack what is raised.
"""

from __future__ import annotations

import inspect
import pickle
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import ray

from tidegate.engine.specs import ActorSpec, RetryOn, TaskSpec
from tidegate.on_ray import limits
from tidegate.on_ray.errors import carried
from tidegate.on_ray.payloads import Payload, as_result

RETRY_KEYWORD = "_tidegate_retry_on"
_INTERFACE = "_tidegate_interface"


def _attach() -> None:
    from tidegate.on_ray.engine import attach

    attach()


# Tasks


class _Function:
    def __init__(self, payload: Payload, spec: TaskSpec, retry_on: RetryOn) -> None:
        self._payload, self._retry_on = payload, retry_on
        self._limit_bytes, self._may_repeat = spec.needs.max_memory_bytes, spec.retry_over_limit
        self._target: Callable[..., Any] | None = None

    def _start(self, args: Any, kwargs: Any) -> Any:
        if self._limit_bytes is not None:
            limits.watch_task(self._limit_bytes, self._may_repeat)
        if self._target is None:
            _attach()
            self._target = pickle.loads(self._payload.pickled)
        return self._target(*args, **kwargs)

    def _failure(self, error: Exception) -> Exception:
        name = ray.get_runtime_context().get_task_name() or self._payload.name
        return carried(error, name, self._retry_on)

    def run(self, args: Any, kwargs: Any) -> Any:
        try:
            return as_result(self._start(args, kwargs), self._payload.name)
        except Exception as error:
            raise self._failure(error) from None
        finally:
            if self._limit_bytes is not None:
                limits.end_task()

    def stream(self, args: Any, kwargs: Any) -> Iterator[Any]:
        try:
            for item in self._start(args, kwargs):
                yield as_result(item, self._payload.name)
                del item
        except Exception as error:
            raise self._failure(error) from None
        finally:
            if self._limit_bytes is not None:
                limits.end_task()


def task_host(payload: Payload, yields: bool, spec: TaskSpec, retry_on: RetryOn) -> Any:
    function = _Function(payload, spec, retry_on)

    def run(*args: Any, **kwargs: Any) -> Any:
        return function.run(args, kwargs)

    def stream(*args: Any, **kwargs: Any) -> Iterator[Any]:
        yield from function.stream(args, kwargs)

    host = stream if yields else run
    host.__name__ = host.__qualname__ = payload.name
    return ray.remote(max_calls=spec.max_calls)(host)


# Actors


class _Actor:
    """The user's instance, and the four ways in which Ray may call it."""

    def __init__(self, payload: Payload, limit_bytes: int | None, args: Any, kwargs: Any) -> None:
        self._name = payload.name
        self._watch = limit_bytes and limits.watch_actor(payload.name, limit_bytes)
        _attach()
        try:
            self.instance = pickle.loads(payload.pickled)(*args, **kwargs)
        except Exception as error:
            raise carried(error, f"{self._name}.__init__", False) from None

    def _start(self, method: str, args: Any, kwargs: Any) -> Any:
        if method.startswith("__ray_") and not hasattr(self.instance, method):
            if method == "__ray_terminate__":
                ray.actor.exit_actor()
            return method == "__ray_ready__" or args[0](self.instance, *args[1:], **kwargs)
        return getattr(self.instance, method)(*args, **kwargs)

    def run(self, method: str, name: str, args: Any, kwargs: Any) -> Any:
        if not self._watch and not kwargs:  # The usual call, without the cost of a `with`.
            try:
                return as_result(self._start(method, args, kwargs), name)
            except Exception as error:
                raise carried(error, name, False) from None
        with _Call(self._watch, method, name, kwargs):
            return as_result(self._start(method, args, kwargs), name)

    def stream(self, method: str, name: str, args: Any, kwargs: Any) -> Iterator[Any]:
        with _Call(self._watch, method, name, kwargs):
            for item in self._start(method, args, kwargs):
                yield as_result(item, name)
                del item

    async def run_async(self, method: str, name: str, args: Any, kwargs: Any) -> Any:
        with _Call(self._watch, method, name, kwargs):
            result = self._start(method, args, kwargs)
            return as_result(await result if inspect.iscoroutine(result) else result, name)

    async def stream_async(
        self, method: str, name: str, args: Any, kwargs: Any
    ) -> AsyncIterator[Any]:
        with _Call(self._watch, method, name, kwargs):
            items = self._start(method, args, kwargs)
            if inspect.isasyncgen(items):
                async for item in items:
                    yield as_result(item, name)
            else:
                for item in items:
                    yield as_result(item, name)


class _Call:
    __slots__ = ("_name", "_retry_on", "_task_id", "_watch")

    def __init__(self, watch: Any, method: str, name: str, kwargs: dict[str, Any]) -> None:
        self._watch, self._name = watch, name
        self._retry_on = kwargs.pop(RETRY_KEYWORD, False)
        self._task_id = watch and watch.begin(method)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._watch:
            self._watch.end(self._task_id)
        if isinstance(error, Exception):
            raise carried(error, self._name, self._retry_on) from None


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


def actor_host(
    payload: Payload, methods: dict[str, bool], spec: ActorSpec, interface: bytes
) -> Any:
    limit_bytes = spec.needs.max_memory_bytes

    def construct(self: Any, /, *args: Any, **kwargs: Any) -> None:
        self._tidegate = _Actor(payload, limit_bytes, args, kwargs)

    def shut_down(self: Any) -> None:
        instance = getattr(getattr(self, "_tidegate", None), "instance", None)
        if hasattr(instance, "__ray_shutdown__"):
            instance.__ray_shutdown__()  # type: ignore[union-attr]

    def describe(self: Any, interface: bytes = interface) -> None:
        """Never called. Ray gives each method's defaults to whoever gets a handle."""

    members = {"__init__": construct, "__ray_shutdown__": shut_down, _INTERFACE: describe}
    for name, member in members.items():
        member.__name__ = name
    for method, yields in methods.items():
        title = f"{payload.name}.{method}"
        members[method_name(method)] = _method(method, title, spec.is_async, yields)
    host = type(payload.name, (), {**members, "__module__": __name__})
    return ray.remote(concurrency_groups=dict(spec.concurrency_groups))(host)


def interface_of(handle: Any) -> bytes | None:
    """Return what `actor_host` was given for this actor, unless plain Ray made it."""
    parameters = handle._ray_method_signatures.get(_INTERFACE)
    return parameters[0].default if parameters else None
