"""Work with known answers, on real processes that are killed at random.

For a longer run: CHAOS_SEEDS=50 make test ARGS=tests/scenarios/test_chaos.py
"""

import contextlib
import os
import random
import threading

import numpy as np
import psutil
import pytest

import tidegate as tg
from tests.conftest import all_is_given_back
from tests.support import eventually, marked_processes
from tidegate.cluster_utils import Cluster
from tidegate.util import placement_group, remove_placement_group
from tidegate.util.scheduling_strategies import PlacementGroupSchedulingStrategy as InGroup

NODE = {"num_cpus": 2, "object_store_memory": "4MiB"}


def workload(rng):
    task = tg.remote(max_retries=-1)
    make = task(lambda value, size: np.full(size, value))
    add = task(lambda a, b: a + b)
    nested = task(lambda refs: tg.get(add.remote(*refs)))
    count = task(lambda size: (yield from (np.full(size, value) for value in range(4))))

    @tg.remote(max_restarts=-1, max_task_retries=-1)
    class Adder:
        def first(self, a, refs):
            return int((a + tg.get(refs[0]))[0])

    adders = [Adder.remote() for _ in range(2)]
    for _ in range(12):
        size, group = rng.choice([10, 100_000]), placement_group([{"CPU": 0.5}] * 2, "SPREAD")
        known = [(make.remote(value, size), value) for value in range(6)]
        known += zip(count.remote(size), range(4), strict=True)
        calls = []
        for _ in range(40):
            (a, x), (b, y) = rng.sample(known, 2)
            in_group = add.options(num_cpus=0.5, scheduling_strategy=InGroup(group))
            makers = [add.remote, add.remote, in_group.remote, lambda *refs: nested.remote(refs)]
            known.append((rng.choice(makers)(a, b), x + y))
            calls.append((rng.choice(adders).first.remote(a, [b]), x + y))
            del known[rng.randrange(len(known))]
        for ref, expected in known + calls:
            assert np.all(tg.get(ref, timeout=90) == expected)
        remove_placement_group(group)


def wreck(cluster, rng, done, faults):
    while not done.wait(rng.uniform(0.05, 0.4)):
        workers = [p for p in marked_processes() if p.pid not in faults]
        with contextlib.suppress(psutil.Error, IndexError):
            victim = rng.choice([p for p in workers if p.name() in ("tidegate-worker", "tg:Adder")])
            victim.kill()
            faults.append(victim.pid)
        if rng.random() < 0.25:
            node = rng.choice(sorted(cluster.worker_nodes))
            cluster.add_node(**NODE)
            cluster.remove_node(node, allow_graceful=False)


@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAOS_SEEDS", "2"))))
def test_no_wrong_answer_no_hang_and_no_leak(seed):
    with Cluster(True, True, {**NODE, "num_cpus": 0}) as cluster:
        for _ in range(2):
            cluster.add_node(**NODE)
        done, faults = threading.Event(), []
        wrecker = threading.Thread(target=wreck, args=(cluster, random.Random(-seed), done, faults))
        wrecker.start()
        try:
            workload(random.Random(seed))
        finally:
            done.set()
            wrecker.join()
        assert faults
        eventually(all_is_given_back)
        stores = lambda: tg.memory_summary().stores.values()  # noqa: E731
        eventually(lambda: not any(store.used_bytes or store.spilled_bytes for store in stores()))
