"""The consumer's end of a remote generator."""

from __future__ import annotations

from typing import Any

from tidegate.engine.refs import ObjectRefGenerator
from tidegate.on_ray.refs import RayRef
from tidegate.on_ray.session import Session


class RayStream(ObjectRefGenerator[Any]):
    def __init__(self, session: Session, inner: Any) -> None:
        self.ray_session, self.inner = session, inner

    def __next__(self) -> RayRef:
        self.ray_session.check()
        return RayRef(self.ray_session, next(self.inner))

    async def __anext__(self) -> RayRef:
        self.ray_session.check()
        return RayRef(self.ray_session, await anext(self.inner))

    def completed(self) -> RayRef:
        return RayRef(self.ray_session, self.inner.completed())

    def next_ready(self) -> bool:
        return bool(self.inner.next_ready() or self.inner.is_finished())

    def is_finished(self) -> bool:
        return bool(self.inner.is_finished())
