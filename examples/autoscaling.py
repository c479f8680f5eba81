"""A placement group brings three nodes. They go when it does, and their results stay readable."""

import time

import tidegate
from tidegate.cluster_utils import AutoscalingCluster
from tidegate.util import placement_group, remove_placement_group
from tidegate.util.scheduling_strategies import PlacementGroupSchedulingStrategy


@tidegate.remote
def render(number):
    return bytes([number]) * 5_000_000


def live_nodes():
    return sum(node["Alive"] for node in tidegate.nodes())


types = {"small": {"resources": {"CPU": 1}, "max_workers": 5}}
with AutoscalingCluster({"CPU": 0}, types, 1 / 60, evacuate_idle_nodes=True) as cluster:
    cluster.start()
    tidegate.init(cluster.address)
    group = placement_group([{"CPU": 1}] * 3, "STRICT_SPREAD")
    strategies = [PlacementGroupSchedulingStrategy(group, index) for index in range(3)]
    frames = [render.options(scheduling_strategy=s).remote(n) for n, s in enumerate(strategies)]
    tidegate.wait(frames, num_returns=3, fetch_local=False)
    print("Nodes, with the head:", live_nodes())

    remove_placement_group(group)
    while live_nodes() > 1:
        time.sleep(0.1)
    print("Only the head is left, and has:", [frame[0] for frame in tidegate.get(frames)])
