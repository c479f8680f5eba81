"""`max_memory`. Every hog here stops by itself at 600 MiB, whatever the guard does."""

import ctypes
import os
import subprocess
import sys
import time

import numpy as np
import pytest

import tidegate as tg
from tests.support import MIB, eventually, is_running
from tidegate._os.meminfo import anonymous_bytes
from tidegate.engine import current
from tidegate.exceptions import ActorDiedError, OutOfMemoryError
from tidegate.memory import RetryingAllocator

pytestmark = pytest.mark.one_session


def take(mib, seconds=20):
    held = b"x" * (mib * MIB)
    time.sleep(seconds)
    return len(held)


@tg.remote(max_memory="200MiB", num_cpus=1)
class Limited:
    def run(self, function, *args):
        return function(*args)


def test_actor_over_its_limit_is_stopped_and_says_why():
    limited, neighbour = Limited.remote(), Limited.remote()
    pid = tg.get(limited.run.remote(os.getpid))
    message = rf"Actor Limited \(pid {pid}\) used .* max_memory of 200 MiB, in run\(\)"
    with pytest.raises(OutOfMemoryError, match=message):
        tg.get(limited.run.remote(take, 400))
    with pytest.raises(ActorDiedError, match="max_memory of 200 MiB"):
        tg.get(limited.run.remote(os.getpid))
    eventually(lambda: tg.available_resources().get("CPU") == 1)
    assert tg.get(neighbour.run.remote(take, 100, 0.3)) == 100 * MIB


def test_actor_over_its_limit_restarts_if_allowed():
    limited = Limited.options(max_restarts=1).remote()
    with pytest.raises(OutOfMemoryError):
        tg.get(limited.run.remote(take, 400))
    assert tg.get(limited.run.options(max_task_retries=-1).remote(take, 1, 0)) == MIB


@pytest.mark.parametrize(("retry_on", "runs"), [(False, 1), ([OutOfMemoryError], 2)])
def test_task_over_its_limit_is_retried_only_on_request(flag, retry_on, runs):
    tries = flag()
    hog = tg.remote(max_memory=200 * MIB, name="hog")(lambda: (tries.set(), take(400)))
    with pytest.raises(OutOfMemoryError, match="Task hog"):
        tg.get(hog.options(retry_exceptions=retry_on, max_retries=1).remote())
    assert len(tries.lines()) == runs


def test_limit_holds_inside_c_code_that_keeps_the_gil():
    def hog():
        libc = ctypes.PyDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        libc.memset(ctypes.c_void_p(libc.malloc(400 * MIB)), 1, 400 * MIB)
        libc.sleep(20)

    with pytest.raises(OutOfMemoryError):
        tg.get(Limited.remote().run.remote(hog))


def test_child_process_counts_and_is_stopped_too(flag):
    child = flag()

    def delegate():
        code = "import time; held = b'x' * (400 << 20); time.sleep(20)"
        process = subprocess.Popen([sys.executable, "-c", code])
        child.set(process.pid)
        process.wait()

    with pytest.raises(OutOfMemoryError):
        tg.get(Limited.remote().run.remote(delegate))
    eventually(lambda: not is_running(child.lines()[0]))


def test_pages_shared_with_forked_children_count_once():
    def fork_three():
        held = b"x" * (90 * MIB)
        children = [os.fork() or (time.sleep(0.5), os._exit(0)) for _ in range(3)]
        return [os.waitpid(child, 0)[1] for child in children], len(held)

    assert tg.get(Limited.remote().run.remote(fork_three)) == ([0, 0, 0], 90 * MIB)


def test_waiting_allocator_serves_an_actors_threads_in_turn():
    @tg.remote(max_concurrency=4)
    class Pool:
        def __init__(self):
            spare = [[]]
            self.allocator = RetryingAllocator(
                lambda *_: spare.pop() if spare else None, spare.append
            )

        def use(self, number):
            with self.allocator.hold(1, timeout_s=60) as block:
                block.append(number)
                return len(block)

    pool = Pool.remote()
    assert sorted(tg.get([pool.use.remote(number) for number in range(20)])) == [*range(1, 21)]


def row_of(actor):
    rows = tg.state.snapshot("actors", "usage").actors
    (row,) = (row for row in rows if row.actor_id == actor._actor_id.hex())
    return row


def inherited_bytes(actor):
    """Return what a warm worker was born with, which its limit does not count."""
    pid = tg.get(actor.run.remote(os.getpid))
    return anonymous_bytes(pid) - row_of(actor).memory_bytes if current.engine.name != "ray" else 0


def looked_at(actor, least_mib):
    """Wait until the guard has measured the actor at this much, or has stopped it."""

    def used():
        row = row_of(actor)
        return row.state != "ALIVE" or (row.memory_bytes or 0) >= least_mib * MIB

    eventually(used)


def test_untouched_and_store_pages_do_not_count(flag):
    holding, go_on = flag(), flag()

    def read(array):
        untouched = np.zeros(1 << 30, np.uint8)
        total = array.sum()
        own = b"x" * (150 * MIB + inherited - anonymous_bytes(os.getpid()))
        holding.set(total)
        go_on.wait()
        return take(100), untouched.size, len(own)

    limited = Limited.remote()
    inherited = inherited_bytes(limited)
    result = limited.run.remote(read, tg.put(np.ones(50 * MIB)))
    assert holding.wait() == [str(50.0 * MIB)]
    looked_at(limited, 145)
    assert tg.wait([result], timeout=0.3)[0] == []
    go_on.set()  # That it is stopped now shows that the guard was looking all along.
    with pytest.raises(OutOfMemoryError, match=r"used 2\d\d MiB, over its max_memory of 200 MiB"):
        tg.get(result)


def test_wait_in_c_that_the_request_for_a_stack_ends_is_still_a_timeout(tmp_path):
    def nap():
        return ctypes.CDLL(None).sleep(600)  # The seconds that were left when a signal came.

    task = tg.remote(timeout_s=0.3, cache=tmp_path / "cache")(nap)
    for _ in range(2):
        with pytest.raises(TimeoutError, match="in nap"):
            tg.get(task.remote())
