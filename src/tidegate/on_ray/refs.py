"""Ray's references and generators, wrapped so that their errors are tidegate's."""

from __future__ import annotations

from collections.abc import Generator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import ray
import ray.cloudpickle

from tidegate.engine import current
from tidegate.engine.errors import fit_for_await
from tidegate.engine.refs import ObjectRef, ObjectRefGenerator
from tidegate.on_ray.errors import translated

if TYPE_CHECKING:
    from tidegate.on_ray.engine import RayEngine


class RayRef(ObjectRef[Any]):
    __slots__ = ("engine", "inner")

    def __init__(self, engine: RayEngine, inner: Any) -> None:
        self.engine, self.inner = engine, inner

    def hex(self) -> str:
        return self.inner.hex()  # type: ignore[no-any-return]

    def future(self) -> Future[Any]:
        self.engine.check()
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def pass_on(done: Future[Any]) -> None:
            error = done.exception()
            if isinstance(error, Exception):
                future.set_exception(fit_for_await(translated(error, [self.inner])))
            else:
                future.set_result(done.result())

        self.inner.future().add_done_callback(pass_on)
        return future

    def __await__(self) -> Generator[Any, None, Any]:
        self.engine.check()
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


def load_by_hand(pickled: bytes) -> Any:
    current.connected()
    return ray.cloudpickle.loads(pickled)


class RayStream(ObjectRefGenerator[Any]):
    def __init__(self, engine: RayEngine, inner: Any) -> None:
        self.engine, self.inner = engine, inner

    def __next__(self) -> RayRef:
        self.engine.check()
        return RayRef(self.engine, next(self.inner))

    async def __anext__(self) -> RayRef:
        self.engine.check()
        return RayRef(self.engine, await anext(self.inner))

    def completed(self) -> RayRef:
        return RayRef(self.engine, self.inner.completed())

    def next_ready(self) -> bool:
        return bool(self.inner.next_ready() or self.inner.is_finished())

    def is_finished(self) -> bool:
        return bool(self.inner.is_finished())
