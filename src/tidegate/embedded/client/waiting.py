"""`get` and `wait`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter
from pickle import loads
from time import monotonic
from typing import Any

from tidegate.embedded import wire
from tidegate.embedded.client import codec
from tidegate.embedded.client.failures import to_exception
from tidegate.embedded.client.loading import Loader
from tidegate.embedded.client.reactor import Condition
from tidegate.embedded.client.refs import Ref, References
from tidegate.exceptions import GetTimeoutError

_LEND_AFTER_ACTOR_S = 0.002
"""An actor mostly answers sooner than another task could make use of the waiter's CPU."""
_REPORT_AFTER_S = 1.0
_MIN_LOAD_S = 0.1
"""Values that are ready get this long to come from disk or another node, whatever the timeout."""
_MIN_COPY_S = 0.01

_key, _value = attrgetter("key"), attrgetter("value")


class Waiter:
    def __init__(self, refs: References, loader: Loader) -> None:
        self._table, self._loader = refs, loader
        self._head, self._reactor = refs.head, refs.reactor

    def get(self, refs: Sequence[Ref], timeout_s: float | None) -> list[Any]:
        table = self._table
        deadline = math.inf if timeout_s is None else monotonic() + timeout_s
        if self._reactor.ended is not None:
            raise self._reactor.error()
        for ref in refs:
            if ref.table is not table or type(ref.value) is not bytes:
                if self._await_all(refs, deadline, timeout_s):
                    return self._load_stored(refs, deadline)
                break
        loaded = []
        for ref in refs:
            value: Any = ref.value
            loaded.append(loads(value) if value[0] else codec.load(value))  # Saves most a call.
        return loaded

    def _load_stored(self, refs: Sequence[Ref], deadline: float) -> list[Any]:
        loader, deadline = self._loader, max(deadline, monotonic() + _MIN_LOAD_S)
        if len(refs) > 1:
            loader.bring_here(refs, deadline)
        return [loader.load(ref.key, ref.value, deadline) for ref in refs]

    def _await_all(self, refs: Sequence[Ref], deadline: float, timeout_s: float | None) -> bool:
        """Wait for each value in turn, and return whether any is in a store.

        The first error is raised without waiting for the rest.
        """
        table, head = self._table, self._head
        for ref in refs:
            if not ref.expected or ref.table is not table:
                # So that what is ready is found with a timeout of 0, and without lending a CPU.
                if table.expect(refs) and (timeout_s is not None or head.context.lends_cpu):
                    head.sync(deadline)
                break
        if head.context.lends_cpu and timeout_s is None:
            head.context.run_children(refs)
        any_stored = False
        failures = 0  # So one look at the start, if this process has seen any.

        def ready() -> bool:
            return ref.value is not None or table.failures_seen != failures

        for ref in refs:
            while ref.value is None:
                lend_after_s = _LEND_AFTER_ACTOR_S if ref.call else 0.0
                if timeout_s is None and head.context.is_worker:
                    self._wait_reporting_deadlock(ref, ready, lend_after_s)
                elif not head.wait(ready, deadline, lend_after_s):
                    missing = sum(other.value is None for other in refs)
                    raise GetTimeoutError(
                        f"get() timed out after {timeout_s:g} s, with {missing} of {len(refs)} "
                        "values not ready. The work goes on."
                    )
                if table.failures_seen != failures:
                    failures = table.failures_seen
                    self._raise_first_failure(refs)
            if type(ref.value) is not bytes:
                any_stored = True
                if type(ref.value) is wire.Failure:
                    self._raise_first_failure(refs)
        return any_stored

    def _wait_reporting_deadlock(self, ref: Ref, ready: Condition, lend_after_s: float) -> None:
        """In a worker: wait for ever, and if that is long, let the head look for a deadlock."""
        head = self._head
        if head.wait(ready, monotonic() + _REPORT_AFTER_S, lend_after_s):
            return
        if not head.context.is_held_up_by_caller():
            head.wait(ready, math.inf, lend_after_s)
            return
        try:
            call = ref.call
            head.post(wire.Stuck(ref.key, call.blocking_actor() if call else 0))
            head.wait(ready, math.inf, lend_after_s)
        finally:
            head.post(wire.Stuck(0, 0))

    def _raise_first_failure(self, refs: Sequence[Ref]) -> None:
        failure = next((r.value for r in refs if type(r.value) is wire.Failure), None)
        if failure is not None:
            for ref in refs:  # One error stands for the whole list.
                self._table.mark_fetched(ref)
            raise to_exception(failure)

    def wait(
        self, items: list[Any], count: int, timeout_s: float | None, fetch_local: bool
    ) -> tuple[list[Any], list[Any]]:
        """Generators have a `key` and a `value` too, and so pass for references here."""
        table = self._table
        try:
            distinct = len(set(map(_key, items)))  # All in C: callers pass long lists, and often.
        except AttributeError:
            raise TypeError("wait() takes a list of ObjectRefs or ObjectRefGenerators.") from None
        if distinct < len(items):
            raise ValueError("wait() takes a list of unique references, and one is in it twice.")
        deadline = math.inf if timeout_s is None else monotonic() + timeout_s
        ready = _first_ready(items, count)
        if len(ready) < count:
            if table.expect(items) and (timeout_s is not None or self._head.context.lends_cpu):
                self._head.sync(deadline)
            self._await_some(items, count, deadline)
            ready = _first_ready(items, count)
        chosen = [items[index] for index in ready]
        for item in chosen:
            if item.table is not table:
                raise item.table.reactor.error()
            if fetch_local and type(item.value) is wire.Stored:
                deadline = max(deadline, monotonic() + _MIN_COPY_S)
                late = set(self._loader.bring_here(chosen, deadline))
                ready = [index for index in ready if items[index] not in late]
                chosen = [items[index] for index in ready]
                break
        rest, start = [], 0
        for index in ready:
            rest += items[start:index]
            start = index + 1
        return chosen, rest + items[start:] if rest else items[start:]

    def _await_some(self, items: list[Any], count: int, deadline: float) -> None:
        table, look_at = self._table, 0

        def enough() -> bool:
            nonlocal look_at
            seen = table.values_seen
            if seen < look_at:
                return False
            lacking = count - len(items) + list(map(_value, items)).count(None)
            look_at = seen + lacking
            return lacking <= 0

        if not enough():
            self._head.wait(enough, deadline)


def _first_ready(items: list[Any], count: int) -> list[int]:
    ready = []
    for index, item in enumerate(items):
        if item.value is not None:
            ready.append(index)
            if len(ready) == count:
                break
    return ready
