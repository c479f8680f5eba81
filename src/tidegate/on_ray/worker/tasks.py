"""The function that Ray runs in place of a task's own."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from types import GeneratorType
from typing import Any

import ray

from tidegate.engine import current
from tidegate.engine.records import BATCH_FUNCTION
from tidegate.engine.specs import RetryOn, TaskSpec
from tidegate.on_ray.errors import Retryable, carried
from tidegate.on_ray.payloads import Payload, as_result
from tidegate.on_ray.worker import generators, leftovers, limits, names, retries
from tidegate.usercode.calls import Call

_NEVER = (1 << 31) - 1
"""A limited task needs some `max_calls`, or Ray would not ask whether its worker is to exit."""


class _Function:
    def __init__(
        self, payload: Payload, spec: TaskSpec, retry_on: RetryOn, attach: Callable[[], object]
    ) -> None:
        self._payload, self._retry_on, self._attach = payload, retry_on, attach
        self._spec, self.max_calls = spec, spec.max_calls
        self._is_guarded = spec.timeout_s is not None or spec.needs.max_memory_bytes is not None
        self._limited: leftovers.Task | None = None
        if (limit_bytes := spec.needs.max_memory_bytes) is not None:
            self.max_calls = spec.max_calls or _NEVER
            self._limited = leftovers.Task(
                payload.name, limit_bytes, len(payload.pickled), self.max_calls
            )
        self._call: Call | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._limited is not None:
            limits.prepare_for_tasks()

    def _start(self, args: Any, kwargs: Any) -> Any:
        if self._spec.retry_backoff_s is not None:
            retries.pause_before_retry(self._spec.retry_backoff_s)
        if self._is_guarded:
            limits.start_task(self._limited, self._spec)
        if self._call is None:
            self._attach()
            call: Call = pickle.loads(self._payload.pickled)
            names.note(self._payload.name, call.enter())
            self._call = call
        target = self._call.enter()
        if current.profiler:
            target, args = current.profiler.around(target, args)
        if self._spec.timeout_s is not None:
            return limits.stopwatch().run(self._spec.timeout_s, target, args, kwargs)
        return target(*args, **kwargs)

    def _failure(self, error: Exception) -> Exception:
        name = ray.get_runtime_context().get_task_name() or self._payload.name
        failure = carried(error, name, self._retry_on)
        if isinstance(failure, Retryable) and self._spec.retry_backoff_s is not None:
            retries.pause_as_asked(error, self._spec.retry_backoff_s, self._spec.max_retries)
        return retries.note_error(failure, f"Task {name}", self._spec.max_retries)

    def run(self, args: Any, kwargs: Any) -> Any:
        try:
            result = self._start(args, kwargs)
            if type(result) is GeneratorType:
                return generators.carrying(result, self._payload.name, self._failure)
            return as_result(result, self._payload.name)
        except Exception as error:
            raise self._failure(error) from None
        finally:
            if self._is_guarded:
                limits.end_task()

    def stream(self, args: Any, kwargs: Any) -> Iterator[Any]:
        try:
            yield from generators.results(self._start(args, kwargs), self._payload.name)
        except Exception as error:
            raise self._failure(error) from None
        finally:
            if self._is_guarded:
                limits.end_task()


def stand_in(
    payload: Payload, yields: bool, spec: TaskSpec, retry_on: RetryOn, attach: Callable[[], object]
) -> Any:
    """Return Ray's remote function. Its worker calls `attach` before any of the user's code."""
    function = _Function(payload, spec, retry_on, attach)

    def run(*args: Any, **kwargs: Any) -> Any:
        return function.run(args, kwargs)

    def stream(*args: Any, **kwargs: Any) -> Iterator[Any]:
        yield from function.stream(args, kwargs)

    def unroll(*args: Any, **kwargs: Any) -> Iterator[Any]:
        with generators.dynamic_result():
            yield from function.stream(args, kwargs)

    host = unroll if spec.is_dynamic else stream if yields else run
    host.__name__ = host.__qualname__ = BATCH_FUNCTION if spec.is_batch else payload.name
    return ray.remote(max_calls=function.max_calls)(host)
