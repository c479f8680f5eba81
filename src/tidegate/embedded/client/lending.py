"""A future of its own module, so that only programs that use one import `concurrent.futures`."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any

from tidegate.embedded.client.context import ExecutionContext


class LendingFuture(Future[Any]):
    """A task that waits for its result lends out its CPU, as it would in `get`."""

    def __init__(self, context: ExecutionContext) -> None:
        super().__init__()
        self._context = context

    def result(self, timeout: float | None = None) -> Any:
        if self.done():
            return super().result()
        with self._context.blocked():
            return super().result(timeout)
