"""Ray's references, wrapped so that their errors are tidegate's."""

from __future__ import annotations

import threading
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any

import ray
import ray.cloudpickle

from tidegate import _doubts
from tidegate._cpu_release import LendingFuture, wait_lending
from tidegate.engine import current
from tidegate.engine.ids import TaskID
from tidegate.engine.refs import ObjectRef
from tidegate.on_ray.errors import translated
from tidegate.on_ray.session import Session
from tidegate.serialization.errors import fit_for_await


class RayRef(ObjectRef[Any]):
    # Not `session`: `get` knows another engine's reference by the attribute that it lacks.
    __slots__ = ("inner", "keeps", "ray_session")
    keeps: object
    """Set only for a generator's end: what is to live as long as this reference."""

    def __init__(self, session: Session, inner: Any) -> None:
        self.ray_session, self.inner = session, inner

    def hex(self) -> str:
        return self.inner.hex()  # type: ignore[no-any-return]

    def task_id(self) -> TaskID:
        return TaskID(self.inner.task_id().binary())

    def future(self) -> Future[Any]:
        self.ray_session.check()
        future = LendingFuture(self._lend if _is_in_a_task() else None)
        future.set_running_or_notify_cancel()

        def pass_on(done: Future[Any]) -> None:
            error = done.exception()
            if isinstance(error, Exception):
                future.set_exception(fit_for_await(translated(error, [self.inner])))
            else:
                future.set_result(done.result())

        self.inner.future().add_done_callback(pass_on)
        return future

    def _lend(self, event: threading.Event, timeout_s: float | None) -> bool:
        return wait_lending(
            event,
            timeout_s,
            lambda step_s: ray.wait([self.inner], timeout=step_s, fetch_local=False),
        )

    def __await__(self) -> Generator[Any, None, Any]:
        self.ray_session.check()
        if _doubts.is_pacing:
            _doubts.before_wait((self,))
        try:
            return (yield from self.inner.__await__())
        except ray.exceptions.RayError as error:
            failure = fit_for_await(translated(error, [self.inner]))
        raise failure

    def __eq__(self, other: object) -> bool:
        return type(other) is RayRef and other.inner == self.inner

    def __hash__(self) -> int:
        return hash(self.inner)

    def __reduce__(self) -> tuple[Any, ...]:
        # Only other picklers come here. Ray's keeps the object for good when it is used this way.
        return load_by_hand, (ray.cloudpickle.dumps(self),)


RayRef.__name__ = "ObjectRef"  # For Python's own errors, as when a `get` is forgotten.


def _is_in_a_task() -> bool:
    worker = ray.get_runtime_context().worker
    return bool(worker.mode == ray.WORKER_MODE and worker.actor_id.is_nil())


def load_by_hand(pickled: bytes) -> Any:
    current.connected()
    return ray.cloudpickle.loads(pickled)
