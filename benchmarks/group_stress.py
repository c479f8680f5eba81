"""Many placement groups made, used and removed at once, on five nodes."""

import random
import time
from typing import NamedTuple

import tidegate as tg
from tidegate.cluster_utils import Cluster
from tidegate.util import placement_group, placement_group_table, remove_placement_group
from tidegate.util.scheduling_strategies import PlacementGroupSchedulingStrategy

VARIANTS = {"999 groups, half removed early": (999, True), "333 groups": (333, False)}


class Outcome(NamedTuple):
    seconds: float
    tasks: int


@tg.remote(num_cpus=0, resources={"slot": 1})
def nap():
    time.sleep(0.1)
    return 1


@tg.remote(num_cpus=0)
def launch(count, remove_early, seed):
    groups = [placement_group([{"slot": 1}] * 5, "STRICT_SPREAD") for _ in range(count)]
    random.Random(seed).shuffle(groups)
    used, unused = groups[: count // 2], groups[count // 2 :]
    refs = [
        nap.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)).remote()
        for group in used
        for index in range(5)
    ]
    while remove_early and unused:
        remove_placement_group(unused.pop())
    finished = sum(tg.get(refs))
    for group in used + unused:
        remove_placement_group(group)
    return finished


def run(variant, seed=0):
    """Run one variant from the start of its cluster, and check that it left no trace."""
    groups, remove_early = VARIANTS[variant]
    start = time.perf_counter()
    with Cluster() as cluster:
        for _ in range(5):
            cluster.add_node(num_cpus=3, resources={"slot": groups})
        cluster.connect()
        whole = tg.cluster_resources()
        tasks = sum(tg.get([launch.remote(groups // 3, remove_early, seed + i) for i in range(3)]))
        tg.shutdown()
        cluster.connect()
        assert tasks == 3 * (groups // 3 // 2) * 5
        assert tg.available_resources() == tg.cluster_resources() == whole
        assert placement_group_table() == {}
        return Outcome(time.perf_counter() - start, tasks)
