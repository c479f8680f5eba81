"""The core rows on each runtime, one after another, each in a process of its own."""

import importlib
import json
import statistics
import subprocess
import sys
import time

from benchmarks import measure
from benchmarks.measure import MIB

# Name, label, floor and goal as multiples of Ray.
ROWS = [
    ("start", "process start to first result (1/s)", 10, 50),
    ("task", "task, one at a time", 6, 25),
    ("tasks", "tasks, 1,000 at a time", 20, 120),
    ("chain", "chain of 200 dependent tasks", 8, 125),
    ("wait", "wait for 1,000 tasks, one by one", 8, 30),
    ("call", "actor call, one at a time", 6, 35),
    ("calls", "actor calls, 1,000 at a time", 15, 75),
    ("async", "the same on an async actor", 10, 30),
    ("array", "actor call with a 1 MiB array", 5, 25),
    ("small", "put and get of a small value", 30, 700),
    ("large", "put and get of 100 MiB (GB/s)", 2, 19),
    ("actor", "start an actor, call it, kill it", 40, 250),
    ("group", "make, await and remove a group", 8, 30),
]
INIT = {"tidegate": {"num_cpus": 2}, "ray": {"num_cpus": 2, "include_dashboard": False}}


def starts_per_second(name):
    program = (
        f"import {name} as api; api.init(**{INIT[name]!r}); "
        "print(api.get(api.remote(lambda: 42).remote()), flush=True)"
    )
    seconds = []
    for _ in range(4):
        measure.take_turn()
        start = time.perf_counter()
        with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
            assert process.stdout.readline() == b"42\n"
            seconds.append(time.perf_counter() - start)
    return 1 / statistics.median(seconds[1:])


def on_api(name):
    yield "start", starts_per_second(name)
    measure.take_turn()
    api = importlib.import_module(name)
    api.init(**INIT[name])
    nap = api.remote(lambda: time.sleep(0.5))
    api.get([nap.remote(), nap.remote()])
    yield "idle_cpu", measure.cpu_share(measure.family(), 5)
    yield "idle_bytes", measure.pss_bytes(measure.family())

    from benchmarks import rows

    yield from rows.measure(api)
    api.shutdown()


def growth_over_a_million_calls():
    import tidegate as tg

    def calls(count):
        for _ in range(count // 2000):
            refs = [f.remote(1) for f in (task, actor.same) for _ in range(1000)]
            assert tg.get(refs) == [1] * 2000
        return measure.pss_bytes(measure.family())

    with tg.init(num_cpus=2):
        task = tg.remote(lambda value: value)
        actor = tg.remote(type("Same", (), {"same": lambda _, value: value})).remote()
        return -calls(100_000) + calls(1_000_000)


def number(value):
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def run():
    names = (
        ["tidegate", "ray", "xoscar", "dask", "pool"] if measure.offline() else ["tidegate", "pool"]
    )
    found = measure.in_turns("benchmarks.core", [name for name in names if name in INIT])
    for name in set(names) - set(INIT):
        found |= measure.in_turns("benchmarks.core", [name])
    ours, ray = found["tidegate"], found.get("ray")
    table = []
    for key, label, floor, goal in ROWS:
        ratio = ray and ours[key] / ray[key]
        verdict = ray and ("goal met" if ratio >= goal else measure.verdict(label, ratio >= floor))
        judged = [f"{ratio:.1f}x", f"{floor}x, {goal}x", verdict] if ray else [""] * 3
        table.append([label, *(number(found[name].get(key)) for name in names), *judged])
    measure.show("Core, per second", ["row", *names, "to Ray", "floor, goal", ""], table)

    growth = growth_over_a_million_calls()
    targets = [
        ("idle CPU", f"{ours['idle_cpu']:.2%} of a core", "under 1%", ours["idle_cpu"] < 0.01),
        ("growth over a million calls", f"{growth / MIB:.1f} MiB", "flat", growth < 5 * MIB),
    ]
    if ray:
        sizes = f"{ours['idle_bytes'] / MIB:.0f} MiB; Ray {ray['idle_bytes'] / MIB:.0f} MiB"
        targets.append(("idle PSS", sizes, "a fifth", ours["idle_bytes"] < ray["idle_bytes"] / 5))
    measure.show_targets("Core, at rest", targets)


if __name__ == "__main__":
    runtime = sys.argv[1]
    if runtime not in ("tidegate", "pool") and not measure.offline():
        sys.exit("Run this under scripts/offline.")
    others = runtime not in INIT and importlib.import_module("benchmarks.others")
    print(json.dumps(dict(getattr(others, runtime)() if others else on_api(runtime))))
