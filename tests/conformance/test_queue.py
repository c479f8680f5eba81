"""`util.queue.Queue`, above all with callers that give up.

Tasks get a queue as an argument. Ray would keep one that a function captures for all later tests.
"""

import asyncio
import contextlib
import gc
import os
import random
import signal
import threading

import pytest

import tidegate as tg
from tests.support import eventually, is_running
from tidegate.util.queue import Empty, Full, Queue

pytestmark = pytest.mark.one_session


def waiting(queue):
    """Return how many calls wait in the queue's actor."""
    count = queue.actor.__ray_call__.remote(lambda self: len(self._getters) + len(self._putters))
    return tg.get(count)


def drain(queue):
    return queue.get_nowait_batch(queue.size())


async def start(queue, coroutine):
    """Return a task for `coroutine`, once its call waits in the actor."""
    count = waiting(queue) + 1
    task = asyncio.ensure_future(coroutine)
    await asyncio.sleep(0)
    eventually(lambda: waiting(queue) == count)
    return task


@contextlib.contextmanager
def interrupted_when(condition):
    def interrupt():
        eventually(condition)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    (thread := threading.Thread(target=interrupt)).start()
    with pytest.raises(KeyboardInterrupt):
        yield
    thread.join()


def test_queue_wakes_those_who_wait():
    queue = Queue(1)
    taker = tg.remote(lambda: [queue.get() for _ in range(3)]).remote()
    for number in range(3):
        asyncio.run(queue.put_async(number))
    assert tg.get(taker) == [0, 1, 2]
    with pytest.raises(Empty):
        asyncio.run(queue.get_async(timeout=0.01))
    queue.shutdown()
    with pytest.raises(tg.exceptions.ActorDiedError, match="shut down"):
        queue.size()


def test_batches_are_all_or_nothing():
    queue = Queue(3)
    queue.put_nowait_batch([None, 0])
    with pytest.raises(Full):
        queue.put_nowait_batch("ab")
    with pytest.raises(Empty):
        queue.get_nowait_batch(3)
    assert (queue.get_nowait_batch(0), queue.get_nowait_batch(2)) == ([], [None, 0])


def test_get_that_timed_out_in_asyncio_takes_nothing_later():
    async def main(queue):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(queue.get_async(), 0.05)
        await queue.put_async("a"), await queue.put_async("b")
        return await queue.get_async()

    assert asyncio.run(main(Queue())) == "a"


def test_items_on_their_way_to_cancelled_gets_keep_their_places():
    async def main(queue):
        tasks = [await start(queue, queue.get_async()) for _ in range(3)]
        queue.put_nowait_batch("abcd")  # This holds up the loop, so no task has seen its answer.
        for index in (1, 0, 2):
            tasks[index].cancel()
        return [await queue.get_async() for _ in range(4)]

    assert asyncio.run(main(Queue())) == list("abcd")


@pytest.mark.parametrize("arrives", ["before the cancel", "after the loop"])
def test_loop_that_never_runs_the_cancelled_get_again_loses_nothing(arrives):
    queue, loop = Queue(), asyncio.new_event_loop()
    task = loop.run_until_complete(start(queue, queue.get_async()))
    if arrives == "before the cancel":
        queue.put("a")
    task.cancel()
    loop.close()
    put_and_get = tg.remote(lambda q: (arrives == "after the loop" and q.put("a")) or q.get())
    assert tg.get(put_and_get.remote(queue), timeout=60) == "a"
    del task
    gc.collect()
    assert drain(queue) == []


def test_gets_cancelled_at_random_moments_see_every_item_once_and_in_order():
    async def main(queue, rng):
        got, cancelled = [], 0
        while len(got) < 300:
            task = asyncio.ensure_future(queue.get_async())
            await asyncio.wait([task], timeout=rng.choice([0, 0, 0.001, 0.002, None]))
            task.cancel()
            if task.done():
                got.append(task.result())
            else:
                cancelled += 1
        return got, cancelled

    queue = Queue(2)
    queue.size()
    producer = tg.remote(lambda q: [q.put(number) for number in range(300)]).remote(queue)
    got, cancelled = asyncio.run(main(queue, random.Random(1)))
    assert (got, cancelled > 50) == (list(range(300)), True)
    tg.get(producer)


@pytest.mark.parametrize("room_comes_first", [False, True])
def test_cancelled_put_does_not_add_its_item(room_comes_first):
    async def main(queue):
        queue.put("first")
        task = await start(queue, queue.put_async("cancelled"))
        if room_comes_first:
            assert queue.get() == "first"
        task.cancel()

    asyncio.run(main(queue := Queue(1)))
    assert drain(queue) == ([] if room_comes_first else ["first"])
    assert (drain(queue), waiting(queue)) == ([], 0)


def test_ctrl_c_in_get_or_put_leaves_no_trace():
    queue = Queue(1)
    with interrupted_when(lambda: waiting(queue)):
        queue.get()
    queue.put("a")
    with interrupted_when(lambda: waiting(queue)):
        queue.put("b")
    assert (drain(queue), drain(queue)) == (["a"], [])


def test_ctrl_c_as_the_item_arrives_loses_nothing():
    def load(pid):
        if os.getpid() == pid and "INTERRUPTED" not in os.environ:
            os.environ["INTERRUPTED"] = "1"
            raise KeyboardInterrupt
        return Item(pid)

    class Item:
        def __init__(self, pid):
            self.pid = pid

        def __reduce__(self):
            return load, (self.pid,)

    queue = Queue()
    queue.put_nowait_batch([Item(os.getpid()), "b"])
    try:
        with pytest.raises(KeyboardInterrupt):
            queue.get()
        assert (queue.get().pid, queue.get()) == (os.getpid(), "b")
    finally:
        os.environ.pop("INTERRUPTED", None)


def test_task_that_is_cancelled_in_get_takes_nothing():
    queue = Queue()
    taker = tg.remote(lambda q: q.get()).remote(queue)
    eventually(lambda: waiting(queue))
    tg.cancel(taker)
    with pytest.raises(tg.exceptions.TaskCancelledError):
        tg.get(taker)
    eventually(lambda: not waiting(queue))
    queue.put("a")
    assert drain(queue) == ["a"]


@pytest.mark.parametrize("get", [Queue.get, lambda queue: asyncio.run(queue.get_async())])
def test_item_that_cannot_be_loaded_does_not_block_those_behind_it(get):
    def load(pid):
        assert os.getpid() != pid, "not here"
        return Item()

    class Item:
        def __reduce__(self, pid=os.getpid()):  # noqa: B008
            return load, (pid,)

    queue = Queue()
    queue.put_nowait_batch([Item(), "b"])
    with pytest.raises(Exception, match="not here"):
        get(queue)
    assert get(queue) == "b"


def test_queue_lets_go_of_an_item_that_was_taken():
    queue = Queue()
    queue.put(tg.remote(type("Sent", (), {"pid": lambda self: os.getpid()})).remote())
    pid = tg.get(queue.get().pid.remote())
    eventually(lambda: (gc.collect(), not is_running(pid))[1])
