"""Programs with much waiting work, or much data between their tasks."""

import os
import time

import numpy as np
import pytest

import tidegate as tg
from tests.conftest import all_is_given_back
from tests.support import eventually, printed


def spilled_bytes():
    return sum(store.ever_spilled_bytes for store in tg.memory_summary().stores.values())


@pytest.mark.parametrize("cpus", [1, 2])
@pytest.mark.parametrize(("count", "consume_s"), [(1000, 0), (100, 0.02)], ids=["quick", "slow"])
def test_pipeline_streams_through_a_small_store(cpus, count, consume_s):
    tg.init(num_cpus=cpus, object_store_memory="50MB")
    produce = tg.remote(lambda i: np.full(1 << 18, i))
    consume = tg.remote(lambda array: time.sleep(consume_s) or int(array[0]))
    # Workers that have seen only instant tasks are sent the most ahead.
    tg.get(list(map(tg.remote(abs).remote, range(1000))))
    refs = [consume.remote(produce.remote(i)) for i in range(count)]
    assert tg.get(refs, timeout=120) == list(range(count))
    assert spilled_bytes() == 0


def test_tasks_that_each_declare_their_memory_never_take_more_than_there_is(flag):
    tg.init(num_cpus=2)
    log, total = flag(), tg.cluster_resources()["memory"]

    @tg.remote
    def take(size):
        log.set(size)
        log.set(-size)

    sizes = [int(total * share) for share in np.random.default_rng(0).uniform(0.2, 0.9, 2000)]
    tg.get([take.options(memory=size).remote(size) for size in sizes], timeout=120)
    in_use = np.cumsum(list(map(int, log.lines())))
    assert len(in_use) == 2 * len(sizes) and in_use.max() <= total
    eventually(all_is_given_back)


@pytest.mark.parametrize("taker", ["task", "actor"])
def test_small_arguments_that_add_up_all_arrive(embedded, taker):
    class Sums:
        def __init__(self, *parts):
            self.firsts = [part[0] for part in parts]

        def read(self):
            return self.firsts

    parts = [tg.put(bytes([i]) * 100_000) for i in range(200)]
    if taker == "task":
        ref = tg.remote(lambda *parts: Sums(*parts).read()).remote(*parts)
    else:
        ref = tg.remote(Sums).remote(*parts).read.remote()
    assert tg.get(ref, timeout=60) == list(range(200))


def test_crash_loop_is_slowed_and_reported(capfd, embedded):
    @tg.remote(max_restarts=-1, max_task_retries=-1)
    class Crashes:
        def __init__(self):
            os._exit(7)

        def ping(self):
            return 1

    actor = Crashes.remote()
    ref = actor.ping.remote()
    printed(capfd, "Actor Crashes has died soon after its start 6 times in a row")
    text = eventually(lambda: "starts again in" in (text := str(tg.explain(ref))) and text)
    assert "has been restarted" in text and "exited with status 7" in text
