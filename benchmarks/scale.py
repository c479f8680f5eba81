"""Each size at a tenth and in full, in a process of its own with 1,024 open files to start from."""

import json
import mmap
import os
import resource
import subprocess
import sys
import time

import numpy as np
import psutil

import tidegate as tg
from benchmarks import measure
from benchmarks.measure import MIB
from benchmarks.rows import check
from tidegate.cluster_utils import Cluster

SLACK = 1.5
"""Ten times the work may take this much more than ten times as long, for the machine's drift."""

increment = tg.remote(lambda number: number + 1)


# Each case yields when it holds the most, and is then weighed.


def queued(size):
    gate = tg.util.placement_group([{"CPU": 2}])
    gate.wait()
    refs = [increment.remote(number) for number in range(size)]
    check(tg.state.snapshot("nodes").totals["tasks"], size)
    yield
    tg.util.remove_placement_group(gate)
    check(sum(tg.get(refs)), size * (size + 1) // 2)


def arguments(size):
    refs = [tg.put(1) for _ in range(size)]
    check(tg.get(tg.remote(lambda *ones: sum(ones)).remote(*refs)), size)
    yield


def results(size):
    refs = tg.remote(num_returns=size)(lambda: range(size)).remote()
    check(tg.get(refs), list(range(size)))
    yield


def large_objects(size):
    refs = [tg.put(np.full(16_000, number)) for number in range(size)]
    check([array[-1] for array in tg.get(refs)], list(range(size)))
    yield


def chain(size):
    ref = 0
    for _ in range(size):
        ref = increment.remote(ref)
    check(tg.get(ref), size)
    yield


def one_object(size):
    ref = tg.put(np.ones(size * 10**6, np.uint8))
    check(tg.get(tg.remote(lambda array: int(array[::4096].min())).remote(ref)), 1)
    yield


def actors(size):
    echo = tg.remote(type("Echo", (), {"say": lambda _, number: number}))
    handles = [echo.remote() for _ in range(size)]
    check(tg.get([handle.say.remote(n) for n, handle in enumerate(handles)]), list(range(size)))
    yield


def groups(size):
    made = [tg.util.placement_group([{"CPU": 0.0001}]) for _ in range(size)]
    check(tg.get([group.ready() for group in made]), made)
    yield
    for group in made:
        tg.util.remove_placement_group(group)
    check(tg.available_resources()["CPU"], 2)


def nodes(size):
    where = tg.remote(lambda: tg.get_runtime_context().get_node_id())
    added = [CLUSTER.add_node(resources={f"n{n}": 1}).node_id for n in range(size)]
    check(tg.get([where.options(resources={f"n{n}": 1}).remote() for n in range(size)]), added)
    yield


def drivers(size):
    program = (
        f"import tidegate as tg; tg.init({CLUSTER.address!r}); f = tg.remote(abs); "
        "print(sum(tg.get([f.remote(-1) for _ in range(2000)])), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    started = [subprocess.Popen([sys.executable, "-c", program], **pipes) for _ in range(size)]
    check([driver.stdout.readline() for driver in started], [b"2000\n"] * size)
    yield
    for driver in started:
        driver.communicate(b"\n")


CASES = {
    queued: ("queued tasks", 1_000_000),
    arguments: ("arguments of a task", 10_000),
    results: ("results of a task", 3_000),
    large_objects: ("objects of 128 kB in one get", 10_000),
    chain: ("tasks in a chain", 100_000),
    one_object: ("MB in one object", 5_000),
    actors: ("live actors", 1_000),
    groups: ("placement groups", 10_000),
    nodes: ("nodes", 50),
    drivers: ("drivers", 20),
}
STORED_BYTES = {large_objects: 10_000 * 128_000, one_object: 5 * 10**9}


def run_case(case, size):
    tg.get([increment.remote(0) for _ in range(100)])
    before, start = measure.pss_bytes(measure.family()), time.perf_counter()
    for _ in case(size):
        paused = time.perf_counter()
        added = measure.pss_bytes(measure.family()) - before
        start += time.perf_counter() - paused
    return time.perf_counter() - start, max(added, 0)


def head_cost_s(at_once):
    """Return the head's CPU time for each task."""
    (head,) = [p for p in psutil.Process().children(recursive=True) if p.name() == "tidegate-head"]
    before, count = sum(head.cpu_times()[:2]), 100_000 if at_once > 1 else 20_000
    for _ in range(count // at_once):
        tg.get([increment.remote(0) for _ in range(at_once)])
    return (sum(head.cpu_times()[:2]) - before) / count


def fresh_pages_s(size_bytes):
    """Return how long plain Python takes to copy so much into new shared memory."""
    fd, piece = os.memfd_create("fresh"), bytes(range(256)) * 4096
    os.ftruncate(fd, size_bytes)
    with os.fdopen(fd), mmap.mmap(fd, size_bytes) as region:
        start = time.perf_counter()
        for _ in range(size_bytes // len(piece)):
            region.write(piece)
        return time.perf_counter() - start


def run():
    table = []
    for case, (label, size) in CASES.items():
        full = [sys.executable, "-m", __name__, case.__name__]
        tenth, whole = (
            json.loads(subprocess.check_output([*full, str(n)])) for n in (size // 10, size)
        )
        # Below 20 ms and 8 MiB, a tenth is mostly noise.
        in_step = all(
            b <= 10 * SLACK * max(a, least)
            for a, b, least in zip(tenth, whole, (0.02, 8 * MIB), strict=True)
        )
        cells = [f"{seconds:.3g} s, {added / MIB:,.0f} MiB" for seconds, added in (tenth, whole)]
        table.append([f"{size:,} {label}", *cells, measure.verdict(label, in_step)])
        if case in STORED_BYTES:
            table.append(
                ["  plain copy to fresh pages", "", f"{fresh_pages_s(STORED_BYTES[case]):.3g} s"]
            )
    measure.show("Scale", ["what", "a tenth", "in full", "in step"], table)
    with tg.init(num_cpus=2):
        costs = [f"{head_cost_s(at_once) * 1e6:.0f} us" for at_once in (1000, 1)]
    measure.show("The head's CPU time for a task", ["1,000 at a time", "one at a time"], [costs])


if __name__ == "__main__":
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    with Cluster(True, True, {"num_cpus": 2, "object_store_memory": "6GB"}) as CLUSTER:
        print(json.dumps(run_case(globals()[sys.argv[1]], int(sys.argv[2]))))
