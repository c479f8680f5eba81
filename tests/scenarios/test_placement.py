import os
import signal

import pytest

import tidegate as tg
from benchmarks import group_stress
from tests.conftest import all_is_given_back
from tests.support import eventually
from tidegate.exceptions import ActorPlacementGroupRemoved, TaskPlacementGroupRemoved
from tidegate.util import placement_group, placement_group_table, remove_placement_group
from tidegate.util.scheduling_strategies import PlacementGroupSchedulingStrategy as InGroup


@pytest.mark.parametrize(
    ("strategy", "bundles", "nodes_used"),
    [
        ("PACK", 2, 1),
        ("PACK", 3, 2),
        ("SPREAD", 3, 3),
        ("SPREAD", 4, 3),
        ("STRICT_PACK", 2, 1),
        ("STRICT_PACK", 3, 0),
        ("STRICT_SPREAD", 3, 3),
        ("STRICT_SPREAD", 4, 0),
    ],
)
def test_strategy_decides_how_many_nodes(cluster, strategy, bundles, nodes_used):
    for _ in range(3):
        cluster.add_node(num_cpus=2)
    group = placement_group([{"CPU": 1}] * bundles, strategy)
    nodes = placement_group_table(group)["bundles_to_node_id"]
    assert len(set(nodes.values()) - {""}) == nodes_used
    assert tg.available_resources()["CPU"] == (6 - bundles if nodes_used else 6)
    where = tg.remote(lambda: tg.get_runtime_context().get_node_id())
    for index in range(bundles if nodes_used else 0):
        assert (
            tg.get(where.options(scheduling_strategy=InGroup(group, index)).remote())
            == nodes[index]
        )


@pytest.mark.parametrize("moment", ["pending", "starting", "running", "node dying"])
def test_removed_group_fails_its_work_and_gives_all_back(cluster, flag, moment):
    nodes, started, never = [cluster.add_node(num_cpus=2) for _ in range(2)], flag(), flag()
    bundles = [{"CPU": 2}] * (3 if moment == "pending" else 2)
    group = placement_group(bundles, "STRICT_SPREAD")

    @tg.remote(num_cpus=1, max_restarts=-1, max_task_retries=-1)
    class Member:
        def block(self):
            started.set()
            never.wait()

    block = tg.remote(lambda: (started.set(), never.wait()))
    task = block.options(scheduling_strategy=InGroup(group, 0)).remote()
    call = Member.options(scheduling_strategy=InGroup(group, 1)).remote().block.remote()
    if moment in ("running", "node dying"):
        started.wait(2)
    if moment == "node dying":
        os.kill(nodes[0].pid, signal.SIGKILL)
    remove_placement_group(group)
    with pytest.raises(TaskPlacementGroupRemoved):
        tg.get(task)
    with pytest.raises(ActorPlacementGroupRemoved):
        tg.get(call)
    with pytest.raises(TaskPlacementGroupRemoved):
        tg.get(block.options(scheduling_strategy=InGroup(group)).remote())
    eventually(all_is_given_back)
    assert placement_group([{"CPU": 2}]).wait(30)


@pytest.mark.parametrize("variant", group_stress.VARIANTS)
def test_stress_leaves_no_trace(variant):
    assert group_stress.run(variant).tasks > 800


def test_labels_steer_bundles_fallbacks_and_preferences(cluster):
    a, b, c = (
        cluster.add_node(num_cpus=1, labels=labels).node_id
        for labels in ({"rack": "1"}, {"rack": "2", "disk": "ssd"}, {"rack": "2"})
    )
    where = tg.remote(lambda: tg.get_runtime_context().get_node_id())
    fallbacks = [{"label_selector": {"disk": "ssd"}}, {"label_selector": {}}]
    for labels, node in (({"rack": "1"}, a), ({"rack": "9"}, b)):
        chosen = where.options(label_selector=labels, fallback_strategy=fallbacks)
        assert tg.get([chosen.remote() for _ in range(3)]) == [node] * 3
    rules = tg.util.scheduling_strategies
    soft = rules.NodeLabelSchedulingStrategy(
        {"rack": rules.In("2")}, soft={"disk": rules.DoesNotExist()}
    )
    assert tg.get(where.options(scheduling_strategy=soft).remote()) == c

    def homes(**options):
        group = tg.util.placement_group([{"CPU": 1}] * 2, **options)
        assert group.wait(30)
        nodes = list(tg.util.placement_group_table(group)["bundles_to_node_id"].values())
        tg.util.remove_placement_group(group)
        return nodes

    assert homes(bundle_label_selector=[{"rack": "2"}, {"disk": "ssd"}]) == [c, b]
    assert set(homes(topology_strategy={"rack": "STRICT_PACK"})) == {b, c}
