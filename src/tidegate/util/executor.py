"""`concurrent.futures` on tasks."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, InvalidStateError
from typing import Any, TypeVar

from tidegate import _doubts
from tidegate._cpu_release import LendingFuture
from tidegate._locks import RLock
from tidegate.api import checks
from tidegate.api import options as opts
from tidegate.api.lifecycle import engine
from tidegate.engine import current
from tidegate.engine.protocol import Engine
from tidegate.exceptions import RayTaskError
from tidegate.jobs import actor_lanes, backends, submitting
from tidegate.jobs.calls import Call, Work
from tidegate.jobs.counting import count_answer, is_death
from tidegate.jobs.gathering import Gathering
from tidegate.jobs.messages import Style
from tidegate.jobs.reading import Reader
from tidegate.jobs.runner import Runner

__all__ = ["Executor"]

T = TypeVar("T")

_MAX_READ_AT_ONCE = 20_000
_STYLE = Style.KEYWORDS | Style.FRESH

_runners: weakref.WeakSet[Runner] = weakref.WeakSet()


class Executor(concurrent.futures.Executor):
    """Takes the place of `ProcessPoolExecutor`. Calls run as tasks with `options`.

    Cancelling a future interrupts its task, even one that runs.

    Args:
        max_workers: How many calls run at once; by default, as many as the cluster has room for.
        mp_context: Accepted as in the standard library. Workers have one way of starting.
        initializer: With one, the executor has processes of its own. They are actors, so that
            `options` are an actor's, and a call that has begun cannot be cancelled.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: Any = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        **options: Any,
    ) -> None:
        self._limit = None if max_workers is None else checks.count(max_workers, "max_workers", 1)
        if max_tasks_per_child is not None:
            checks.count(max_tasks_per_child, "max_tasks_per_child", 1)
        self._max_calls, self._initializer = max_tasks_per_child, None
        if initializer is None:
            per_child = {"max_calls": max_tasks_per_child} if max_tasks_per_child else {}
            self._options = submitting.task_options(per_child | options, "Executor")
        else:
            submitting.check_function(initializer, "initializer=")
            opts.check_names(
                options, actor_lanes.POOL_OPTIONS, "an Executor that has an initializer"
            )
            self._initializer, self._options = functools.partial(initializer, *initargs), options
        self._lock = RLock()
        self._session: _Session | None = None
        self._is_closed = False

    @property
    def _max_workers(self) -> int:
        """Dask and others read this of the standard executors."""
        return self._limit or self._current_session().runner.lanes.width

    def _current_session(self) -> _Session:
        """An executor outlives `tidegate.shutdown()`, as a remote function does."""
        now = engine()
        with self._lock:
            if self._is_closed:
                raise RuntimeError("The executor was shut down, and takes no more calls.")
            if self._session is None or self._session.runner.engine is not now:
                self._session = _Session(now, self._lanes(now), self._options)
                weakref.finalize(self, self._session.runner.close).atexit = False
            return self._session

    def _lanes(self, now: Engine) -> backends.Lanes:
        limit, options = self._limit, self._options
        if self._initializer is not None:
            count = limit or backends.default_processes(now)
            return actor_lanes.ActorLanes(now, options, count, self._initializer, self._max_calls)
        if limit is not None and "num_cpus" not in options:
            options = {**options, "num_cpus": backends.cpu_share(now, limit)}
        return backends.TaskLanes(now, options, limit, is_elastic=True)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Run `fn(*args, **kwargs)` in a worker, and return a future for its result."""
        session = self._current_session()
        future, is_answered = session.prepare(fn, args, kwargs)
        if not is_answered:
            with self._lock:
                if self._is_closed:
                    raise RuntimeError("The executor was shut down, and takes no more calls.")
                can_start = session.runner.add(future.call)
            if can_start and type(fn) is not _Mapped:
                session.runner.hand_over()
        return future

    def map(  # type: ignore[override,unused-ignore]
        self, fn: Callable[..., T], *iterables: Iterable[Any], **options: Any
    ) -> Iterator[T]:
        """As the standard one. Short calls are batched whatever the `chunksize`."""
        checks.count(options.get("chunksize", 1), "chunksize", 1)
        if "cache" in self._options or not options.keys() <= {"chunksize", "timeout"}:
            return super().map(_Mapped(fn), *iterables, **options)
        timeout_s = options.get("timeout")
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        session = self._current_session()
        return _results(session.runner, session.start_map(fn, iterables), deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """With `cancel_futures`, calls that have begun still finish."""
        with self._lock:
            self._is_closed, session = True, self._session
        if session is None or session.runner.engine is not current.engine:
            return
        runner = session.runner
        if cancel_futures:
            runner.withdraw()
        runner.close()
        if wait:
            runner.join()

    def kill_workers(self) -> None:
        """Shut down at once. Calls that have not ended raise `BrokenProcessPool`."""
        from concurrent.futures.process import BrokenProcessPool

        with self._lock:
            self._is_closed, session = True, self._session
        if session is not None and session.runner.engine is current.engine:
            session.runner.break_off(BrokenProcessPool("The executor's workers were killed."))

    terminate_workers = kill_workers


def _results(runner: Runner, gathering: Gathering, deadline: float | None) -> Iterator[Any]:
    try:
        while outcome := gathering.next(deadline and max(0, deadline - time.monotonic())):
            if outcome[1] is not None:
                raise outcome[1]
            outcome[0].reverse()
            while outcome[0]:  # So that nothing here keeps a result that was handed out.
                yield outcome[0].pop()
    finally:
        if not gathering.is_over:
            runner.drop_all_of(gathering)


class _Mapped:
    """The function of a `map`, which is pickled once for all of its calls."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.prepared: tuple[_Session, Work, Any] | None = None

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Mapped, (self.function,)


