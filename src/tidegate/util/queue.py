"""A first-in, first-out queue that any task or actor can use."""

from __future__ import annotations

import asyncio
import queue
from collections.abc import Iterable
from typing import Any

from tidegate.api import checks
from tidegate.api.actors import kill
from tidegate.api.objects import get, wait
from tidegate.api.remote import remote
from tidegate.exceptions import ActorDiedError

__all__ = ["Empty", "Full", "Queue"]


class Empty(queue.Empty):
    """No item came in time."""


class Full(queue.Full):
    """No room came in time."""


class _Items:
    def __init__(self, maxsize: int) -> None:
        self._items: asyncio.Queue[Any] = asyncio.Queue(maxsize)

    def size(self) -> int:
        return self._items.qsize()

    async def put(self, item: Any, timeout_s: float | None) -> bool:
        try:
            async with asyncio.timeout(timeout_s):
                await self._items.put(item)
        except TimeoutError:
            return False
        return True

    async def get(self, timeout_s: float | None) -> list[Any]:
        try:
            async with asyncio.timeout(timeout_s):
                return [await self._items.get()]
        except TimeoutError:
            return []

    def put_all(self, items: list[Any]) -> bool:
        if 0 < self._items.maxsize < self.size() + len(items):
            return False
        for item in items:
            self._items.put_nowait(item)
        return True

    def get_all(self, count: int) -> list[Any] | None:
        return None if count > self.size() else [self._items.get_nowait() for _ in range(count)]


# Each waiter holds one of the actor's calls, so no number of them may shut out a `put`.
_Actor = remote(max_concurrency=1_000_000)(_Items)


class Queue:
    """Like `queue.Queue`, and it can be passed to other processes. An actor holds the items."""

    def __init__(self, maxsize: int = 0, actor_options: dict[str, Any] | None = None) -> None:
        self.maxsize = maxsize
        self.actor: Any = _Actor.options(**actor_options or {}).remote(maxsize)

    def size(self) -> int:
        return get(self.actor.size.remote())  # type: ignore[no-any-return]

    qsize = __len__ = size

    def empty(self) -> bool:
        return not self.size()

    def full(self) -> bool:
        return 0 < self.maxsize <= self.size()

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        if not get(self.actor.put.remote(item, _patience_s(block, timeout))):
            raise Full(f"The queue holds its {self.maxsize} items.")

    async def put_async(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        if not await self.actor.put.remote(item, _patience_s(block, timeout)):
            raise Full(f"The queue holds its {self.maxsize} items.")

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        return _only(get(self.actor.get.remote(_patience_s(block, timeout))))

    async def get_async(self, block: bool = True, timeout: float | None = None) -> Any:
        return _only(await self.actor.get.remote(_patience_s(block, timeout)))

    def put_nowait(self, item: Any) -> None:
        self.put(item, block=False)

    def get_nowait(self) -> Any:
        return self.get(block=False)

    def put_nowait_batch(self, items: Iterable[Any]) -> None:
        """Add all of the items, or none."""
        if not get(self.actor.put_all.remote(items := list(items))):
            raise Full(f"{len(items)} more items do not fit a queue of {self.maxsize}.")

    def get_nowait_batch(self, num_items: int) -> list[Any]:
        """Take that many items, or none."""
        items: list[Any] | None = get(
            self.actor.get_all.remote(checks.count(num_items, "num_items"))
        )
        if items is None:
            raise Empty(f"The queue has fewer than {num_items} items.")
        return items

    def shutdown(self, force: bool = False, grace_period_s: float = 5) -> None:
        """End the actor: at once with `force`, or else after the calls made so far."""
        actor, self.actor = self.actor, _Gone()
        if isinstance(actor, _Gone):
            return
        if not force:
            wait([actor.__ray_ready__.remote()], timeout=grace_period_s)
        kill(actor)


class _Gone:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise ActorDiedError("The queue was shut down.")


def _patience_s(block: bool, timeout: float | None) -> float | None:
    return 0 if not block else None if timeout is None else checks.timeout(timeout)


def _only(found: list[Any]) -> Any:
    if not found:
        raise Empty("The queue is empty.")
    return found[0]
