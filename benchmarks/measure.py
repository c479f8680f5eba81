"""What the benchmarks share: rates, memory, tables and verdicts."""

import contextlib
import json
import os
import platform
import statistics
import subprocess
import sys
import threading
import time

import psutil
from rich.console import Console
from rich.table import Table

MIB = 1 << 20
console = Console(width=130)
missed = []


def take_turn():
    """Under `in_turns`, wait until the other runtime has had its round."""
    if os.environ.get("TAKE_TURNS"):
        print("turn", flush=True)
        input()


def in_turns(module, names):
    """Run a module once a name, each in its own process, and return the JSON that each prints.

    They alternate round by round, so that a machine whose speed drifts treats them alike.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    env, running, found = {**os.environ, "TAKE_TURNS": "1"}, {}, {}
    while len(found) < len(names):
        for name in (name for name in names if name not in found):
            if name in running:
                running[name].stdin.write("\n")
            else:
                running[name] = subprocess.Popen(
                    [sys.executable, "-m", module, name], env=env, **pipes
                )
            for line in running[name].stdout:
                if line == "turn\n":
                    break
                if line.startswith("{"):
                    found[name] = json.loads(line)
            else:
                if running[name].wait() or name not in found:
                    raise RuntimeError(f"{module} failed on {name}")
    return found


def one_round(action, operations, seconds):
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        action()
        count += operations
    return count / elapsed


def rate(action, operations, seconds=0.3, rounds=7):
    """Return the median over rounds of operations a second, after one round to warm up."""
    rates = []
    for _ in range(rounds + 1):
        take_turn()
        rates.append(one_round(action, operations, seconds))
    return statistics.median(rates[1:])


def family():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def total(processes, measure):
    amount = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            amount += measure(process)
    return amount


def pss_bytes(processes):
    return total(processes, lambda process: process.memory_full_info().pss)


def cpu_share(processes, seconds):
    """Return the share of one core that the processes use over the next seconds."""

    def busy_ns(process):  # Finer than the 10 ms steps of the ordinary CPU times.
        folder = f"/proc/{process.pid}/task"
        return sum(int(_read(f"{folder}/{t}/schedstat").split()[0]) for t in os.listdir(folder))

    def readings():
        for process in processes:
            with contextlib.suppress(OSError):  # It has ended, as an idle worker does.
                yield process.pid, busy_ns(process)

    before = dict(readings())
    time.sleep(seconds)
    return sum(ns - before[pid] for pid, ns in readings()) / 1e9 / seconds


def _read(path):
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return "0"


class PeakMemory:
    """Samples the PSS of this process and all below it."""

    def __init__(self, every_s=0.25):
        self.bytes, self._every_s, self._done = 0, every_s, threading.Event()
        self._thread = threading.Thread(target=self._sample)

    def _sample(self):
        while not self._done.wait(self._every_s):
            self.bytes = max(self.bytes, pss_bytes(family()))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()


def offline():
    """Say whether Ray, Dask and collectives may be started: only where they can reach nothing."""
    return os.environ.get("TIDEGATE_OFFLINE") == "1"


def verdict(name, met):
    if not met:
        missed.append(name)
    return "met" if met else "[red]MISSED"


def show(title, header, rows):
    table = Table(*header, title=title, title_justify="left")
    for row in rows:
        table.add_row(*row)
    console.print(table)


def show_targets(title, rows):
    """Print rows of (what, measured, target, whether met)."""
    checked = [(what, got, target, verdict(what, met)) for what, got, target, met in rows]
    show(title, ["what", "measured", "target", ""], checked)


def machine():
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total >> 30
    return f"{cores} cores, {memory} GiB, {platform.machine()}, Python {platform.python_version()}"
