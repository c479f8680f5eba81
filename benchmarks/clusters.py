"""Placement groups under stress, and how promptly the autoscaler acts."""

import statistics
import time

import tidegate as tg
from benchmarks import group_stress, measure
from tidegate.cluster_utils import AutoscalingCluster

IDLE_S = 1.0


def stress_rows(runs=20):
    for variant in group_stress.VARIANTS:
        with measure.PeakMemory(every_s=1) as peak:
            seconds = [group_stress.run(variant, seed).seconds for seed in range(runs)]
        found = f"{statistics.median(seconds):.1f} s, worst of {runs} {max(seconds):.1f} s"
        yield variant, found, "15 s (goal 5 s)", max(seconds) < 15
        yield f"{variant}: peak PSS", f"{peak.bytes / 1e9:.2f} GB", "1.5 GB", peak.bytes < 1.5e9


def scaling_rows():
    ups, downs = [], []
    types = {"small": {"resources": {"CPU": 1}, "max_workers": 1}}
    member = tg.remote(num_cpus=1)(type("Member", (), {}))
    with AutoscalingCluster({"CPU": 0}, types, IDLE_S / 60) as cluster:
        cluster.start()
        tg.init(cluster.address)
        for _ in range(10):
            start = time.perf_counter()
            actor = member.remote()
            tg.get(actor.__ray_ready__.remote())
            ups.append(time.perf_counter() - start)
            del actor
            start = time.perf_counter()
            while sum(node["Alive"] for node in tg.nodes()) > 1:
                time.sleep(0.002)
            downs.append(time.perf_counter() - start - IDLE_S)
    assert min(downs) >= 0, "a node went before its idle time"
    for what, seconds in (("demand to a running actor", ups), ("idle time to node gone", downs)):
        yield what, f"worst of 10 {max(seconds) * 1000:.0f} ms", "500 ms", max(seconds) < 0.5


def run():
    measure.show_targets("Clusters", [*stress_rows(), *scaling_rows()])
