"""References and generators. Python's own counts free their values."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from tidegate.engine.ids import TaskID
from tidegate.engine.refs import ObjectRef, ObjectRefGenerator
from tidegate.exceptions import ENDED_SESSION, RaySystemError
from tidegate.inline.session import Session, new_id
from tidegate.inline.values import Copy, Failure, Shared
from tidegate.serialization.errors import fit_for_await

Outcome = Copy | Failure

_pickled: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def reduce_by_id(session: Session, an_id: str, obj: Any) -> tuple[Any, ...]:
    session.pickled[an_id] = _pickled[an_id] = obj
    return _find, (an_id,)


def _find(an_id: str) -> Any:
    if (found := _pickled.get(an_id)) is None:
        raise RaySystemError(ENDED_SESSION)
    return found


class Ref(ObjectRef[Any], Shared):
    def __init__(self, session: Session, call: Any = None, outcome: Outcome | None = None) -> None:
        self.session, self.outcome, self._id = session, outcome, new_id()
        self._task_id = call.id if call else self._id
        self.is_put = call is None
        self._listeners: list[Callable[[], object]] = []

    def settle(self, outcome: Outcome) -> None:
        with self.session.lock:
            if self.outcome is None:
                self.outcome, listeners, self._listeners = outcome, self._listeners, []
                self.session.tell(listeners)
                self.session.lock.notify_all()

    def when_ready(self, listener: Callable[[], object]) -> None:
        """It is called with the lock held, so it must run none of the user's code."""
        with self.session.lock:
            if self.outcome is None:
                self._listeners.append(listener)
            else:
                listener()

    def value(self) -> Any:
        assert self.outcome is not None
        if isinstance(self.outcome, Copy):
            return self.outcome.load()
        raise self.outcome()

    def hex(self) -> str:
        return self._id

    def task_id(self) -> TaskID:
        return TaskID.from_hex(self._task_id)

    def future(self) -> Future[Any]:
        future: Future[Any] = Future()

        def deliver() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self.value())
                except BaseException as error:
                    future.set_exception(fit_for_await(error))

        self.session.check()
        if self.outcome is None:
            self.when_ready(lambda: self.session.spawn(deliver))
        else:
            deliver()
        return future

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_by_id(self.session, self._id, self)


Ref.__name__ = "ObjectRef"  # Python's own errors give this name, as for a forgotten `get`.


class Items:
    """What a generator's call and its reader share."""

    def __init__(self, end: Ref) -> None:
        self.end, self.untaken = end, deque[Ref]()
        self.made, self.is_dropped = 0, False


class Stream(ObjectRefGenerator[Any]):
    def __init__(self, items: Items) -> None:
        self._items, self.end, self._has_given_error = items, items.end, False

    def next_ready(self) -> bool:
        return bool(self._items.untaken) or self.end.outcome is not None

    def _owes_error(self) -> bool:
        return not isinstance(self.end.outcome, Copy) and not self._has_given_error

    def is_finished(self) -> bool:
        return self.next_ready() and not self._items.untaken and not self._owes_error()

    def completed(self) -> ObjectRef[None]:
        return self.end

    def _take(self) -> Ref | None:
        with self.end.session.lock:
            self.end.session.wait(self.next_ready)
            self.end.session.lock.notify_all()
            if self._items.untaken:
                return self._items.untaken.popleft()
            is_owed, self._has_given_error = self._owes_error(), True
            return self.end if is_owed else None

    def __next__(self) -> ObjectRef[Any]:
        if (ref := self._take()) is None:
            raise StopIteration
        return ref

    async def __anext__(self) -> ObjectRef[Any]:
        import asyncio

        while not self.next_ready():  # Waits apart from taking, so that a cancel loses no item.
            await asyncio.to_thread(self.end.session.wait, self.next_ready, 0.1)
        if (ref := self._take()) is None:
            raise StopAsyncIteration
        return ref

    def __del__(self) -> None:
        with self.end.session.lock:
            self._items.is_dropped = True
            self.end.session.lock.notify_all()
