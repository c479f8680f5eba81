"""`concurrent.futures` on tasks."""

from __future__ import annotations

import concurrent.futures
import contextlib
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from tidegate._locks import RLock
from tidegate.api.objects import cancel
from tidegate.api.remote import remote
from tidegate.engine.refs import ObjectRef
from tidegate.exceptions import RayError

__all__ = ["Executor"]

T = TypeVar("T")


@remote(name="submit")
def _call(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    return function(*args, **kwargs)


class Executor(concurrent.futures.Executor):
    """Runs each call as a task with these options. Cancelling a future interrupts its task."""

    def __init__(self, **options: Any) -> None:
        self._task = _call.options(**options)
        self._lock = RLock()
        self._open: dict[Future[Any], ObjectRef[Any]] = {}
        self._closed = False

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._closed:
                raise RuntimeError("The executor was shut down, and takes no more calls.")
            ref = self._open[future] = self._task.remote(fn, *args, **kwargs)
        future.add_done_callback(self._on_done)
        ref.future().add_done_callback(lambda result: _pass_on(result, future))
        return future

    def _on_done(self, future: Future[Any]) -> None:
        ref = self._open.pop(future)
        if future.cancelled():
            future.set_running_or_notify_cancel()
            with contextlib.suppress(RayError):
                cancel(ref)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._closed = True
        for future in list(self._open) if cancel_futures else ():
            future.cancel()
        if wait:
            concurrent.futures.wait(list(self._open))


def _pass_on(result: Future[T], future: Future[T]) -> None:
    with contextlib.suppress(InvalidStateError):  # It was cancelled.
        if result.exception() is None:
            future.set_result(result.result())
        else:
            future.set_exception(result.exception())
