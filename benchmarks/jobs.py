"""`imap` beside a forking pool; what a kept result or state costs; how soon urgent work starts."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tidegate as tg
from benchmarks import measure, programs, service
from tidegate._os.processes import adopt_orphans

ROUNDS, HITS, CALLS, ITEMS = 3, 2000, 5000, 100_000

RESUME = f"""
import sys, tidegate

def describe(path):
    open(sys.argv[1] + "/ran", "w").close() if path.endswith("000.jpg") else None
    return {{"path": path, "length": len(path)}}

paths = (f"images/{{number}}.jpg" for number in range({ITEMS}))
assert sum(1 for _ in tidegate.imap(describe, paths, cache=sys.argv[1] + "/cache")) == {ITEMS}
"""


def short_calls(count, rivals):
    ways = ["tidegate", *rivals]
    rounds = [
        [programs.run_once("short_calls", f"{way}:{count}") for way in ways] for _ in range(ROUNDS)
    ]
    assert len({run[0] for runs in rounds for run in runs}) == 1
    ours_s = statistics.median(runs[0][1] for runs in rounds)
    for place, rival in enumerate(rivals, 1):
        ratio = statistics.median(runs[0][1] / runs[place][1] for runs in rounds)
        what = f"{count:,} calls of 0.1 ms, over Pool.{rival}"
        yield what, f"{ratio:.2f} ({ours_s:.2f} s)", "1.1", ratio <= 1.1


def hits():
    with tempfile.TemporaryDirectory() as folder, tg.init(num_cpus=2):
        task = tg.remote(cache=folder)(lambda options: {"score": options["seed"] / 2})
        inputs = [{"seed": seed, "mode": "fast"} for seed in range(HITS)]
        made = tg.get([task.remote(each) for each in inputs])
        began = time.perf_counter()
        found = [tg.get(task.remote(each)) for each in inputs]
        hit_ms = (time.perf_counter() - began) / HITS * 1000
    assert found == made
    yield "a task's hit, with its get", f"{hit_ms:.3f} ms", "1 ms", hit_ms < 1


def resuming():
    with tempfile.TemporaryDirectory() as folder:
        ran, times = Path(folder, "ran"), []
        for is_first in (True, False):
            began = time.perf_counter()
            subprocess.run([sys.executable, "-c", RESUME, folder], check=True)
            times.append(time.perf_counter() - began)
            assert ran.exists() == is_first
            ran.unlink(missing_ok=True)
    shown = f"{times[1]:.2f} s ({times[0]:.2f} s to make them)"
    yield f"a program that finds {ITEMS:,} items kept", shown, "10 s", times[1] < 10


class Counter:
    def __init__(self):
        self.count, self.recent = 0, {"mean": 0.0, "last": []}

    def add(self, number):
        self.count, self.recent["last"] = self.count + 1, [number]
        return self.count


def checkpoints():
    """One call at a time, so that no cost hides behind another process's."""

    def call_ms(actor):
        first, began = tg.get(actor.add.remote(0)), time.perf_counter()
        assert [tg.get(actor.add.remote(n)) for n in range(CALLS)][-1] == first + CALLS
        return (time.perf_counter() - began) / CALLS * 1000

    with tempfile.TemporaryDirectory() as folder, tg.init(num_cpus=2):
        plain = tg.remote(Counter)
        actors = plain.remote(), plain.options(checkpoint_dir=folder).remote()
        rounds = [list(map(call_ms, actors)) for _ in range(5)]
    plain_ms, kept_ms = map(statistics.median, zip(*rounds, strict=True))
    shown = f"{kept_ms - plain_ms:.3f} ms ({kept_ms:.3f} ms, from {plain_ms:.3f} ms)"
    yield "what a checkpoint adds to an actor's call", shown, "0.1 ms", kept_ms - plain_ms < 0.1


def urgency():
    """All CPUs are kept busy by tasks so short that one is free at any moment."""
    waits_ms = []
    with tg.init(num_cpus=2):
        nap, urgent = tg.remote(lambda: time.sleep(0.0002)), tg.remote(priority=1)(time.monotonic)
        tg.get(urgent.remote())
        backlog = [nap.remote() for _ in range(ITEMS * 3 // 2)]
        for number in range(100):
            time.sleep(0.02 + number % 10 / 1000)
            asked_at, ref = time.monotonic(), urgent.remote()
            time.sleep(0.02)  # A caller that waits is read sooner.
            waits_ms.append((tg.get(ref) - asked_at) * 1000)
        assert not tg.wait(backlog[-ITEMS:], timeout=0)[0]
        tg.cancel_all()
    shown = f"{max(waits_ms):.1f} ms (median {statistics.median(waits_ms):.1f} ms)"
    yield (
        f"the slowest start of 100 urgent tasks, with {ITEMS:,} queued",
        shown,
        "10 ms",
        max(waits_ms) < 10,
    )


def pipeline():
    if not measure.offline():
        return
    script = Path(__file__).with_name("scripts") / "pipeline.py"
    ours, rays = (
        programs.run_command([sys.executable, script, w], 0.25) for w in ("tidegate", "ray")
    )
    assert ours[0][-1] == next(line for line in rays[0] if line.startswith("=>"))
    for what, at, unit, scale in (("time", 1, "s", 1), ("memory", 3, "MiB", measure.MIB)):
        shown = f"{ours[at] / rays[at]:.2f} ({ours[at] / scale:,.1f} {unit})"
        yield f"a pipeline's {what}, over Ray Data's", shown, "0.5", ours[at] <= rays[at] / 2


def run():
    adopt_orphans()
    rows = [*short_calls(100_000, ["map"]), *short_calls(10_000, ["map", "imap"])]
    rows += [*hits(), *resuming(), *checkpoints(), *urgency(), *service.rows(), *pipeline()]
    measure.show_targets("Long jobs", rows)


if __name__ == "__main__":
    run()
