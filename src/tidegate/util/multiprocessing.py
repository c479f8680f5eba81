"""`multiprocessing.Pool`, with an actor in place of each process."""

from __future__ import annotations

import contextlib
import multiprocessing.pool
import threading
from collections.abc import Callable, Iterable
from multiprocessing import JoinableQueue, TimeoutError, get_context
from typing import Any

from tidegate.api import checks, lifecycle
from tidegate.api.actors import kill
from tidegate.api.context import cluster_resources
from tidegate.api.objects import get
from tidegate.api.remote import remote
from tidegate.exceptions import RayActorError, RayError, RayTaskError

__all__ = ["JoinableQueue", "Pool", "TimeoutError"]


class _Process:
    def __init__(self, initializer: Callable[..., object] | None, initargs: list[Any]) -> None:
        if initializer is not None:
            initializer(*initargs)

    def run(self, call: tuple[Callable[..., Any], Any, dict[str, Any]]) -> Any:
        function, args, kwargs = call
        return function(*args, **kwargs)


_PoolActor = remote(num_cpus=0)(_Process)


class _Actors:
    """Each of the pool's threads has an actor, and gets a new one if that dies or is used up."""

    def __init__(self, start: Callable[[], Any], most_calls: int | None) -> None:
        self._start, self._most_calls = start, most_calls
        self._by_thread: dict[int, tuple[Any, int]] = {}
        self._ended = False

    def prepare(self) -> None:
        self._by_thread[threading.get_ident()] = self._start(), 0

    def run(self, *call: Any) -> Any:
        thread = threading.get_ident()
        if self._ended:
            raise RayActorError("The pool was terminated.")
        if thread not in self._by_thread:
            self.prepare()
        actor, calls = self._by_thread[thread]
        self._by_thread[thread] = actor, calls + 1
        try:
            return get(actor.run.remote(call))
        except RayTaskError as error:
            raise error.cause from error
        except RayActorError:
            self._by_thread.pop(thread, None)
            raise
        finally:
            if calls + 1 == self._most_calls:
                self._by_thread.pop(thread, None)

    def end(self) -> None:
        self._ended = True
        with contextlib.suppress(RayError, KeyError):  # The session's end has done it for us.
            while True:
                kill(self._by_thread.popitem()[1][0])


class Pool(multiprocessing.pool.ThreadPool):
    """The standard library's pool does the chunking and ordering. Its threads call the actors.

    Args:
        processes: By default, the cluster's CPUs.
        context: Accepted as in the standard library. Actors have one way of starting.
        ray_address: A cluster to join, if this process has none yet.
        ray_remote_args: Options for the actors, such as `max_memory`.
    """

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] | None = None,
        maxtasksperchild: int | None = None,
        context: Any = None,
        ray_address: str | None = None,
        ray_remote_args: dict[str, Any] | None = None,
    ) -> None:
        self._state = multiprocessing.pool.INIT  # For `__del__`.
        if maxtasksperchild is not None:
            checks.count(maxtasksperchild, "maxtasksperchild", 1)
        lifecycle.init(ray_address, ignore_reinit_error=True)
        if processes is None:
            processes = max(1, int(cluster_resources().get("CPU", 1)))
        actor, arguments = _PoolActor.options(**ray_remote_args or {}), list(initargs or ())
        self._actors = _Actors(lambda: actor.remote(initializer, arguments), maxtasksperchild)
        # Nothing forks. The locks of any other context would need a process to clean up after them.
        multiprocessing.pool.Pool.__init__(
            self, processes, _quietly, [self._actors.prepare], context=get_context("fork")
        )

    def _setup_queues(self) -> None:
        super()._setup_queues()  # type: ignore[misc]
        put, run = self._quick_put, self._actors.run  # type: ignore[has-type]
        self._quick_put = lambda task: put(task and (*task[:2], run, task[2:], {}))

    def apply(self, func: Any, args: Any = None, kwargs: Any = None, *, kwds: Any = None) -> Any:  # type: ignore[override]
        return self.apply_async(func, args, kwargs, kwds=kwds).get()

    def apply_async(  # type: ignore[override]
        self,
        func: Any,
        args: Any = None,
        kwargs: Any = None,
        callback: Any = None,
        error_callback: Any = None,
        *,
        kwds: Any = None,
    ) -> Any:
        """Ray calls the keywords `kwargs`, and the standard library `kwds`."""
        return super().apply_async(func, args or (), kwargs or kwds or {}, callback, error_callback)

    def terminate(self) -> None:
        super().terminate()
        self._actors.end()

    def join(self) -> None:
        super().join()
        self._actors.end()


def _quietly(prepare: Callable[[], None]) -> None:
    """A pool would start a failing thread again for ever. The first call raises instead."""
    with contextlib.suppress(Exception):
        prepare()
