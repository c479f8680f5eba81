"""`ref.future()`. One thread loads the values and runs users' callbacks, away from the reactor."""

from __future__ import annotations

import queue
import threading
from typing import TYPE_CHECKING, Any

from tidegate.engine.errors import fit_for_await

if TYPE_CHECKING:
    from concurrent.futures import Future

    from tidegate.embedded.client.ref import Ref
    from tidegate.embedded.client.session import Session


class Futures:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._open: dict[Future[Any], Ref] = {}
        self._due: queue.SimpleQueue[Future[Any] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def create(self, ref: Ref) -> Future[Any]:
        from tidegate.embedded.client.lending import LendingFuture

        session = self._session
        future = LendingFuture(session.role)
        future.set_running_or_notify_cancel()
        with session.lock:
            if session.ended is not None:
                raise session.error()
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._run, name="tidegate-futures", daemon=True
                )
                self._thread.start()
            self._open[future] = ref
            session.when_ready(ref, lambda: self._due.put(future))
        return future

    def fail_all(self) -> None:
        with self._session.lock:
            for future in list(self._open):
                self._due.put(future)
            self._due.put(None)

    def _run(self) -> None:
        while self._complete(self._due.get()):
            pass

    def _complete(self, future: Future[Any] | None) -> bool:
        if future in self._open:
            assert future is not None
            try:
                (value,) = self._session.values.get([self._open.pop(future)], None)
            except BaseException as error:
                future.set_exception(fit_for_await(error))
            else:
                future.set_result(value)
        return future is not None
