"""Work on runtimes that are up already, and the shortest task that each still runs well."""

import contextlib
import importlib
import json
import statistics
import sys
import time

from benchmarks import measure, workloads
from benchmarks.core import INIT

LABELS = {
    "server": "parameter server, 10 MB of weights (s)",
    "rollouts": "rollouts, 1,200 small actor steps (s)",
    "shuffle": "shuffle of twice the store (s)",
    "tree": "tree of 341 nested tasks (s)",
    "first tree": "the same, on its first run (s)",
    "shortest": "shortest task at 90% of the ideal (ms)",
}
TASK_LENGTHS_MS = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100]


@contextlib.contextmanager
def runtime(name):
    """Yield the programs, and a parallel `map` with one task an item."""
    if name in INIT:
        api = importlib.import_module(name)
        api.init(object_store_memory=workloads.STORE_BYTES, **INIT[name])
        burn = api.remote(workloads.burn)
        yield workloads.on_api(api), lambda _, items: api.get([burn.remote(item) for item in items])
        api.shutdown()
        return
    if name == "dask":
        import distributed

        options = {"threads_per_worker": 1, "dashboard_address": None, "silence_logs": 50}
        opened = distributed.Client(n_workers=2, **options)
        each = lambda function, items: opened.gather(opened.map(function, items, pure=False))  # noqa: E731
    elif name == "joblib":
        import joblib

        opened = joblib.Parallel(2)
        each = lambda function, items: opened(map(joblib.delayed(function), items))  # noqa: E731
    else:
        from concurrent.futures import ProcessPoolExecutor

        opened = ProcessPoolExecutor(2)
        each = lambda function, items: list(opened.map(function, items))  # noqa: E731
    with opened:
        yield workloads.on_map(each), each


def seconds_of(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def shortest_task_ms(each):
    """The ideal is the same work as two long tasks. The better of two tries counts."""
    for length_ms in TASK_LENGTHS_MS:
        items = [length_ms / 1000] * int(1200 / length_ms)
        for _ in range(2):
            ideal_s = seconds_of(lambda: each(workloads.burn, [0.6, 0.6]))
            wall_s = seconds_of(lambda: each(workloads.burn, items))  # noqa: B023
            if wall_s < ideal_s / 0.9:
                return length_ms
            if wall_s > 1.3 * ideal_s:
                break
    return float("inf")


def measured(name):
    with runtime(name) as (programs, each):
        for key, program in programs:
            yield f"first {key}", seconds_of(program)
            yield key, statistics.median(seconds_of(program) for _ in range(3))
        yield "shortest", shortest_task_ms(each)


def run():
    names = ["tidegate", *["ray", "dask"] * measure.offline(), "joblib", "pool"]
    found = {}
    for name in names:  # One after another: an idle Ray or Dask takes a tenth of a core.
        found |= measure.in_turns(__name__, [name])
    table = []
    for key, label in LABELS.items():
        best = min(names, key=lambda name: found[name][key])
        table.append([label, *(f"{found[name][key]:.3g}" for name in names), best])
    measure.show("On warm runtimes", ["program", *names, "best"], table)


if __name__ == "__main__":
    print(json.dumps(dict(measured(sys.argv[1]))))
