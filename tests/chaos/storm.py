"""Keeps two drivers at work on an autoscaling cluster, and strikes it at random.

Usage: python -m tests.chaos.storm SEED FAULTS FOLDER, where FOLDER/disk is a small file system.
The seed fixes the work and the order of faults. Their timing, and so their victims, it does not.
"""

import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import psutil

import tidegate as tg
from tests.chaos import workloads
from tests.conftest import all_is_given_back
from tests.support import MIB, eventually, marked_processes
from tests.train.helpers import make_table, write_files
from tidegate.cluster_utils import AutoscalingCluster

DISK_MIB = 256
SILENCE_LIMIT_S = 3
DEAF = ["sh", "-c", 'trap "" INT; exec "$@"', "sh"]
"""A driver ignores Ctrl-C until it is ready for it."""
NAMES = {
    "worker": ("tidegate-worker", "tidegate-shards", "tg:"),
    "template": ("tidegate-warm",),
    "fork-server": ("tidegate-fork",),
    "head": ("tidegate-head",),
}
WEIGHTS = {
    "kill a worker": 36,
    "freeze a worker": 22,
    "kill a node": 7,
    "freeze a node": 7,
    "kill a driver": 3,
    "freeze a driver": 9,
    "interrupt a driver": 6,
    "kill a template": 4,
    "freeze a template": 2,
    "freeze a fork-server": 2,
    "freeze a head": 3,
    "fill the disk": 6,
    "run a memory hog": 10,
}


@tg.remote(max_memory="100MiB", num_cpus=0, max_retries=-1)
def hog():
    held = b"x" * (250 * MIB)
    time.sleep(60)
    return len(held)


class Storm:
    def __init__(self, address, seed, folder):
        self.address, self.folder, self.random = address, folder, random.Random(seed)
        self.seeds = itertools.count(seed * 10_000)
        self.faults, self.outcomes = Counter(), Counter()
        self.drivers, self.killed, self.hogs, self.timers = {}, set(), [], []

    def start_drivers(self):
        while len(self.drivers) < 2:
            seed = next(self.seeds)
            full = [sys.executable, "-m", workloads.__name__, self.address, str(seed), self.folder]
            with (
                open(self.folder / f"{seed}.out", "w") as out,
                open(self.folder / f"{seed}.err", "w") as err,
            ):
                self.drivers[subprocess.Popen([*DEAF, *full], stdout=out, stderr=err)] = seed

    def collect_drivers(self):
        for driver in [driver for driver in self.drivers if driver.poll() is not None]:
            seed = self.drivers.pop(driver)
            errors = (self.folder / f"{seed}.err").read_text()
            expected = (0, -signal.SIGKILL) if driver.pid in self.killed else (0,)
            assert driver.returncode in expected, f"driver {seed}: {errors[-4000:]}"
            self.outcomes.update((self.folder / f"{seed}.out").read_text().split())
        return not self.drivers

    def check_progress(self):
        for seed in self.drivers.values():
            silent_s = time.time() - (self.folder / f"{seed}.out").stat().st_mtime
            assert silent_s < 2 * workloads.TIMEOUT_S, f"driver {seed} hangs: {tg.explain()}"

    def victims(self, kind):
        if kind == "driver":
            return [psutil.Process(driver.pid) for driver in self.drivers]
        if kind == "node":
            nodes = tg.state.snapshot("nodes").nodes
            return [psutil.Process(n.pid) for n in nodes if n.state == "ALIVE" and not n.is_head]
        return [each for each in marked_processes() if each.name().startswith(NAMES[kind])]

    def later(self, delay_s, action):
        def quietly():
            with contextlib.suppress(psutil.Error):
                action()

        self.timers.append(threading.Timer(delay_s, quietly))
        self.timers[-1].start()

    def strike(self):
        (fault,) = self.random.choices(list(WEIGHTS), list(WEIGHTS.values()))
        place, seconds = (
            self.random.random(),
            self.random.choice([0.1, 0.3, 1, SILENCE_LIMIT_S + 1]),
        )
        if fault == "fill the disk":
            filler = self.folder / f"disk/filler-{self.faults[fault]}"
            with contextlib.suppress(OSError), open(filler, "wb", buffering=0) as file:
                for _ in range(DISK_MIB):
                    file.write(bytes(MIB))
            self.later(min(seconds, 2), filler.unlink)
        elif fault == "run a memory hog":
            self.hogs.append(hog.remote())
        else:
            try:
                victims = self.victims(fault.split()[-1])
                victim = victims[int(place * len(victims))]
                if fault.startswith("kill"):
                    self.killed.add(victim.pid)
                    victim.kill()
                elif fault.startswith("interrupt"):
                    victim.send_signal(signal.SIGINT)
                else:
                    victim.suspend()
                    self.later(seconds, victim.resume)
            except (psutil.Error, IndexError):  # There is none, or it has just gone.
                return
        self.faults[fault] += 1

    def rage(self, count):
        while self.faults.total() < count:
            self.collect_drivers()
            self.start_drivers()
            self.check_progress()
            time.sleep(self.random.uniform(0.05, 0.5))
            self.strike()
        for timer in self.timers:
            timer.join()
        eventually(self.collect_drivers, 2 * workloads.TIMEOUT_S)
        while self.hogs:
            error = self.hogs.pop().future().exception(workloads.TIMEOUT_S)
            assert isinstance(error, tg.exceptions.OutOfMemoryError), repr(error)


def nothing_is_held():
    taken = tg.state.snapshot()
    stored = any(node.store.used_bytes or node.store.spilled_bytes for node in taken.nodes)
    alive = [node for node in taken.nodes if node.state != "DEAD"]
    work = sum(taken.totals[kind] for kind in ("tasks", "actors", "groups"))
    return all_is_given_back() and not stored and not work and len(alive) == 1


def main(seed, count, folder):
    write_files(folder / "data", make_table(), 4)
    with tg.init(num_cpus=1):
        (folder / "model.txt").write_text(str(workloads.trained_model(folder)))
    os.environ["TIDEGATE_NODE_TIMEOUT_S"] = str(SILENCE_LIMIT_S)
    store = {"object_store_memory": "8MiB"}
    types = {"small": {"resources": {"CPU": 2, **store}, "max_workers": 3}}
    spill = {"object_spilling_directory": folder / "disk"}
    with AutoscalingCluster({"CPU": 0, **store}, types, 1 / 60, **spill) as cluster:
        cluster.start()
        tg.init(cluster.address)
        storm = Storm(cluster.address, seed, folder)
        try:
            storm.rage(count)
        finally:
            for driver in storm.drivers:
                driver.kill()
        for actor in tg.state.snapshot("actors").actors if workloads.WITH_RAY_DATA else ():
            if actor.name and actor.state != "DEAD":  # Data leaves detached ones, as on Ray.
                tg.kill(tg.get_actor(actor.name, actor.namespace))
        eventually(nothing_is_held, 60)
    for kept in ("cache", "actors"):
        shutil.rmtree(folder / "disk" / kept, ignore_errors=True)
    assert psutil.disk_usage(str(folder / "disk")).used == 0
    print(json.dumps({"faults": storm.faults, "outcomes": storm.outcomes}))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
