"""One task or actor's call: its arguments, running its code, and giving out its results."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from tidegate.engine.refs import DynamicObjectRefGenerator, ObjectRef
from tidegate.engine.specs import STREAMING, MethodSpec, Needs, RetryOn, TaskSpec
from tidegate.exceptions import (
    ENDED_SESSION,
    RaySystemError,
    RayTaskError,
    TaskCancelledError,
    _in_task,
)
from tidegate.inline.refs import Items, Outcome, Ref, Stream
from tidegate.inline.resources import Lease
from tidegate.inline.session import Session, new_id, running
from tidegate.inline.values import Copy, Failure, failure_of
from tidegate.serialization.errors import earns_retry
from tidegate.serialization.unsendable import UnsendableArguments

Unfinished = dict[str, "Call"]


def own_ref(session: Session, ref: Any) -> Ref:
    if not isinstance(ref, Ref):
        getattr(ref, "key", None)  # A placeholder says what it is.
    if not isinstance(ref, Ref) or ref.session is not session:
        raise RaySystemError(ENDED_SESSION)
    return ref


class Call:
    def __init__(
        self,
        session: Session,
        unfinished: Unfinished,
        spec: TaskSpec | MethodSpec,
        retry_on: RetryOn,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        session.check()
        given = (*args, *kwargs.values())
        self._inputs = [own_ref(session, each) for each in given if isinstance(each, ObjectRef)]
        try:
            self._arguments: Copy | None = Copy((args, kwargs))
        except Exception as error:
            raise UnsendableArguments(error, Copy) from None
        self.session, self._unfinished, self.spec = session, unfinished, spec
        self.id, self.submitted_at, self._retry_on = new_id(), time.time(), retry_on
        self.parent_id: str | None = getattr(running.get(), "id", None)
        self.retries_left, self.attempts = spec.max_retries, 0
        self.needs, self.function_name = Needs(), ""
        self.lease: Lease | None = None
        self.actor: Any = None
        self.is_cancelled = self.has_ended = False
        self.on_end: list[Callable[[], object]] = []
        self.stop_coroutine: Callable[[], object] | None = None
        self._thread_id: int | None = None
        self.results = [Ref(session, self) for _ in range(max(spec.num_returns, 1))]
        self._items = Items(self.results[0]) if spec.num_returns == STREAMING else None
        unfinished[self.id] = self

    def returned(self) -> Any:
        """Return what `.remote()` gives."""
        if self._items is not None:
            return Stream(self._items)
        count = self.spec.num_returns
        return self.results[0] if count == 1 else list(self.results) if count else None

    # Before it runs

    @property
    def has_inputs(self) -> bool:
        return all(ref.outcome is not None for ref in self._inputs)

    def when_inputs_come(self, go_on: Callable[[], object]) -> None:
        """A call with a failed argument ends here. `go_on` is called for it too."""
        if missing := next((ref for ref in self._inputs if ref.outcome is None), None):
            return missing.when_ready(functools.partial(self.when_inputs_come, go_on))
        for ref in self._inputs:
            if callable(ref.outcome):
                self.end(_passed_on(ref.outcome, self.spec.name))
        go_on()

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        def value(arg: Any) -> Any:
            return arg.value() if isinstance(arg, Ref) else arg

        assert self._arguments is not None
        args, kwargs = self._arguments.load()
        return list(map(value, args)), {name: value(arg) for name, arg in kwargs.items()}

    # While it runs

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        with self.session.lock:
            self._thread_id = threading.get_ident()
        try:
            yield
        finally:
            self._thread_id = None
            with self.session.lock:
                pass  # An interrupt that is on its way lands here, and not in the next call.

    def interrupt(self) -> None:
        if self.stop_coroutine is not None:
            self.stop_coroutine()
        elif (thread_id := self._thread_id) and thread_id != threading.get_ident():
            self.session.interrupt(thread_id)

    def begin(self) -> None:
        running.set(self)
        self.attempts += 1

    def offer(self, index: int, item: Any) -> None:
        """A generator that runs again does not repeat the items that it has given."""
        items = self._items
        assert items is not None
        made = Ref(self.session, self, self._copy(item, "item"))
        with self.session.lock:
            if index == items.made and not self.has_ended:
                items.untaken.append(made)
                items.made += 1
                self.session.lock.notify_all()

    def may_go_on(self) -> bool:
        items = self._items
        assert items is not None
        return self.should_stop() or not 0 < self.spec.run_ahead <= len(items.untaken)

    def should_stop(self) -> bool:
        return self.has_ended or (self._items is not None and self._items.is_dropped)

    def outcomes_of(self, result: Any) -> list[Outcome]:
        count, name = self.spec.num_returns, self.spec.name
        if count == STREAMING:
            for index, item in enumerate(result):
                self.offer(index, item)
                self.session.wait(self.may_go_on)
                if self.should_stop():
                    break
            return [Copy(None)]
        if self.spec.is_dynamic:
            refs: list[Any] = [Ref(self.session, self, each) for each in self._unrolled(result)]
            return [Copy(DynamicObjectRefGenerator(refs))]
        if inspect.isgenerator(result) and count > 0:
            made = self._unrolled(result)
            if len(made) < count and (not made or isinstance(made[-1], Copy)):
                error = ValueError(f"{name}() yielded {len(made)} values, but num_returns={count}.")
                made.append(failure_of(error, name))
            return made[:count]
        if count <= 1:
            return [self._copy(result if count else None, "result")]
        values = list(result) if hasattr(result, "__iter__") else [result]
        if len(values) != count:
            raise ValueError(f"{name}() returned {len(values)} values, but num_returns={count}.")
        return [self._copy(each, f"result[{index}]") for index, each in enumerate(values)]

    def _unrolled(self, items: Any) -> list[Outcome]:
        made: list[Outcome] = []
        try:
            for item in items:
                made.append(self._copy(item, "item"))
                del item
                if not self.spec.is_dynamic and len(made) > self.spec.num_returns:
                    break
        except Exception as error:
            if self.retries_left and earns_retry(error, self._retry_on):
                raise
            made.append(failure_of(error, self.spec.name))
        return made

    def _copy(self, value: Any, label: str) -> Copy:
        return Copy.of(value, f"the {label} of {self.spec.name}()", label)

    def failure_for(self, error: BaseException) -> Failure | None:
        """Return None if the call is to run again."""
        if self.is_cancelled and not isinstance(error, Exception):
            return lambda: _in_task(self._cancellation(), self.spec.name)
        if earns_retry(error, self._retry_on) and self.take_retry():
            return None
        return failure_of(error, self.spec.name)

    def take_retry(self) -> bool:
        if not self.retries_left or self.is_cancelled or self.has_ended:
            return False
        self.retries_left -= self.retries_left > 0
        return True

    def successor(self) -> Call:
        """Stop this try, and return the one that gives its results instead."""
        again = self._unfinished[self.id] = copy.copy(self)
        again.stop_coroutine = again._thread_id = None
        self.has_ended = True
        self.interrupt()
        return again

    # Its end

    def end(self, *outcomes: Outcome) -> None:
        """The last outcome stands for all that follow it. Only the first end counts."""
        with self.session.lock:
            if self.has_ended:
                return
            self.has_ended = True
            del self._unfinished[self.id]
            if not self.attempts:
                self._arguments, self._inputs = None, []
            while self.on_end:
                self.on_end.pop()()
            for index, ref in enumerate(self.results):
                ref.settle(outcomes[min(index, len(outcomes) - 1)])

    def abort(self, failure: Failure) -> None:
        with self.session.lock:
            self.end(failure)
            self.interrupt()

    def cancel(self, force: bool, recursive: bool) -> None:
        """A plain method is only told. A task is interrupted, and ends when it has stopped."""
        self.is_cancelled = True
        self.session.lock.notify_all()
        for child in [c for c in self._unfinished.values() if c.parent_id == self.id and recursive]:
            child.cancel(force and child.actor is None, True)
        if force or not self.attempts:
            self.abort(functools.partial(TaskCancelledError, str(self._cancellation())))
        elif self.actor is None or self.stop_coroutine is not None:
            self.interrupt()

    def _cancellation(self) -> TaskCancelledError:
        return TaskCancelledError(f"{self.spec.name}() was cancelled.")


def _passed_on(failure: Failure, name: str) -> Failure:
    is_passed_on = getattr(failure, "func", None) is _as_task_error
    return failure if is_passed_on else functools.partial(_as_task_error, failure, name)


def _as_task_error(failure: Failure, name: str) -> BaseException:
    error = failure()
    return error if isinstance(error, RayTaskError) else _in_task(error, name)
