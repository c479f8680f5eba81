"""How far a warm engine fills many cores: its speed-up over a plain loop, and a forking pool's."""

import multiprocessing
import os
import statistics
import time

import tidegate
from benchmarks import measure

LENGTHS_MS = [0.01, 0.1, 1, 10]
ROUNDS, ROUND_S = 3, 0.3


def work(steps):
    return sum(step * step for step in range(steps))


def seconds(action, inputs):
    times = []
    for _ in range(ROUNDS + 1):
        began = time.perf_counter()
        results = action(inputs)
        times.append(time.perf_counter() - began)
        assert results == [work(inputs[0])] * len(inputs)
    return statistics.median(times[1:])


def loop(inputs):
    return list(map(work, inputs))


def speed_ups(action, cores, cases, most=None):
    for steps, call_s in cases:
        count = int(cores * ROUND_S / call_s)
        count = min(count, most or count)
        yield f"{count * call_s / seconds(action, [steps] * count):.1f}"


def row_set(cores, cases):
    with multiprocessing.get_context("fork").Pool(cores) as pool:
        yield "pool", *speed_ups(lambda inputs: pool.map(work, inputs), cores, cases)
    with tidegate.init(num_cpus=cores):
        task = tidegate.remote(work)

        def tasks(inputs):
            return tidegate.get(list(map(task.remote, inputs)))

        yield "imap", *speed_ups(lambda inputs: list(tidegate.imap(work, inputs)), cores, cases)
        yield "tasks", *speed_ups(tasks, cores, cases, most=30_000)


def run():
    step_s = seconds(loop, [10_000] * 100) / 1e6
    sizes = [round(length / 1000 / step_s) for length in LENGTHS_MS]
    counts = [int(ROUND_S * 1000 / length) for length in LENGTHS_MS]
    cases = [(s, seconds(loop, [s] * n) / n) for s, n in zip(sizes, counts, strict=True)]
    most = len(os.sched_getaffinity(0))
    widths = sorted({max(most // share, 1) for share in (1, 2, 4)})
    table = [(str(cores), *row) for cores in widths for row in row_set(cores, cases)]
    header = ["workers", "way", *(f"{length} ms" for length in LENGTHS_MS)]
    measure.show("Speed-up over a plain loop, by the length of a call", header, table)
