"""`multiprocessing.Pool`, with an actor in place of each process."""

from __future__ import annotations

import functools
import itertools
import multiprocessing.pool
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import JoinableQueue, TimeoutError
from multiprocessing.pool import CLOSE, INIT, RUN, TERMINATE
from typing import Any

from tidegate import _doubts
from tidegate._locks import RLock
from tidegate._sizes import MIB
from tidegate.api import checks, lifecycle
from tidegate.exceptions import RayActorError, RayTaskError, TaskCancelledError
from tidegate.jobs import actor_lanes, backends, submitting
from tidegate.jobs.calls import Call, Work
from tidegate.jobs.gathering import Outcome
from tidegate.jobs.messages import Style
from tidegate.jobs.reading import Reader
from tidegate.jobs.runner import Runner
from tidegate.util._pool_results import AsyncResult, Callback, IMapIterator

__all__ = ["JoinableQueue", "Pool", "TimeoutError"]

_Result = AsyncResult | IMapIterator

_MAX_READ_AHEAD_BYTES = 64 * MIB
_BATCHES_AHEAD = 4
_MAX_READ_AT_ONCE = 20_000


class _Jobs:
    """All of a pool that its threads use. They must not keep the pool itself alive."""

    def __init__(self, actors: actor_lanes.ActorLanes, has_initializer: bool) -> None:
        engine = lifecycle.engine()
        self._submitter = submitting.Submitter(engine, "Pool", {}, has_initializer)
        self._lock = RLock()
        self._open: set[_Result] = set()
        self._is_closed = self._is_terminated = False
        self._progress = threading.Condition()
        self.runner = Runner(engine, actors, self._deliver, self._submitter.watch)

    def open(self, result: _Result) -> None:
        with self._lock:
            if self._is_closed:
                raise ValueError("Pool not running")
            self._open.add(result)

    def work(
        self, function: Any, style: Style, count: int | None = 1, chunksize: int | None = 1
    ) -> Work | Exception:
        """`count` is that of the items which are to come, if it is known."""
        try:
            work = self._submitter.work(function, style, is_for_a_map=Style.FRESH not in style)
        except Exception as error:
            return error
        work.chunk_size = chunksize or 1
        work.tally.expect(count)
        return work

    def apply(self, result: AsyncResult, work: Work | Exception, arguments: Any) -> None:
        try:
            if isinstance(work, Exception):
                raise work
            call, _ = self._submitter.item(work, arguments, self._submitter.packer(False))
        except Exception as error:
            self._take(result, 0, 1, ([], error))
        else:
            call.owner = result
            self.runner.add(call)

    def feed(self, result: _Result, work: Work | Exception, inputs: Iterable[Any]) -> None:
        """Whatever goes wrong with an input, or with reading it, is the result in its place."""
        count, is_lazy = 0, isinstance(result, IMapIterator)
        try:
            if isinstance(work, Exception):
                for count, _ in enumerate(inputs, 1):
                    self._take(result, count - 1, 1, ([], work))
            else:
                reader = Reader(self._submitter, work, inputs, owner=result, reads_all=not is_lazy)
                while not reader.is_over and result in self._open:
                    room = self._wait_for_room(work) if is_lazy else _MAX_READ_AT_ONCE
                    reader.read(self.runner, room, lambda call: self._deliver([call]))
                count = reader.count
                if reader.error is not None:
                    raise reader.error
        except Exception as error:
            self._take(result, count, 1, ([], error))
            count += 1
        if isinstance(result, IMapIterator) and not self._is_terminated and result.set_count(count):
            self.forget(result)

    def _wait_for_room(self, work: Work) -> int:
        with self._progress:
            while not self._is_terminated:
                width, waiting = self.runner.lanes.width, list(self.runner.queue)
                count = sum(call.count for call in waiting)
                is_full = (
                    count > width
                    and sum(call.size_bytes for call in waiting) > _MAX_READ_AHEAD_BYTES
                )
                if not is_full and (room := _BATCHES_AHEAD * width * work.batch_size - count) > 0:
                    return room
                self._progress.wait(0.1)
        return 0

    def _deliver(self, calls: list[Call]) -> None:
        for call in calls:
            error = call.error
            if type(error) is TaskCancelledError and isinstance(call.owner, IMapIterator):
                call.owner.end(error)  # Or its thread would read on.
                self.forget(call.owner)
            if isinstance(error, RayTaskError) and isinstance(error.cause, Exception):
                error.cause.__cause__, error = error, error.cause
            self._take(call.owner, call.index, call.count, (call.results, error))
        with self._progress:
            self._progress.notify_all()

    def _take(self, result: _Result, place: int, count: int, outcome: Outcome) -> None:
        if result.take(place, count, outcome):
            self.forget(result)

    def forget(self, result: _Result) -> None:
        with self._lock:
            self._open.discard(result)
            if self._is_closed and not self._open:
                self.runner.close()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if not self._open:
                self.runner.close()

    def terminate(self) -> None:
        with self._lock:
            self._is_closed = self._is_terminated = True
            unfinished, self._open = self._open, set()
        self.runner.abort()
        for result in unfinished:
            result.end(RayActorError("The pool was terminated."))

    def join(self) -> None:
        self.runner.join()


