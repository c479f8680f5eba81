"""A memory limit stops the work that is at fault, and leaves nothing behind."""

import mmap
import os
import time
import uuid
from multiprocessing import resource_tracker, shared_memory

import psutil
import pytest

import tidegate as tg
from tests.support import MIB, eventually, printed
from tidegate._os import meminfo
from tidegate.exceptions import OutOfMemoryError, TidegateWarning


@pytest.mark.parametrize("max_retries", [0, 3])
@pytest.mark.parametrize("kind", ["garbage", "leak"])
def test_what_earlier_tasks_left_does_not_fail_a_later_one(kind, max_retries):
    tg.init(num_cpus=1)

    @tg.remote(max_memory="300MB", max_retries=max_retries)
    def crunch():
        table = {"cells": b"x" * 120_000_000}
        table["itself"] = table
        if kind == "leak":
            vars(os).setdefault("leaked", []).append(table)
        time.sleep(0.2)
        return os.getpid()

    pids = {tg.get(crunch.remote()) for _ in range(5)}
    assert (len(pids) == 1) == (kind == "garbage")


def test_leak_under_a_node_budget_does_not_fail_a_later_task():
    tg.init(num_cpus=1, memory="400MB")

    @tg.remote
    def leak():
        vars(os).setdefault("leaked", []).append(b"x" * 150_000_000)
        time.sleep(0.3)

    for _ in range(5):
        tg.get(leak.remote())


def test_idle_worker_gives_its_garbage_back(embedded):
    @tg.remote
    def litter():
        circle = [b"x" * 100 * MIB]
        circle.append(circle)
        return os.getpid()

    worker = psutil.Process(tg.get(litter.remote()))
    eventually(lambda: worker.memory_info().rss < 90 * MIB)


def fill_shared(size_bytes, until):
    block = mmap.mmap(-1, size_bytes)
    for at in range(0, size_bytes, mmap.PAGESIZE):
        block[at] = 1
    until.wait()


def test_shared_mapping_past_the_limit_is_reported(embedded, flag, capfd):
    go = flag()
    ref = tg.remote(max_memory="100MB")(fill_shared).remote(200 * MIB, go)
    text = printed(capfd, "of shared memory (mmap or SharedMemory)")
    assert "Task fill_shared (pid" in text
    go.set()
    tg.get(ref)


def test_shared_mapping_counts_when_the_node_runs_short(flag):
    tg.init(num_cpus=1, memory="300MB")
    with pytest.raises(OutOfMemoryError, match="its node was using"):
        tg.get(tg.remote(fill_shared).remote(500 * MIB, flag()), timeout=50)


def test_arrays_from_the_store_are_no_shared_mapping_of_the_worker(embedded):
    import numpy as np

    def measure(array):
        return int(array.sum()), meminfo.own_shared_bytes(os.getpid())

    assert tg.get(tg.remote(measure).remote(np.ones(50 * MIB, "u1"))) == (50 * MIB, 0)


@pytest.mark.parametrize("death", ["limit", "kill", "shutdown"])
def test_killed_worker_leaves_no_segment_and_takes_none_of_others(embedded, flag, death):
    name, made = f"test_{uuid.uuid4().hex}", flag()
    ours = shared_memory.SharedMemory(f"{name}_ours", create=True, size=MIB)

    @tg.remote(max_memory="100MB")
    class Maker:
        def make(self):
            self.theirs = shared_memory.SharedMemory(f"{name}_ours")
            self.own = shared_memory.SharedMemory(name, create=True, size=MIB)
            made.set()

        def grow(self):
            self.held = b"x" * 300 * MIB
            time.sleep(30)

    try:
        maker = Maker.remote()
        tg.get(maker.make.remote())
        assert os.path.exists(f"/dev/shm/{name}")
        {"limit": maker.grow.remote, "kill": lambda: tg.kill(maker), "shutdown": tg.shutdown}[
            death
        ]()
        eventually(lambda: not os.path.exists(f"/dev/shm/{name}"))
        tg.shutdown()
        assert os.path.exists(f"/dev/shm/{name}_ours")
    finally:
        ours.close()
        ours.unlink()
        resource_tracker._resource_tracker._stop()
        if os.path.exists(f"/dev/shm/{name}"):
            os.unlink(f"/dev/shm/{name}")


def test_system_that_lacks_the_figures_is_named_at_once(monkeypatch):
    monkeypatch.setattr(meminfo, "tells_memory_apart", lambda: False)
    with pytest.warns(TidegateWarning, match="budget of memory= is only roughly enforced"):
        tg.init(num_cpus=1, memory="1GB")
    with pytest.warns(TidegateWarning, match="max_memory is only roughly enforced"):
        tg.get(tg.remote(max_memory="100MB")(lambda: 1).remote())
