import contextlib
import random
import time

import numpy as np
import pytest

import tidegate as tg
from tests.support import MIB, eventually, start_script
from tidegate.cluster_utils import AutoscalingCluster
from tidegate.engine import current
from tidegate.util.scheduling_strategies import NodeAffinitySchedulingStrategy


@contextlib.contextmanager
def scaling(types=None, idle_s=3, store="100MiB", **config):
    one_cpu = {"resources": {"CPU": 1, "object_store_memory": store}, "node_config": {}}
    types = types or {"small": {**one_cpu, "min_workers": 0, "max_workers": 5}}
    head = {"CPU": 0, "object_store_memory": store}
    with AutoscalingCluster(head, types, idle_s / 60, **config) as cluster:
        cluster.start()
        tg.init("auto")
        yield cluster


def workers():
    nodes = current.engine.snapshot(["nodes"]).nodes
    return [node for node in nodes if not node.is_head and node.state != "DEAD"]


def held():
    return {r.object_id for r in tg.memory_summary().references if r.kind == "LOCAL_REFERENCE"}


@tg.remote(num_cpus=1)
class Worker:
    def make(self, mib):
        return np.ones(mib * MIB, np.uint8)

    def read(self, array):
        return int(array.sum()) // MIB

    def node(self):
        return tg.get_runtime_context().get_node_id()


@pytest.mark.parametrize("evacuate", [False, True])
def test_spare_copies_keep_no_node(evacuate):
    with scaling(evacuate_idle_nodes=evacuate) as cluster:
        actors = [Worker.remote() for _ in range(5)]
        homes = tg.get([actor.node.remote() for actor in actors])
        assert len(set(homes)) == len(workers()) == 5
        array = actors[0].make.remote(40)
        assert tg.get([actor.read.remote(array) for actor in actors]) == [40] * 5
        del actors
        eventually(lambda: [node.node_id for node in workers()] == ([] if evacuate else homes[:1]))
        assert evacuate or any("only lasting copy" in row["KeptBecause"] for row in tg.nodes())
        assert evacuate or any(
            text.startswith(f"Keeping node {homes[0]}") for text in cluster.decisions()
        )
        assert tg.get(array).sum() == 40 * MIB


@pytest.mark.parametrize("evacuate", [False, True])
def test_spilled_object_keeps_its_node_until_it_is_dropped(evacuate):
    with scaling(store="75MiB", evacuate_idle_nodes=evacuate):
        maker, reader = Worker.remote(), Worker.remote()
        refs = [maker.make.remote(80) for _ in range(10)]
        assert [tg.get(reader.read.remote(ref)) for ref in refs] == [80] * 10
        assert len(workers()) == 2
        assert tg.memory_summary().stores[tg.get(maker.node.remote())].objects_spilled >= 9
        assert held() == {ref.hex() for ref in refs}
        del maker, reader, refs[1:]
        eventually(lambda: len(workers()) == (0 if evacuate else 1))
        stores = tg.memory_summary().stores.values()
        assert sum(store.objects_in_memory for store in stores) == 0
        assert sum(store.objects_spilled for store in stores) == 1
        assert tg.get(refs[0]).sum() == 80 * MIB
        del refs
        eventually(lambda: not workers())
        assert tg.memory_summary().references == []


def test_work_and_reads_that_meet_a_removal_are_never_lost():
    make = tg.remote(max_retries=0)(lambda value: np.full(200_000, value))
    total = tg.remote(max_retries=0)(lambda array: array.sum())
    rng = random.Random(0)
    with scaling(idle_s=0.02, evacuate_idle_nodes=True) as cluster:
        for value in range(60):
            ref = make.remote(value)
            tg.wait([ref], fetch_local=False)
            time.sleep(rng.uniform(0.02, 0.06))  # Varies where in the removal the next use lands.
            found = tg.get(ref).sum() if value % 2 else tg.get(total.remote(ref))
            assert found == 200_000 * value
        assert sum("it was idle" in text for text in cluster.decisions()) > 5