class Pool(multiprocessing.pool.ThreadPool):
    """Takes the place of the standard pool. Its initializer has run by the time that it is made.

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
        self._state = INIT
        if processes is not None:
            checks.count(processes, "processes", 1)
        if maxtasksperchild is not None:
            checks.count(maxtasksperchild, "maxtasksperchild", 1)
        if initializer is not None:
            submitting.check_function(initializer, "initializer=")
            initializer = functools.partial(initializer, *initargs or ())
        lifecycle.init(ray_address, ignore_reinit_error=True)
        engine = lifecycle.engine()
        self._processes = processes or backends.default_processes(engine)
        self._maxtasksperchild = maxtasksperchild
        actors = actor_lanes.ActorLanes(
            engine, ray_remote_args or {}, self._processes, initializer, maxtasksperchild
        )
        try:
            if initializer is not None:
                actors.wait_until_ready()
        except BaseException as error:
            actors.close(at_once=True)
            if isinstance(error, RayTaskError):
                raise error.cause from error
            raise
        self._jobs = _Jobs(actors, initializer is not None)
        weakref.finalize(self, self._jobs.runner.abort).atexit = False
        self._state = RUN

    def __del__(self) -> None:
        pass

    def __repr__(self) -> str:
        return f"<tidegate Pool state={self._state} pool_size={getattr(self, '_processes', 0)}>"

    def apply(self, func: Any, args: Any = None, kwargs: Any = None, *, kwds: Any = None) -> Any:  # type: ignore[override]
        """Run one call in a worker, and return its result."""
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
        jobs, call = self._jobs, (() if args is None else args, kwargs or kwds or {})
        jobs.open(
            result := AsyncResult(self, jobs.runner.wait, None, False, callback, error_callback)
        )
        can_start = jobs.runner.has_room
        jobs.apply(result, jobs.work(func, Style.KEYWORDS | Style.FRESH), call)
        _doubts.tell_of_call(result)
        if can_start:
            jobs.runner.hand_over()
        return result

    def map(self, func: Any, iterable: Iterable[Any], chunksize: int | None = None) -> Any:
        """Return the list of `func(item)` for each item."""
        return self.map_async(func, iterable, chunksize).get()

    def starmap(self, func: Any, iterable: Iterable[Any], chunksize: int | None = None) -> Any:
        """Return the list of `func(*item)` for each item."""
        return self.starmap_async(func, iterable, chunksize).get()

    def map_async(
        self,
        func: Any,
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> Any:
        """Start a `map`, and return an `AsyncResult` for it."""
        return self._map(func, Style.OWN_COPY, iterable, chunksize, callback, error_callback)

    def starmap_async(
        self,
        func: Any,
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> Any:
        """Start a `starmap`, and return an `AsyncResult` for it."""
        style = Style.OWN_COPY | Style.STAR
        return self._map(func, style, iterable, chunksize, callback, error_callback)

    def _map(
        self,
        func: Any,
        style: Style,
        iterable: Iterable[Any],
        chunksize: int | None,
        *callbacks: Callback,
    ) -> AsyncResult:
        self._check_running()  # type: ignore[attr-defined]
        jobs, inputs = self._jobs, iterable if type(iterable) is range else list(iterable)
        count = len(inputs)
        if chunksize is None and self._maxtasksperchild is not None:  # It counts these chunks.
            chunksize = max(1, -(-len(inputs) // (4 * self._processes)))
        if chunksize is not None and checks.count(chunksize, "chunksize", 1) > 1:
            inputs, style = list(_chunks(inputs, chunksize)), style | Style.CHUNKS
        result = AsyncResult(self, jobs.runner.wait, len(inputs), Style.CHUNKS in style, *callbacks)
        if inputs:
            jobs.open(result)
            try:
                jobs.feed(result, jobs.work(func, style, count, chunksize), inputs)
            except BaseException as error:  # Ctrl-C. Or `join` would wait for the rest.
                result.end(error)
                jobs.forget(result)
                raise
        return result

    def imap(self, func: Any, iterable: Iterable[Any], chunksize: int | None = 1) -> Any:
        """Return an iterator of `func(item)`, in the order of the items."""
        return self._imap(func, iterable, chunksize, is_ordered=True)

    def imap_unordered(self, func: Any, iterable: Iterable[Any], chunksize: int | None = 1) -> Any:
        """Return an iterator of `func(item)`, in the order in which the calls end."""
        return self._imap(func, iterable, chunksize, is_ordered=False)

    def _imap(
        self, func: Any, iterable: Iterable[Any], chunksize: int | None, is_ordered: bool
    ) -> IMapIterator:
        jobs, style = self._jobs, Style.OWN_COPY
        count = submitting.count_of(iterable) if type(iterable) in (list, tuple, range) else None
        if chunksize is not None and checks.count(chunksize, "chunksize", 1) > 1:
            iterable, style = _chunks(iterable, chunksize), style | Style.CHUNKS
        jobs.open(result := IMapIterator(self, jobs.runner.wait, is_ordered, Style.CHUNKS in style))
        work = jobs.work(func, style, count, chunksize)
        feed = functools.partial(jobs.feed, result, work, iterable)
        threading.Thread(target=feed, name="tidegate-inputs", daemon=True).start()
        return result

    def close(self) -> None:
        """Take no more calls. The workers end once those made so far are done."""
        if self._state == RUN:
            self._state = CLOSE
            self._jobs.close()

    def terminate(self) -> None:
        """Kill the processes. Results that were pending raise RayActorError."""
        self._state = TERMINATE
        self._jobs.terminate()
        self._jobs.join()

    def join(self) -> None:
        """Wait for the workers to end. Call `close` or `terminate` first."""
        if self._state == RUN:
            raise ValueError("Pool is still running")
        self._jobs.join()


def _chunks(iterable: Iterable[Any], size: int) -> Iterator[list[Any]]:
    items = iter(iterable)
    while chunk := list(itertools.islice(items, size)):
        yield chunk
