"""The queue on which a Train run hands its results to the Tune trial that it runs in.

It stands in for the module `ray.util.queue` there, because the trial calls the queue's actor
directly, and the actor of tidegate's own queue takes other arguments.
"""

from __future__ import annotations

import asyncio
from typing import Any

import tidegate
from tidegate.util.queue import Empty


class ResultQueue:
    def __init__(self, maxsize: int) -> None:
        self._items: asyncio.Queue[Any] = asyncio.Queue(maxsize)

    async def put(self, item: Any) -> None:
        await self._items.put(item)

    async def get(self) -> Any:
        return await self._items.get()

    async def poll(self, timeout_s: float | None) -> list[Any]:
        """Return one item or none. To raise would count as a failed task."""
        try:
            async with asyncio.timeout(timeout_s):
                return [await self._items.get()]
        except TimeoutError:
            return []


_Actor = tidegate.remote(ResultQueue)


class Queue:
    def __init__(self, maxsize: int, actor_options: dict[str, Any]) -> None:
        self.actor: Any = _Actor.options(**actor_options).remote(maxsize)

    def put(self, item: Any) -> None:
        tidegate.get(self.actor.put.remote(item))

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Only older versions of Ray call this."""
        if items := tidegate.get(self.actor.poll.remote(timeout if block else 0)):
            return items[0]
        raise Empty
