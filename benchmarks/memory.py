"""How promptly limits are enforced, what watching costs, and how fast the store spills."""

import ctypes
import importlib
import json
import mmap
import os
import select
import statistics
import struct
import sys
import tempfile
import threading
import time

import numpy as np
import psutil

import tidegate as tg
from benchmarks import measure
from benchmarks.core import INIT
from benchmarks.measure import MIB
from tidegate.memory import RetryingAllocator

LIMIT = 350_000_000
PIDFD_OPEN = 434  # Conda's `os` lacks it.


@tg.remote(max_memory=LIMIT)
class Hog:
    def pid(self):
        return os.getpid()

    def grow(self, path, most_bytes, huge_pages):
        """Touch memory as fast as can be, and keep the crossing time and the peak in a file."""
        with open(path, "r+b") as file:
            notes = mmap.mmap(file.fileno(), 16)
        statm, crossed_at, used = os.open("/proc/self/statm", os.O_RDONLY), 0.0, 0
        region = mmap.mmap(-1, most_bytes + 2 * MIB, mmap.MAP_PRIVATE)
        region.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
        pages = np.frombuffer(region, np.uint8)
        for start in range(0, most_bytes, 2 * MIB):
            pages[start : start + 2 * MIB : 4096] = 1
            _, resident, shared = map(int, os.pread(statm, 99, 0).split()[:3])
            used = (resident - shared) * mmap.PAGESIZE
            crossed_at = crossed_at or (time.monotonic() if used > LIMIT else 0.0)
            notes[:] = struct.pack("dq", crossed_at, used)
            if used >= most_bytes:
                break
        time.sleep(2 if crossed_at else 0.1)
        return used


def overrun(most_bytes, huge_pages):
    """Return the seconds from crossing the limit to being gone, and the bytes over it."""
    with tempfile.NamedTemporaryFile() as notes:
        notes.truncate(16)
        hog = Hog.remote()
        process = ctypes.CDLL(None).syscall(PIDFD_OPEN, tg.get(hog.pid.remote()), 0)
        call = hog.grow.remote(notes.name, most_bytes, huge_pages)
        select.select([process], [], [])
        gone_at = time.monotonic()
        os.close(process)
        try:
            raise AssertionError(f"it was not stopped at {tg.get(call)} bytes")
        except tg.exceptions.OutOfMemoryError:
            crossed_at, peak = struct.unpack("dq", notes.read())
    return gone_at - crossed_at if crossed_at else 0.0, max(0, peak - LIMIT)


def limit_rows(runs=20, calm_runs=100):
    for label, most_bytes in (("takes 500 MB", 500_000_000), ("grows on", 2_000_000_000)):
        delays, overs = zip(*(overrun(most_bytes, run % 2) for run in range(runs)), strict=True)
        spread = f"{statistics.median(delays) * 1000:.0f} ms, worst {max(delays) * 1000:.0f} ms"
        yield f"{label}: gone after", spread, "100 ms", max(delays) < 0.1
        yield f"{label}: over by", f"worst {max(overs) / 1e6:.0f} MB", "150 MB", max(overs) < 150e6
    with tempfile.NamedTemporaryFile() as notes:
        notes.truncate(16)
        calls = (
            Hog.remote().grow.remote(notes.name, int(LIMIT * 0.8), n % 2) for n in range(calm_runs)
        )
        stopped = sum(call.future().exception() is not None for call in calls)
    yield "stopped at 80% of the limit", f"{stopped} of {calm_runs}", "0", not stopped


def watching_row(only=None):
    hogs = [Hog.remote() for _ in range(50)]
    tg.get([hog.pid.remote() for hog in hogs])
    named = only and [p for p in psutil.process_iter(["name"]) if p.info["name"] == only]
    share = measure.cpu_share(named if only else measure.family(), 5)
    return (
        f"50 idle limited actors, {only or 'all processes'}",
        f"{share:.2%} of a core",
        "2%",
        share < 0.02,
    )


def sharing_row():
    room, counts, start = [1, 2], [0, 0, 0], threading.Barrier(3)
    allocator = RetryingAllocator(lambda *_: room.pop() if room else None, room.append)

    def churn(index):
        start.wait()
        until = time.monotonic() + 0.05
        while time.monotonic() < until:
            with allocator.hold(1):
                counts[index] += 1
                time.sleep(0.0005)

    threads = [threading.Thread(target=churn, args=(index,)) for index in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return "turns of 3 threads in 50 ms", str(counts), "alike", min(counts) > max(counts) * 0.7


def spill(name):
    """Write 2 GB through a 200 MB store and read it back."""
    api = importlib.import_module(name)
    api.init(object_store_memory=200_000_000, **INIT[name])
    array = np.ones(20_000_000, np.uint8)
    api.get(api.remote(lambda: 1).remote())
    before = measure.pss_bytes(measure.family())
    with measure.PeakMemory() as peak:
        start, refs = time.perf_counter(), []
        for value in range(100):
            array[::4096] = value
            refs.append(api.put(array))
        for value, ref in enumerate(refs):
            assert (api.get(ref)[::4096] == value).all()
        seconds = time.perf_counter() - start
    api.shutdown()
    return {"seconds": seconds, "added_bytes": peak.bytes - before}


def spill_rows():
    def median_run(name):
        runs = [measure.in_turns("benchmarks.memory", [name])[name] for _ in range(3)]
        return statistics.median(r["seconds"] for r in runs), max(r["added_bytes"] for r in runs)

    seconds, added = median_run("tidegate")
    yield "spilling: memory added", f"{added / 1e6:.0f} MB", "the store's 200 MB", added < 210e6
    if measure.offline():
        theirs, _ = median_run("ray")
        found = f"{seconds:.2f} s; Ray {theirs:.2f} s; {theirs / seconds:.1f}x"
        yield "2 GB through a 200 MB store", found, "1.5x", theirs / seconds >= 1.5


def run():
    with tg.init(num_cpus=2):
        rows = [*limit_rows(), watching_row()]
    measure.show_targets("Memory", [*rows, sharing_row(), *spill_rows()])


if __name__ == "__main__":
    print(json.dumps(spill(sys.argv[1])))
