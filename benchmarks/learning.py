"""Work that is too large to run all at once, with its memory undeclared and with it declared."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

import tidegate as tg
from benchmarks import measure
from benchmarks.measure import MIB

CPUS, BUDGET_MIB, TASKS, RUNS = 6, 1200, 150, 3


def hold(log, mib, seconds):
    with open(log, "ab") as file:
        file.write(b".")
    held = np.ones(mib * MIB, np.uint8)
    time.sleep(seconds)
    return held.size // MIB


def three_functions(log, chance):
    """Each function has a size of its own, give or take a tenth."""
    small, medium, large = (tg.remote(lambda *args: hold(*args)) for _ in range(3))
    for _ in range(TASKS):
        function, mib = chance.choices([(small, 20), (medium, 150), (large, 420)], [5, 3, 2])[0]
        mib = int(mib * chance.uniform(0.9, 1.1))
        yield function, (log, mib, chance.uniform(0.1, 0.4)), mib


def by_input(log, chance):
    """One function, which needs a hundred times its input."""
    function = tg.remote(lambda data, seconds: hold(log, len(data) * 100 // MIB, seconds))
    for _ in range(TASKS):
        data = bytes(int(min(5, 0.3 * chance.paretovariate(0.7)) * MIB))
        yield function, (tg.put(data), chance.uniform(0.1, 0.4)), len(data) * 100 // MIB


def unforeseeable(log, chance):
    """One function, of which one call in five is large, with nothing to show which."""
    function = tg.remote(hold)
    for _ in range(TASKS):
        mib = 420 if chance.random() < 0.2 else 30
        yield function, (log, mib, chance.uniform(0.1, 0.4)), mib


KINDS = {kind.__name__: kind for kind in (three_functions, by_input, unforeseeable)}


def one_run(kind, seed, is_declared):
    with tempfile.NamedTemporaryFile() as log, tg.init(num_cpus=CPUS, memory=BUDGET_MIB * MIB):
        calls = list(KINDS[kind](log.name, random.Random(seed)))
        if is_declared:  # A true declaration includes the worker itself.
            calls = [(f.options(memory=(mib + 20) * MIB), args, mib) for f, args, mib in calls]
        start = time.perf_counter()
        sizes = tg.get([function.remote(*args) for function, args, _ in calls])
        seconds = time.perf_counter() - start
        assert sizes == [mib for *_, mib in calls]
        return {"seconds": seconds, "runs": os.path.getsize(log.name)}


def in_new_process(*arguments):
    command = [sys.executable, "-m", "benchmarks.learning", json.dumps(arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def rows():
    for kind in KINDS:
        pairs = [[in_new_process(kind, seed, how) for how in (False, True)] for seed in range(RUNS)]
        extra = statistics.mean(learned["runs"] for learned, _ in pairs) / TASKS - 1
        ratio = statistics.median(learned["seconds"] / told["seconds"] for learned, told in pairs)
        name = kind.replace("_", " ")
        yield f"{name}: runs thrown away", f"{extra:.1%}", "5%", extra < 0.05
        yield f"{name}: time, over that with memory=", f"{ratio:.2f}", "1.15", ratio <= 1.15


def run():
    measure.show_targets("Learned memory", list(rows()))


if __name__ == "__main__":
    print(json.dumps(one_run(*json.loads(sys.argv[1]))))
