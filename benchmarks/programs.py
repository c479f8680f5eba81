"""Whole programs, each a new process, timed from start to exit on every runtime.

`python -m benchmarks.programs [SCRIPT ...] [RUNTIME ...]` runs some of them.
"""

import contextlib
import os
import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import measure
from benchmarks.measure import MIB
from tidegate._os.processes import adopt_orphans

# Script, label, and the floor and goal for our time over the better of the pool's and joblib's.
PROGRAMS = [
    ("calls", "30,000 calls of 0.05 ms", 1.25, 1.0),
    ("frames", "64 pandas jobs", 1.1, 1.0),
    ("search", "grid search through joblib", 1.05, 1.0),
    ("models", "16 actors with scikit-learn models", 1.1, 1.0),
    ("tree", "tree of 1,023 nested tasks", 1.5, 1.0),
    ("rollouts", "rollouts with a PyTorch policy", None, None),
    ("inference", "batch inference", None, None),
    ("shuffle", "shuffle of 400 MB", None, None),
]
MEMORY_FLOORS = {"models": 1.5}
CLOSE, OTHERS, OFFLINE_ONLY = ["tidegate", "pool", "joblib"], ["loop"], ["dask", "frisky", "ray"]
NO_BACKEND = {("search", "frisky")}
ROUNDS, TIMEOUT_S = 3, 300


def children_cpu_s():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_once(script, runtime, sample_every_s=0):
    path = Path(__file__).with_name("scripts") / f"{script}.py"
    lines, *figures = run_command([sys.executable, path, runtime], sample_every_s)
    return [line for line in lines if line[:1].isprintable()][-1], *figures  # Ray's are coloured.


def run_command(command, sample_every_s):
    """Return the output's lines, the seconds, the CPU seconds and, if sampled, the peak PSS."""
    cpu_before, began, peak, cpu_by_pid = children_cpu_s(), time.perf_counter(), 0, {}
    output = tempfile.TemporaryFile("w+")  # noqa: SIM115
    program = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
    while sample_every_s and program.poll() is None and time.perf_counter() < began + TIMEOUT_S:
        family = measure.family()[1:]
        peak = max(peak, measure.pss_bytes(family))
        for process in family:
            with contextlib.suppress(psutil.Error):
                cpu_by_pid[process.pid] = sum(process.cpu_times()[:2])
        with contextlib.suppress(subprocess.TimeoutExpired):
            program.wait(sample_every_s)
    status = program.wait()
    seconds = time.perf_counter() - began
    _, lingering = psutil.wait_procs(measure.family()[1:], timeout=10)
    for process in lingering:
        process.kill()
    with contextlib.suppress(ChildProcessError):
        while os.wait():
            pass
    with output:
        output.seek(0)
        lines = output.read().splitlines()
    if status or not lines:
        raise RuntimeError(f"This failed: {shlex.join(map(str, command))}")
    # Ray leaves some of its processes unreaped, so that only the samples have their time.
    return lines, seconds, max(children_cpu_s() - cpu_before, sum(cpu_by_pid.values())), peak


def measure_program(script, runtimes):
    """Return by runtime its seconds in each round, its CPU seconds and its peak PSS."""
    sampled = {}
    for name in runtimes:
        try:
            sampled[name] = run_once(script, name, 0.03 if name in CLOSE else 0.5)
        except RuntimeError as error:
            if name in CLOSE:
                raise
            measure.console.print(error)
    runtimes = list(sampled)
    timed = {name: [] if name in CLOSE else [sampled[name]] for name in runtimes}
    for _ in range(ROUNDS):  # Those that are close take turns, as the machine's speed drifts.
        for name in (name for name in runtimes if name in CLOSE):
            timed[name].append(run_once(script, name))
    outputs = {run[0] for name in runtimes for run in (sampled[name], *timed[name])}
    if len(outputs) > 1:
        raise AssertionError(f"{script} gave different results: {outputs}")
    return {
        name: (
            [run[1] for run in timed[name]],
            sampled[name][2] if name == "ray" else statistics.median(r[2] for r in timed[name]),
            sampled[name][3],
        )
        for name in runtimes
    }


def judge(script, label, floor, goal, found):
    rivals = [name for name in CLOSE[1:] if name in found]
    if "tidegate" not in found or not rivals:
        return ["", ""]
    best = min(rivals, key=lambda name: statistics.median(found[name][0]))
    pairs = zip(found["tidegate"][0], found[best][0], strict=True)
    ratio = statistics.median(ours / theirs for ours, theirs in pairs)
    memory = found["tidegate"][2] / min(found[name][2] for name in rivals)
    shown = f"{ratio:.2f}; memory {memory:.2f}"
    if floor is None:
        return [shown, ""]
    met = ratio <= floor and memory <= MEMORY_FLOORS.get(script, memory)
    return [shown, "goal met" if met and ratio <= goal else measure.verdict(label, met)]


def run(chosen=()):
    adopt_orphans()  # So that every process's time is counted, and none is left.
    known = [*CLOSE, *OTHERS, *OFFLINE_ONLY * measure.offline()]
    runtimes = [name for name in known if name in chosen] or known
    table = []
    for script, *targets in [row for row in PROGRAMS if row[0] in chosen] or PROGRAMS:
        found = measure_program(script, [n for n in runtimes if (script, n) not in NO_BACKEND])
        cells = {
            name: f"{statistics.median(times):.2f} s\n{cpu_s:.1f} s\n{peak / MIB:.0f} MiB"
            for name, (times, cpu_s, peak) in found.items()
        }
        shown = (cells.get(name, "") for name in runtimes)
        table.append([targets[0], *shown, *judge(script, *targets, found)])
        measure.console.print(*(cell.replace("\n", "; ") for cell in table[-1]), sep=" | ")
    header = ["program", *runtimes, "ours over the best of pool and joblib", ""]
    measure.show("Whole programs: time, CPU time and peak memory", header, table)


if __name__ == "__main__":
    run(sys.argv[1:])
