"""Measures what the calls of one function cost in this process, for `tidegate run --profile`."""

from __future__ import annotations

import functools
import threading
import time
import types
from collections.abc import Callable, Generator
from time import perf_counter
from typing import Any, TypeVar, cast

from tidegate.engine.records import Costs

F = TypeVar("F", bound=Callable[..., Any])
Wrap = Callable[[Any, bool], Any]


class _Waited(threading.local):
    total_s = 0.0


_waited = _Waited()


def leave_out_waiting(engine: Any) -> None:
    """In a worker: a call that waits for others in `get` or `wait` is not running."""

    def timed(step: Any, *args: Any) -> Any:
        before_s, began = _waited.total_s, perf_counter()
        try:
            return step(*args)
        finally:
            _waited.total_s = before_s + perf_counter() - began

    if engine is not None and not isinstance(engine.get, functools.partial):
        engine.get, engine.wait = (functools.partial(timed, s) for s in (engine.get, engine.wait))


def _own_time() -> float:
    return perf_counter() - _waited.total_s


class Meter:
    def __init__(self, name: str) -> None:
        self.costs = Costs(name)

    def add(self, field: str, amount: float) -> None:
        setattr(self.costs, field, getattr(self.costs, field) + amount)

    def timed(self, field: str, step: F) -> F:
        """Return `step`, so that its time is added to a field."""

        def timed_step(*args: Any) -> Any:
            began = perf_counter()
            try:
                return step(*args)
            finally:
                self.add(field, perf_counter() - began)

        return cast(F, timed_step)

    def running(
        self, function: Callable[[Any], Any], takes_many: bool, sent_at: float
    ) -> Callable[[Any], Any]:
        """Return a batch's function, measured. If it `takes_many`, its input is a list of items."""

        def measured(item: Any) -> Any:
            count = len(item) if takes_many else 1
            self.costs.queued_s += count * max(0.0, time.time() - sent_at)
            return self.run(functools.partial(function, item), count=count)

        return measured

    def run(
        self,
        call: Callable[[], Any],
        then: Callable[[float], object] = bool,
        count: int = 1,
        wrap: Wrap = lambda result, _: result,
    ) -> Any:
        """Make a call. What a generator or a coroutine does later counts too.

        `then` is given the running time, once the call is over. `wrap` is given each result, and
        whether it was yielded.
        """
        clock = _cpu_clock()
        cpu_s, began, result = clock(), _own_time(), None  # The CPU's clock is the slow one.

        def end(run_s: float) -> None:
            costs = self.costs
            costs.calls += count
            costs.run_s += run_s
            costs.slowest_s = max(costs.slowest_s, run_s)
            then(run_s)

        try:
            result = call()
        finally:
            run_s = _own_time() - began
            self.costs.cpu_s += clock() - cpu_s
            follow = _FOLLOWERS.get(type(result))
            if follow is None:
                end(run_s)
        return wrap(result, False) if follow is None else follow(self, result, end, wrap)

    @types.coroutine
    def steps(
        self, work: Any, spent_s: list[float], wrap: Wrap | None = None
    ) -> Generator[Any, Any, Any]:
        """As `yield from work`. Only the time inside it counts, and not that of others between."""
        clock, resume, value = _cpu_clock(), work.send, None
        while True:
            began, cpu_s = _own_time(), clock()
            try:
                value = resume(value)
            except StopIteration as stop:
                return stop.value
            finally:
                self.costs.cpu_s += clock() - cpu_s
                spent_s[0] += _own_time() - began
            try:
                resume, value = work.send, (yield wrap(value, True) if wrap else value)
            except BaseException as error:
                resume, value = work.throw, error


def _cpu_clock() -> Callable[[], float]:
    """A library's threads work for the call on the main thread. Other calls may overlap."""
    is_main = threading.current_thread() is threading.main_thread()
    return time.process_time if is_main else time.thread_time


def _generator(meter: Meter, work: Any, end: Callable[[float], None], wrap: Wrap) -> Any:
    spent_s = [0.0]
    try:
        return (yield from meter.steps(work, spent_s, wrap))
    finally:
        end(spent_s[0])


async def _coroutine(meter: Meter, work: Any, end: Callable[[float], None], wrap: Wrap) -> Any:
    began = perf_counter()
    try:
        result = await meter.steps(work, [0.0])
        return result if type(result) in _FOLLOWERS else wrap(result, False)
    finally:
        end(perf_counter() - began)


async def _async_generator(
    meter: Meter, work: Any, end: Callable[[float], None], wrap: Wrap
) -> Any:
    began = perf_counter()
    try:
        while True:
            try:
                item = await meter.steps(work.__anext__(), [0.0])
            except StopAsyncIteration:
                return
            yield wrap(item, True)
    finally:
        await work.aclose()
        end(perf_counter() - began)


_FOLLOWERS: dict[type, Callable[..., Any]] = {
    types.GeneratorType: _generator,
    types.CoroutineType: _coroutine,
    types.AsyncGeneratorType: _async_generator,
}
