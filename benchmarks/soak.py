"""Fifteen minutes of mixed work, to see that memory and open files stay flat."""

import contextlib
import os
import time

import numpy as np

import tidegate as tg
from benchmarks import measure
from benchmarks.measure import MIB
from benchmarks.rows import check
from tidegate.cluster_utils import Cluster

MINUTES = int(os.environ.get("SOAK_MINUTES", "15"))
add = tg.remote(lambda a, b: a + b)
count = tg.remote(lambda: (yield from range(20)))
fail = tg.remote(lambda: print("about to fail") or 1 / 0)


@tg.remote(max_memory="200MB")
class Keeper:
    def swap(self, refs):
        self.refs = refs
        return len(refs)


def mixed_work(cluster, keeper):
    check(tg.get([add.remote(n, 1) for n in range(500)]), list(range(1, 501)))
    check(tg.get(list(count.remote())), list(range(20)))
    arrays = [add.remote(tg.put(np.ones(500_000)), n) for n in range(5)]
    check(tg.get([keeper.swap.remote(arrays), Keeper.remote().swap.remote([])]), [5, 0])
    check(tg.get(tg.remote(lambda: tg.get(add.remote(1, 1))).remote()), 2)
    with contextlib.suppress(ZeroDivisionError):
        tg.get(fail.remote())
    node, group = cluster.add_node(resources={"new": 1}), tg.util.placement_group([{"CPU": 0.5}])
    check(tg.get(add.options(resources={"new": 1}).remote(arrays[1], 1))[0], 3)
    tg.drain_node(node.node_id)
    cluster.worker_nodes.clear()
    tg.util.remove_placement_group(group)
    tg.state.snapshot(limit=100)


def run():
    samples, rounds = [], 0
    with Cluster(True, False, {"num_cpus": 2, "object_store_memory": "32MiB"}) as cluster:
        tg.init(cluster.address, log_to_driver=False)
        keeper = Keeper.remote()
        for _ in range(MINUTES):
            until = time.monotonic() + 57
            while time.monotonic() < until:
                mixed_work(cluster, keeper)
                rounds += 1
            time.sleep(3)  # Spare workers leave after two seconds.
            family = measure.family()
            own = measure.total(family, lambda process: process.memory_full_info().uss)
            samples.append((own / MIB, measure.total(family, lambda process: process.num_fds())))
    measure.console.print(
        f"{rounds:,} rounds. MiB and files by minute:", *(f"{a:.0f}/{b}" for a, b in samples)
    )
    # The first third fills the bounded histories.
    middle, last = (np.median(part, axis=0) for part in np.array_split(samples, 3)[1:])
    measure.show_targets(
        "Soak: the last third against the middle third",
        [
            (
                "private memory",
                f"{middle[0]:.0f} to {last[0]:.0f} MiB",
                "flat",
                last[0] < 1.05 * middle[0],
            ),
            ("open files", f"{middle[1]:.0f} to {last[1]:.0f}", "flat", last[1] <= middle[1]),
        ],
    )
