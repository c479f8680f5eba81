"""Where each core row's time goes: CPU time by process, and how much of it is the kernel's."""

import collections
import contextlib
import os
import time

import psutil

import tidegate as tg
from benchmarks import measure, rows

PARTS = ["driver", "head", "node", "workers"]


def part_of(process):
    if process.pid == os.getpid():
        return "driver"
    return {"tidegate-head": "head", "tidegate-node": "node"}.get(process.name(), "workers")


def used():
    """Return seconds by part and in the kernel, and counts of sleeps. Ended workers count too."""
    found = collections.Counter()
    for process in measure.family():
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            found[part_of(process)] += sum(times[:4])
            found["kernel"] += times.system + times.children_system
            found["sleeps"] += process.num_ctx_switches().voluntary
    return found


def run():
    table = []
    with tg.init(num_cpus=2):
        for name, action, operations in rows.actions(tg):
            measure.one_round(action, operations, 0.5)
            before, start = used(), time.perf_counter()
            rate = measure.one_round(action, operations, 3)
            count, spent = rate * (time.perf_counter() - start), used()
            spent.subtract(before)
            micros = [1e6 / rate, *(1e6 * spent[part] / count for part in PARTS)]
            kernel = spent["kernel"] / sum(spent[part] for part in PARTS)
            shown = [f"{value:,.0f}" if value >= 10 else f"{value:.1f}" for value in micros]
            table.append([name, *shown, f"{kernel:.0%}", f"{spent['sleeps'] / count:.2f}"])
    header = ["row", "wall", *PARTS, "kernel's share", "sleeps"]
    measure.show("Microseconds for each operation (large: for each GB)", header, table)
