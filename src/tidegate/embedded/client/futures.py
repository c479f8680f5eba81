"""`ref.future()`. One thread loads the values and runs users' callbacks, away from the reactor.

That thread never waits for a value, so one that is slow to come holds up no other.
"""

from __future__ import annotations

import functools
import queue
import threading
from typing import TYPE_CHECKING, Any

from tidegate.embedded import wire
from tidegate.embedded.client import codec
from tidegate.embedded.client.failures import to_exception
from tidegate.embedded.client.loading import Loader, Search
from tidegate.embedded.client.refs import Ref, References
from tidegate.embedded.client.requests import Pending, when_answered
from tidegate.serialization.errors import fit_for_await

if TYPE_CHECKING:
    from concurrent.futures import Future


class _Promise:
    """A future, and how far the search for its value has come."""

    search: Search | None = None
    pending: Pending | None = None

    def __init__(self, future: Future[Any], ref: Ref) -> None:
        self.future, self.ref = future, ref


class Futures:
    def __init__(self, refs: References, loader: Loader) -> None:
        self._refs, self._reactor, self._loader = refs, refs.reactor, loader
        self._open: dict[_Promise, None] = {}
        self._due: queue.SimpleQueue[_Promise | None] = queue.SimpleQueue()
        self._has_thread = False
        refs.future_of = self.create
        refs.reactor.after_end.append(self._fail_all)

    def create(self, ref: Ref) -> Future[Any]:
        from tidegate._cpu_release import LendingFuture

        promise = _Promise(
            LendingFuture(self._lend if self._refs.head.context.lends_cpu else None), ref
        )
        promise.future.set_running_or_notify_cancel()
        with self._reactor.lock:
            if self._reactor.ended is not None:
                raise self._reactor.error()
            if not self._has_thread:
                threading.Thread(target=self._run, name="tidegate-futures", daemon=True).start()
                self._has_thread = True
            self._refs.when_ready(ref, functools.partial(self._due.put, promise))
            self._open[promise] = None
        return promise.future

    def _lend(self, event: threading.Event, timeout_s: float | None) -> bool:
        with self._refs.head.context.blocked():
            return event.wait(timeout_s)

    def _fail_all(self) -> None:
        with self._reactor.lock:
            for promise in self._open:
                self._due.put(promise)
            self._due.put(None)

    def _run(self) -> None:
        while (promise := self._due.get()) is not None:
            with self._reactor.lock:  # `create` may not have finished.
                is_open = promise in self._open
            if is_open:
                self._advance(promise)
            del promise
        self._due.put(None)  # An interrupted `create` may have started a second thread.

    def _advance(self, promise: _Promise) -> None:
        ref, value = promise.ref, None
        failure: BaseException | None = None
        try:
            if type(ref.value) is wire.Failure:  # Not raised, as our frames would keep `ref`.
                self._refs.mark_fetched(ref)
                failure = fit_for_await(to_exception(ref.value))
            elif (data := self._search(promise)) is None:
                return
            else:
                value = codec.load(data)
        except BaseException as error:
            failure = fit_for_await(error)
        with self._reactor.lock:
            if promise not in self._open:
                return
            del self._open[promise]
        if failure is None:
            promise.future.set_result(value)
        else:
            promise.future.set_exception(failure)

    def _search(self, promise: _Promise) -> bytes | memoryview | None:
        """Return the value's bytes, or None if the promise will be due again."""
        ref = promise.ref
        if self._reactor.ended is not None:
            raise self._reactor.error()
        if type(ref.value) is bytes:
            return ref.value
        if promise.pending is not None and not promise.pending.is_answered():
            return None  # Its callback was repeated.
        promise.search = promise.search or self._loader.search(ref.key, ref.value)
        try:
            promise.pending = next(promise.search)
        except StopIteration as found:
            return found.value  # type: ignore[no-any-return]
        when_answered(self._reactor, promise.pending, functools.partial(self._due.put, promise))
        return None