class _Session:
    """An executor's part in one of tidegate's sessions."""

    def __init__(self, now: Engine, places: backends.Lanes, options: opts.Options) -> None:
        self._actors = places if isinstance(places, actor_lanes.ActorLanes) else None
        self._submitter = submitting.Submitter(now, "Executor", options, self._actors is not None)
        self._deliver = functools.partial(_deliver, self._actors)
        self.runner = Runner(
            now, places, self._deliver, self._submitter.watch, self._submitter.store
        )
        _runners.add(self.runner)

    def _check(self) -> None:
        if self._actors is not None and self._actors.initializer_has_failed:
            raise _broken_by_initializer()

    def start_map(self, fn: Any, iterables: tuple[Iterable[Any], ...]) -> Gathering:
        """Read all inputs, as the standard executor does, but make no future for each."""
        self._check()
        gathering, is_single = Gathering(self.runner.wait), len(iterables) == 1
        work = self._submitter.work(fn, Style.FRESH if is_single else Style.FRESH | Style.STAR)
        inputs = iterables[0] if is_single else zip(*iterables, strict=False)
        prepare = submitting.by_value if is_single else lambda a: tuple(map(submitting.by_value, a))
        reader = Reader(self._submitter, work, inputs, prepare, gathering, reads_all=True)

        def refuse(call: Call) -> None:
            raise call.error or AssertionError

        while not reader.is_over:
            reader.read(self.runner, _MAX_READ_AT_ONCE, refuse)
        work.tally.expect(reader.count)
        if reader.error is not None:
            raise reader.error
        gathering.set_count(reader.count)
        return gathering

    def prepare(self, fn: Any, args: Any, kwargs: dict[str, Any]) -> tuple[_Future, bool]:
        self._check()
        submitter, is_mapped = self._submitter, type(fn) is _Mapped
        if not is_mapped:
            work, packer = submitter.work(fn, _STYLE, is_for_a_map=False), submitter.packer(False)
        elif fn.prepared is not None and fn.prepared[0] is self:
            _, work, packer = fn.prepared
        else:
            _, work, packer = fn.prepared = (
                self,
                submitter.work(fn.function, _STYLE),
                submitter.packer(),
            )
        call, is_answered = submitter.call(work, args, kwargs, packer)
        future = call.owner = _Future(self.runner, call, not is_mapped and self._actors is None)
        if _doubts.on_call:
            _doubts.tell_of_call(future)
        work.tally.expect(1)
        if is_answered:
            count_answer(call)
            _deliver(None, [call])
        return future, is_answered


class _Future(LendingFuture):
    """It stays pending while its call runs, since a running future could not be cancelled."""

    def __init__(self, runner: Runner, call: Call, interrupts: bool) -> None:
        super().__init__(runner.wait if runner.lends_cpu else None)
        self._runner, self._interrupts = runner, interrupts
        self.call: Any = call

    def running(self) -> bool:
        return (call := self.call) is not None and call.is_running and not self.done()

    def cancel(self) -> bool:
        if (call := self.call) is None:
            return self.cancelled()
        if self._interrupts:
            self._runner.cancel(call)
        elif not self._runner.drop_unless_begun(call):
            return False
        return self.end_as_cancelled()

    def end_as_cancelled(self) -> bool:
        is_cancelled = super().cancel()
        with self._condition:
            call, self.call = self.call, None
            if is_cancelled and call is not None:
                self.set_running_or_notify_cancel()
        return is_cancelled


def _deliver(actors: actor_lanes.ActorLanes | None, calls: list[Call]) -> None:
    for call in calls:
        future, error, call.owner = call.owner, call.error, None
        if type(error) is CancelledError and type(future) is not Gathering:
            future.end_as_cancelled()
            continue
        if error is not None and actors is not None and actors.initializer_has_failed:
            error = _broken_by_initializer(error)
        elif isinstance(error, RayTaskError) and not isinstance(error.cause, Exception):
            error = error.cause  # Such as SystemExit, which the standard executor hands on too.
        elif error is not None and is_death(error):
            death: Any = type(error)
            error = _also_broken(death)(*error.args)
        if type(future) is Gathering:
            future.take(call.index, call.count, (call.results, error))
            continue
        with contextlib.suppress(InvalidStateError):  # It was cancelled just now.
            future.set_result(call.result) if error is None else future.set_exception(error)
            future.call = None


def _broken_by_initializer(cause: BaseException | None = None) -> Exception:
    from concurrent.futures.process import BrokenProcessPool

    error = BrokenProcessPool(
        f"The executor's initializer raised, so it can run no call. {cause or ''}"
    )
    error.__cause__ = cause
    return error


@functools.cache
def _also_broken(death: Any) -> Any:
    """A program written for the standard executor catches a worker's death by this class."""
    from concurrent.futures.process import BrokenProcessPool

    members = {"__module__": death.__module__, "__reduce__": lambda self: (death, self.args)}
    return type(death.__name__, (death, BrokenProcessPool), members)


def _finish_pending_calls() -> None:
    for runner in list(_runners):
        if runner.engine is current.engine:
            runner.close()
            runner.ended.wait()


# As the standard executors do: this runs before any `atexit` handler has cleaned up.
with contextlib.suppress(RuntimeError):  # The program is ending already.
    threading._register_atexit(_finish_pending_calls)  # type: ignore[attr-defined]