TYPES = {
    "small": {"resources": {"CPU": 1}, "max_workers": 10},
    "large": {"resources": {"CPU": 4}, "max_workers": 10},
    "gpu": {"resources": {"CPU": 4, "GPU": 1}, "max_workers": 1},
}


@pytest.mark.parametrize(
    ("bundles", "strategy", "expected"),
    [
        ([{"CPU": 1}] * 5, "PACK", ["large", "small"]),
        ([{"CPU": 1}] * 3, "STRICT_SPREAD", ["small"] * 3),
        ([{"CPU": 1}] * 3, "STRICT_PACK", ["large"]),
        ([{"GPU": 1}, {"CPU": 2}], "PACK", ["gpu"]),
    ],
)
def test_group_brings_the_fewest_nodes_of_the_best_types(bundles, strategy, expected):
    with scaling(TYPES) as cluster:
        hopeless = tg.util.placement_group([{"GPU": 1}] * 2, "STRICT_SPREAD")
        assert tg.util.placement_group(bundles, strategy).wait(30)
        assert sorted(node.node_type for node in workers()) == expected
        assert not hopeless.wait(0)
        assert all(
            "waiting work needs" in text for text in cluster.decisions() if "Starting" in text
        )


def test_request_resources_and_min_workers_keep_nodes():
    types = {**TYPES, "small": {**TYPES["small"], "min_workers": 1}}
    with scaling(types, idle_s=0.1):
        tg.request_resources(num_cpus=9)
        eventually(lambda: tg.cluster_resources().get("CPU") == 9)
        eventually(lambda: all("request_resources" in node.reason for node in workers()))
        assert len(workers()) == 3
        tg.request_resources()
        eventually(lambda: [node.reason for node in workers()] == ["min_workers keeps it"])


def test_killed_drivers_demand_starts_nothing(tmp_path):
    with scaling({"small": {"resources": {"CPU": 1}, "max_workers": 1}}, idle_s=0.1) as cluster:
        blocker = Worker.remote()
        tg.get(blocker.node.remote())
        other = start_script(
            tmp_path,
            """
            import tidegate as tg
            tg.init("auto")
            pending = tg.util.placement_group([{"CPU": 1}]), tg.remote(print).remote()
            print(len(tg.nodes()), flush=True)
            input()
            """,
        )
        assert other.stdout.readline() == "2\n"
        assert len(current.engine.snapshot(["demand"]).demand) == 2
        other.kill()
        other.communicate()
        eventually(lambda: not current.engine.snapshot(["demand"]).demand)
        del blocker
        eventually(lambda: not workers())
        assert sum("Starting" in text for text in cluster.decisions()) == 1


def test_work_that_prefers_a_node_too_small_for_it_gets_a_new_one():
    with scaling():
        head = tg.get_runtime_context().get_node_id()
        preferring = NodeAffinitySchedulingStrategy(head, soft=True)
        worker = Worker.options(scheduling_strategy=preferring).remote()
        assert tg.get(worker.node.remote(), timeout=60) != head


def test_labels_of_bundles_choose_the_type_of_node():
    types = {
        zone: {"resources": {"CPU": 1}, "labels": {"zone": zone}, "max_workers": 1}
        for zone in "abc"
    }
    cluster = AutoscalingCluster({"CPU": 0}, types)
    cluster.start()
    try:
        tg.init(cluster.address)

        def zones():
            return {node["Labels"].get("zone") for node in tg.nodes()} - {None}

        assert tg.util.placement_group([{"CPU": 1}], bundle_label_selector=[{"zone": "b"}]).wait(30)
        assert zones() == {"b"}
        tg.request_resources(bundles=[{"CPU": 1}], bundle_label_selectors=[{"zone": "c"}])
        eventually(lambda: zones() == {"b", "c"})
    finally:
        tg.shutdown()
        cluster.shutdown()
