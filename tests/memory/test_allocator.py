import asyncio
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import eventually
from tidegate.memory import AllocationDeadlock, AllocationTimeout, RetryingAllocator


class Pool:
    def __init__(self, room):
        self.room, self.tries = room, 0

    def allocate(self, size, alignment):
        self.tries += 1
        if size > self.room:
            return None
        self.room -= size
        return [size]

    def free(self, block):
        self.room += block[0]

    def allocator(self, **options):
        return RetryingAllocator(self.allocate, self.free, **options)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8, "helper") as executor:
        yield executor


def waiting(allocator, count):
    eventually(lambda: len(allocator.statistics().waiters) == count)


def test_three_threads_share_room_for_two(threads):
    allocator, counts, start = Pool(2).allocator(), [0, 0, 0], threading.Barrier(3)

    def churn(index):
        start.wait()
        while sum(counts) < 300:
            with allocator.hold(1):
                counts[index] += 1
                time.sleep(0.001)

    list(threads.map(churn, range(3)))
    assert min(counts) >= 50
    assert allocator.statistics().failures == allocator.statistics().held_blocks == 0


def test_timeout_of_zero_tries_once_and_names_the_holders():
    pool = Pool(2)
    allocator = pool.allocator(timeout_s=0)
    allocator.allocate(2)
    with pytest.raises(MemoryError, match=r"Held by: MainThread \(2 B\)") as caught:
        allocator.allocate(1)
    assert (caught.type, pool.tries) == (AllocationTimeout, 2)


def test_waiter_does_not_poll_but_tries_a_last_time(threads):
    pool = Pool(0)
    allocator = pool.allocator()
    future = threads.submit(allocator.allocate, 1, timeout_s=1)
    waiting(allocator, 1)
    pool.room = 1
    assert (future.result(), pool.tries) == ([1], 2)


def test_polling_finds_memory_freed_behind_its_back(threads):
    pool = Pool(0)
    allocator = pool.allocator(poll_s=0.01, timeout_s=math.inf)
    future = threads.submit(allocator.allocate, 1)
    waiting(allocator, 1)
    pool.room = 1
    assert future.result(30) == [1]


def test_waiters_are_served_in_order(threads):
    allocator, served = Pool(1).allocator(), []

    def take(name):
        with allocator.hold(1):
            served.append(name)

    with allocator.hold(1):
        for name in range(5):
            threads.submit(take, name)
            waiting(allocator, name + 1)
    eventually(lambda: served == list(range(5)))


@pytest.mark.parametrize("hold_s", [0.001, 0.15])
def test_large_request_is_not_starved(threads, hold_s):
    allocator, done = Pool(4).allocator(timeout_s=60), threading.Event()

    def churn(index):
        while not done.is_set():
            with allocator.hold(1):
                time.sleep(hold_s * (1 + index / 7))

    churners = [threads.submit(churn, index) for index in range(6)]
    waiting(allocator, 2)
    try:
        with allocator.hold(4) as block:
            assert block == [4]
    finally:
        done.set()
    assert [churner.result() for churner in churners] == [None] * 6


def test_small_requests_pass_a_large_one_that_nothing_frees_room_for(threads):
    allocator = Pool(4).allocator(timeout_s=math.inf)
    with allocator.hold(2):
        large = threads.submit(allocator.allocate, 4)
        waiting(allocator, 1)
        for _ in range(100):
            threads.submit(lambda: allocator.free(allocator.allocate(1))).result(30)
    assert large.result(30) == [4]


def take_two_one_at_a_time(allocator, both_hold_one):
    with allocator.hold(1):
        both_hold_one.wait()
        with allocator.hold(1):
            return "both"


@pytest.mark.parametrize("detect", [False, True])
def test_deadlock_ends_at_the_timeout_or_on_detection(threads, detect):
    allocator = Pool(2).allocator(timeout_s=math.inf if detect else 0.2, detect_deadlock=detect)
    barrier = threading.Barrier(2)
    futures = [threads.submit(take_two_one_at_a_time, allocator, barrier) for _ in range(2)]
    errors = [future.exception(30) for future in futures if future.exception(30)]
    assert {type(error) for error in errors} == {
        AllocationDeadlock if detect else AllocationTimeout
    }
    assert len(errors) == 1 or not detect
    assert "Waiting: helper" in str(errors[0])


def test_allocate_many_takes_all_or_nothing(threads):
    pool = Pool(2)
    allocator = pool.allocator()

    def take_two(_):
        for _ in range(200):
            for block in allocator.allocate_many([1, 1]):
                allocator.free(block)

    list(threads.map(take_two, range(3)))
    with pytest.raises(AllocationTimeout):
        allocator.allocate_many([1, 2], timeout_s=0)
    assert pool.room == 2


def test_async_form_waits_without_blocking_the_loop():
    allocator = Pool(1).allocator()

    async def main():
        async with allocator.hold_async(1):
            cancelled = asyncio.create_task(allocator.allocate_async(1), name="gives up")
            patient = asyncio.create_task(allocator.allocate_async(1), name="patient")
            await asyncio.sleep(0)
            assert allocator.statistics().waiters == [("gives up", 1), ("patient", 1)]
            cancelled.cancel()
        return await patient

    assert asyncio.run(main()) == [1]
    assert allocator.statistics().holders == {"patient": 1}


def test_offset_zero_is_a_block_and_alignment_is_passed_on():
    allocator = RetryingAllocator(lambda size, alignment: alignment - 64, lambda block: None)
    assert allocator.allocate(8, 64) == 0
    allocator.free(0)
    with pytest.raises(ValueError, match="freed twice"):
        allocator.free(0)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Pool(1).allocator(timeout_s=-1),
        lambda: Pool(1).allocator(poll_s=0),
        lambda: Pool(1).allocator(poll_s=1, detect_deadlock=True),
        lambda: Pool(1).allocator().allocate(-1),
    ],
)
def test_bad_argument_is_refused(mistake):
    with pytest.raises(ValueError, match=r"must be|cannot be used"):
        mistake()
