"""A fair wait queue in front of any pair of allocate and free functions."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Generator, Hashable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from tidegate._locks import RLock
from tidegate._sizes import format_size

Block = TypeVar("Block")

_FIRST_TIMEOUT_S = 0.05


class AllocatorStatistics(NamedTuple):
    """An allocator at one moment. Holders and waiters are named by thread or asyncio task."""

    held_bytes: int
    held_blocks: int
    holders: dict[str, int]
    waiters: list[tuple[str, int]]
    allocations: int
    waits: int
    failures: int

    def describe(self) -> str:
        """Return a line that names those who hold memory and those who wait for it."""

        def listing(pairs: Sequence[tuple[str, int]]) -> str:
            more = f" and {len(pairs) - 8} more" if len(pairs) > 8 else ""
            return ", ".join(f"{name} ({format_size(size)})" for name, size in pairs[:8]) + more

        holders = listing(Counter(self.holders).most_common()) or "nobody"
        return f"Held by: {holders}. Waiting: {listing(self.waiters) or 'nobody'}."


class AllocationTimeout(MemoryError):
    """No room came in time. The message says who holds memory and who waits for it."""


class AllocationDeadlock(AllocationTimeout):
    """No room can come, because everyone who holds memory is waiting for more."""


class _Owner(NamedTuple):
    identity: object
    name: str


class _Hold(NamedTuple):
    owner: _Owner
    size_bytes: int
    serial: int
    block: object  # Keeps alive a block that is known by its id().


class _Waiter:
    def __init__(self, sizes: Sequence[int], owner: _Owner, wake: Callable[[], object]) -> None:
        self.sizes = sizes
        self.owner = owner
        self.wake = wake
        self.tried_epoch = -1
        self.deadlocked = False


class RetryingAllocator(Generic[Block]):
    """Makes `allocate(size, alignment)`, which gives None when it has no room, wait for a `free`.

    Waiters are served in order. Later ones pass the first only where holding them back cannot
    help it: when every holder is itself waiting, or when nothing is being freed.

    Args:
        allocate: Returns a block, or None. Runs under a lock, in the thread that asked.
        free: Takes a block back. Runs under the same lock.
        timeout_s: How long a request waits by default. `math.inf` waits without end.
        detect_deadlock: Your promise that a block is freed by the thread or task that took it.
            When all holders wait, one of them then fails at once.
        poll_s: Try again this often, for memory that can be freed without a call of `free`.
    """

    def __init__(
        self,
        allocate: Callable[[int, int], Block | None],
        free: Callable[[Block], object],
        *,
        timeout_s: float = 10,
        detect_deadlock: bool = False,
        poll_s: float | None = None,
    ) -> None:
        if poll_s is not None and not poll_s > 0:
            raise ValueError(f"poll_s must be above 0, or None for no polling, not {poll_s!r}.")
        if poll_s is not None and detect_deadlock:
            raise ValueError(
                "detect_deadlock cannot be used with poll_s: memory that is freed behind the "
                "allocator's back can end any deadlock. Leave one of them out."
            )
        self._allocate, self._free = allocate, free
        self._timeout_s = _checked_timeout(timeout_s)
        self._detect_deadlock = detect_deadlock
        self._poll_s = poll_s
        # Re-entrant, because the garbage collector may free a block in the middle of any call.
        self._lock = RLock()
        self._holds: dict[Hashable, list[_Hold]] = {}
        self._blocks_by_owner: Counter[_Owner] = Counter()
        self._waiters: list[_Waiter] = []
        self._epoch = 0  # Counts frees. A waiter tries once in each epoch.
        self._patience_s = _FIRST_TIMEOUT_S
        self._passing_from = math.inf  # The time from which the first waiter may be passed.
        self._first_passer: int | None = None
        self._allocations = self._waits = self._failures = 0

    def allocate(self, size: int, alignment: int = 1, timeout_s: float | None = None) -> Block:
        """Return a block, waiting for room if need be, or raise AllocationTimeout."""
        return self.allocate_many([size], alignment, timeout_s)[0]

    def allocate_many(
        self, sizes: Sequence[int], alignment: int = 1, timeout_s: float | None = None
    ) -> list[Block]:
        """Return one block a size. Nothing is held while waiting, or after a failure."""
        woken = threading.Event()
        waiter = _Waiter(list(sizes), _this_thread(), woken.set)
        with contextlib.closing(self._attempts(waiter, alignment, timeout_s)) as attempts:
            while isinstance(outcome := next(attempts), float):
                woken.wait(min(outcome, threading.TIMEOUT_MAX))
                woken.clear()
            return outcome

    async def allocate_async(
        self, size: int, alignment: int = 1, timeout_s: float | None = None
    ) -> Block:
        """Like `allocate`, without blocking the event loop."""
        return (await self.allocate_many_async([size], alignment, timeout_s))[0]

    async def allocate_many_async(
        self, sizes: Sequence[int], alignment: int = 1, timeout_s: float | None = None
    ) -> list[Block]:
        """Like `allocate_many`, without blocking the event loop."""
        import asyncio

        loop, task, woken = asyncio.get_running_loop(), asyncio.current_task(), asyncio.Event()
        owner = _Owner(task, task.get_name()) if task else _this_thread()
        waiter = _Waiter(list(sizes), owner, lambda: loop.call_soon_threadsafe(woken.set))
        with contextlib.closing(self._attempts(waiter, alignment, timeout_s)) as attempts:
            while isinstance(outcome := next(attempts), float):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(None if outcome == math.inf else outcome):
                        await woken.wait()
                woken.clear()
            return outcome

    def try_allocate(self, size: int, alignment: int = 1) -> Block | None:
        """Return a block if there is room now and it is nobody else's turn; otherwise None."""
        _check_request([size], alignment)
        with self._lock:
            if self._waiters and not self._may_pass(time.monotonic()):
                return None
            blocks = self._take([size], alignment, _this_thread(), passing=bool(self._waiters))
        return blocks[0] if blocks else None

    def free(self, block: Block) -> None:
        """Give a block back, and wake whoever is next."""
        with self._lock:
            key = _key_of(block)
            holds = self._holds.get(key)
            if not holds:
                raise ValueError(f"{block!r} is not held from this allocator. Was it freed twice?")
            self._free(block)
            # Blocks may be equal to each other. The caller's own is then the one that is meant.
            caller = threading.current_thread()
            hold = holds.pop(next((i for i, h in enumerate(holds) if h.owner[0] is caller), 0))
            if not holds:
                del self._holds[key]
            self._blocks_by_owner[hold.owner] -= 1
            if not self._blocks_by_owner[hold.owner]:
                del self._blocks_by_owner[hold.owner]
            self._epoch += 1
            if self._waiters:
                self._note_progress(hold)
                self._wake_next()

    @contextlib.contextmanager
    def hold(
        self, size: int, alignment: int = 1, timeout_s: float | None = None
    ) -> Iterator[Block]:
        """Hold a block for the length of a `with` statement."""
        block = self.allocate(size, alignment, timeout_s)
        try:
            yield block
        finally:
            self.free(block)

    @contextlib.asynccontextmanager
    async def hold_async(
        self, size: int, alignment: int = 1, timeout_s: float | None = None
    ) -> AsyncIterator[Block]:
        """Hold a block for the length of an `async with` statement."""
        block = await self.allocate_async(size, alignment, timeout_s)
        try:
            yield block
        finally:
            self.free(block)

    def statistics(self) -> AllocatorStatistics:
        """Return who holds what, who waits for what, and counts since the start."""
        with self._lock:
            holds = [hold for holds in list(self._holds.values()) for hold in holds]
            holders: Counter[str] = Counter()
            for hold in holds:
                holders[hold.owner.name] += hold.size_bytes
            return AllocatorStatistics(
                held_bytes=holders.total(),
                held_blocks=len(holds),
                holders=dict(holders),
                waiters=[(waiter.owner.name, sum(waiter.sizes)) for waiter in self._waiters],
                allocations=self._allocations,
                waits=self._waits,
                failures=self._failures,
            )

    def _attempts(
        self, waiter: _Waiter, alignment: int, timeout_s: float | None
    ) -> Generator[float | list[Block], None, None]:
        """Yield how long to sleep, any number of times, and then the blocks."""
        _check_request(waiter.sizes, alignment)
        timeout_s = self._timeout_s if timeout_s is None else _checked_timeout(timeout_s)
        deadline = time.monotonic() + timeout_s
        try:
            while True:
                with self._lock:
                    outcome = self._attempt(waiter, alignment, deadline, timeout_s)
                yield outcome
        finally:
            with self._lock:
                self._leave(waiter)

    def _attempt(
        self, waiter: _Waiter, alignment: int, deadline: float, timeout_s: float
    ) -> float | list[Block]:
        now = time.monotonic()
        first = not self._waiters or self._waiters[0] is waiter
        due = waiter.tried_epoch < self._epoch or self._poll_s is not None
        if now >= deadline or (due and (first or self._may_pass(now))):
            waiter.tried_epoch = self._epoch
            blocks = self._take(waiter.sizes, alignment, waiter.owner, passing=not first)
            if blocks is not None:
                self._leave(waiter)
                return blocks
        if now >= deadline:
            raise self._failure(AllocationTimeout, waiter, f"came within {timeout_s:g} s")
        if waiter not in self._waiters:
            self._waits += 1
            self._waiters.append(waiter)
            if first:
                self._start_turn()
        self._wake_next()
        if waiter.deadlocked:
            raise self._failure(AllocationDeadlock, waiter, "can come, as all holders are waiting")
        until = deadline if first or now >= self._passing_from else self._passing_from
        return float(min(deadline - now, until - now, self._poll_s or math.inf))

    def _take(
        self, sizes: Sequence[int], alignment: int, owner: _Owner, passing: bool
    ) -> list[Block] | None:
        blocks: list[Block] = []
        try:
            for size in sizes:
                block = self._allocate(size, alignment)
                if block is None:
                    return None
                blocks.append(block)
        finally:
            if len(blocks) < len(sizes):
                for taken in reversed(blocks):
                    self._free(taken)
        if passing and self._first_passer is None:
            self._first_passer = self._allocations
        for size, taken in zip(sizes, blocks, strict=True):
            hold = _Hold(owner, size, self._allocations, taken)
            self._holds.setdefault(_key_of(taken), []).append(hold)
            self._blocks_by_owner[owner] += 1
            self._allocations += 1
        return blocks

    def _leave(self, waiter: _Waiter) -> None:
        if waiter in self._waiters:
            was_first = self._waiters[0] is waiter
            self._waiters.remove(waiter)
            if was_first:
                self._start_turn()
            self._wake_next()

    def _start_turn(self, patience_s: float = _FIRST_TIMEOUT_S) -> None:
        """Hold the others back for the first waiter, until nothing is freed for `patience_s`."""
        timers_ran_out = time.monotonic() >= self._passing_from
        self._patience_s = patience_s
        self._passing_from = time.monotonic() + patience_s
        self._first_passer = None
        if timers_ran_out:
            for waiter in self._waiters[1:]:
                waiter.wake()

    def _note_progress(self, freed: _Hold) -> None:
        if self._first_passer is None:
            self._start_turn(self._patience_s)
        elif freed.serial < self._first_passer:
            # The old holders do free, only more slowly than we waited. Doubling the wait each time
            # outlasts any of them in the end, so a large request is never starved.
            self._start_turn(self._patience_s * 2)

    def _may_pass(self, now: float) -> bool:
        if self._waiters and self._waiters[0].tried_epoch < self._epoch:
            return False  # What was freed is the first waiter's to try.
        return now >= self._passing_from or self._all_holders_wait()

    def _all_holders_wait(self) -> bool:
        return self._blocks_by_owner.keys() <= {waiter.owner for waiter in self._waiters}

    def _wake_next(self) -> None:
        waiters = self._waiters if self._may_pass(time.monotonic()) else self._waiters[:1]
        for waiter in waiters:
            if waiter.deadlocked or waiter.tried_epoch < self._epoch:
                waiter.wake()
                return
        if self._detect_deadlock and waiters and self._all_holders_wait():
            holders = [waiter for waiter in waiters if waiter.owner in self._blocks_by_owner]
            victim = (holders or waiters)[-1]
            victim.deadlocked = True
            victim.wake()

    def _failure(self, kind: type[AllocationTimeout], waiter: _Waiter, why: str) -> MemoryError:
        self._failures += 1
        return kind(
            f"No room for {format_size(sum(waiter.sizes))} {why}, for {waiter.owner.name}. "
            f"{self.statistics().describe()} Hold less, take what belongs together with "
            "allocate_many, or raise timeout_s."
        )


def _this_thread() -> _Owner:
    thread = threading.current_thread()
    return _Owner(thread, thread.name)


def _key_of(block: object) -> Hashable:
    try:
        hash(block)
    except TypeError:
        return _key_of, id(block)
    return block


def _checked_timeout(timeout_s: float) -> float:
    if not timeout_s >= 0:
        raise ValueError(f"timeout_s must be 0 or more seconds, not {timeout_s!r}.")
    return timeout_s


def _check_request(sizes: Sequence[int], alignment: int) -> None:
    if alignment < 1 or any(size < 0 for size in sizes):
        raise ValueError(
            f"Sizes must be 0 or more and alignment 1 or more, not {sizes!r} and {alignment!r}."
        )
