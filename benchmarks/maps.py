"""Whole programs that are maps, over a forking pool's time from start to exit."""

import os
import statistics
import sys
from pathlib import Path

from benchmarks import measure, programs
from tidegate._os.processes import adopt_orphans

ROUNDS = int(os.environ.get("ROUNDS", 3))
WAYS = ["fork", "imap", "Pool", "Executor"]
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


def row(name, label, floor, goal):
    script = Path(__file__).with_name("scripts") / "maps.py"
    rounds = [
        [programs.run_command([sys.executable, script, name, way], 0) for way in WAYS]
        for _ in range(ROUNDS)
    ]
    assert len({run[0][-1] for runs in rounds for run in runs}) == 1
    ratios = [statistics.median(runs[at][1] / runs[0][1] for runs in rounds) for at in (1, 2, 3)]
    pool_s = statistics.median(runs[0][1] for runs in rounds)
    shown = [f"{pool_s:.2f} s", *(f"{ratio:.2f}" for ratio in ratios), f"{floor}, {goal}"]
    return label, *shown, measure.verdict(label, ratios[0] <= floor)


def run():
    adopt_orphans()
    columns = ["program", "pool", "imap", "our Pool", "Executor.map", "floor, goal", ""]
    measure.show("Maps", columns, [row(*each) for each in ROWS])
