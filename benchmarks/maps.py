"""Whole programs that are maps, over a forking pool's time from start to exit."""

import os
import statistics
import sys
from pathlib import Path

import tidegate
from benchmarks import measure, profile, programs
from tidegate._os.processes import adopt_orphans

ROUNDS = int(os.environ.get("ROUNDS", 3))
WAYS = ["fork", "imap", "Pool", "Executor", "forkserver"]
# Name, label, floor and goal.
ROWS = [
    ("few", "8 trivial items", 2.0, 1.0),
    ("million", "a million trivial items", 2.0, 1.0),
    ("lines", "300,000 lines, each split into words", 0.7, 0.45),
    ("dicts", "200,000 small dicts, in and out", 0.7, 0.45),
    ("uneven", "400 very uneven items", 0.95, 0.75),
    ("arrays in", "200 arrays of 3 MB in", 0.35, 0.2),
    ("arrays out", "200 arrays of 3 MB out", 0.35, 0.2),
    ("even", "parsing the standard library", 1.05, 0.9),
    ("groups", "2,000 pandas groups, in and out", 0.9, 0.6),
    ("global", "a function that reads a dict of 2 million", 1.1, 0.95),
    ("small maps", "500 maps of 16 short calls", 1.25, 0.8),
]


def command(name, way):
    return [sys.executable, Path(__file__).with_name("scripts") / "maps.py", name, way]


def peak_bytes(name, way):
    return programs.run_command(command(name, way), 0.02)[3]


def row(name, label, floor, goal, engine_bytes):
    rounds = [[programs.run_command(command(name, way), 0) for way in WAYS] for _ in range(ROUNDS)]
    assert len({run[0][-1] for runs in rounds for run in runs}) == 1
    pairs = (1, 0), (2, 0), (3, 0), (1, 4)
    ratios = [statistics.median(runs[a][1] / runs[b][1] for runs in rounds) for a, b in pairs]
    pool_s = statistics.median(runs[0][1] for runs in rounds)
    ours_bytes, pools_bytes = peak_bytes(name, "imap") - engine_bytes, peak_bytes(name, "fork")
    memory = f"{ours_bytes / pools_bytes:.2f}" if pools_bytes > engine_bytes else ""
    shown = [f"{pool_s:.2f} s", *(f"{ratio:.2f}" for ratio in ratios), memory, f"{floor}, {goal}"]
    return label, *shown, measure.verdict(label, ratios[0] <= floor)


def serial_costs():
    """What the driver and the head spend decides how many workers they can keep busy."""
    with tidegate.init(num_cpus=2):
        task = tidegate.remote(lambda number: number + 1)
        cases = [
            ("an item of imap", 5_000_000, 0.2, lambda n: sum(tidegate.imap(abs, range(n)))),
            (
                "a task among 1,000",
                200_000,
                2.5,
                lambda n: [
                    len(tidegate.get(list(map(task.remote, range(1000))))) for _ in range(n // 1000)
                ],
            ),
        ]
        for what, count, target_us, action in cases:
            action(10_000)
            before = profile.used()
            action(count)
            after = profile.used()
            for part in ("driver", "head"):
                us = (after[part] - before[part]) / count * 1e6
                yield f"{what}: the {part}", f"{us:.2f} µs", f"{target_us} µs", us <= target_us


def fixed_cost():
    program = "import tidegate; list(tidegate.imap(abs, [1])); print()"
    ours_s, bare_s = (
        statistics.median(
            programs.run_command([sys.executable, "-c", code], 0)[1] for _ in range(7)
        )
        for code in (program, "print()")
    )
    cost_ms = (ours_s - bare_s) * 1000
    return "start and exit, beyond Python's own", f"{cost_ms:.0f} ms", "50 ms", cost_ms <= 50


def run():
    adopt_orphans()
    columns = ["program", "pool", "imap", "our Pool", "Executor.map", "imap over forkserver"]
    engine_bytes = peak_bytes("uneven", "imap") - peak_bytes("uneven", "fork")
    table = [row(*each, engine_bytes) for each in ROWS]
    measure.show("Maps", [*columns, "memory", "floor, goal", ""], table)
    measure.show_targets("What is serial, in CPU time", [fixed_cost(), *serial_costs()])
