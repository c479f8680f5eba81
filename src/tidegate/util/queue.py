"""A first-in, first-out queue that any task or actor can use."""

from __future__ import annotations

import queue
from collections.abc import Iterable
from typing import Any

from tidegate.api import checks
from tidegate.api.actors import kill
from tidegate.api.objects import get, wait
from tidegate.api.remote import remote
from tidegate.exceptions import ActorDiedError, _in_task
from tidegate.util._queue_actor import QueueActor
from tidegate.util._queue_calls import Calls

__all__ = ["Empty", "Full", "Queue"]


class Empty(queue.Empty):
    """No item came in time."""


class Full(queue.Full):
    """No room came in time."""


# Each waiter holds one of the actor's calls, so no number of them may shut out a `put`.
_Actor = remote(max_concurrency=1_000_000)(QueueActor)


class Queue:
    """Like `queue.Queue`, and it can be passed to other processes. An actor holds the items.

    A `get` that is cancelled or interrupted leaves its item in its place. Such a `put` takes its
    item back, unless someone has got it by then.
    """

    def __init__(self, maxsize: int = 0, actor_options: dict[str, Any] | None = None) -> None:
        self.maxsize = maxsize
        self.actor: Any = _Actor.options(**actor_options or {}).remote(maxsize)
        self._calls = Calls()

    def size(self) -> int:
        """Return the number of items."""
        self._calls.catch_up()
        return get(self._live().size.remote())  # type: ignore[no-any-return]

    qsize = __len__ = size

    def empty(self) -> bool:
        """Say whether there are no items."""
        return not self.size()

    def full(self) -> bool:
        """Say whether there are `maxsize` items."""
        return 0 < self.maxsize <= self.size()

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """Add an item. Raise `Full` if no room comes within `timeout` seconds."""
        if not self._calls.call(self._live(), "put", _timeout_s(block, timeout), item):
            raise _error(Full(f"The queue holds its {self.maxsize} items."), "put", block)

    async def put_async(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """Do as `put` does, in a coroutine."""
        if not await self._calls.call_async(self._live(), "put", _timeout_s(block, timeout), item):
            raise _error(Full(f"The queue holds its {self.maxsize} items."), "put", block)

    # Once a getter has its answer it calls nothing, since Ctrl-C can land in any call.

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Take the oldest item. Raise `Empty` if none comes within `timeout` seconds."""
        if taken := self._calls.call(self._live(), "get", _timeout_s(block, timeout)):
            return taken.items[0]
        raise _error(Empty("The queue is empty."), "get", block)

    async def get_async(self, block: bool = True, timeout: float | None = None) -> Any:
        """Do as `get` does, in a coroutine."""
        if taken := await self._calls.call_async(self._live(), "get", _timeout_s(block, timeout)):
            return taken.items[0]
        raise _error(Empty("The queue is empty."), "get", block)

    def put_nowait(self, item: Any) -> None:
        """Add an item, or raise `Full` at once."""
        self.put(item, block=False)

    def get_nowait(self) -> Any:
        """Take the oldest item, or raise `Empty` at once."""
        return self.get(block=False)

    def put_nowait_batch(self, items: Iterable[Any]) -> None:
        """Add all of the items, or none."""
        if not self._calls.call(self._live(), "put_all", items := list(items)):
            full = Full(f"{len(items)} more items do not fit a queue of {self.maxsize}.")
            raise _error(full, "put_nowait_batch")

    def get_nowait_batch(self, num_items: int) -> list[Any]:
        """Take that many items, or none."""
        if taken := self._calls.call(self._live(), "get_all", checks.count(num_items, "num_items")):
            return taken.items  # type: ignore[no-any-return]
        raise _error(Empty(f"The queue has fewer than {num_items} items."), "get_nowait_batch")

    def shutdown(self, force: bool = False, grace_period_s: float = 5) -> None:
        """End the actor: at once with `force`, or else after the calls made so far."""
        actor, self.actor = self.actor, None
        if actor is None:
            return
        if not force:
            wait([actor.__ray_ready__.remote()], timeout=grace_period_s)
        kill(actor)

    def _live(self) -> Any:
        if self.actor is None:
            raise ActorDiedError("The queue was shut down.")
        return self.actor


def _timeout_s(block: bool, timeout: float | None) -> float | None:
    return 0 if not block else None if timeout is None else checks.timeout(timeout)


def _error(error: Exception, method: str, is_actors: bool = True) -> Exception:
    """On Ray, that of a timeout or a batch comes from the actor, and so is a `RayTaskError` too."""
    return _in_task(error, f"Queue.{method}") if is_actors else error
