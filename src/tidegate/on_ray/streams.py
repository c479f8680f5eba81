"""The consumer's end of a remote generator."""

from __future__ import annotations

import time
from typing import Any

from tidegate._locks import RLock
from tidegate.engine.refs import ObjectRefGenerator
from tidegate.on_ray.dropped import Dropped
from tidegate.on_ray.refs import RayRef
from tidegate.on_ray.session import Session


class _Interest:
    """Lives for as long as this process can read a generator's items, or wait for its end."""

    __slots__ = ("_began_at", "_notifier", "end", "stream_to_stop")

    def __init__(self, session: Session, stream: Any, has_backpressure: bool) -> None:
        self._notifier, self._began_at = session.dropped, time.monotonic()
        self.end, self.stream_to_stop = stream.completed(), stream if has_backpressure else None

    def __del__(self) -> None:
        if self.end is not None:
            age_s = time.monotonic() - self._began_at
            self._notifier.tell(Dropped(self.end, self.stream_to_stop, age_s))


class RayStream(ObjectRefGenerator[Any]):
    def __init__(self, session: Session, inner: Any, has_backpressure: bool) -> None:
        self.ray_session, self.inner = session, inner
        self._lock = RLock()
        """Ray's own generator fails when two threads wait for the same item."""
        session.dropped.start()
        self._interest = _Interest(session, inner, has_backpressure)

    def __next__(self) -> RayRef:
        self.ray_session.check()
        try:
            with self._lock:
                return RayRef(self.ray_session, next(self.inner))
        except StopIteration:
            self._interest.end = None
            raise

    async def __anext__(self) -> RayRef:
        self.ray_session.check()
        try:
            return RayRef(self.ray_session, await anext(self.inner))
        except StopAsyncIteration:
            self._interest.end = None
            raise

    def completed(self) -> RayRef:
        end = RayRef(self.ray_session, self.inner.completed())
        end.keeps, self._interest.stream_to_stop = self._interest, None
        return end

    def stop_when_dropped(self) -> None:
        """Ray 2.52 does not stop a plain actor's generator that is cancelled."""
        self._interest.stream_to_stop = self.inner

    def next_ready(self) -> bool:
        return bool(self.inner.next_ready() or self.inner.is_finished())

    def is_finished(self) -> bool:
        return bool(self.inner.is_finished())
